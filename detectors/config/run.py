"""The complete configuration of one training run and its evaluation."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from detectors.base.errors import InputError
from detectors.config.components import (
    AugmentComponent,
    LossComponent,
    MixComponent,
    resolve_component,
)
from detectors.config.data import DataConfig
from detectors.config.evaluation import EvalConfig
from detectors.config.model import LOSS_COMPONENT_KINDS, ModelConfig, reject_ignored_settings
from detectors.config.schema import Schema, make_validation_error, omit_if_default
from detectors.config.train import TrainConfig

Seed = Annotated[int, Field(ge=0, lt=2**32)]
# The options of `multibox` that each kind of loss component replaces.
_REPLACED_LOSS_OPTIONS = {
    "assigner": ("match_iou",),
    "class_loss": ("negatives_per_positive",),
    "box_loss": ("box_weight", "beta"),
}


class RunConfig(Schema):
    """All settings of one run."""

    model: ModelConfig
    """The detector's input size and components."""
    loss: LossComponent = "multibox"  # type: ignore[assignment]
    """Loss component; ignored with `model.detector`, which computes its own loss."""
    augment: AugmentComponent = "ssd"  # type: ignore[assignment]
    """Augmentation component, applied to each training sample."""
    mix: MixComponent | None = omit_if_default(None)
    """Component that combines augmented samples, such as `mosaic`; null disables mixing."""
    data: DataConfig = Field(default_factory=DataConfig)
    """The dataset and its splits."""
    train: TrainConfig
    """Training length, optimizer, learning rate schedule and checkpointing."""
    eval: EvalConfig = Field(default_factory=EvalConfig)
    """Post-processing and scoring."""
    seed: Seed = 0
    """Random seed for initialization, sample order and augmentation."""
    init: Annotated[str, Field(min_length=1)] | None = None
    """Initial weights, such as the weights file of a finished run."""

    @model_validator(mode="before")
    @classmethod
    def _drop_loss_for_detector(cls, raw_config: Any) -> Any:
        model = raw_config.get("model") if isinstance(raw_config, Mapping) else None
        if isinstance(model, Mapping | ModelConfig) and dict(model).get("detector"):
            return {key: value for key, value in raw_config.items() if key != "loss"}
        return raw_config

    @model_validator(mode="after")
    def _validate_torchvision_settings(self) -> Self:
        if torchvision := self.model.torchvision:
            reject_ignored_settings(self, ("loss",), torchvision)
            reject_ignored_settings(self.eval, ("per_class", "clip"), torchvision, "eval.")
        return self

    @model_validator(mode="after")
    def _validate_loss_components(self) -> Self:
        for kind in (kind for kind in LOSS_COMPONENT_KINDS if getattr(self.model, kind)):
            if self.loss.is_plugin:
                raise make_validation_error(
                    f"model.{kind}", f"has no effect with the loss '{self.loss.type}'"
                )
            default_options = resolve_component("loss", self.loss.type).options
            for option in _REPLACED_LOSS_OPTIONS[kind]:
                if self.loss.options[option] != default_options[option]:
                    raise make_validation_error(
                        f"loss.{option}", f"has no effect with model.{kind}"
                    )
        return self

    @property
    def match_iou(self) -> float:
        """The IoU at which an anchor matches an object."""
        return self.loss.options.get("match_iou", 0.5)

    def resolve_defaults(
        self, image_count: int, precision: str, protocol: str, scale: float = 1.0
    ) -> Self:
        """Return a copy with durations in steps, and with `precision` and `protocol` where unset.

        `image_count` is the size of the training split, and `scale` multiplies all durations.
        """
        # This is not a validator, since a weights file stores these settings without `data`.
        if self.train.keep_best and not self.data.val:
            problem = "needs data.val: a validation split that the table does not report"
            raise InputError(
                f"{problem}, or 'holdout' to take one from data.train", "train.keep_best"
            )
        train = self.train.convert_to_steps(image_count, scale)
        if train.precision == "auto":
            train = train.model_copy(update={"precision": precision})
        every = self.eval.every and max(1, round(self.eval.every * scale))
        eval_changes = {"protocol": self.eval.protocol or protocol, "every": every}
        changes = {"train": train, "eval": self.eval.model_copy(update=eval_changes)}
        if self.model.detector and not (train.length or self.init or self.model.resize):
            changes["model"] = self.model.model_copy(update={"resize": "own"})
        return self.model_copy(update=changes)
