"""The interface between a scheduler and the machines that run its jobs."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from detectors.config.train import Precision
    from orchestrator.planning.plan import Plan
    from orchestrator.scheduling.scheduler import Scheduler
    from orchestrator.store import Store
    from orchestrator.study.loader import Study


class Executor(Protocol):
    """Runs a study's jobs. Call `connect`, then `validate` and `execute` if there are jobs."""

    def connect(self, study: "Study", store: "Store") -> "dict[Precision, str]":
        """Check that `study.resources` can be met, or raise InputError. Writes nothing to `store`.

        Returns each precision that the devices support natively, with a node that has it.
        """

    def validate(self, plan: "Plan", store: "Store", log: Path) -> None:
        """Raise InputError unless every node has the store, data and code that `plan` needs."""

    def execute(
        self, scheduler: "Scheduler", store: "Store", log: Path, on_progress: Callable[[], None]
    ) -> None:
        """Run the jobs of `scheduler` until none is left, then release their locks in `store`.

        `on_progress` is called periodically, and once after the last job.
        """
