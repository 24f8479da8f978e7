"""Damaged weights are never used, and their only intact copy is never deleted."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import detsweep
from detectors.base.storage import Location
from orchestrator.planning.pending_runs import select_unfinished_runs
from orchestrator.store import Store
from orchestrator.store.retention import RetentionManager
from tests.studies import count_trained_steps, run_locally, write_study

SETTINGS = {"train.precision": "fp32", "train.schedule": {"type": "step", "at": [4, 8]}}


def flip_bit(file, index=None):
    """Flip one bit of byte `index` (default: the middle), keeping the size and mtime."""
    content, stat = bytearray(file.read_bytes()), file.stat()
    content[len(content) // 2 if index is None else index] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def list_checkpoints(store):
    """Return the checkpoint files of `store`, by step."""
    files = Path(store.checkpoints.path).glob("*/*")
    return {int(file.name.split("-")[1]): file for file in files}


@pytest.fixture
def trained_run(tmp_path):
    """The study file, store, run and weights file of a finished one-run study."""
    study = write_study(tmp_path, set=SETTINGS)
    plan, store = run_locally(study, tmp_path / "store")
    return study, store, plan.runs[0], Path(store.get_run_directory(plan.runs[0].id).weights.path)


@pytest.mark.parametrize("marker", [b"classes", b"backbone.", b"data_offsets", None])
def test_run_restores_corrupt_weights_byte_for_byte(trained_run, marker, caplog):
    study, store, run, file = trained_run
    expected = file.read_bytes()
    flip_bit(file, marker and expected.rindex(marker))
    run_locally(study, store.uri, "eval.every=5")
    assert f"run {run.id} are missing or damaged; `run` restores" in caplog.text
    assert file.read_bytes() == expected and count_trained_steps(store.uri) == 12


def test_no_command_uses_weights_with_damaged_metadata(trained_run, tmp_path):
    study, store, run, file = trained_run
    flip_bit(file, file.read_bytes().index(run.scored_on.classes[0].encode()))
    for name in (run.id, str(file)):
        with pytest.raises(detsweep.InputError, match="damaged"):
            detsweep.load_detector(name, store.uri)
        with pytest.raises(detsweep.InputError, match="damaged"):
            run_locally(study, store.uri, f"init={name}")


def test_weights_without_a_file_digest_are_verified_by_their_tensors(trained_run):
    _, store, run, file = trained_run
    store.get_run_directory(run.id).provenance.update(weights_sha256=None, weights_version=None)
    assert store.get_run_directory(run.id).has_intact_weights()
    flip_bit(file, -1)
    assert not store.get_run_directory(run.id).has_intact_weights()


@pytest.mark.parametrize("deleter", ["gc", "retention"])
@pytest.mark.parametrize(("damaged_steps", "expected_step"), [((), 12), ((12,), 8), ((12, 8), 4)])
def test_latest_intact_checkpoint_is_kept(trained_run, cli, deleter, damaged_steps, expected_step):
    study, store, _, file = trained_run
    expected = file.read_bytes()
    for damaged in (file, *(list_checkpoints(store)[step] for step in damaged_steps)):
        flip_bit(damaged)
    if deleter == "gc":
        cli("gc", "--yes", "--unfinished", "--store", store.uri)
        assert list(list_checkpoints(store)) == [expected_step]
    else:
        RetentionManager(store, "key", 0).delete_excess_files([])
    run_locally(study, store.uri)
    assert file.read_bytes() == expected
    assert count_trained_steps(store.uri) == 12 + 12 - expected_step


def test_gc_keeps_the_intact_checkpoint_of_an_interrupted_run(trained_run, cli):
    _, store, run, file = trained_run
    file.unlink()
    store.get_run_directory(run.id).provenance.update(weights_checksum=None, weights_sha256=None)
    store.get_run_directory(run.id).write_state("running")
    for step in (12, 8):
        flip_bit(list_checkpoints(store)[step])
    cli("gc", "--yes", "--store", store.uri)
    assert 4 in list_checkpoints(store)


def test_rerun_reads_weights_only_once_after_store_copy(trained_run, tmp_path, monkeypatch):
    _, store, run, file = trained_run
    read_paths, read_bytes = [], Location.read_bytes
    monkeypatch.setattr(
        Location, "read_bytes", lambda f: read_paths.append(f.path) or read_bytes(f)
    )
    copy = Store(shutil.copytree(store.uri, tmp_path / "copy"))
    assert not any(
        select_unfinished_runs([run], checked_store) for checked_store in (store, copy, store, copy)
    )
    assert [p for p in read_paths if p.endswith(file.name)] == [
        copy.get_run_directory(run.id).weights.path
    ]


def test_verification_does_not_import_torch(trained_run):
    _, store, run, _ = trained_run
    program = "import sys; from orchestrator.store import Store\n"
    program += "assert Store(sys.argv[1]).get_run_directory(sys.argv[2]).has_intact_weights()\n"
    program += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, store.uri, run.id], check=True)
