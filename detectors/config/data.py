"""The `data` section: the dataset's location, and its training and evaluation splits."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from detectors.base.errors import format_suggestion
from detectors.config.components import Component, resolve_component
from detectors.config.evaluation import Protocol
from detectors.config.schema import Schema, make_validation_error, omit_if_default

Format = Literal["voc", "coco", "yolo", "uavdt", "visdrone", "csv"]
LayoutFormat = Format | Literal["plugin"]
SYNTHETIC_DATASET_PATH = "drawn"  # the `data.path` of the built-in synthetic dataset of shapes
MAX_FOLDS = 20
NonEmptyString = Annotated[str, Field(min_length=1)]


class ExpectedDataset(Schema):
    """Assumed properties of a dataset, which allow a study to be planned without the data."""

    classes: PositiveInt
    """Number of classes, without background."""
    images: PositiveInt
    """Number of training images."""
    protocol: Protocol
    """Scoring protocol of the dataset."""


class DataConfig(Schema):
    """The dataset and its splits."""

    path: NonEmptyString | None = None
    """Dataset directory, COCO JSON, CSV, `data.yaml` or `obj.data`; `drawn` is synthetic."""
    format: Format | Component | None = None
    """Annotation format or dataset plugin; null detects the format from the layout."""
    images: NonEmptyString | None = None
    """Image directory, if the images are not next to the annotations."""
    train: NonEmptyString | None = None
    """Split expression to train on, such as `train+val`; null selects a default."""
    eval: NonEmptyString | None = None
    """Split expression to score on, or `holdout`; null selects a default."""
    val: NonEmptyString | None = omit_if_default(None)
    """Split expression, or `holdout`, on which `train.keep_best` selects the weights."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Fraction of the training images that a `holdout` split takes."""
    holdout_seed: NonNegativeInt = 0
    """Random seed for hold-outs, folds and `data.limit`."""
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] | None = None
    """Number of cross-validation folds of `data.train`, which replace `data.eval`."""
    fold: NonNegativeInt = 0
    """Zero-based index of the fold that this run is scored on; the study sets it."""
    limit: PositiveInt | None = None
    """Maximum number of images in each split, for a reduced run."""
    skip_bad: bool = False
    """Skip missing, damaged and wrongly sized images instead of raising an error."""
    allow_overlap: bool = omit_if_default(False)
    """Allow scoring on images that the `init` weights were trained on."""
    classes: Annotated[tuple[NonEmptyString, ...], Field(min_length=1)] | None = None
    """Class names in label order; null uses those that occur in the training split."""
    expect: ExpectedDataset | None = None
    """Assumed dataset properties, for planning a study without its data."""

    @field_validator("format", mode="before")
    @classmethod
    def _resolve_format(cls, value: Any) -> Any:
        if isinstance(value, Component | Mapping) or ":" in str(value):
            return resolve_component("dataset", value)
        if value is not None and value not in get_args(Format):
            raise make_validation_error(
                "", f"unknown format '{value}'; {format_suggestion(str(value), get_args(Format))}"
            )
        return value

    @field_validator("classes")
    @classmethod
    def _reject_duplicate_classes(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names and len(set(names)) < len(names):
            raise ValueError(f"'{max(names, key=names.count)}' is listed twice")
        return names

    @model_validator(mode="after")
    def _validate_folds(self) -> Self:
        if self.folds and self.eval not in (None, "holdout"):
            union = f"{self.train or 'train'}+{self.eval}"
            hint = f"set data.eval to null, and data.train to '{union}' to include its images"
            raise make_validation_error(
                "folds", f"are partitions of data.train and replace data.eval; {hint}"
            )
        if self.fold >= (self.folds or 1):
            raise make_validation_error(
                "fold", f"should be below data.folds ({self.folds or 1}), not {self.fold}"
            )
        return self
