"""Every built-in study can be planned without its dataset, and runs on Ray at reduced scale."""

import json
import shutil
from contextlib import nullcontext

import pytest

import experiments
from detectors.ops.devices import select_device
from orchestrator.execution.pipeline import execute_plan
from orchestrator.planning.planner import make_plan
from orchestrator.runners.local_executor import LocalExecutor
from orchestrator.store import Store
from orchestrator.study.loader import load_study
from orchestrator.study.recipes import list_built_in_names
from orchestrator.study.resources import Hardware
from orchestrator.tracking import get_embedded_uri
from tests.devices import minimize_latency_sampling
from tests.experiments.shared_cluster import run_on_shared_cluster
from tests.studies import list_mlflow_runs

# Studies of released weights need a checkpoint file, so test_released_checkpoints.py covers them.
STUDIES = [
    name for name in list_built_in_names(experiments.STUDIES) if not name.startswith("released")
]
SYNTHETIC_STUDIES = [name for name in STUDIES if name.startswith("quickstart")]
ONE_WORKER = {"resources.max_concurrent": 1, "resources.cpus_per_worker": 1}


def test_small_to_fast_ladder_starts_at_small_and_ends_at_fast():
    rows = make_plan(load_study("small-to-fast"), "fp32").rows
    endpoint_plans = [
        make_plan(load_study(name, ["eval.protocol=coco"]), "fp32") for name in ("small", "fast")
    ]
    assert [row[0].ref for row in (rows[0], rows[-1])] == [
        plan.runs[0].ref for plan in endpoint_plans
    ]


@pytest.mark.parametrize("name", STUDIES)
def test_built_in_study_plans_without_its_dataset(cli, tmp_path, name):
    result = cli("plan", name, "--json", "--store", tmp_path / "store")
    assert result.returncode == 0, result.stderr
    plan = json.loads(result.stdout)
    assert 0 < plan["steps_to_run"] <= plan["steps_total"]


def _write_unlabelled_coco(real_data, root):
    """Copy tiny COCO to `root`, with val2017 turned into an unlabelled test-dev split."""
    shutil.copytree(real_data / "tiny_coco", root, copy_function=shutil.copyfile)
    for directory in (root, root / "annotations"):
        directory.chmod(0o755)
    (root / "val2017").rename(root / "test2017")
    content = json.loads((root / "annotations/instances_val2017.json").read_text())
    del content["annotations"]
    (root / "annotations/instances_val2017.json").unlink()
    (root / "annotations/image_info_test-dev2017.json").write_text(json.dumps(content))
    return root


def _make_reduced_settings(name, paths):
    """Return the overrides and the scale for a reduced run of study `name`."""
    settings, scale = {"seeds": [0], "keep_gb": 0} | ONE_WORKER, 0.02
    if name not in SYNTHETIC_STUDIES:
        settings |= {"data.path": paths.get(name) or paths["lrf" if "lrf" in name else "voc"]}
        settings |= {} if "lrf" in name else {"data.train": "trainval", "data.eval": "test"}
        settings |= {"data.limit": 4, "train.batch": 2}
        settings |= {"model.size": 64, "model.backbone.weights": "null"}
        settings |= {} if "schedules" in name else {"train.lr": 1e-5}  # those studies sample it
        if name.startswith(("issd", "lrf")) and "schedules" not in name:
            # Momentum has no effect on a single step, and doubles the checkpoint size.
            settings |= {"train.optimizer.momentum": 0}
        # At this scale a reduced study has the same runs as its full form.
        scale = 0.005 if name.startswith("finetune") else 1e-6
    if "search" in name or "schedules" in name:
        settings |= {"search.trials": 2, "search.retrain": "{seeds: 1}"}
    return [f"{key}={value}" for key, value in settings.items()], scale


def _measure_latency_locally(study, store):
    """Time each run once in this process, since a worker would wait for an idle device."""
    plan = make_plan(study, Hardware.detect_local().resolve_precision(study.resources))
    with pytest.MonkeyPatch.context() as patch:
        minimize_latency_sampling(patch)
        patch.setattr("orchestrator.runners.latency.is_device_busy", lambda device: False)
        execute_plan(plan, store, LocalExecutor(str(select_device())))
    assert all(
        store.get_evaluation_directory(run.ref).get_latency_file().read().total_ms > 0
        for run in plan.runs
    )


@pytest.fixture(scope="module")
def reduced_runs(real_data, uavdt_with_frames, tmp_path_factory):
    """A store with reduced runs of all studies, and the CLI options of each study."""
    directory = tmp_path_factory.mktemp("rehearsals")
    paths = {"voc": real_data / "bccd", "lrf": real_data / "tiny_coco"}
    paths |= {"lrf-table1": _write_unlabelled_coco(real_data, directory / "coco")}
    paths |= {"lrf-table4": uavdt_with_frames}
    reduced_settings = {name: _make_reduced_settings(name, paths) for name in STUDIES}
    store = Store(directory / "store")
    studies = {name: load_study(name, *arguments) for name, arguments in reduced_settings.items()}
    timed_studies = {name: study for name, study in studies.items() if study.spec.table.shows_speed}
    untimed_studies = {
        name: load_study(name, [*overrides, "table.metrics=[parameters]"], scale)
        for name, (overrides, scale) in reduced_settings.items()
        if name in timed_studies
    }
    run_on_shared_cluster(list((studies | untimed_studies).values()), store)
    for study in timed_studies.values():
        _measure_latency_locally(study, store)
    options = {
        name: ["--store", store.uri, "--scale", scale, *(f"--set={text}" for text in overrides)]
        for name, (overrides, scale) in reduced_settings.items()
    }
    yield store, options
    shutil.rmtree(store.uri)  # the papers' networks take gigabytes


@pytest.mark.slow
def test_built_in_studies_run_at_reduced_scale_and_sync_to_mlflow(
    reduced_runs, cli, monkeypatch, subtests
):
    store, options = reduced_runs
    # Sync all studies in one command below, so that MLflow starts only once.
    monkeypatch.setattr("orchestrator.tracking.Tracker", lambda uri: nullcontext())
    for name in STUDIES:
        with subtests.test(name):
            result = cli("run", name, *options[name])
            assert result.returncode == 0, result.stderr
            assert "rehearsal" in result.stdout.lower()
            runs = json.loads(cli("status", name, *options[name], "--json").stdout)["runs"]
            states = {run["state"] for run in runs}
            assert "done" in states and states <= {"done", "pruned"}
    sync_result = cli("sync", "--store", store.uri)
    assert sync_result.returncode == 0 and "behind" not in sync_result.stderr, sync_result.stderr
    client, synced_runs = list_mlflow_runs(get_embedded_uri(store))
    assert {run.data.tags["detsweep.run_id"] for run in synced_runs} == set(store.runs.list_names())
    assert {experiment.name for experiment in client.search_experiments()} >= set(STUDIES)
