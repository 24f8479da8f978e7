"""The progress display of `run`."""

from types import SimpleNamespace

from orchestrator.execution.progress import LiveProgress
from orchestrator.planning.planner import make_plan
from orchestrator.planning.preflight import Preflight
from orchestrator.scheduling.scheduler import Scheduler
from orchestrator.store import Store
from orchestrator.study.loader import load_study
from tests.studies import write_study


def test_remaining_time_counts_shared_steps_once_and_weights_by_cost(tmp_path, monkeypatch, capsys):
    factors = {
        "batch": {"4": {}, "12": {"train.batch": 12}},
        "steps": {"100": {"train.steps": 100}, "60": {"train.steps": 60}},
    }
    plan = make_plan(load_study(write_study(tmp_path, factors=factors)), "fp32")
    store, preflight = Store(tmp_path / "store"), Preflight(plan.resolver)
    Scheduler(plan, store, preflight)
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("orchestrator.execution.progress.time", clock)

    small_batch_run = plan.runs[0]
    store.locks.try_acquire(small_batch_run.id)
    with LiveProgress(store) as progress:
        for second, step in ((0, 10), (40, 50)):
            clock.monotonic = lambda second=second: second
            store.get_run_directory(small_batch_run.id).write_state("running", step)
            progress(plan.manifest, preflight.macs_per_step)
    store.locks.close()
    # At one step per second for batch 4: 50 such steps remain, plus 100 that cost three times as
    # much.
    assert "0 of 4 runs ended, about 0:05:50 left" in capsys.readouterr().err
