"""Reading a finished study needs only its store."""

import json
import shutil
from pathlib import Path

import pytest

from detectors import plugins
from tests.studies import run_detsweep, run_locally, write_study

GATE_PLUGIN = Path("examples/own-neck/gate.py")


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory, fork_server, request):
    """A directory with a finished study, its plugin, its dataset and its store."""
    directory = tmp_path_factory.mktemp("trained")
    shutil.copy(request.config.rootpath / GATE_PLUGIN, directory)
    factors = {"gate": {"off": {}, "on": {"model.neck.context": "gate:ChannelGate"}}}
    run_locally(write_study(directory, factors=factors), directory / "detsweep-store")
    return directory


@pytest.fixture
def study_copy(trained_directory, tmp_path, monkeypatch):
    """A copy of `trained_directory`, which is also the working directory."""
    monkeypatch.chdir(shutil.copytree(trained_directory, tmp_path / "copy"))
    yield Path.cwd()
    plugins.set_search_path(None)


def replace_in_file(file, old, new):
    """Assert that `file` contains `old`, and replace it with `new`."""
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def list_run_states(cli, *options):
    """Return the state of each run that `status` prints with `options`."""
    return [
        run["state"]
        for run in json.loads(cli("status", "study.yaml", "--json", *options).stdout)["runs"]
    ]


def test_read_commands_need_no_dataset_plugin_or_torch(cli, study_copy):
    expected = cli("table", "study.yaml")
    assert expected.stderr == "" and "pending" not in expected.stdout
    shutil.rmtree(study_copy / "shapes")
    (study_copy / "gate.py").unlink()
    for name, *options in (["table"], ["status"], ["report", "--out", "report.html"]):
        result = run_detsweep(
            name, "study.yaml", *options, cwd=study_copy, env={"PYTHONPROFILEIMPORTTIME": "1"}
        )
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == 0 and "typer" in imported and "torch" not in imported
        assert name != "table" or result.stdout == expected.stdout
    assert "changed since" not in (study_copy / "report.html").read_text()


def test_table_options_in_study_file_apply_without_dataset(cli, study_copy):
    shutil.rmtree(study_copy / "shapes")
    with (study_copy / "study.yaml").open("a") as file:
        file.write("table: {metrics: [AP50]}\n")
    result = cli("table", "study.yaml", "--format", "csv")
    assert "AP50_mean" in result.stdout and result.stderr == ""
    for invalid_override in ("table.metrics=[AP51]", "table.reference=nobody"):
        assert cli("table", "study.yaml", "--set", invalid_override).returncode == 2


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("shapes/ImageSets/Main/train.txt", "train_0001\n", "", "the dataset shapes changed since"),
        ("gate.py", "2 * gate", "3 * gate", "gate.py changed since"),
        ("study.yaml", "train.lr: 0.01", "train.lr: 0.02", "its file changed since"),
    ],
)
def test_table_after_edit_shows_last_run_with_warning(
    cli, study_copy, monkeypatch, file, old, new, message
):
    monkeypatch.setattr("orchestrator.execution.preview._plan_manifest", pytest.fail)
    before_edit = cli("table", "study.yaml").stdout
    replace_in_file(study_copy / file, old, new)
    after_edit = cli("table", "study.yaml")
    assert (
        after_edit.stdout == before_edit and f"as it was last run: {message}" in after_edit.stderr
    )
    assert list_run_states(cli) == ["done", "done"]
    cli("report", "study.yaml", "--out", "report.html")
    assert "have changed since" in (study_copy / "report.html").read_text()


def test_study_edit_is_reported_without_dataset(cli, study_copy):
    before_edit = cli("table", "study.yaml").stdout
    shutil.rmtree(study_copy / "shapes")
    replace_in_file(study_copy / "study.yaml", "train.lr: 0.01", "train.lr: 0.02")
    after_edit = cli("table", "study.yaml")
    assert after_edit.stdout == before_edit and "its file changed since" in after_edit.stderr


def test_overridden_settings_never_fall_back_to_last_run(cli, study_copy):
    assert list_run_states(cli, "--set", "train.lr=0.02") == ["pending", "pending"]
    assert list_run_states(cli, "--set", "exclude=[{gate: on}]") == ["done"]
    assert cli("table", "study.yaml", "--set", "train.lrr=1").returncode == 2


def test_error_without_dataset_lists_overrides_of_last_run(cli, study_copy, fork_server):
    run_locally(
        study_copy / "study.yaml", study_copy / "other", "seeds=[1]", fork_server=fork_server
    )
    shutil.rmtree(study_copy / "shapes")
    missing_override = cli("status", "study.yaml", "--store", "other")
    assert (
        missing_override.returncode == 2
        and "last run had: --set seeds=..." in missing_override.stderr
    )
    assert list_run_states(cli, "--store", "other", "--set", "seeds=[1]") == ["done", "done"]
    extra_override = cli("status", "study.yaml", "--set", "seeds=[1]")
    assert extra_override.returncode == 2 and "last run had: no --set" in extra_override.stderr
