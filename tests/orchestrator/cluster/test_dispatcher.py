"""The dispatcher, tested as a plain asyncio object without Ray."""

import asyncio
import subprocess
import sys

import pytest

from orchestrator.cluster.dispatcher import Dispatcher
from orchestrator.scheduling.jobs import JobOutcome

DONE, FAILED = JobOutcome("done"), JobOutcome("failed", "it broke", retry=True)


async def add_group(dispatcher, name):
    """Register the worker group `name`, and return the task that watches it."""
    watch_task = asyncio.ensure_future(dispatcher.monitor_group(name))
    await asyncio.sleep(0)
    return watch_task


async def count_attempts_until_failure(failures):
    """Return the number of attempts until the stage fails, or None if it never does.

    `failures` has each attempt's start step and whether its node is lost.
    """
    dispatcher = Dispatcher(attempts=3, hang_seconds=900)
    stage = asyncio.ensure_future(dispatcher.run_jobs("key", [b"job"]))
    for attempt_count, (from_step, node_lost) in enumerate(failures, 1):
        await add_group(dispatcher, name := f"group{attempt_count}")
        assert await dispatcher.receive_job(name, 0, 1) == b"job"
        if from_step is not None:
            await dispatcher.report_job_start(name, from_step)
        await dispatcher.remove_group(name, "lost", node_lost)
        await asyncio.wait([stage], timeout=0.01)
        if stage.done():
            return attempt_count
    return None


@pytest.mark.parametrize(
    ("failures", "expected_attempts"),
    [
        ([(0, False)] * 20, 3),
        ([(0, False)] + [(40, False)] * 20, 4),
        ([(step, False) for step in range(20)], None),  # preempted, but always with progress
        ([(0, True)] * 20, 12),
        ([(None, False)] * 20, 12),  # groups that died while idle
    ],
)
def test_only_failures_without_progress_count_towards_attempt_limit(failures, expected_attempts):
    assert asyncio.run(count_attempts_until_failure(failures)) == expected_attempts


def test_first_failure_is_reported_after_its_group_is_removed():
    async def run_scenario():
        dispatcher = Dispatcher(attempts=1, hang_seconds=900)
        stage = asyncio.ensure_future(dispatcher.run_jobs("key", [b"job"]))
        watch_task = await add_group(dispatcher, "group")
        await asyncio.gather(*(dispatcher.receive_job("group", rank, 2) for rank in range(2)))
        await dispatcher.report_job_start("group", 0)
        await dispatcher.report_failure("group", FAILED)
        await dispatcher.report_failure("group", JobOutcome("failed", "connection closed by peer"))
        await dispatcher.report_outcome("group", DONE)
        await watch_task
        assert not stage.done()
        await dispatcher.remove_group("group", "lost", node_lost=False)
        assert await dispatcher.receive_job("group", 0, 2) is None
        return await stage

    assert asyncio.run(run_scenario()) == [FAILED]


def test_stage_requested_twice_runs_once():
    async def run_scenario():
        dispatcher = Dispatcher(attempts=1, hang_seconds=900)
        requests = [asyncio.ensure_future(dispatcher.run_jobs("key", [b"job"])) for _ in range(2)]
        await add_group(dispatcher, "group")
        await dispatcher.receive_job("group", 0, 1)
        requests[0].cancel()
        await dispatcher.report_outcome("group", DONE)
        return await requests[1]

    assert asyncio.run(run_scenario()) == [DONE]


def test_dismissal_prefers_starting_groups_and_skips_busy_groups():
    async def run_scenario():
        dispatcher = Dispatcher(attempts=1, hang_seconds=900)
        for name in ("busy", "warm", "starting"):
            await add_group(dispatcher, name)
        waiting = [asyncio.ensure_future(dispatcher.run_jobs("key", [b"job"]))]
        await dispatcher.receive_job("busy", 0, 1)
        waiting.append(asyncio.ensure_future(dispatcher.receive_job("warm", 0, 1)))
        await asyncio.sleep(0)
        dismissed = [await dispatcher.stop_idle_groups(1) for _ in range(3)]
        return dismissed, await dispatcher.remove_group("starting", "", node_lost=False)

    dismissed, removal = asyncio.run(run_scenario())
    assert dismissed == [["starting"], ["warm"], []]
    assert not removal.failed_to_start


def test_auxiliary_actors_import_no_torch_or_ray_train():
    modules = ", ".join(
        f"orchestrator.cluster.{n}" for n in ("dispatcher", "node_probe", "network")
    )
    program = f"import sys, {modules}; assert not {{'torch', 'ray.train'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
