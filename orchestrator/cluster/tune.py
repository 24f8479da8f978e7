"""The Ray Tune integration: each task of detsweep's scheduler is one Tune trial."""

import pickle
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from orchestrator.cluster import LoggerSettings
from orchestrator.cluster.dispatcher import Dispatcher, SerializedJob, Stage
from orchestrator.cluster.loggers import GuardedLogger
from orchestrator.cluster.trial import STAGE_ENDED, MetricSource, Trial
from orchestrator.scheduling.jobs import Task, locate_output
from orchestrator.store import Store

if TYPE_CHECKING:
    from orchestrator.cluster.daemon_threads import CompletionFuture
    from orchestrator.cluster.worker_groups import WorkerGroupPool
    from orchestrator.scheduling.jobs import Job
    from orchestrator.scheduling.scheduler import Scheduler

# After this time, idle groups are released: another command may be waiting for their devices
# while this one waits for that command's runs.
_IDLE_GROUP_TIMEOUT_SECONDS = 60
_MAX_TRIAL_ACTOR_FAILURES = 3


@dataclass
class _TaskProgress:
    task: Task
    stage_index: int = 0
    actor_failure_count: int = 0
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def get_stage_key(self, stage_index: int) -> str:
        return f"{self.token}-{stage_index}"


def _build_config(jobs: list["Job"]) -> dict[str, Any]:
    """Return the jobs' parameters. Values that differ, such as seeds, are joined with commas."""
    first, *other_parameters = (job.parameters for job in jobs)
    return {
        key: value
        if all(other.get(key) == value for other in other_parameters)
        else ",".join(str(parameters.get(key)) for parameters in (first, *other_parameters))
        for key, value in first.items()
    }


def _describe_output(job: "Job", store: Store) -> MetricSource:
    output = locate_output(job, store)
    file = output.interim_file
    relative_path = file.path.removeprefix(store.root.path).lstrip("/") if file else None
    return MetricSource(output.run_id, output.evaluation, output.step, relative_path)


def _format_trial_name(trial: Any) -> str:
    return f"{trial.config.get('row')}, seed {trial.config.get('seed')}"


class _TaskSearcher(Searcher):
    """A searcher that suggests the scheduler's tasks. Tune calls it from one thread."""

    def __init__(
        self, scheduler: "Scheduler", groups: "WorkerGroupPool", completion: "CompletionFuture"
    ) -> None:
        super().__init__()
        self._scheduler, self._groups, self._completion = scheduler, groups, completion
        self._running_tasks: dict[str, _TaskProgress] = {}
        self._orphaned_tasks: list[_TaskProgress] = []
        self._idle_since: float | None = None

    def suggest(self, trial_id: str) -> Any:
        with self._fail_study_on_error():
            if not self._scheduler.remaining_job_count:
                return Searcher.FINISHED
            progress = (
                self._orphaned_tasks.pop() if self._orphaned_tasks else self._start_next_task()
            )
            if progress is None:
                if not self._running_tasks:
                    time.sleep(0.05)  # Tune has nothing else to wait for, and would spin
                return None
            self._running_tasks[trial_id] = progress
            self._assign_stage(trial_id, progress)
            return _build_config(max(progress.task.stages, key=len))

    def _assign_stage(self, trial_id: str, progress: _TaskProgress) -> None:
        jobs, store = progress.task.stages[progress.stage_index], self._groups.store
        serialized_jobs = [SerializedJob(pickle.dumps(job), job.needs_isolation) for job in jobs]
        pickled_outputs = pickle.dumps((store.uri, [_describe_output(job, store) for job in jobs]))
        stage = Stage(
            progress.get_stage_key(progress.stage_index), serialized_jobs, pickled_outputs
        )
        self._groups.dispatcher.call(Dispatcher.assign_stage, trial_id, stage)

    def _start_next_task(self) -> _TaskProgress | None:
        """Lock a task only when a group is free for it, so that other commands can run the rest."""
        running_job_count = sum(
            len(p.task.stages[p.stage_index]) for p in self._running_tasks.values()
        )
        now = time.monotonic()
        is_idle_timeout = now - (self._idle_since or now) > _IDLE_GROUP_TIMEOUT_SECONDS
        self._groups.resize_pool(
            running_job_count if is_idle_timeout else self._scheduler.remaining_job_count
        )
        if running_job_count >= self._groups.capacity and not is_idle_timeout:
            return None
        task = self._scheduler.start_next_task()
        self._idle_since = None if task else self._idle_since or now
        return _TaskProgress(task) if task else None

    def complete_stage(self, trial_id: str) -> bool:
        """Pass the outcomes of the trial's stage to the scheduler.

        Return whether the trial continues.
        """
        with self._fail_study_on_error():
            progress = self._running_tasks.pop(trial_id)
            outcomes = self._groups.dispatcher.call(Dispatcher.pop_outcomes, trial_id)
            for job in progress.task.stages[progress.stage_index]:
                self._invalidate_lookup_cache(job)
            if self._scheduler.complete_stage(progress.task, progress.stage_index, outcomes):
                progress.stage_index += 1
                self._assign_stage(trial_id, progress)
                self._running_tasks[trial_id] = progress
            return trial_id in self._running_tasks

    def _invalidate_lookup_cache(self, job: "Job") -> None:
        """Clear cached file-not-found lookups for the outputs of `job`, which another node has
        written.
        """
        output = locate_output(job, self._groups.store)
        for file in filter(None, (output.result_file, output.interim_file)):
            file.invalidate_lookup_cache()

    def __getstate__(self) -> dict:
        return {}  # Tune snapshots its searcher, but a study resumes from the store

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Requeue the task if the trial's actor died.

        Its jobs continue, and a new trial awaits them.
        """
        if error and (progress := self._running_tasks.pop(trial_id, None)):
            progress.actor_failure_count += 1
            self._orphaned_tasks.append(progress)
            if progress.actor_failure_count >= _MAX_TRIAL_ACTOR_FAILURES:
                message = (
                    f"the Ray Tune trial actor of one task died {progress.actor_failure_count} "
                    f"times"
                )
                self._completion.report_failure(RuntimeError(message))

    @contextmanager
    def _fail_study_on_error(self) -> Iterator[None]:
        """Fail the study with the original error, which Tune would attribute to the trial."""
        try:
            yield
        except Exception as error:
            self._completion.report_failure(error)
            raise


class _TrialScheduler(FIFOScheduler):
    def __init__(self, searcher: _TaskSearcher) -> None:
        super().__init__()
        self._searcher = searcher

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict) -> str:
        should_continue = not result[STAGE_ENDED] or self._searcher.complete_stage(trial.trial_id)
        return self.CONTINUE if should_continue else self.STOP

    def __getstate__(self) -> dict:
        return {}


def run_trials(
    scheduler: "Scheduler",
    groups: "WorkerGroupPool",
    temp_directory: Path,
    completion: "CompletionFuture",
    loggers: LoggerSettings | None,
) -> None:
    """Run each task of `scheduler` as a Tune trial, whose jobs run on `groups`."""
    searcher = _TaskSearcher(scheduler, groups, completion)
    groups.resize_pool(scheduler.remaining_job_count)
    # A trial only waits, so it reserves no CPU. It runs on the driver's node, since only that node
    # has Tune's directory.
    driver_node_bundle = {f"node:{ray.util.get_node_ip_address()}": 0.0001}
    tune.Tuner(
        tune.with_resources(Trial, tune.PlacementGroupFactory([driver_node_bundle])),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=_TrialScheduler(searcher),
            num_samples=-1,
            reuse_actors=True,
            trial_name_creator=_format_trial_name,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="trials",
            storage_path=str(temp_directory / "tune"),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
            callbacks=[GuardedLogger(name, loggers) for name in loggers.options_by_name]
            if loggers
            else None,
        ),
    ).fit()
