"""detsweep works when installed outside the checkout."""

import json
import re
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import pytest

import experiments
from orchestrator.study.recipes import list_built_in_names

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def install_in_new_venv(requirement, venv_directory):
    """Install `requirement` and return the paths and digests of its package files."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv_directory], check=True)
    install_arguments = ["install", "--no-deps", "--no-compile", requirement]
    subprocess.run(
        [*PIP, "--python", venv_directory / "bin/python", *install_arguments], check=True
    )
    (site_packages,) = venv_directory.glob("lib/*/site-packages")
    # Reuse this environment's libraries, which take gigabytes, but not its editable install.
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    (record,) = site_packages.glob("detsweep-*/RECORD")
    return [line for line in record.read_text().splitlines() if re.match(r"\w+/", line)]


@pytest.mark.slow
def test_package_installed_from_wheel_or_git_runs_in_empty_directory(tmp_path):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    sources = {"wheel": next(tmp_path.glob("detsweep-*.whl")), "git": f"git+{ROOT.as_uri()}"}
    tested_file_lists = []
    for name, requirement in sources.items():
        files = install_in_new_venv(requirement, venv_directory := tmp_path / name)
        (empty_directory := tmp_path / f"empty-{name}").mkdir()
        get_output = partial(subprocess.check_output, cwd=empty_directory, text=True)
        program = "import experiments; print(experiments.STUDIES)"
        assert str(venv_directory) in get_output([venv_directory / "bin/python", "-c", program])
        study_names = get_output([venv_directory / "bin/detsweep", "list", "studies"]).split()
        assert set(list_built_in_names(experiments.STUDIES)) <= set(study_names)
        if files not in tested_file_lists:  # they differ only while a change is not committed
            tested_file_lists.append(files)
            run_options = ["--scale", "0.01", "--set", "seeds=[0]", "--json"]
            output = get_output(
                [venv_directory / "bin/detsweep", "run", "quickstart", *run_options]
            )
            assert [run["state"] for run in json.loads(output)["runs"]] == ["done"] * 4
    assert len(tested_file_lists[0]) > 100
