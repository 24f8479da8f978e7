"""The `train` section: optimisation settings."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from detectors.base.errors import InputError
from detectors.config.components import OptimizerComponent, ScheduleComponent
from detectors.config.schema import Schema, make_validation_error, omit_if_default

MAX_STEPS = 100_000_000
MAX_BATCH_SIZE = 65_536
MAX_LEARNING_RATE = 1e36  # optimizers convert it to float32

Precision = Literal["fp32", "bf16", "fp16"]
DurationUnit = Literal["steps", "epochs"]


class TrainConfig(Schema):
    """Training length, optimizer, learning rate schedule and checkpointing."""

    steps: Annotated[int, Field(ge=0, le=MAX_STEPS)] | None = None
    """Training length in optimizer steps; 0 scores the initial weights without training."""
    epochs: PositiveFloat | None = None
    """Training length in passes over the training split, as an alternative to `steps`."""
    batch: Annotated[int, Field(gt=0, le=MAX_BATCH_SIZE)] = 32
    """Number of images per step, summed over all workers."""
    accumulate: PositiveInt = 1
    """Number of micro-batches per step; batch norm sees one micro-batch at a time."""
    lr: Annotated[float, Field(gt=0, le=MAX_LEARNING_RATE)] = 1e-3
    """Learning rate at the end of the warm-up."""
    optimizer: OptimizerComponent = "sgd"  # type: ignore[assignment]
    """Optimizer component."""
    schedule: ScheduleComponent = "constant"  # type: ignore[assignment]
    """Learning rate schedule component, which starts after the warm-up."""
    warmup: NonNegativeFloat = 0
    """Duration of the linear warm-up from `warmup_lr` to `lr`, in the unit `warmup_in`."""
    warmup_in: DurationUnit | None = None
    """Unit of `warmup`; null uses the unit of the training length."""
    milestones_in: DurationUnit | None = None
    """Unit of the schedule's `at` milestones; null uses the unit of the training length."""
    warmup_lr: Annotated[float, Field(ge=0, le=MAX_LEARNING_RATE)] = 1e-6
    """Learning rate at the start of the warm-up."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Decay per step of a weight average that is scored and saved; null disables it."""
    clip_norm: PositiveFloat | None = None
    """Maximum global norm of the gradient; null disables clipping."""
    freeze_bn: Literal["none", "backbone", "all"] = "none"
    """Batch norm layers whose statistics, gains and biases stay fixed."""
    freeze: tuple[str, ...] = omit_if_default(())
    """Modules that are not trained, such as `backbone.c3` or `neck.pyramid`."""
    lr_scale: dict[str, PositiveFloat | None] = omit_if_default({})
    """Learning rate multipliers by module name; null removes a recipe's multiplier."""
    mix_until: Annotated[float, Field(gt=0, le=1)] = omit_if_default(1.0)
    """Fraction of the training length during which `mix` is applied."""
    keep_best: NonNegativeInt = omit_if_default(0)
    """Steps between evaluations on `data.val` to select the best weights; 0 keeps the last."""
    precision: Literal["auto", Precision] = "auto"
    """Training precision; `auto` uses native bf16, else fp16 on tensor cores, else fp32."""

    compile: bool | None = None
    """Use `torch.compile`; null tries it on GPUs for runs of 5,000 steps or more."""
    log_every: PositiveInt = 10
    """Number of steps averaged into each point of the loss curve."""
    checkpoint_every: NonNegativeInt = 0
    """Maximum number of steps between checkpoints; 0 uses only `checkpoint_seconds`."""
    checkpoint_seconds: PositiveFloat = 120
    """Interval between checkpoints, in seconds."""

    @model_validator(mode="after")
    def _validate_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise make_validation_error(
                "steps", "give the length as train.steps or as train.epochs, not both"
            )
        return self

    @property
    def length(self) -> int:
        """The training length in steps."""
        assert self.steps is not None, "call convert_to_steps first"
        return self.steps

    @property
    def mixed_steps(self) -> int | None:
        """The number of steps to which `mix` applies, or None for all steps of any length."""
        return None if self.mix_until == 1 else round(self.mix_until * self.length)

    @property
    def uses_epochs(self) -> bool:
        """Whether the length, warm-up or milestones are given in epochs."""
        units = self.warmup and self.warmup_in, "at" in self.schedule.options and self.milestones_in
        return bool(self.epochs) or "epochs" in units

    def convert_to_steps(self, image_count: int, scale: float = 1.0) -> Self:
        """Return a copy with all durations in steps and multiplied by `scale`.

        `image_count` is the number of images in one epoch.
        """

        def count_steps(amount: float, unit: DurationUnit | None, key: str) -> int:
            in_epochs = unit == "epochs" if unit else bool(self.epochs)
            steps = amount * (scale * (image_count / self.batch if in_epochs else 1))
            if steps > MAX_STEPS:
                raise InputError(f"{steps:.3g} steps are over the limit of {MAX_STEPS:,}", key)
            return round(steps)

        schedule = self.schedule
        if "at" in schedule.options:
            milestones = [
                count_steps(milestone, self.milestones_in, "train.schedule")
                for milestone in schedule.options["at"]
            ]
            schedule = schedule.model_copy(update={"at": milestones})
        length = self.epochs or self.length
        changes = {
            "steps": length and max(1, count_steps(length, None, "train.steps")),
            "warmup": float(count_steps(self.warmup, self.warmup_in, "train.warmup")),
            "schedule": schedule,
            "keep_best": self.keep_best and max(1, round(self.keep_best * scale)),
        }
        return self.model_copy(
            update=changes | dict.fromkeys(["epochs", "warmup_in", "milestones_in"])
        )
