"""A run of the built-in trainer."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from detectors.config.evaluation import EvalConfig
from detectors.config.run import RunConfig
from detectors.data.diagnostics import Diagnostic
from detectors.engine.run_ids import TRAINING_VERSION, CheckpointChain
from detectors.models.build import ModelStats
from orchestrator.planning.prefix_sharing import compute_extension_step
from orchestrator.planning.run_spec import RunSpec
from orchestrator.store import Store
from orchestrator.store.manifest import (
    DataFingerprint,
    DataRef,
)
from orchestrator.store.plugin_inputs import InputVersion
from orchestrator.store.records import Provenance
from orchestrator.study.settings import Setting


@dataclass(frozen=True)
class TrainingData:
    """A summary of the training split.

    `digest` is None if the study has no dataset, and the counts are then from `data.expect`.
    """

    digest: str | None
    image_count: int
    class_count: int
    diagnostics: tuple[Diagnostic, ...] = ()
    omissions: tuple[str, ...] = ()  # see `Dataset`
    overlap_fraction: float = (
        0.0  # the fraction of the evaluation images that are also training images
    )


@dataclass(frozen=True)
class TrainingSetup:
    """Everything that determines a run's training, except the seed and the schedule."""

    name: str
    content: dict[str, Any]  # see detectors.engine.run_ids
    files: dict[str, str] = field(default_factory=dict)  # the plugins' files, with their digests
    inputs: InputVersion | None = None  # if it has plugins


@dataclass(frozen=True, kw_only=True)
class TrainingSpec(RunSpec):
    """A run of the built-in trainer.

    `config` is resolved: its lengths are in steps, and its seed, precision and protocol are set.
    """

    config: RunConfig
    setup: TrainingSetup
    chain: CheckpointChain
    training_data: TrainingData
    settings: list[Setting] = field(compare=False)  # for the source of an error

    @cached_property
    def id(self) -> str:
        return self.chain.run_id

    @property
    def seed(self) -> int:
        return self.config.seed

    @property
    def fold(self) -> int | None:
        return self.config.data.fold if self.config.data.folds else None

    @property
    def checkpoint_chain(self) -> CheckpointChain:
        return self.chain

    @property
    def scoring(self) -> EvalConfig:
        return self.config.eval

    @property
    def stored_scoring(self) -> dict[str, Any]:
        return self.config.eval.model_dump(mode="json")

    @property
    def stored_config(self) -> dict[str, Any]:
        return self.config.model_dump(mode="json")

    @property
    def data_used(self) -> DataFingerprint:
        return describe_data(self.config, self.training_data, self.scored_on)

    @property
    def needs_isolation(self) -> bool:
        return bool(self.setup.content["plugins"])

    def is_finished(self, state: str, store: Store) -> bool:
        """Return True if the run diverged, or is done and still has its weights."""
        return state == "diverged" or (
            state == "done" and store.get_run_directory(self.id).has_weights()
        )

    def build_origin(
        self, study: str, trial: int | None, model_stats: ModelStats | None
    ) -> Provenance:
        """Return the run's provenance. `model_stats` is required."""
        assert model_stats, "a training run is checked before it starts"
        return Provenance(
            study=study,
            row=self.row.name,
            levels=self.row.levels,
            trial=trial,
            training_version=TRAINING_VERSION,
            data_digest=self.training_data.digest,
            setup=self.setup.content,
            files=self.setup.files,
            trunk=self.chain.base_id,
            stretches=self.chain.segments,
            extends_from=compute_extension_step(self.config.train),
            load=(model_stats.macs, self.config.train.batch),
            evaluation=self.evaluation,
            started=time.time(),
        )


def describe_data(
    config: RunConfig, training_data: TrainingData, scored_on: DataRef
) -> DataFingerprint:
    """Return the manifest's record of the dataset: its config and its splits' digests."""
    digests = training_data.digest or "", scored_on.digest
    return DataFingerprint(config=config.data.model_dump(mode="json"), digests=digests)


def select_training_runs(specs: Iterable[RunSpec]) -> list[TrainingSpec]:
    """Return those of `specs` that have a built-in model, whose cost and latency can be known."""
    return [spec for spec in specs if isinstance(spec, TrainingSpec)]
