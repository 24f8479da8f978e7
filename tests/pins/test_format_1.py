"""The store of the first release opens completely, and its runs keep their ids."""

import io
import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest

import detsweep
from detectors import plugins
from tests.pins.generate import LEGACY_INIT_OVERRIDE, unpack_format_1
from tests.studies import count_trained_steps, list_mlflow_runs, read_weights_by_run, run_locally
from tests.studies import run_detsweep as run_command

STORE = "detsweep-store"


@pytest.fixture
def pinned_directory(tmp_path, monkeypatch, fork_server):
    """The working directory, with the format 1 archive extracted into it."""
    monkeypatch.chdir(unpack_format_1(tmp_path))
    yield tmp_path
    plugins.set_search_path(None)


def assert_table_is_unchanged(cli, pinned_directory, name, *options):
    """Compare the scores, states and run ids of study `name` with its pinned CSV table."""
    result = cli("table", f"{name}.yaml", "--format", "csv", *options)
    actual, expected = (
        pd.read_csv(f)
        for f in (io.StringIO(result.stdout), pinned_directory / f"tables/{name}.csv")
    )
    value_columns = expected.columns.intersection(
        ["mAP_mean", "mAP_std", "delta", "states", "run_ids"]
    )
    pd.testing.assert_frame_equal(actual[value_columns], expected[value_columns])


@pytest.mark.parametrize("name", ["design", "search", "plugin"])
def test_rerun_with_pinned_settings_trains_nothing_and_keeps_table(cli, pinned_directory, name):
    before = count_trained_steps(STORE), read_weights_by_run(STORE)
    assert_table_is_unchanged(cli, pinned_directory, name, "--set", LEGACY_INIT_OVERRIDE)
    run_locally(pinned_directory / f"{name}.yaml", STORE, LEGACY_INIT_OVERRIDE)
    assert (count_trained_steps(STORE), read_weights_by_run(STORE)) == before
    assert_table_is_unchanged(cli, pinned_directory, name, "--set", LEGACY_INIT_OVERRIDE)


@pytest.mark.parametrize("name", ["design", "search", "plugin", "groups"])
@pytest.mark.parametrize("has_data", [True, False])
def test_unmodified_study_file_gives_pinned_table(cli, pinned_directory, name, has_data):
    if not has_data:
        shutil.rmtree(pinned_directory / "shapes")
    assert_table_is_unchanged(cli, pinned_directory, name)


def test_unfinished_run_resumes_from_its_checkpoint(pinned_directory):
    step_count = count_trained_steps(STORE)
    plan, store = run_locally(pinned_directory / "unfinished.yaml", STORE, LEGACY_INIT_OVERRIDE)
    assert [(run.id, store.get_status(run.ref).state) for run in plan.runs] == [
        ("76ba76e9e2748c19", "done")
    ]
    assert count_trained_steps(STORE) - step_count == 400 - 200


def test_plan_reports_changed_default(cli, pinned_directory):
    assert "model.predictor_gain was 1.0, and is null" in cli("plan", "design.yaml").stdout


def test_plugin_run_id_ignores_comment_and_changes_with_code(pinned_directory):
    def run_and_get_id():
        return (
            run_locally(pinned_directory / "plugin.yaml", STORE, LEGACY_INIT_OVERRIDE)[0].runs[0].id
        )

    first_id, plugin_file = run_and_get_id(), pinned_directory / "gate.py"
    plugin_file.write_text("# a thought\n" + plugin_file.read_text())
    assert run_and_get_id() == first_id == pd.read_csv("tables/plugin.csv").run_ids[0]
    assert detsweep.load_detector(first_id).predict(np.zeros((9, 9, 3), np.uint8))
    plugin_file.write_text(plugin_file.read_text().replace("2 * gate", "3 * gate"))
    assert run_and_get_id() != first_id


def test_run_with_ignored_group_learning_rates_is_not_reused(cli, pinned_directory):
    summary = json.loads(cli("plan", "groups.yaml", "--set", LEGACY_INIT_OVERRIDE, "--json").stdout)
    assert summary["runs_reused"] == 0 and "group rates" in summary["not_reused"]["baseline"][0]


def test_manifest_order_is_independent_of_copied_file_times(pinned_directory):
    from orchestrator.store import Store

    directory = pinned_directory / STORE / "studies" / "design"
    (first_file,) = directory.iterdir()
    later_manifest = json.loads((next((directory.parent / "plugin").iterdir())).read_text())
    (directory / f"{'0' * 16}.json").write_text(json.dumps(later_manifest | {"name": "design"}))
    shutil.copytree(STORE, "copy", copy_function=shutil.copy)
    os.utime(pinned_directory / "copy/studies/design" / first_file.name, (2e9, 2e9))
    assert list(Store("copy").list_manifests("design")) == [first_file.stem, "0" * 16]


def test_moved_store_keeps_mlflow_artifacts(pinned_directory):
    result = run_command(
        "run",
        "design.yaml",
        "--set",
        LEGACY_INIT_OVERRIDE,
        "--set",
        "table.decimals=1",
        cwd=pinned_directory,
    )
    assert (
        result.returncode == 0
        and "Starting Ray" not in result.stderr
        and "behind" not in result.stderr
    )
    client, _ = list_mlflow_runs(f"sqlite:///{pinned_directory}/{STORE}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("design").experiment_id])
    assert all(run.info.artifact_uri.startswith(pinned_directory.as_uri()) for run in runs)
    artifact_paths = {file.path for run in runs for file in client.list_artifacts(run.info.run_id)}
    assert artifact_paths >= {"samples.jpg", "report.html", "table.md"}
