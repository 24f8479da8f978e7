"""The actor that queues the jobs of Tune's trials and assigns them to idle worker groups."""

import asyncio
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import ray

from orchestrator.cluster.actors import Actor
from orchestrator.scheduling.jobs import JobOutcome

DISPATCHER_ACTOR_NAME = "dispatcher"

# An infrastructure failure counts as 0.25 of an attempt, so a run that crashes nodes still ends.
_NODE_FAILURE_WEIGHT = 0.25
_MIN_START_TIMEOUT_SECONDS = 900


class SerializedJob(NamedTuple):
    """A job, pickled so that the dispatcher imports nothing that it refers to."""

    pickled: bytes
    needs_isolation: bool


class Stage(NamedTuple):
    """The jobs of one stage of a trial."""

    key: str  # unchanged when a new trial replaces one whose actor died
    jobs: list[SerializedJob]
    pickled_outputs: bytes  # the store's URI, and a `MetricSource` for each job


class StageStatus(NamedTuple):
    """Whether all jobs of a stage have ended, and where their metrics are stored."""

    has_ended: bool
    pickled_outputs: bytes  # the store's URI, and a `MetricSource` for each job


class GroupRemoval(NamedTuple):
    """Whether a removed group failed to start, and whether any other group has started."""

    failed_to_start: bool
    has_other_ready_groups: bool


@dataclass
class _Assignment:
    job: SerializedJob
    outcome: asyncio.Future = field(default_factory=asyncio.Future)
    from_step: int | None = None  # set once every rank of the group has received the job
    is_infrastructure_failure: bool = False


@dataclass
class _GroupState:
    job_queues: dict[int, asyncio.Queue] = field(default_factory=lambda: defaultdict(asyncio.Queue))
    worker_count: int = 0  # 0 until the group first requests a job
    assignment: _Assignment | None = None
    last_heartbeat_time: float = field(default_factory=time.monotonic)
    must_stop: bool = False
    failure: JobOutcome | None = None
    is_surplus: bool = False


class Dispatcher:
    """Assigns jobs to worker groups, retries failed jobs, and detects groups that hang."""

    def __init__(self, attempts: int, hang_seconds: float) -> None:
        self._max_attempts, self._hang_seconds = attempts, hang_seconds
        self._stages: dict[str, list[asyncio.Task]] = {}
        self._trial_stages: dict[str, Stage] = {}
        self._pending_assignments: deque[_Assignment] = deque()
        self._groups: dict[str, _GroupState] = {}
        self._idle_groups: list[_GroupState] = []
        self._messages: asyncio.Queue[str | Exception] = asyncio.Queue()

    # Called by trials.

    async def assign_stage(self, trial_id: str, stage: Stage) -> None:
        """Set the `stage` that the trial `trial_id` runs next."""
        self._trial_stages[trial_id] = stage

    async def run_stage(self, trial_id: str, timeout: float) -> StageStatus:
        """Start the trial's stage unless it has started, and wait up to `timeout` for its end."""
        stage = self._trial_stages[trial_id]
        _, pending = await asyncio.wait(self._start_jobs(stage.key, stage.jobs), timeout=timeout)
        return StageStatus(not pending, stage.pickled_outputs)

    async def pop_outcomes(self, trial_id: str) -> list[JobOutcome]:
        """Return the outcomes of the trial's stage, and delete the stage."""
        stage = self._trial_stages.pop(trial_id)
        outcomes = await self.run_jobs(stage.key, stage.jobs)
        await self.delete_stage(stage.key)
        return outcomes

    async def run_jobs(self, key: str, jobs: list[SerializedJob]) -> list[JobOutcome]:
        """Start `jobs` unless the stage `key` has started, and return their outcomes."""
        return [await asyncio.shield(task) for task in self._start_jobs(key, jobs)]

    def _start_jobs(self, key: str, jobs: list[SerializedJob]) -> list[asyncio.Task]:
        """Start `jobs` as the stage `key`, and return their tasks.

        A second call with the same `key` returns the tasks of the first.
        """
        if key not in self._stages:
            self._stages[key] = [
                asyncio.create_task(self._run_job_with_retries(job)) for job in jobs
            ]
        return self._stages[key]

    async def delete_stage(self, key: str) -> None:
        """Delete the tasks of the stage `key`."""
        del self._stages[key]

    async def _run_job_with_retries(self, job: SerializedJob) -> JobOutcome:
        """Run `job`, retrying from its last checkpoint.

        The attempt count resets at each new checkpoint.
        """
        attempts_used, latest_step = 0.0, 0
        while True:
            assignment = _Assignment(job)
            self._pending_assignments.append(assignment)
            self._assign_jobs()
            outcome: JobOutcome = await assignment.outcome
            if not outcome.retry:
                return outcome
            if assignment.from_step and assignment.from_step > latest_step:
                attempts_used, latest_step = 0.0, assignment.from_step
            attempts_used += _NODE_FAILURE_WEIGHT if assignment.is_infrastructure_failure else 1
            if attempts_used >= self._max_attempts:
                return outcome
            await self.post_message(f"retrying a run from its last checkpoint: {outcome.reason}")

    def _assign_jobs(self) -> None:
        while self._pending_assignments and self._idle_groups:
            group, assignment = self._idle_groups.pop(), self._pending_assignments.popleft()
            group.assignment, group.last_heartbeat_time = assignment, time.monotonic()
            for rank in range(group.worker_count):
                group.job_queues[rank].put_nowait(assignment.job)

    # Called by workers. A worker of a stopped group gets no job, and its reports are ignored.

    def _get_active_group(self, group_name: str) -> _GroupState:
        group = self._groups.get(group_name)
        return group if group and not group.must_stop else _GroupState()

    async def receive_job(
        self, group_name: str, rank: int, worker_count: int
    ) -> SerializedJob | None:
        """Wait for the group's next job, or return None if it was stopped.

        The call from rank 0 marks the whole group as idle.
        """
        group = self._get_active_group(group_name)
        if group is not self._groups.get(group_name):
            return None
        if rank == 0:
            group.worker_count = worker_count
            self._idle_groups.append(group)
            self._assign_jobs()
        return await group.job_queues[rank].get()

    async def report_job_start(self, group_name: str, from_step: int) -> None:
        """Record that every rank has received the group's job, which resumes at `from_step`."""
        if assignment := self._get_active_group(group_name).assignment:
            assignment.from_step = from_step

    async def record_heartbeat(self, group_name: str) -> None:
        """Record that the group's job has made progress."""
        self._get_active_group(group_name).last_heartbeat_time = time.monotonic()

    async def report_outcome(
        self, group_name: str, outcome: JobOutcome, is_last_job: bool = False
    ) -> None:
        """Complete the group's job with `outcome`. With `is_last_job`, also stop the group."""
        group = self._get_active_group(group_name)
        if group.assignment:
            group.assignment.outcome.set_result(outcome)
            group.assignment = None
        if is_last_job:
            self._stop_group(group)

    async def report_failure(self, group_name: str, failure: JobOutcome) -> None:
        """Stop the group. Its job gets `failure` only once the group can no longer write."""
        group = self._get_active_group(group_name)
        group.failure = failure
        self._stop_group(group)

    async def post_message(self, message: str | Exception) -> None:
        """Queue a warning for the user, or an exception that would fail every run and ends the
        study.
        """
        self._messages.put_nowait(message)

    # Called by the driver.

    async def receive_message(self) -> str | Exception:
        """Wait for the next message from `post_message`, and return it."""
        return await self._messages.get()

    async def monitor_group(self, group_name: str) -> None:
        """Register a new group, and return when it must be stopped."""
        group = self._groups[group_name] = _GroupState()
        while not group.must_stop:
            await asyncio.sleep(0.2)
            seconds_since_heartbeat = time.monotonic() - group.last_heartbeat_time
            if group.assignment and seconds_since_heartbeat > self._hang_seconds:
                reason = f"no progress for {self._hang_seconds:g} s (resources.hang_seconds)"
                await self.report_failure(group_name, JobOutcome("failed", reason, retry=True))
            elif not group.worker_count and seconds_since_heartbeat > max(
                self._hang_seconds, _MIN_START_TIMEOUT_SECONDS
            ):
                self._stop_group(group)

    async def get_seconds_since_heartbeat(self, group_name: str) -> float:
        """Return the seconds since the group's job or startup last made progress, or 0 if it is
        idle.
        """
        group = self._get_active_group(group_name)
        return (
            time.monotonic() - group.last_heartbeat_time
            if group.assignment or not group.worker_count
            else 0
        )

    async def stop_idle_groups(self, count: int) -> list[str]:
        """Stop up to `count` groups that have no job, starting ones first. Return their names."""
        idle_names = [n for n, c in self._groups.items() if not c.assignment and not c.must_stop]
        stopped_names = sorted(
            idle_names, key=lambda group_name: self._groups[group_name].worker_count
        )[:count]
        for group_name in stopped_names:
            self._groups[group_name].is_surplus = True
            self._stop_group(self._groups[group_name])
        return stopped_names

    async def remove_group(self, group_name: str, reason: str, node_lost: bool) -> GroupRemoval:
        """Remove a stopped group, and fail its job with the reported failure, or with `reason`."""
        group = self._groups.pop(group_name, _GroupState())
        self._stop_group(group)
        for job_queue in group.job_queues.values():
            job_queue.put_nowait(None)
        if assignment := group.assignment:
            assignment.is_infrastructure_failure = node_lost or assignment.from_step is None
            reported_failure = None if node_lost else group.failure
            assignment.outcome.set_result(
                reported_failure or JobOutcome("failed", reason, retry=True)
            )
        has_other_ready_groups = any(other.worker_count for other in self._groups.values())
        return GroupRemoval(
            not (group.worker_count or group.is_surplus or node_lost), has_other_ready_groups
        )

    def _stop_group(self, group: _GroupState) -> None:
        group.must_stop = True
        self._idle_groups = [other for other in self._idle_groups if other is not group]


def get_dispatcher() -> Actor[Dispatcher]:
    """Return a handle to the running dispatcher actor."""
    return Actor(ray.get_actor(DISPATCHER_ACTOR_NAME))
