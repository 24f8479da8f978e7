"""Sequential seed allocation, and studies with folds and several datasets."""

import json

import numpy as np
import pytest
from safetensors.numpy import save

from detectors.base.errors import InputError
from detectors.data.dataset import open_dataset
from detectors.data.synthetic import write_synthetic_dataset
from orchestrator.planning.planner import make_plan
from orchestrator.scheduling.jobs import JobOutcome
from orchestrator.scheduling.scheduler import Scheduler
from orchestrator.study.loader import load_study
from tests.fake_stores import create_store, load_table, write_score
from tests.studies import run_locally, write_study


def load_stored_table(plan, store):
    """Assert that the stored manifest has the rows of `plan`, and return its table."""
    (manifest,) = store.list_manifests().values()
    assert manifest.rows == plan.load_manifest(store).rows
    return load_table(manifest, store)


GAINS = {"baseline": 0, "rate=0.02": 0.2, "rate=0.03": 0}


def write_sequential_study(directory):
    """Write a study that adds seeds, from 3 up to 20, until its comparisons are conclusive."""
    factors, seeds = {"rate": {"train.lr": [0.01, 0.02, 0.03]}}, {"first": 3, "most": 20}
    return write_study(directory, factors=factors, seeds=seeds, table={"margin": 1.5})


def simulate_study(file, store, order_tasks=list, max_jobs=1000, failing_runs=()):
    """Run the real scheduler for up to `max_jobs`, with simulated scores instead of training."""
    plan = make_plan(load_study(file), "fp32")
    scheduler = Scheduler(plan, store)
    store.write_manifest(plan.load_manifest(store), plan.key)
    while scheduler.remaining_job_count and max_jobs > 0:
        for task in order_tasks([*iter(scheduler.start_next_task, None)])[:max_jobs]:
            run, max_jobs = task.stages[0][0].run, max_jobs - 1
            if has_failed := (run.row.name, run.config.seed) in failing_runs:
                store.get_run_directory(run.id).write_state("failed")
            else:
                rng = np.random.default_rng([run.config.seed, [*GAINS].index(run.row.name)])
                write_score(store, run.ref, rng.normal(0.5 + GAINS[run.row.name], 0.01))
                store.get_run_directory(run.id).weights.write_bytes(save({"weight": np.zeros(1)}))
            scheduler.complete_stage(task, 0, [JobOutcome("failed" if has_failed else "done")])
    store.locks.close()
    return plan


def test_only_inconclusive_rows_get_seeds_in_any_completion_order(tmp_path, cli):
    file, store = write_sequential_study(tmp_path), create_store(tmp_path)
    summary = json.loads(cli("plan", file, "--store", store.uri, "--json").stdout)
    assert (summary["steps_to_run"], summary["at_most"]["steps_to_run"]) == (
        3 * 3 * 12,
        3 * 20 * 12,
    )
    table = load_stored_table(simulate_study(file, store), store)
    baseline_count, large_effect_count, no_effect_count = (len(row.ref.seeds) for row in table.rows)
    assert large_effect_count == 3 < no_effect_count == baseline_count < 20
    assert [item.test_result.verdict for item in table.comparisons] == ["clear", "negligible"]
    assert len(store.runs.list_names()) == baseline_count + large_effect_count + no_effect_count
    assert "at_most" not in json.loads(cli("plan", file, "--store", store.uri, "--json").stdout)

    interrupted_store = create_store(tmp_path / "troubled")
    simulate_study(file, interrupted_store, max_jobs=10)
    simulate_study(file, interrupted_store, failing_runs=[("rate=0.03", 4)])
    assert len(interrupted_store.runs.list_names()) == 5 + 3 + 5
    plan = simulate_study(file, interrupted_store, order_tasks=lambda tasks: tasks[::-1])
    assert load_stored_table(plan, interrupted_store).manifest.rows == table.manifest.rows


@pytest.mark.slow
def test_seed_rule_adds_seeds_on_ray(cli, tmp_path):
    factors = {"rate": {"train.lr": [0.01, 0.02]}}
    file = write_study(
        tmp_path, set={"train.steps": 2}, factors=factors, seeds={"first": 2, "most": 3}
    )
    result = cli("run", file, "--json", "--store", tmp_path / "store")
    assert result.returncode == 0, result.stderr
    assert [run["seed"] for run in json.loads(result.stdout)["runs"]] == [0, 1, 2] * 2


def test_folds_score_each_image_once_on_each_dataset(tmp_path, cli):
    write_synthetic_dataset(tmp_path / "others", {"train": 13, "val": 4})
    file = write_study(
        tmp_path,
        set={"train.steps": 2, "data.eval": None, "data.folds": 3},
        datasets={"first": {}, "second": {"data.path": "others", "data.train": None}},
        factors={"rate": {"train.lr": [1e-2, 2e-2]}},
    )
    plan, store = run_locally(file, tmp_path / "store")
    for runs, image_count in zip(plan.rows[::2], (24, 17), strict=True):
        datasets = [open_dataset(run.config.data) for run in runs]
        scored_files = [name for dataset in datasets for name in dataset.eval.files.tolist()]
        assert len(scored_files) == len(set(scored_files)) == image_count
        assert all(
            len({*dataset.train.files, *dataset.eval.files})
            == len(dataset.train) + len(dataset.eval)
            == image_count
            for dataset in datasets
        )
    table = load_stored_table(plan, store)
    row, metric_key = table.rows[0], table.compared_metrics[0]
    fold_scores = [result.metrics[metric_key.name] for result in row.finished_results.values()]
    assert (row.scores[metric_key].n, len(fold_scores)) == (1, 3)
    assert row.scores[metric_key].mean == pytest.approx(np.mean(fold_scores))
    assert table.overall_differences["rate=0.02"].test_result.verdict == "one_seed"
    output_directory = tmp_path / "found"
    assert cli("detections", file, "--store", store.uri, "--out", output_directory).returncode == 0
    assert (
        len([*output_directory.glob("truth-*.json")]),
        len([*output_directory.glob("*/fold*/seed0.json")]),
    ) == (6, 12)
    store.get_evaluation_directory(row.ref.runs[1]).result.file.remove()
    assert metric_key not in load_stored_table(plan, store).rows[0].scores


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"set": {"data.folds": 3}}, "replace data.eval"),
        ({"set": {"data.folds": 20, "data.eval": None}}, "has 24 in all"),
        ({"seeds": {"first": 5, "most": 4}}, "at least seeds.first"),
        ({"seeds": {"frist": 5}}, "did you mean 'seeds.first'"),
        ({"factors": {"f": {"train.lr": [1, 1]}}}, "given twice"),
        ({"factors": {"f": {"train.lr": [1, 2], "train.batch": [2]}}}, "equally long"),
    ],
)
def test_invalid_folds_seeds_and_factors_are_rejected(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        make_plan(load_study(write_study(tmp_path, **keys)), "fp32")


def test_seed_rule_override_replaces_seed_list(tmp_path):
    file = write_study(
        tmp_path,
        seeds=[7],
        factors={"n": {"train.steps": [4, 8]}, "h": {"model.head": ["plain", "multi_path"]}},
    )
    study = load_study(file, ["seeds={first: 2, most: 4}"])
    assert study.spec.all_seeds == (0, 1, 2, 3)
    assert make_plan(study, "fp32").manifest.outline.conditions == ("n",)
