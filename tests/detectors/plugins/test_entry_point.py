import subprocess
import sys

import pytest

from detectors import plugins
from detectors.base.errors import InputError


def test_load_plugin_gives_digest_without_importing_torch(tmp_path):
    (tmp_path / "my_runner.py").write_text("class Runner:\n    version = 7\n")
    script = f"""
import sys
from pathlib import Path
from detectors import plugins
plugins.set_search_path(Path({str(tmp_path)!r}))
plugin = plugins.load_plugin("my_runner:Runner")
print(plugin.factory.version, plugin.digest, "torch" in sys.modules)
"""
    version, digest, has_torch = subprocess.check_output([sys.executable, "-c", script]).split()
    assert (version, len(digest), has_torch) == (b"7", 16, b"False")


def test_load_plugin_raises_input_error_with_cause_for_missing_module():
    with pytest.raises(InputError, match="cannot import 'absent_module:Runner'") as raised:
        plugins.load_plugin("absent_module:Runner")
    assert isinstance(raised.value.__cause__, ModuleNotFoundError)
