"""Content-derived ids of runs, schedule segments and evaluations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from detectors.base.files import compute_json_digest
from detectors.config.components import compute_plugin_digests, dump_for_hashing
from detectors.config.run import RunConfig
from detectors.engine.freezing import get_lr_scales, list_frozen_paths, should_exempt_backbone_norms
from detectors.engine.schedules import Phase, build_phases, pair_with_end_steps
from detectors.evaluation.scoring import SCORING_VERSION
from detectors.models.build import compute_pretrained_digests
from detectors.models.huggingface.revisions import list_transformers_revisions
from detectors.models.transfer import compute_init_digest

TRAINING_VERSION = 1  # increment it when a code change alters what every run computes

# Every other key of `train` is hashed, so a new key is included by default.
_WARMUP_KEYS = {"warmup", "warmup_lr", "warmup_in"}
_SCHEDULE_KEYS = {"steps", "epochs", "lr", "schedule", "milestones_in", *_WARMUP_KEYS}
_NORMALIZED_KEYS = {"freeze", "lr_scale", "mix_until"}
UNHASHED_TRAIN_KEYS = {"compile", "log_every", "checkpoint_every", "checkpoint_seconds"}


class ScheduleSegment(NamedTuple):
    """The steps in (`start`, `end`]. `segment_id` hashes everything that determines the weights."""

    segment_id: str
    start: int
    end: int


@dataclass(frozen=True)
class CheckpointChain:
    """A run's schedule segments. Runs with the same segment id at a step have the same weights.

    `base_id` is the digest of the training config and the seed.
    """

    base_id: str
    segments: tuple[ScheduleSegment, ...]

    @classmethod
    def from_phases(cls, config_digest: str, seed: int, phases: list[Phase], steps: int) -> Self:
        """Build the chain of a run of `steps` steps. Each segment id hashes the previous one."""
        base_id = segment_id = compute_json_digest([config_digest, seed])
        segments = []
        for phase, end in pair_with_end_steps(phases, steps):
            segment_id = compute_json_digest([segment_id, [*vars(phase).values()]])
            segments.append(ScheduleSegment(segment_id, phase.start, end))
        return cls(base_id, tuple(segments or [ScheduleSegment(base_id, 0, 0)]))

    @property
    def steps(self) -> int:
        """The total number of training steps."""
        return self.segments[-1].end

    @property
    def run_id(self) -> str:
        """The digest of the last segment id and the number of steps."""
        return compute_json_digest([self.segments[-1].segment_id, self.steps])

    def get_segment_id(self, step: int) -> str:
        """Return the id of the segment that contains `step`."""
        return next(segment.segment_id for segment in self.segments if step <= segment.end)

    def contains_checkpoint(self, segment_id: str, step: int) -> bool:
        """Return whether the chain has the segment `segment_id` at `step`."""
        return 0 < step <= self.steps and self.get_segment_id(step) == segment_id


def build_hashed_config(
    config: RunConfig,
    data_digest: str,
    *,
    read_weights: bool = True,
    classes: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Return every input to training except the seed and the schedule, as hashed into run ids.

    `train.precision` must be resolved. `classes` are the training split's; see
    `list_transformers_revisions`. With `read_weights=False`, the digests of pretrained weights and
    the transformers revisions are omitted.
    """
    model = dump_for_hashing(config.model)
    if config.init:
        model["init"] = compute_init_digest(config.init)
    model["neck"] = [stage for stage in model["neck"].values() if stage]
    if read_weights:
        for (component, option), digest in compute_pretrained_digests(config.model).items():
            model[component][option] = digest
    train = dump_for_hashing(config.train, _SCHEDULE_KEYS | UNHASHED_TRAIN_KEYS | _NORMALIZED_KEYS)
    # A revision names a change to the code that alters the training of some runs only.
    revisions = []
    if read_weights:
        untrained_classes = None if config.train.length else config.data.classes
        revisions += list_transformers_revisions(config, classes or untrained_classes)
    if should_exempt_backbone_norms(config):
        if config.train.freeze_bn == "backbone":
            train["freeze_bn"] = "none"
        else:
            revisions.append("backbone")
    optional_settings = _collect_optional_settings(config) | (
        {"revisions": revisions} if revisions else {}
    )
    return optional_settings | {
        "version": TRAINING_VERSION,
        "model": model,
        "loss": dump_for_hashing(config.loss),
        "augment": dump_for_hashing(config.augment),
        "train": train,
        "plugins": compute_plugin_digests(config),
        "data": data_digest,
    }


def _collect_optional_settings(config: RunConfig) -> dict[str, Any]:
    """Return the settings that are hashed in normalised form. Empty ones are omitted."""
    train = config.train
    settings = {
        "freeze": list_frozen_paths(config),
        "lr_scale": get_lr_scales(config),
        "mix": config.mix and [dump_for_hashing(config.mix), train.mixed_steps],
        "chosen_by": train.keep_best
        and [SCORING_VERSION, dump_for_hashing(config.eval, {"every", "errors"})],
    }
    return {name: value for name, value in settings.items() if value}


def build_checkpoint_chain(
    config: RunConfig, data_digest: str, classes: Sequence[str] | None = None
) -> CheckpointChain:
    """Return the checkpoint chain of `config` on the training data with `data_digest`."""
    config_digest = compute_json_digest(build_hashed_config(config, data_digest, classes=classes))
    return CheckpointChain.from_phases(
        config_digest, config.seed, build_phases(config.train), config.train.length
    )


def compute_evaluation_key(config: RunConfig, data_digest: str) -> str:
    """Return the digest of the evaluation settings and data. `eval.protocol` must be resolved."""
    return compute_json_digest(
        [SCORING_VERSION, dump_for_hashing(config.eval, {"every"}), data_digest]
    )
