"""The interface between a job and the code that produces its detections."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from orchestrator.planning.run_spec import RunSpec
from orchestrator.store import Store

if TYPE_CHECKING:
    import torch

    from orchestrator.scheduling.jobs import Job


@dataclass(frozen=True)
class RunOutput:
    """A run's final `detections` on `ground_truth`, and what its result records of the model."""

    ground_truth: Split
    detections: Detections
    parameters: int | None = None
    macs: int | None = None
    macs_version: int = 1
    train_images: int | None = None


@dataclass(frozen=True)
class JobContext:
    """Where a job runs. A runner calls `report_progress` to show that it does not hang."""

    job: "Job"
    store: Store
    device: "torch.device"
    report_progress: Callable[[], None]


class Runner[Spec: RunSpec](Protocol):
    """A function that produces a run's detections. Every rank of a worker group calls it."""

    def __call__(self, spec: Spec, context: JobContext, /) -> RunOutput | None:
        """Return the final detections on rank 0.

        Returns None on other ranks, if the job stops before the run's end, or if the store already
        has the evaluation.
        """
