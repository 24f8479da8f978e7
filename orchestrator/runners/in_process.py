"""Running the runs that request no worker, in threads of the caller's process."""

from concurrent.futures import ThreadPoolExecutor

import torch
from joblib import cpu_count

from orchestrator.planning.pending_runs import select_unfinished_runs
from orchestrator.planning.plan import Plan
from orchestrator.planning.result_files import MAX_CONCURRENT_FILES
from orchestrator.planning.run_spec import RunSpec
from orchestrator.runners.job_execution import execute_job
from orchestrator.scheduling.jobs import Job
from orchestrator.scheduling.run_registration import register_run
from orchestrator.store import Store


def run_in_process(plan: Plan, store: Store) -> None:
    """Complete the runs of `plan` that need no worker.

    The first failed run's exception is raised, but only once no thread is still writing.
    """

    def complete_run(run: RunSpec) -> None:
        job = Job(plan.study.spec.name, run, None, run.steps)
        register_run(job, store)
        outcome = execute_job(job, store, torch.device("cpu"), lambda: None)
        store.get_run_directory(run.id).write_state(outcome.state, reason=outcome.reason)

    runs = select_unfinished_runs([run for run in plan.runs if not run.needs_worker], store)
    with ThreadPoolExecutor(min(cpu_count(), MAX_CONCURRENT_FILES)) as pool:
        list(pool.map(complete_run, runs))
