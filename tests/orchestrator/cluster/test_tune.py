"""When the Tune integration requests tasks, and how many worker groups it keeps."""

from types import SimpleNamespace

import pytest

from orchestrator.cluster import tune as trials
from orchestrator.cluster.daemon_threads import CompletionFuture
from orchestrator.scheduling.jobs import Task

JOB = SimpleNamespace(parameters={"row": "a"})


@pytest.fixture(autouse=True)
def stubbed_dispatcher(monkeypatch):
    """Disable the assignment of stages to the dispatcher."""
    monkeypatch.setattr(trials._TaskSearcher, "_assign_stage", lambda *arguments: None)


def make_task_source(ready_tasks, capacity):
    """Return a task source for `ready_tasks`, its fake worker groups, and their resize requests."""
    scheduler = SimpleNamespace(
        remaining_job_count=5, start_next_task=lambda: ready_tasks.pop() if ready_tasks else None
    )
    resize_requests = []
    groups = SimpleNamespace(capacity=capacity, resize_pool=resize_requests.append)
    return trials._TaskSearcher(scheduler, groups, CompletionFuture()), groups, resize_requests


def test_no_run_is_locked_without_free_worker_group():
    ready_tasks = [Task(name, [[JOB]]) for name in "abc"]
    tasks, groups, resize_requests = make_task_source(ready_tasks, capacity=0)
    assert tasks.suggest("0") is None and len(ready_tasks) == 3
    groups.capacity = 2
    assert [tasks.suggest(trial) is not None for trial in "123"] == [True, True, False]
    assert set(resize_requests) == {5}


def test_idle_groups_are_released_while_another_command_locks_runs(monkeypatch):
    monkeypatch.setattr(trials, "_IDLE_GROUP_TIMEOUT_SECONDS", 0)
    tasks, groups, resize_requests = make_task_source(ready_tasks := [], capacity=2)
    tasks.suggest("0"), tasks.suggest("0")
    assert resize_requests == [5, 0]
    groups.capacity = 0
    ready_tasks.append(Task("freed", [[JOB]]))
    assert tasks.suggest("0") is not None
    tasks.suggest("1")
    assert resize_requests[-1] == 5
