"""Running the installed `detsweep` command, for end-to-end benchmarks."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

DETSWEEP_EXECUTABLE = str(Path(sys.executable).with_name("detsweep"))


def get_bccd_directory() -> str:
    """Return the absolute path in DETSWEEP_BCCD, or exit if it is not set."""
    if not (directory := os.environ.get("DETSWEEP_BCCD")):
        sys.exit("set DETSWEEP_BCCD to the BCCD dataset's directory")
    return str(Path(directory).resolve())


def run_study(store: Path, study: Path, *options: str) -> list[dict]:
    """Run `study` in `store`, and return the runs from the `--json` output."""
    command = [DETSWEEP_EXECUTABLE, "run", str(study), "--store", str(store), "--json", *options]
    return json.loads(subprocess.check_output(command))["runs"]


def run_in_empty_store(study: Path) -> list[dict]:
    """Run `study` in a temporary store, and return its runs."""
    with tempfile.TemporaryDirectory() as store:
        return run_study(Path(store), study)
