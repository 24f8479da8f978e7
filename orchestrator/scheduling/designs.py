"""The job sources of a design: train every run to its end, then measure each network's latency."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from detectors.engine.checkpoints import CheckpointStore
from orchestrator.planning.pending_runs import (
    find_untimed_runs,
    plan_run_resumption,
    select_unfinished_runs,
)
from orchestrator.planning.preflight import Preflight
from orchestrator.planning.run_spec import RunSpec
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.scheduling.jobs import Job, JobOutcome, JobSource, WorkItem
from orchestrator.store import Store

_log = logging.getLogger(__name__)


class _SingleJobWorkItem(WorkItem):
    def __init__(self, job: Job, store: Store) -> None:
        self.runs, self.stages, self._job, self._store = [job.run], [[job]], job, store

    def update_stages(self, outcomes: list[JobOutcome]) -> None:
        run, store, is_timing = self._job.run, self._store, self._job.time_only
        # Another command may have finished the run in the meantime.
        if outcomes or (not is_timing and run.is_finished(store.get_status(run.ref).state, store)):
            self.stages = []
        if is_timing and outcomes and outcomes[0].state != "done":
            _log.warning(f"run {run.id} was not timed: {outcomes[0].reason}")


class DesignJobSource(JobSource):
    """One job for each unfinished run. `latency_runs` are timed next if the table shows speed."""

    def __init__(
        self,
        runs: Sequence[RunSpec],
        latency_runs: Sequence[TrainingSpec],
        preflight: Preflight,
        store: Store,
    ) -> None:
        self._latency_runs = latency_runs if preflight.study.spec.table.shows_speed else ()
        self._preflight, self._store = preflight, store
        pending = select_unfinished_runs([run for run in runs if run.needs_worker], store)
        resume_plans = plan_run_resumption(pending, store)
        self.pending_work, self._resume_points = [], []
        for run in pending:
            job = self._build_job(run)
            if chain := run.checkpoint_chain:
                resume_plan = resume_plans[run.id]
                job = replace(job, branches=frozenset(resume_plan.branch_steps))
                if resume_plan.start and not resume_plan.parent_id:
                    self._resume_points.append((chain, resume_plan.start))
            self.pending_work.append(_SingleJobWorkItem(job, store))

    def _build_job(self, run: RunSpec) -> Job:
        model_stats = self._preflight.check_runs([run]).get(run.id)
        return Job(self._preflight.study.spec.name, run, model_stats, run.steps)

    def iterate_candidates(self, running_count: int) -> Iterable[WorkItem]:
        """Preserve the checkpoints that runs resume from, and return the pending work items."""
        # A run deletes its rolling checkpoints as it advances, but other runs may start from them.
        while self._resume_points:
            chain, step = self._resume_points.pop()
            CheckpointStore(self._store.checkpoints, chain).pin_checkpoint(step)
        return super().iterate_candidates(running_count)

    def create_next_source(self) -> JobSource:
        """Return the source of the latency measurements that the store lacks."""
        store = self._store
        jobs = (
            replace(self._build_job(run), time_only=True, same_network=same_network_runs)
            for run, same_network_runs in find_untimed_runs(self._latency_runs, store)
        )
        return LatencyJobSource([_SingleJobWorkItem(job, store) for job in jobs])


class LatencyJobSource(JobSource):
    """Latency measurements, which run one at a time."""

    def __init__(self, work_items: list[WorkItem]) -> None:
        self.pending_work = work_items

    @property
    def remaining_job_count(self) -> int:
        return min(len(self.pending_work), 1)
