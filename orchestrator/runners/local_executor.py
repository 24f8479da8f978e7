"""The executor that runs one job at a time on this machine, with no cluster."""

import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from detectors.config.train import Precision
from detectors.ops.devices import get_native_precision
from orchestrator.planning.plan import Plan
from orchestrator.runners.fork_server import ForkServer
from orchestrator.runners.job_execution import execute_job
from orchestrator.scheduling.jobs import Job, JobOutcome
from orchestrator.scheduling.scheduler import Scheduler
from orchestrator.store import Store
from orchestrator.study.loader import Study

_POLL_INTERVAL_SECONDS = 0.02


@dataclass(frozen=True)
class LocalExecutor:
    """Runs jobs in this process, where their exceptions propagate, or in forks of `fork_server`.

    `precision` is the value of `train.precision: auto`; None means the native precision of
    `device`. Only forks isolate one plugin's side effects from the next job.
    """

    device: str = "cpu"
    precision: Precision | None = None
    thread_count: int = 1
    fork_server: ForkServer | None = None

    def connect(self, study: Study, store: Store) -> dict[Precision, str]:
        """Return the precision that runs use on this machine."""
        return {self.precision or get_native_precision(torch.device(self.device)): "this machine"}

    def validate(self, plan: Plan, store: Store, log: Path) -> None:
        """Do nothing, since `plan` was made on this machine."""

    def execute(
        self, scheduler: Scheduler, store: Store, log: Path, on_progress: Callable[[], None]
    ) -> None:
        """Run the jobs of `scheduler` one at a time, and call `on_progress` after each task."""
        original_thread_count = torch.get_num_threads()
        torch.set_num_threads(self.thread_count)
        try:
            while scheduler.remaining_job_count:
                if not (task := scheduler.start_next_task()):
                    time.sleep(_POLL_INTERVAL_SECONDS)  # another process holds the locks
                    continue
                for index, jobs in enumerate(task.stages):
                    outcomes = [self._run_job(job, store) for job in jobs]
                    if not scheduler.complete_stage(task, index, outcomes):
                        break
                on_progress()
        finally:
            torch.set_num_threads(original_thread_count)
            store.locks.close()

    def _run_job(self, job: Job, store: Store) -> JobOutcome:
        if not self.fork_server:
            return execute_job(job, store, torch.device(self.device), lambda: None)
        runner, lease = self.fork_server.call(), store.locks.open_lease()
        return runner.run_job(pickle.dumps(job), store, lease, self.thread_count, [])
