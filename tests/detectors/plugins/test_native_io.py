import h5py
import lmdb

from detectors import plugins
from detectors.plugins.input_tracking import track_accesses

PLUGIN_SOURCE = """
import h5py, lmdb

def read_files(directory):
    h5py.File(f"{directory}/input.h5").close()
    h5py.File(f"{directory}/output.h5", "w").close()
    lmdb.open(f"{directory}/database", readonly=True).close()
"""


def test_hdf5_and_lmdb_accesses_are_recorded(tmp_path):
    h5py.File(tmp_path / "input.h5", "w").close()
    lmdb.open(str(tmp_path / "database")).close()
    (tmp_path / "native_reader.py").write_text(PLUGIN_SOURCE)
    plugins.set_search_path(tmp_path)
    try:
        read_files = plugins.load_plugin("native_reader:read_files").factory
        with track_accesses() as tracker:
            read_files(tmp_path)
            accesses = tracker.collect_accesses()
    finally:
        plugins.set_search_path(None)
    assert set(accesses.inputs) == {f"{tmp_path}/input.h5", f"{tmp_path}/database/data.mdb"}
    assert accesses.outputs == {f"{tmp_path}/output.h5"}
