"""Packaging of a study and its plugin code for a cluster."""

import shlex
import sys

import pytest
import yaml

from orchestrator.cluster.code_packaging import list_plugin_files
from orchestrator.cluster.job_working_directory import write_job_directory
from orchestrator.planning.planner import make_plan
from orchestrator.study.loader import load_study
from tests.studies import write_study


@pytest.fixture(autouse=True)
def isolated_import_path(monkeypatch):
    """Restore `sys.path` after the test."""
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_only_code_imported_by_plugins_is_packaged(tmp_path):
    files = {
        "shiplab/losses.py": "import random, torch\ndef late():\n    from shiphelp import x\n",
        "shiplab/__init__.py": "",
        "shiphelp.py": "",
        "shipneck.py": "",
        "shiplab/unused.py": "",
        "shiplab/weights.bin": "",
        "random.py": "# would shadow the standard library",
        "passwords.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "mine.yaml").write_text("base: tiny\nset: {model.neck.gate: 'shipneck:Neck'}")
    levels = {"loss": {"ours": {"loss": {"type": "shiplab.losses:Loss"}}}}
    study = load_study(write_study(tmp_path, base="mine.yaml", factors=levels))
    assert sorted(list_plugin_files(study)) == sorted(tmp_path / name for name in list(files)[:4])


def test_submitted_job_plans_same_study_without_original_files(tmp_path, monkeypatch):
    source_directory, job_directory = tmp_path / "my stüdy's folder", tmp_path / "job"
    source_directory.mkdir()
    (source_directory / "lower.yaml").write_text("base: tiny\nset: {train.clip_norm: 5}")
    (source_directory / "upper.yaml").write_text("base: lower.yaml\nset: {train.ema: 0.9}")
    factors = {"recipe": {"on": {}, "1e-3": {"base": "lower.yaml"}}, "true": {"null": None}}
    file = write_study(
        source_directory, base="upper.yaml", factors=factors, table={"metrics": ["mAP", "AP"]}
    )
    monkeypatch.chdir(source_directory)
    original_overrides = [
        "train.lr=1e-5",
        "data.path=shapes",
        "seeds=[3, 4]",
        "train.schedule={type: cosine}",
    ]
    study = load_study(file, original_overrides, scale=0.5)
    expected = make_plan(study, "fp32").manifest

    arguments = shlex.split(write_job_directory(study, job_directory, ["--store=/shared"]))
    for recipe in source_directory.glob("*.yaml"):
        recipe.unlink()
    monkeypatch.chdir(job_directory)
    overrides = [
        argument.removeprefix("--set=") for argument in arguments if argument.startswith("--set=")
    ]
    job_study = load_study(arguments[arguments.index("run") + 1], overrides, scale=0.5)
    assert "--scale=0.5" in arguments
    assert make_plan(job_study, "fp32").manifest.content == expected.content
    assert (
        not list(job_directory.rglob("*.jpg"))
        and (job_directory / "orchestrator" / "cli" / "run.py").exists()
    )
    assert yaml.safe_load((job_directory / "study.yaml").read_text())["name"] == "trial"
