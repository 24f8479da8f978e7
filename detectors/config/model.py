"""The `model` section: the components of a detector."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, TypeAdapter, field_validator, model_validator

from detectors.config import components
from detectors.config.schema import Added, Schema, make_validation_error, omit_if_default

MIN_INPUT_SIDE, MAX_INPUT_SIDE = 16, 4096
LOSS_COMPONENT_KINDS = ("assigner", "class_loss", "box_loss")
# The keys that `model.detector` replaces. They are ignored if the base recipe sets them.
REPLACED_BY_DETECTOR = (
    *("backbone", "neck", "head", "anchors", *LOSS_COMPONENT_KINDS),
    *("predictor_gain", "other_classes", "torchvision"),
)

Size = int | tuple[int, int]  # input size in pixels: the side of a square, or (height, width)
_Side = Annotated[int, Field(ge=MIN_INPUT_SIDE, le=MAX_INPUT_SIDE)]


def get_height_and_width(size: Size) -> tuple[int, int]:
    """Return `size` as (height, width)."""
    return (size, size) if isinstance(size, int) else size


def reject_ignored_settings(
    section: Schema, keys: tuple[str, ...], torchvision: components.Component, key_prefix: str = ""
) -> None:
    """Raise a validation error if any of `keys` in `section` differs from its default.

    The `torchvision` detector ignores these keys, so rows that differ in them would be identical.
    """
    fields = type(section).model_fields
    for key in keys:
        default = TypeAdapter(fields[key].rebuild_annotation()).validate_python(fields[key].default)
        if getattr(section, key) != default:
            raise make_validation_error(
                key_prefix + key, f"has no effect on torchvision's {torchvision.type}"
            )


class ModelConfig(Schema):
    """The detector's input size and components."""

    size: _Side | tuple[_Side, _Side]
    """Input size in pixels: the side of a square, or [height, width]."""
    backbone: components.BackboneComponent | None = None
    """Component that computes feature maps from the image; required without `detector`."""
    neck: dict[str, components.NeckComponent | None] = Field(default_factory=dict)
    """Neck stages by slot name, in execution order; null leaves a slot empty."""
    head: components.HeadComponent = "plain"  # type: ignore[assignment]
    """Component that transforms each level before the predictor."""
    anchors: components.AnchorsComponent = "default_boxes"  # type: ignore[assignment]
    """Component that generates the anchors of each level."""
    assigner: components.AssignerComponent | None = omit_if_default(None)
    """Component that replaces the anchor matching of the `multibox` loss."""
    class_loss: components.ClassLossComponent | None = omit_if_default(None)
    """Component that replaces the classification term of the `multibox` loss."""
    box_loss: components.BoxLossComponent | None = omit_if_default(None)
    """Component that replaces the box regression term of the `multibox` loss."""
    bn_momentum: Annotated[float, Field(gt=0, le=1)] | None = None
    """Momentum of every batch norm layer; null keeps each layer's default."""
    predictor_gain: PositiveFloat | None = None
    """Gain of the predictor's Xavier initialization; null uses data-dependent initialization."""
    other_classes: Annotated[int, Field(ge=0, le=100_000), Added(0)] = 0
    """Number of classes in the weights but not in the dataset; they count as background."""
    torchvision: Annotated[components.TorchvisionComponent | None, Added(None)] = None
    """torchvision detector that replaces the head, anchors and loss."""

    detector: Annotated[components.DetectorComponent | None, Added(None)] = None
    """Complete detector that replaces the backbone, neck, head, anchors and loss."""
    resize: Annotated[Literal["square", "letterbox", "own"] | None, Added(None)] = None
    """Resize method; null is `square` (stretch), or `own` for a `detector` scored untrained."""

    @field_validator("size")
    @classmethod
    def _normalize_square_size(cls, size: Size) -> Size:
        height, width = get_height_and_width(size)
        return height if height == width else size

    @model_validator(mode="before")
    @classmethod
    def _drop_keys_replaced_by_detector(cls, raw_config: Any) -> Any:
        if isinstance(raw_config, Mapping) and raw_config.get("detector"):
            return {
                key: value for key, value in raw_config.items() if key not in REPLACED_BY_DETECTOR
            }
        return raw_config

    @model_validator(mode="before")
    @classmethod
    def _set_torchvision_predictor_gain(cls, raw_config: Any) -> Any:
        is_torchvision = isinstance(raw_config, Mapping) and raw_config.get("torchvision")
        if is_torchvision and raw_config.get("predictor_gain") is None:
            return {**raw_config, "predictor_gain": 1.0}
        return raw_config

    @model_validator(mode="before")
    @classmethod
    def _disable_rescale_fc_with_predictor_gain(cls, raw_config: Any) -> Any:
        backbone = raw_config.get("backbone") if isinstance(raw_config, Mapping) else None
        is_vgg = isinstance(backbone, Mapping) and backbone.get("type") == "vgg16"
        if is_vgg and raw_config.get("predictor_gain") is not None:
            return {**raw_config, "backbone": {**raw_config["backbone"], "rescale_fc": False}}
        return raw_config

    @model_validator(mode="after")
    def _validate_component_combination(self) -> Self:
        if not (self.backbone or self.detector):
            raise make_validation_error("backbone", "is required")
        if self.resize == "own" and not self.detector:
            raise make_validation_error("resize", "can be 'own' only with model.detector")
        if self.torchvision:
            unused = ("head", "anchors", "other_classes", *LOSS_COMPONENT_KINDS)
            reject_ignored_settings(self, unused, self.torchvision)
            if not isinstance(self.size, int):
                raise make_validation_error(
                    "size", f"should be square for torchvision's {self.torchvision.type}"
                )
            if self.predictor_gain != 1:
                message = f"has no effect on torchvision's {self.torchvision.type}"
                raise make_validation_error("predictor_gain", message)
        return self

    @property
    def stages(self) -> dict[str, components.Component]:
        """The neck's components by slot name, without the empty slots."""
        return {slot: component for slot, component in self.neck.items() if component is not None}

    @property
    def has_sigmoids(self) -> bool:
        """Whether class scores are independent sigmoids, rather than a softmax with background."""
        component = self.class_loss
        return component is not None and not getattr(
            component.get_factory("class_loss"), "softmax", False
        )

    def resolve_module_path(self, name: str) -> str | None:
        """Convert a name such as `neck.pyramid` to its module path, such as `neck.1`.

        Return None for an empty slot.
        """
        match name.split("."):
            case ["neck", slot, *suffix] if slot in self.stages:
                return ".".join(["neck", str(list(self.stages).index(slot)), *suffix])
            case ["neck", slot, *_] if slot in self.neck:
                return None
        return name
