"""Scheduler behaviour that is common to all job sources."""

from orchestrator.planning.pending_runs import compute_network_digest
from orchestrator.planning.planner import make_plan
from orchestrator.study.loader import load_study
from tests.orchestrator.search_helpers import open_scheduler, run_on_devices, run_stage
from tests.studies import count_trained_steps, write_study

MILESTONE_LEVELS = {str(at): {"train.schedule": {"type": "step", "at": [at]}} for at in (10, 4)}


def test_branch_waits_for_checkpoint_from_another_command(tmp_path):
    file = write_study(tmp_path, factors={"drop": MILESTONE_LEVELS})
    with (
        open_scheduler(file) as (_, first_scheduler, store),
        open_scheduler(file) as (_, second_scheduler, second_store),
    ):
        base_task = first_scheduler.start_next_task()
        assert (
            second_scheduler.start_next_task() is None and second_scheduler.remaining_job_count == 2
        )
        assert (
            second_store.locks.list_locked_names() >= {base_task.name}
            and len(store.runs.list_names()) == 1
        )
        first_scheduler.complete_stage(base_task, 0, run_stage(base_task.stages[0], store))
        assert len(run_on_devices(second_scheduler, second_store, 2)) == 1
        assert run_on_devices(first_scheduler, store, 2) == []
    assert count_trained_steps(store.uri) == 12 + 8


def test_latency_jobs_run_last_and_exclusively(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.runners.latency.is_device_busy", lambda device: False)
    monkeypatch.setattr("detectors.inference.latency._TARGET_SECONDS", 0)
    levels = {str(learning_rate): {"train.lr": learning_rate} for learning_rate in (0.01, 0.02)}
    file = write_study(tmp_path, factors={"lr": levels}, seeds=[0, 1], table={"metrics": ["fps"]})
    with open_scheduler(file) as (plan, scheduler, store):
        snapshots = [
            [job.time_only for job in jobs] for jobs in run_on_devices(scheduler, store, 3)
        ]
    assert snapshots == [[False] * 3, [False] * 3, [False] * 2, [False], [True], [True]]
    first, second = (
        store.get_evaluation_directory(run.ref).get_latency_file().read()
        for run in plan.sample_runs
    )
    assert first == second  # the learning rate does not change the network
    assert 0 < first.spread_ms[0] < first.total_ms < first.spread_ms[1]
    wider_run = make_plan(load_study(file, ["model.backbone.width=6"]), "fp32").sample_runs[0]
    assert compute_network_digest(wider_run) != first.network
