"""Running one job with the runner for its kind of run."""

from collections.abc import Callable

import torch

from detectors.engine.checkpoints import CheckpointStore
from detectors.engine.trainer import DivergenceError
from orchestrator.planning.plugin_runs import PluginRunSpec
from orchestrator.planning.result_files import ResultFileSpec
from orchestrator.planning.run_spec import RunSpec
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.runners.evaluation import store_evaluation
from orchestrator.runners.plugin_runner import run_plugin
from orchestrator.runners.result_file_runner import run_result_file
from orchestrator.runners.runner import JobContext, Runner
from orchestrator.runners.training_runner import measure_run_latency, run_training
from orchestrator.scheduling.jobs import Job, JobOutcome
from orchestrator.store import Store

_RUNNERS: dict[type[RunSpec], Runner] = {
    TrainingSpec: run_training,
    ResultFileSpec: run_result_file,
    PluginRunSpec: run_plugin,
}


def execute_job(
    job: Job, store: Store, device: torch.device, report_progress: Callable[[], None]
) -> JobOutcome:
    """Run `job`, store its evaluation and return its outcome. Every rank must call it."""
    context = JobContext(job, store, device, report_progress)
    if job.time_only:
        assert isinstance(job.run, TrainingSpec), "only a built-in model can be timed"
        return measure_run_latency(job.run, context)
    try:
        output = _RUNNERS[type(job.run)](job.run, context)
    except DivergenceError as error:
        return JobOutcome("diverged", str(error))
    if output:
        store_evaluation(job.run, output, store)
    return JobOutcome("done")


def find_resume_step(job: Job, store: Store) -> int:
    """Return the step of the last checkpoint that `job` can start from, or 0."""
    chain = job.run.checkpoint_chain
    checkpoints = CheckpointStore(store.checkpoints, chain).list_checkpoints() if chain else []
    return checkpoints[0].step if checkpoints else 0
