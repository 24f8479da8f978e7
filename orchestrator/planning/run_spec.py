"""The description of a run that scheduling, storage and tables use, for any runner."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from detectors.base.files import compute_json_digest
from detectors.config.evaluation import EvalConfig
from orchestrator.store import Store
from orchestrator.store.manifest import (
    DataFingerprint,
    DataRef,
    ImportedRow,
    ResultsFingerprint,
    RowRef,
    RunRef,
)
from orchestrator.store.records import ImportRecord, Provenance
from orchestrator.study.designs import Row

if TYPE_CHECKING:
    from detectors.engine.run_ids import CheckpointChain
    from detectors.models.build import ModelStats
    from orchestrator.store.caveats import Caveat
    from orchestrator.store.plugin_snapshots import PluginSnapshot


@dataclass(frozen=True, kw_only=True)
class RunSpec(ABC):
    """One seed of one row: an id, a resource request, and what a runner needs to get detections.

    Each subclass has a runner in `orchestrator.runners`.
    """

    # The resource request: a worker group of the study's `resources`, or else the caller's process.
    needs_worker: ClassVar[bool] = True

    row: Row
    scored_on: DataRef
    evaluation: str  # the key of its test set and scoring settings

    @property
    @abstractmethod
    def id(self) -> str:
        """A digest of everything that its detections depend on."""

    @property
    @abstractmethod
    def seed(self) -> int: ...

    @property
    @abstractmethod
    def scoring(self) -> EvalConfig:
        """How its detections are scored."""

    @property
    @abstractmethod
    def stored_scoring(self) -> dict[str, Any]:
        """The keys of `scoring` that apply to it, as its result records them."""

    @property
    @abstractmethod
    def data_used(self) -> DataFingerprint | None:
        """The study's dataset, as the manifest records it."""

    @abstractmethod
    def build_origin(
        self, study: str, trial: int | None, model_stats: "ModelStats | None"
    ) -> Provenance | ImportRecord:
        """Return the record that is stored when `study` first starts this run."""

    @property
    def checkpoint_chain(self) -> "CheckpointChain | None":
        """The schedule segments through which it shares checkpoints with other runs, if any."""
        return None

    @property
    def steps(self) -> int:
        return self.checkpoint_chain.steps if self.checkpoint_chain else 0

    @property
    def fold(self) -> int | None:
        return None

    @cached_property
    def ref(self) -> RunRef:
        chain = self.checkpoint_chain
        return RunRef(
            id=self.id,
            seed=self.seed,
            evaluation=self.evaluation,
            steps=self.steps,
            stretches=chain.segments if chain else (),
            fold=self.fold,
        )

    @property
    def stored_config(self) -> dict[str, Any] | None:
        """The content of its config.json, if it has one."""
        return None

    @property
    def needs_isolation(self) -> bool:
        """Whether it runs plugin code, after which no other run may use the process."""
        return False

    @property
    def plugin_snapshot(self) -> "PluginSnapshot | None":
        """Plugin code for the store to keep, unless the resolver has collected it."""
        return None

    @property
    def caveats(self) -> "list[Caveat]":
        """The caveats that follow from this run alone."""
        return []

    @property
    def row_label(self) -> ImportedRow | None:
        """What tables say about the source of its row."""
        return None

    @property
    def results_used(self) -> ResultsFingerprint | None:
        """The result files whose modification makes a stored manifest out of date."""
        return None

    def describe_changes(self, stored_id: str, store: Store) -> list[str]:
        """Return why the run `stored_id` is not reused, unless `planning.config_diff` covers it."""
        return []

    def is_finished(self, state: str, store: Store) -> bool:
        """Return True if a run in `state` needs no further job. Divergence would only repeat."""
        return state in ("done", "diverged")


def build_row_ref(runs: Sequence[RunSpec]) -> RowRef:
    """Return the manifest's record of the row that has `runs`."""
    row, data = runs[0].row, runs[0].scored_on
    if runs[0].fold is not None:
        folds = [run.scored_on for run in runs if run.seed == runs[0].seed]
        classes = tuple(dict.fromkeys(name for fold in folds for name in fold.classes))
        all_folds = {
            "digest": compute_json_digest([fold.digest for fold in folds]),
            "classes": classes,
        }
        data = data.model_copy(update=all_folds)
    refs = tuple(run.ref for run in runs)
    return RowRef(name=row.name, levels=row.levels, data=data, runs=refs, dataset=row.dataset)
