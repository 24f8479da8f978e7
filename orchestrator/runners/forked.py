"""Running a pickled job in a forked process. The fork server serves `ForkedRunner`."""

import pickle

import torch
import torchvision  # noqa: F401  # for NMS, or every fork would import it

from orchestrator.managed_subprocess import report_progress
from orchestrator.runners import store_runner
from orchestrator.runners.job_execution import execute_job, find_resume_step
from orchestrator.runners.outcomes import build_failure_outcome, throttle_heartbeat
from orchestrator.scheduling.jobs import JobOutcome
from orchestrator.store import Store


class ForkedRunner:
    """The service of the fork server. It runs jobs on the CPU."""

    def get_starting_step(self, pickled_job: bytes, store: Store) -> int:
        """Return the step of the latest checkpoint that `pickled_job` can start from, or 0."""
        return find_resume_step(pickle.loads(pickled_job), store)

    def run_job(
        self, pickled_job: bytes, store: Store, lease: str, thread_count: int, placement: list
    ) -> JobOutcome:
        """Run `pickled_job`, which may write to `store` while `lease` exists, and return its
        outcome.
        """
        torch.set_num_threads(thread_count)
        store_runner.placement[:] = placement
        try:
            send_heartbeat = throttle_heartbeat(report_progress)
            return execute_job(
                pickle.loads(pickled_job),
                store.with_lease(lease),
                torch.device("cpu"),
                send_heartbeat,
            )
        except (Exception, SystemExit) as error:
            return build_failure_outcome(error)
