"""Scheduling of hyperparameter searches: sharing, pruning, resuming and retraining."""

import json
import re
import statistics
from collections import Counter

import pytest
from optuna.trial import TrialState

import detsweep
from detectors.base.errors import InputError
from orchestrator.report.importance import compute_importances
from orchestrator.scheduling.jobs import JobOutcome
from orchestrator.scheduling.optuna_study import OptunaStudy
from orchestrator.store.manifest import TrialRef
from orchestrator.store.status import list_incomplete_runs
from orchestrator.tables.output_files import render_table
from tests.fake_stores import load_table
from tests.orchestrator.search_helpers import (
    LEARNING_RATE_SPACE,
    load_optuna_study,
    open_scheduler,
    run_on_devices,
    run_search,
    run_stage,
    write_search,
)
from tests.studies import count_trained_steps

MILESTONE_SPACE = {
    "train.schedule.at.0": {"low": 4, "high": 10, "step": 2},
    "train.schedule.at.1": {"choices": [2, 4], "plus": "train.schedule.at.0"},
}
STEP_SCHEDULE = {"train.steps": 16, "train.schedule": {"type": "step"}}


def summarize_trials(manifest):
    """Return the parameters, state, scores and objective values of each trial."""
    return [(trial.params, trial.state, trial.scores, trial.values) for trial in manifest.trials]


def count_distinct_steps(manifest):
    """Count the steps of all trials, identifying each by its index and the milestones before it."""
    steps = set()
    for trial in manifest.trials:
        first_milestone = trial.params["train.schedule.at.0"]
        milestones = (first_milestone, first_milestone + trial.params["train.schedule.at.1"])
        final_step = max(trial.scores) if trial.state == "pruned" else 16
        steps |= {
            (step, *(milestone for milestone in milestones if milestone <= step))
            for step in range(final_step)
        }
    return len(steps)


@pytest.mark.parametrize(("device_count", "pruner"), [(1, "none"), (3, "none"), (3, "asha")])
def test_trials_train_each_shared_step_once(tmp_path, device_count, pruner):
    file = write_search(
        tmp_path, MILESTONE_SPACE, STEP_SCHEDULE, trials=10, sampler="random", pruner=pruner
    )
    with open_scheduler(file) as (plan, scheduler, store):
        snapshots = run_on_devices(scheduler, store, device_count)
    manifest = plan.load_manifest(store)
    assert len(manifest.trials) == 10
    assert count_trained_steps(store.uri) == count_distinct_steps(manifest)
    assert sum(trial.steps_spent for trial in manifest.trials) == count_distinct_steps(manifest)
    assert (max(map(len, snapshots)) > 1) == (device_count > 1)


def test_trial_states_match_in_store_optuna_and_status(tmp_path, cli):
    space = {"train.lr": [1e-5, 1e-2, 1e12], "train.schedule": ["constant", "wsd"]}
    file = write_search(
        tmp_path, space, {"train.steps": 27}, trials=9, pruner="asha", sampler="qmc"
    )
    manifest, store = run_search(file)
    trials, optuna_trials = manifest.trials, load_optuna_study(manifest, store).trials
    assert {trial.state for trial in trials} == {"done", "pruned", "diverged"}
    states = {"done": "COMPLETE", "pruned": "PRUNED", "diverged": "FAIL"}
    for trial, optuna_trial in zip(trials, optuna_trials, strict=True):
        assert (optuna_trial.state.name, optuna_trial.user_attrs["state"]) == (
            states[trial.state],
            trial.state,
        )
        assert (trial.values is not None) == (trial.state == "done")
        assert (trial.state == "diverged") == (trial.params["train.lr"] == 1e12)
        status = store.get_status(trial.runs[0])
        assert status.state == trial.state
        if trial.state == "diverged":
            assert status.step <= 5
        if trial.state == "pruned":
            assert status.step in (3, 9)
            curve = store.get_run_directory(trial.runs[0].id).metric_history.read().curve
            assert curve["step"] == list(range(2, status.step + 1, 2))
    assert list_incomplete_runs(manifest, store) == []
    assert store.locks.list_locked_names() == set()
    status_runs = json.loads(cli("status", file, "--json", "--store", store.uri).stdout)["runs"]
    assert [(run["trial"], run["state"]) for run in status_runs] == [
        (trial.number, trial.state) for trial in trials
    ]


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["random", "qmc", {"type": "tpe", "startup": 2}])
def test_killed_and_extended_search_equals_uninterrupted_search(tmp_path, sampler):
    pruner = {"type": "median", "every": 3, "startup": 1}
    file = write_search(tmp_path, trials=5, sampler=sampler, pruner=pruner)
    uninterrupted, reference_store = run_search(file, store="unbroken")
    assert len({trial.params["train.lr"] for trial in uninterrupted.trials}) == 5

    run_search(file, "search.trials=1")
    with open_scheduler(file, "search.trials=3") as (_, scheduler, store):
        run_stage(
            scheduler.start_next_task().stages[0], store
        )  # the scheduler never gets the outcome
    assert len(run_search(file, "search.trials=3")[0].trials) == 3
    (store.local_directory / "optuna.db").unlink()  # as on another machine
    resumed, _ = run_search(file)
    assert summarize_trials(resumed) == summarize_trials(uninterrupted)
    assert count_trained_steps(store.uri) == count_trained_steps(reference_store.uri)
    assert sum(trial.steps_spent for trial in resumed.trials) == count_trained_steps(store.uri)
    optuna_trials = load_optuna_study(resumed, store).trials
    assert [trial.params for trial in optuna_trials] == [trial.params for trial in resumed.trials]
    assert all(trial.state.is_finished() for trial in optuna_trials)


def test_second_command_waits_for_search_of_first_command(tmp_path):
    file = write_search(tmp_path, trials=2)
    with (
        open_scheduler(file) as (_, first_scheduler, store),
        open_scheduler(file, "search.trials=3") as (plan, second_scheduler, second_store),
    ):
        task = first_scheduler.start_next_task()
        assert second_scheduler.start_next_task() is None and second_scheduler.remaining_job_count
        first_scheduler.complete_stage(task, 0, run_stage(task.stages[0], store))
        run_on_devices(first_scheduler, store, 1)
        assert len(run_on_devices(second_scheduler, second_store, 1)) == 1
    assert [trial.state for trial in plan.load_manifest(store).trials] == ["done"] * 3
    assert count_trained_steps(store.uri) == 18


def test_failed_trial_is_reported_and_retried_by_next_command(tmp_path):
    file = write_search(tmp_path, trials=2)
    with open_scheduler(file) as (plan, scheduler, store):
        scheduler.complete_stage(
            scheduler.start_next_task(), 0, [JobOutcome("failed", "out of memory")]
        )
        run_on_devices(scheduler, store, 1)
    assert list_incomplete_runs(plan.load_manifest(store), store) == [
        "baseline, trial 0: failed: out of memory"
    ]
    manifest, _ = run_search(file)
    assert [trial.state for trial in load_optuna_study(manifest, store).trials] == [
        TrialState.COMPLETE
    ] * 2


def test_each_row_is_searched_over_seeds_and_best_trial_is_retrained(tmp_path):
    keys = {"seeds": [0, 1], "factors": {"batch": {"4": {}, "2": {"train.batch": 2}}}}
    file = write_search(tmp_path, keys=keys, trials=2, first="base", length=0.5, retrain=2)
    manifest, store = run_search(file)
    assert [row.name for row in manifest.rows] == ["baseline (tuned)", "batch=2 (tuned)"]
    for row, search in zip(manifest.rows, manifest.search.rows, strict=True):
        assert search.trials[0].params == {"train.lr": 0.01}
        for trial in search.trials:
            results = [store.get_status(run).result for run in trial.runs]
            assert trial.values == (statistics.fmean(r.metrics["AP50"] for r in results),)
            assert [r.data.split for r in results] == ["holdout"] * 2
            assert trial.steps_spent == 2 * 3
        best = max(search.trials, key=lambda trial: trial.values)
        assert [(run.seed, run.steps) for run in row.runs] == [(2, 6), (3, 6)]
        for run in row.runs:
            config = store.get_run_directory(run.id).config.read_json()
            assert config["train"]["lr"] == best.params["train.lr"]
            assert store.get_status(run).result.data.split == "test"
    with open_scheduler(file) as (_, scheduler, _):
        assert scheduler.remaining_job_count == 0


def test_two_objectives_give_optuna_pareto_front(tmp_path):
    space = LEARNING_RATE_SPACE | {"model.backbone.width": [2, 4, 6]}
    retrain = {"seeds": 1, "base": True}
    file = write_search(
        tmp_path, space, trials=6, objective=["AP50", "parameters"], retrain=retrain
    )
    manifest, store = run_search(file)
    search = manifest.search.rows[0]
    assert set(search.best) == {
        trial.number for trial in load_optuna_study(manifest, store).best_trials
    }
    assert [objective.direction for objective in manifest.search.objectives] == [
        "maximize",
        "minimize",
    ]
    assert compute_importances(search.trials, manifest.search.objectives[0]).keys() == space.keys()
    names = ["baseline", *(f"baseline (trial {number})" for number in search.best)]
    assert [row.name for row in manifest.rows] == names


def test_trial_latency_is_measured_with_no_concurrent_jobs(tmp_path, monkeypatch):
    # Other programs may load this machine.
    monkeypatch.setattr("orchestrator.runners.latency.is_device_busy", lambda device: False)
    with open_scheduler(write_search(tmp_path, objective=["AP50", "latency_ms"])) as (
        plan,
        scheduler,
        store,
    ):
        snapshots = run_on_devices(scheduler, store, 2)
    assert [len(jobs) for jobs in snapshots if any(job.time_only for job in jobs)] == [1, 1, 1]
    assert max(map(len, snapshots)) == 2
    assert all(trial.values[1] > 0 for trial in plan.load_manifest(store).trials)


def test_device_hour_budget_ends_search_even_if_never_exhausted(tmp_path):
    manifest, _ = run_search(write_search(tmp_path, trials=None, device_hours=1e-9))
    assert len(manifest.trials) == 1
    manifest, _ = run_search(
        write_search(tmp_path, {"train.lr": [0.01]}, trials=None, device_hours=9)
    )
    assert Counter(trial.steps_spent for trial in manifest.trials) == {6: 1, 0: 50}


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_tpe_avoids_diverged_region_but_not_failed_region(tmp_path):
    def count_high_learning_rates(plan, state):
        study, learning_rates = OptunaStudy(plan.row_plans[0], plan.search, None, []), []
        for number in range(60):
            params = study.suggest_params(number)
            learning_rates.append(learning_rate := params["train.lr"])
            outcome = (
                {"state": state}
                if learning_rate > 0.4
                else {"state": "done", "values": (learning_rate,)}
            )
            study.report_trial(TrialRef(number=number, row="baseline", params=params, **outcome))
        return sum(learning_rate > 0.5 for learning_rate in learning_rates[30:])

    with open_scheduler(write_search(tmp_path, {"train.lr": {"low": 0.1, "high": 1}})) as (
        plan,
        *_,
    ):
        assert 2 * count_high_learning_rates(plan, "diverged") < count_high_learning_rates(
            plan, "failed"
        )


def test_search_rejects_latencies_from_different_devices(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.runners.latency.is_device_busy", lambda device: False)
    file = write_search(tmp_path, objective=["AP50", "latency_ms"], trials=1)
    original_device = run_search(file)[0].search.rows[0].timed_on
    for module in ("orchestrator.runners.latency", "detectors.inference.latency"):
        monkeypatch.setattr(f"{module}.get_device_name", lambda device: "another")
    with pytest.raises(
        InputError, match=f"timed on {re.escape(original_device)}, but a worker here has anot"
    ):
        run_search(file, "search.trials=2")
    manifest, store = run_search(file, "search.trials=2", "name=anew")
    (row,) = manifest.search.rows
    for trial in row.trials:
        timing = store.get_evaluation_directory(trial.runs[0]).read_latency(row.timed_on)
        assert (timing.device, timing.total_ms) == ("another", trial.values[1])
    assert count_trained_steps(store.uri) == 12


def test_search_is_incomplete_if_every_trial_diverges(tmp_path):
    manifest, store = run_search(write_search(tmp_path, {"train.lr": [1e29, 1e30]}, trials=2))
    assert list_incomplete_runs(manifest, store) == ["baseline: no trial gave a result"]


def test_reference_accepts_row_name_without_tuned_suffix(tmp_path):
    keys = {"factors": {"batch": {"4": {}, "2": {"train.batch": 2}}}}
    keys["table"] = {"reference": "batch=2"}
    manifest, _ = run_search(write_search(tmp_path, keys=keys, trials=1, retrain=1))
    assert manifest.table.reference == manifest.rows[1].name == "batch=2 (tuned)"


def test_reference_must_be_base_row_or_tuned_row(tmp_path, cli):
    file = write_search(tmp_path, trials=1, retrain={"seeds": 1, "base": True})
    manifest, store = run_search(file)
    assert [row.name for row in manifest.rows] == ["baseline", "baseline (tuned)"]

    def run_table_command(reference):
        return cli(
            "table", file, "--store", store.uri, "--json", f"--set=table.reference={reference}"
        )

    for reference in ("baseline", "baseline (tuned)"):
        rows = json.loads(run_table_command(reference).stdout)["rows"]
        assert [row["difference"]["against"] for row in rows if row["difference"]] == [reference]
    assert run_table_command("bogus").returncode == 2
    runs = detsweep.runs(file, store.uri)
    assert list(runs.split) == ["holdout", "test", "test"] and list(runs.trial.isna()) == [0, 1, 1]


def test_table_shows_gain_before_and_after_tuning_and_boundary_optimum(tmp_path):
    keys = {"factors": {"width": {"model.backbone.width": [4, 2]}}}
    space, retrain = {"train.lr": [0.01, 0.02, 0.03]}, {"seeds": 1, "base": True}
    file = write_search(
        tmp_path, space, {"train.steps": 2}, keys, trials=1, first="base", retrain=retrain
    )
    table = load_table(*run_search(file))
    assert table.references == {
        "baseline (tuned)": "baseline",
        "width=2": "baseline",
        "width=2 (tuned)": "baseline (tuned)",
    }
    text = render_table(table, "terminal")
    assert "settings=as given: Δ" in text and "settings=tuned: Δ" in text
    assert "The best train.lr of 'width=2', 0.01, is at the edge" in text
