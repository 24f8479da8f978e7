"""The store and the archives of format 2 open completely, and their runs keep their ids."""

import io
import json
import shutil
import zipfile

import pandas as pd
import pytest

import detsweep
from detectors import plugins
from tests.pins.generate import unpack_format_2
from tests.studies import count_trained_steps, read_weights_by_run, run_locally

STORE = "detsweep-store"
# A seed rule with a ConcatTopDown neck; folds; two datasets with result files; a search; and a
# plugin that reads a file and has state, with a weight average and keep_best.
STUDIES = ["rule", "folds", "datasets", "search", "plugin"]


@pytest.fixture
def pinned_directory(tmp_path, monkeypatch):
    """The working directory, with the format 2 archive extracted into it."""
    monkeypatch.chdir(unpack_format_2(tmp_path))
    yield tmp_path
    plugins.set_search_path(None)


def assert_table_is_unchanged(cli, name, source=None):
    """Compare every column of the pinned CSV table but its notes."""
    result = cli("table", source or f"{name}.yaml", "--format", "csv")
    assert result.returncode == 0, result.stderr
    expected = pd.read_csv(f"tables/{name}.csv").drop(columns="note", errors="ignore")
    actual = pd.read_csv(io.StringIO(result.stdout))
    pd.testing.assert_frame_equal(actual[expected.columns], expected, rtol=1e-9)


@pytest.mark.parametrize("name", STUDIES)
def test_rerun_trains_nothing_and_keeps_the_table(cli, pinned_directory, name):
    expected = count_trained_steps(STORE), read_weights_by_run(STORE)
    assert_table_is_unchanged(cli, name)
    run_locally(pinned_directory / f"{name}.yaml", STORE)
    assert (count_trained_steps(STORE), read_weights_by_run(STORE)) == expected
    assert_table_is_unchanged(cli, name)


def test_tables_need_no_dataset_plugin_or_result_file(cli, pinned_directory):
    for directory in ("shapes", "others", "results"):
        shutil.rmtree(directory)
    (pinned_directory / "gain.py").unlink()
    for name in STUDIES:
        assert_table_is_unchanged(cli, name)


def test_pinned_archives_give_their_tables_without_the_store(cli, pinned_directory):
    shutil.rmtree(STORE)
    for name in STUDIES:
        assert_table_is_unchanged(cli, name, f"packs/{name}.zip")
    assert cli("report", "packs/datasets.zip", "--out", "report.html").returncode == 0
    assert "external" in (pinned_directory / "report.html").read_text()


def test_new_archives_of_pinned_store_give_the_same_tables(cli, pinned_directory):
    for name in STUDIES:
        assert cli("pack", f"{name}.yaml", "--weights", "--out", "new.zip").returncode == 0
        assert_table_is_unchanged(cli, name, "new.zip")


def test_unfinished_run_resumes_from_its_checkpoint(pinned_directory, fork_server):
    step_count = count_trained_steps(STORE)
    plan, store = run_locally(pinned_directory / "unfinished.yaml", STORE, fork_server=fork_server)
    assert [(run.id, store.get_status(run.ref).state) for run in plan.runs] == [
        ("3aad5d2b7ea24996", "done")
    ]
    assert count_trained_steps(STORE) - step_count == 400 - 300


def test_stored_and_archived_weights_predict_the_pinned_scores(pinned_directory):
    expected = json.loads((pinned_directory / "top-scores.json").read_text())
    concat_run = next(iter(expected))
    with zipfile.ZipFile("packs/rule.zip") as archive:
        expected[archive.extract(f"runs/{concat_run}/weights.safetensors")] = expected[concat_run]
    for run, scores in expected.items():
        (prediction,) = detsweep.load_detector(run).predict("shapes/JPEGImages/test_0000.jpg")
        assert prediction.scores[:3] == pytest.approx(scores, abs=2e-3)
