"""The run hierarchy of a study in a real MLflow database."""

import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from detectors.base.errors import InputError
from orchestrator.results.manual_scores import record_manual_scores
from orchestrator.store import Store
from orchestrator.tables.output_files import render_table
from orchestrator.tracking import get_embedded_uri
from orchestrator.tracking.registry import ModelRegistry
from orchestrator.tracking.sync_loop import sync_and_link, sync_store
from tests.fake_stores import load_table
from tests.orchestrator.search_helpers import run_search, write_search
from tests.studies import COMMAND, list_mlflow_runs, run_locally, write_study

PARENT_TAG = "mlflow.parentRunId"
LEARNING_RATE_FACTOR = {"rate": {"low": {"train.lr": 1e-3}, "high": {}}}


def write_unlabelled_copy(directory):
    """Copy the dataset in `directory` to `unlabelled`, without its test annotations."""
    shutil.copytree(directory / "shapes", copy := directory / "unlabelled")
    split_file = next(copy.rglob("test.txt"))
    for name in split_file.read_text().split():
        next(copy.rglob(f"{name}.xml")).unlink()


@pytest.fixture(scope="module")
def synced_studies(tmp_path_factory):
    """The store and plans of two studies that share runs, and of one with unlabelled data."""
    directory = tmp_path_factory.mktemp("studies")
    first = write_study(directory, "first", factors=LEARNING_RATE_FACTOR, seeds=[0])
    _, store = run_locally(first, directory / "store")
    assert sync_store(store, None) is None
    plans = {"first": run_locally(first, directory / "store", "seeds=[0, 1]")[0]}
    second = write_study(directory, "second", seeds=[0, 1])
    plans["second"] = run_locally(second, directory / "store")[0]
    write_unlabelled_copy(directory)
    unlabelled = write_study(
        directory, "blind", {"data.path": "unlabelled"}, seeds=[7], table={"per_class": True}
    )
    plans["blind"] = run_locally(unlabelled, directory / "store")[0]
    assert sync_store(store, None) is None
    return store, plans


def load_experiment_runs(uri, study):
    """Return the client, and the MLflow runs of the experiment `study` by their unique names."""
    client, _ = list_mlflow_runs(uri)
    runs = client.search_runs([client.get_experiment_by_name(study).experiment_id])
    assert len({run.info.run_name for run in runs}) == len(runs)
    return client, {run.info.run_name: run for run in runs}


def list_artifact_paths(client, run):
    """Return the paths of the top-level artifacts of the MLflow `run`."""
    return {item.path for item in client.list_artifacts(run.info.run_id)}


def test_each_row_is_parent_run_with_child_per_seed(synced_studies):
    store, plans = synced_studies
    client, runs = load_experiment_runs(get_embedded_uri(store), "first")
    assert len(runs) == 2 + 4 + 1
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    for row in plans["first"].manifest.rows:
        parent, seed_runs = runs[row.name], [runs[f"seed {seed}: {row.name}"] for seed in (0, 1)]
        a, b = (run.data.metrics["mAP"] for run in seed_runs)
        assert parent.data.metrics["n"] == 2
        assert parent.data.metrics["mAP_mean"] == pytest.approx((a + b) / 2)
        assert parent.data.metrics["mAP_std"] == pytest.approx(abs(a - b) / 2**0.5)
        assert parent.data.params == row.levels and "detsweep.run_id" not in parent.data.tags
        for run in (parent, *seed_runs):
            assert (
                run.data.tags["detsweep.device"] and run.data.params["rate"] == row.levels["rate"]
            )
            assert run.inputs.dataset_inputs[0].dataset.name == "shapes test"
        assert {run.data.tags[PARENT_TAG] for run in seed_runs} == {parent.info.run_id}
        assert list_artifact_paths(client, seed_runs[0]) == {"samples.jpg"}
    expected_artifacts = {"report.html", "table.md", "table.tex", "table.tex.txt", "table.csv"}
    assert list_artifact_paths(client, runs["table and report"]) == expected_artifacts


def test_row_metrics_are_logged_once(synced_studies):
    """The row had one seed at the first sync. A second value would appear as a range in charts."""
    client, runs = load_experiment_runs(get_embedded_uri(synced_studies[0]), "first")
    row = runs["baseline"]
    assert next(iter(row.data.metrics)) == "mAP_mean"  # MLflow's Compare view plots the first
    for key in row.data.metrics:
        assert len(client.get_metric_history(row.info.run_id, key)) == 1
    mean, std = (100 * row.data.metrics[key] for key in ("mAP_mean", "mAP_std"))
    assert row.data.tags["mAP in percent"] == f"{mean:.2f} ± {std:.2f}"
    table_file = client.download_artifacts(runs["table and report"].info.run_id, "table.md")
    assert not re.search("<ins>|<!--", Path(table_file).read_text())


@pytest.fixture
def store_copy(synced_studies, tmp_path):
    """A copy of the synced store and its studies, which the test may modify."""
    shutil.copytree(Path(synced_studies[0].uri).parent, tmp_path, dirs_exist_ok=True)
    return Store(tmp_path / "store")


@pytest.mark.slow
def test_superseded_rows_are_marked_with_their_differences(store_copy, tmp_path):
    file = write_study(tmp_path, "first", factors=LEARNING_RATE_FACTOR, seeds=[0])
    client, runs_before = load_experiment_runs(get_embedded_uri(store_copy), "first")
    client.set_tag(runs_before["baseline"].info.run_id, "mine", "kept")
    run_locally(file, store_copy.uri, "eval.nms_iou=0.6", "factors.rate.high={train.lr: 0.02}")
    assert sync_store(store_copy, None) is None
    _, runs = load_experiment_runs(get_embedded_uri(store_copy), "first")
    current = {name for name, run in runs.items() if run.data.tags["detsweep.current"] == "true"}
    seeds = {"seed 0: baseline, shared", "seed 0: rate=high"}
    assert current == {"baseline", "rate=high", "table and report", *seeds}
    assert all(name.startswith("[superseded] ") for name in runs.keys() - current)
    assert runs["[superseded] rate=high"].data.tags["detsweep.differs"] == (
        "train.lr was 0.01, and is 0.02; eval.nms_iou was 0.45, and is 0.6"
    )
    reevaluated_run = runs["[superseded] seed 0: baseline"]
    assert reevaluated_run.info.end_time == runs_before["seed 0: baseline"].info.end_time

    run_locally(file, store_copy.uri)
    assert sync_store(store_copy, None) is None
    _, runs = load_experiment_runs(get_embedded_uri(store_copy), "first")
    row = runs["baseline"].data
    assert (row.tags["mine"], row.metrics["n"], "mAP_std" in row.metrics) == ("kept", 1, False)
    assert runs["seed 0: baseline"].data.tags[PARENT_TAG] == runs["baseline"].info.run_id
    assert "[superseded] seed 1: baseline" in runs


@pytest.mark.slow
def test_search_run_tags_best_trial_and_has_child_per_trial(store_copy, tmp_path):
    space, search = {"train.lr": [1e-5, 1e-2, 3e-2]}, {"pruner": "asha", "sampler": "random"}
    file = write_search(tmp_path, space, {"train.steps": 27}, trials=6, **search)
    manifest, store = run_search(file)
    assert sync_store(store, None) is None
    _, runs = load_experiment_runs(get_embedded_uri(store), manifest.name)
    parent, best = runs["search for baseline"], manifest.trials[manifest.searches[0].best[0]]
    learning_rate = best.params["train.lr"]
    assert parent.data.tags["winner"] == f"trial {best.number}: train.lr={learning_rate}"
    assert parent.data.params == {"search.train.lr": str(learning_rate)}
    children = [run for run in runs.values() if run.data.tags.get(PARENT_TAG) == parent.info.run_id]
    assert len(children) == parent.data.metrics["trials"] == 6
    pruned = [run.data for run in children if run.data.tags.get("detsweep.state") == "pruned"]
    assert pruned and all("interim/mAP" in r.metrics and "mAP" not in r.metrics for r in pruned)


def test_sync_rebuilds_model_registry_with_same_versions(store_copy, tmp_path):
    (model := tmp_path / "model").mkdir()
    assert sync_store(store_copy, None) is None
    shutil.copyfile(store_copy.mlflow_database, empty_registry_database := tmp_path / "without.db")
    for version in (1, 2, 3):
        (model / "MLmodel").write_text(f"flavors: {{}}\nmetadata: {{number: {version}}}")
        # Version 2 belongs to another store that uses the same MLflow.
        owner = Store(tmp_path / "other") if version == 2 else store_copy
        assert (
            ModelRegistry(owner, get_embedded_uri(store_copy)).register_model(model, "cells", {})
            == version
        )
    # The first release stored models only in MLflow, from where `sync` copies them to the store.
    client, _ = list_mlflow_runs(get_embedded_uri(store_copy))
    first_registration = client.get_model_version("cells", "1").tags["detsweep.registration"]
    shutil.rmtree((store_copy.registry / first_registration).path)
    client.delete_model_version_tag("cells", "1", "detsweep.registration")
    client.set_model_version_tag("cells", "1", "detsweep.weights", "a file")
    assert sync_store(store_copy, None) is None
    shutil.rmtree(store_copy.models)
    uri = f"sqlite:///{empty_registry_database}"
    assert sync_store(store_copy, uri) is None
    client, _ = list_mlflow_runs(uri)
    assert {model_version.version for model_version in client.search_model_versions()} == {1, 3}
    download_path = client.get_model_version_download_uri("cells", "3").removeprefix("file://")
    assert "number: 3" in (Path(download_path) / "MLmodel").read_text()

    client.delete_model_version("cells", "3")
    assert sync_store(store_copy, uri) is None
    assert [model_version.version for model_version in client.search_model_versions()] == [1]


def test_shared_run_is_logged_once_and_linked_from_second_study(synced_studies):
    store, _ = synced_studies
    _, trained = list_mlflow_runs(get_embedded_uri(store))
    assert sorted(run.data.tags["detsweep.run_id"] for run in trained) == store.runs.list_names()
    original = load_experiment_runs(get_embedded_uri(store), "first")[1]["seed 1: rate=high"]
    _, runs = load_experiment_runs(get_embedded_uri(store), "second")
    link = runs["seed 1: baseline, shared"]
    assert link.data.tags["detsweep.shared_mlflow_run"] == original.info.run_id
    assert link.data.tags[PARENT_TAG] == runs["baseline"].info.run_id
    assert link.data.metrics["mAP"] == original.data.metrics["mAP"]


def test_sync_without_changes_writes_nothing(synced_studies):
    store, _ = synced_studies
    assert sync_store(store, None) is None

    def take_snapshot():
        files = {
            f: f.stat().st_mtime_ns for f in store.local_directory.glob("mlflow-artifacts/**/*.*")
        }
        runs = load_experiment_runs(get_embedded_uri(store), "first")[1]
        return files, {name: run.to_dictionary()["info"] for name, run in runs.items()}

    before = take_snapshot()
    assert sync_store(store, None) is None
    assert before[0] and take_snapshot() == before


def test_sync_rebuilds_all_runs_in_new_database(synced_studies, tmp_path, monkeypatch):
    store, _ = synced_studies
    monkeypatch.chdir(tmp_path)
    assert sync_store(store, uri := f"sqlite:///{tmp_path}/new.db") is None
    for study in ("first", "second"):
        assert (
            load_experiment_runs(uri, study)[1].keys()
            == load_experiment_runs(get_embedded_uri(store), study)[1].keys()
        )


def test_manually_recorded_score_is_marked_in_tables_and_mlflow(synced_studies, cli):
    store, plans = synced_studies
    manifest = plans["blind"].manifest
    (run,) = manifest.runs
    unscored_text = render_table(load_table(manifest, store), "terminal")
    assert "unscored" in unscored_text and store.get_status(run).result.submission in unscored_text

    record_manual_scores(store, run.id[:6], ["mAP=18", "class.ellipse=0.5%"])
    assert sync_store(store, None) is None
    assert cli("record", run.id, "mAP=81.25", "--store", store.uri).returncode == 0
    for output_format in ("md", "latex", "csv", "html", "terminal"):
        text = render_table(load_table(manifest, store), output_format)
        assert "81.25" in text and "0.5" in text and "entered by the user" in text.lower()
    _, runs = load_experiment_runs(get_embedded_uri(store), "blind")
    assert runs["baseline"].data.metrics["entered/mAP_mean"] == 0.8125
    seed = runs["seed 7: baseline"].data
    assert seed.metrics["entered/mAP"] == 0.8125 and "mAP" not in seed.metrics
    assert "detsweep.entered_by_user" in seed.tags


@pytest.mark.parametrize(
    ("study", "scores", "message"),
    [
        ("blind", ["map=50"], "no metric 'map'"),
        ("blind", ["mAP"], "should be METRIC=PERCENT"),
        ("blind", ["mAP=0.81"], "write mAP=81"),
        ("blind", ["mAP=nan"], "from 0 to 100"),
        ("blind", ["mAP=101"], "from 0 to 100"),
        ("blind", ["mAP=50", "mAP=60"], "given twice"),
        ("first", ["mAP=50"], "has no submission file"),
        (None, ["mAP=50"], "is no run"),
    ],
)
def test_invalid_manual_score_is_rejected(synced_studies, study, scores, message):
    store, plans = synced_studies
    with pytest.raises(InputError, match=message):
        record_manual_scores(store, plans[study].runs[0].id if study else "../x", scores)


def assert_reachable_by_host_name(store, port, monkeypatch):
    """Assert that sync succeeds with an allowed host name, and explains a rejected one."""
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *arguments: resolve("127.0.0.1", *arguments)
    )
    monkeypatch.setenv("no_proxy", "*")
    error, links = sync_and_link(store, f"http://mlflow.test:{port}", 0)
    assert error is None and links["first"].startswith(f"http://mlflow.test:{port}/#/")
    assert "add it to its --allowed-hosts" in sync_store(store, f"http://other.test:{port}")


@pytest.mark.slow
def test_ui_link_opens_page_with_study_rows(synced_studies, monkeypatch):
    from playwright.sync_api import expect

    from tests.browser import open_browser_page

    store, _ = synced_studies
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [*COMMAND, "ui", "--store", store.uri, "--port", str(port)]
    monkeypatch.setenv("MLFLOW_SERVER_ALLOWED_HOSTS", "127.0.0.1:*,mlflow.test:*")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            lines = [server.stdout.readline() for _ in range(4)]
            assert "MLflow is at" in lines[0] and lines[1].split()[1] in lines[0]
            (link,) = re.findall(r"first: (\S+)", "".join(lines))
            with open_browser_page() as page:
                page.goto(link)
                for text in ("baseline", "rate=high", "table and report", "low", "2 of 2"):
                    locator = page.get_by_text(text, exact=True).first
                    expect(locator).to_be_in_viewport(timeout=90_000)
                for row in (0, 1):
                    page.locator(f'[row-index="{row}"] input[type=checkbox]').first.click()
                page.get_by_role("button", name="Compare").click()
                for axis in ("rate", "mAP_mean"):
                    locator = page.locator(".axis-title", has_text=axis)
                    expect(locator).to_be_attached(timeout=90_000)
            assert_reachable_by_host_name(store, port, monkeypatch)
        finally:
            server.terminate()
