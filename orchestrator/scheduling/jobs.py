"""Jobs, their outcomes and their sources.

Every Ray process loads this module, so it imports little.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from detectors.base.storage import Location
    from detectors.models.build import ModelStats
    from orchestrator.planning.run_spec import RunSpec
    from orchestrator.store import Store
    from orchestrator.store.manifest import RunRef


@dataclass(frozen=True)
class Job:
    """Train a run to `target_step` and score it there. Jobs share state only through the store."""

    study: str
    run: "RunSpec"
    model_stats: "ModelStats | None"  # of a built-in model
    target_step: int
    branches: frozenset[int] = frozenset()
    time_only: bool = False  # measure a finished run's latency instead
    timed_on: str | None = None  # the only device on which the latency may be measured
    same_network: tuple["RunRef", ...] = ()  # the study's runs that share this latency
    search_parameters: Mapping[str, Any] = field(default_factory=dict)  # by setting key

    @property
    def parameters(self) -> dict[str, Any]:
        """What distinguishes the run within its study, as a flat dict for display."""
        row = self.run.row
        levels = {f"levels.{factor}": level for factor, level in dict(row.levels).items()}
        identity = {"seed": self.run.ref.seed, "run_id": self.run.id}
        return {"row": row.name, **levels, **self.search_parameters, **identity}

    @property
    def needs_isolation(self) -> bool:
        """Whether it has plugins, after which its process must run no other job."""
        return self.run.needs_isolation


class JobOutput(NamedTuple):
    """Where a job's scores are stored."""

    run_id: str
    evaluation: str
    step: int | None  # at which the job is scored; None if it only measures latency
    result_file: "Location"
    interim_file: "Location | None"  # written instead if the job stops before the run's end


def locate_output(job: Job, store: "Store") -> JobOutput:
    """Return the files in `store` that receive the scores of `job`."""
    run = job.run
    chain = run.checkpoint_chain
    return JobOutput(
        run.id,
        run.evaluation,
        step=None if job.time_only else job.target_step,
        result_file=store.get_evaluation_directory(run.ref).result.file,
        interim_file=store.get_score_file(chain, run.evaluation, job.target_step)
        if chain
        else None,
    )


@dataclass(frozen=True)
class JobOutcome:
    """The result of one attempt at a job."""

    state: Literal["done", "diverged", "failed"]
    reason: str | None = None
    retry: bool = False  # whether another attempt might succeed
    timed_on: str | None = None


@dataclass(frozen=True, eq=False)
class Task:
    """One Tune trial. The jobs of a stage may run in parallel, and the next stage waits for all."""

    name: str
    stages: list[list[Job]]


class WorkItem(ABC):
    """Runs that are locked and completed together: a design's run, a trial or a latency job."""

    runs: Sequence["RunSpec"]
    stages: list[list[Job]]  # the remaining jobs, as far as they are known
    trial: int | None = None

    @abstractmethod
    def update_stages(self, outcomes: list[JobOutcome]) -> None:
        """Set `stages` from the store, and from the `outcomes` of a stage that has just ended.

        It is called only while the runs are locked. Empty `stages` completes the work item.
        """


class JobSource:
    """A source of work items. The scheduler removes completed ones from `pending_work`."""

    pending_work: list[WorkItem]

    @property
    def remaining_job_count(self) -> int:
        """The maximum number of jobs that could still run concurrently, including running ones."""
        return len(self.pending_work)

    def iterate_candidates(self, running_count: int) -> Iterable[WorkItem]:
        """Return the pending work items in priority order. A source may create more lazily.

        `running_count` is the number of tasks that are running.
        """
        return list(self.pending_work)

    def list_evictable_runs(self) -> list[str]:
        """Return the ids of the runs whose weights may be deleted, in deletion order."""
        return []

    def create_next_source(self) -> "JobSource | None":
        """Return the source to use once this one has no remaining jobs, or None."""
        return None

    def restore_derived_data(self) -> None:
        """Rebuild corrupt or missing data that is derived from the store, if there are no jobs to
        run.
        """
