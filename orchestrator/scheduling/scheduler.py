"""The scheduler: it locks runs, delays those that can reuse a checkpoint, and isolates latency
jobs.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial

from detectors.engine.run_ids import CheckpointChain
from orchestrator.planning.pending_runs import list_checkpoint_steps
from orchestrator.planning.plan import Plan
from orchestrator.planning.prefix_sharing import count_shared_steps
from orchestrator.planning.preflight import Preflight
from orchestrator.planning.search_plan import SearchPlan
from orchestrator.planning.sequential_plan import SequentialPlan
from orchestrator.scheduling.designs import DesignJobSource
from orchestrator.scheduling.jobs import Job, JobOutcome, JobSource, Task, WorkItem
from orchestrator.scheduling.run_registration import register_run
from orchestrator.scheduling.searches import SearchJobSource
from orchestrator.scheduling.sequential_seeds import SeedRoundJobSource
from orchestrator.store import Store
from orchestrator.store.retention import RetentionManager

_POLL_INTERVAL_SECONDS = 0.5

CheckpointLookup = Callable[[str], dict[str, list[int]]]  # base id -> segment -> checkpointed steps


class Scheduler:
    """Turns `plan` into tasks. The constructor runs the preflight checks, and writes nothing."""

    def __init__(self, plan: Plan, store: Store, preflight: Preflight | None = None) -> None:
        preflight = preflight or Preflight(plan.resolver)
        if isinstance(plan, SearchPlan):
            self._source: JobSource = SearchJobSource(plan, preflight, store)
        elif isinstance(plan, SequentialPlan):
            preflight.check_runs(plan.runs)
            self._source = SeedRoundJobSource(plan, preflight, store, frozenset())
        else:
            self._source = DesignJobSource(plan.runs, plan.sample_runs, preflight, store)
        self.restore_derived_data = self._source.restore_derived_data
        self._store, self._retention = (
            store,
            RetentionManager(store, plan.key, plan.study.spec.keep_gb),
        )
        self._pinned_work: set[WorkItem] = set()
        self._locked_work: list[WorkItem] = []
        self._running_tasks: dict[Task, WorkItem] = {}
        self._next_poll_time = 0.0

    @property
    def remaining_job_count(self) -> int:
        """The maximum number of jobs that could still run concurrently, including running ones.

        The study ends when it is 0.
        """
        while not self._source.remaining_job_count and (
            next_source := self._source.create_next_source()
        ):
            self._source, self._next_poll_time = next_source, 0.0
        return self._source.remaining_job_count

    def start_next_task(self) -> Task | None:
        """Lock and return the next task, or return None if none is ready yet."""
        if time.monotonic() < self._next_poll_time or not self.remaining_job_count:
            return None
        lookup_checkpoints = self._create_checkpoint_lookup()
        jobs_ahead = _group_jobs_by_base_id(self._running_tasks.values())
        for work in self._list_latency_work() or self._source.iterate_candidates(
            len(self._running_tasks)
        ):
            if work in self._running_tasks.values():
                continue
            if work not in self._pinned_work:
                self._pinned_work = set(self._source.pending_work)
                self._retention.pin_checkpoints(self._list_pending_chains())
            # Locked work waits only for this process's running jobs, so commands cannot deadlock.
            if work not in self._locked_work and (
                _should_wait(work, jobs_ahead, lookup_checkpoints) or not self._try_lock_work(work)
            ):
                _group_jobs_by_base_id([work], jobs_ahead)
            elif self._update_work(work, []) and self._can_start(work, lookup_checkpoints):
                task = Task(work.runs[0].id, work.stages)
                self._start_task(task, work)
                return task
            elif self._list_latency_work():
                break
        self._next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        return None

    def complete_stage(self, task: Task, stage_index: int, outcomes: list[JobOutcome]) -> bool:
        """Record the `outcomes` of stage `stage_index` of `task`.

        Return whether to run its next stage.
        """
        work, self._next_poll_time = self._running_tasks.pop(task), 0.0
        for job, outcome in zip(task.stages[stage_index], outcomes, strict=True):
            has_ended = outcome.state != "done" or job.target_step == job.run.steps
            if has_ended and not job.time_only:
                self._store.get_run_directory(job.run.id).write_state(
                    outcome.state, reason=outcome.reason
                )
        # Other work may have completed some planned jobs. The rest then becomes a new task.
        if (
            self._update_work(work, outcomes)
            and work.stages[:1] == task.stages[stage_index + 1 : stage_index + 2]
            and self._can_start(work, self._create_checkpoint_lookup())
        ):
            self._start_task(task, work)
        return task in self._running_tasks

    def _try_lock_work(self, work: WorkItem) -> bool:
        if is_acquired := self._store.locks.try_acquire_all([run.id for run in work.runs]):
            self._locked_work.append(work)
        return is_acquired

    def _update_work(self, work: WorkItem, outcomes: list[JobOutcome]) -> bool:
        """Apply `outcomes` to `work`, and release its locks if it is complete.

        Return True if stages remain.
        """
        work.update_stages(outcomes)
        if not work.stages:
            self._locked_work.remove(work)
            self._source.pending_work.remove(work)
            for run in work.runs:
                self._store.locks.release(run.id)
            self._retention.delete_excess_files(
                self._list_pending_chains(), self._source.list_evictable_runs
            )
        return bool(work.stages)

    def _can_start(self, work: WorkItem, lookup_checkpoints: CheckpointLookup) -> bool:
        """Return whether `work` can start. All other work pauses while latency is measured."""
        if latency_work := self._list_latency_work():
            return work in latency_work and not self._running_tasks
        return not _should_wait(
            work, _group_jobs_by_base_id(self._running_tasks.values()), lookup_checkpoints
        )

    def _start_task(self, task: Task, work: WorkItem) -> None:
        self._running_tasks[task] = work
        for job in work.stages[0]:
            if not job.time_only:
                register_run(job, self._store, work.trial)

    def _list_latency_work(self) -> list[WorkItem]:
        return [work for work in self._locked_work if work.stages[0][0].time_only]

    def _list_pending_chains(self) -> list[CheckpointChain]:
        chains = (run.checkpoint_chain for work in self._source.pending_work for run in work.runs)
        return [chain for chain in chains if chain]

    def _create_checkpoint_lookup(self) -> CheckpointLookup:
        return cache(partial(list_checkpoint_steps, self._store))


def _list_checkpointing_jobs(work: WorkItem) -> list[tuple[Job, CheckpointChain]]:
    """Return the next jobs of `work` that may read or write checkpoints, each with its chain."""
    jobs = (job for stage in work.stages[:1] for job in stage if not job.time_only)
    return [(job, chain) for job in jobs if (chain := job.run.checkpoint_chain)]


def _group_jobs_by_base_id(
    work_items: Iterable[WorkItem], jobs: dict | None = None
) -> dict[str, list[Job]]:
    """Add the next jobs of `work_items` to `jobs`. Only jobs with one base id can share steps."""
    jobs = defaultdict(list) if jobs is None else jobs
    for job, chain in (pair for work in work_items for pair in _list_checkpointing_jobs(work)):
        jobs[chain.base_id].append(job)
    return jobs


def _should_wait(
    work: WorkItem, jobs_ahead: dict[str, list[Job]], lookup_checkpoints: CheckpointLookup
) -> bool:
    """Return whether any of `jobs_ahead` will write a checkpoint that `work` can start from."""
    jobs = _list_checkpointing_jobs(work)
    pairs = ((job, other) for job, chain in jobs for other in jobs_ahead[chain.base_id])
    return any(_should_wait_for_job(job, other, lookup_checkpoints) for job, other in pairs)


def _should_wait_for_job(job: Job, other: Job, lookup_checkpoints: CheckpointLookup) -> bool:
    """Return whether `other` has yet to write a checkpoint that `job` could start from."""
    chain, other_chain = job.run.checkpoint_chain, other.run.checkpoint_chain
    assert chain and other_chain
    shared_steps = min(count_shared_steps(chain, other_chain), job.target_step, other.target_step)
    future_steps = {
        *other.branches,
        *(segment.end for segment in other_chain.segments),
        other.target_step,
    }
    if not (best_step := max((step for step in future_steps if step <= shared_steps), default=0)):
        return False
    # At its target step, `other` also writes the score that `job` needs.
    if (
        best_step == job.target_step == other.target_step
        and job.run.evaluation == other.run.evaluation
    ):
        return True
    steps = lookup_checkpoints(other_chain.base_id)
    segments = (*chain.segments, *other_chain.segments)
    return not any(best_step <= step <= end for name, _, end in segments for step in steps[name])
