"""Building a detector from its config: backbone, neck stages, head, anchors and predictor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from detectors.base.errors import InputError
from detectors.config.components import Component, annotate_component_errors
from detectors.config.model import ModelConfig, get_height_and_width
from detectors.data.resizing import Letterbox
from detectors.maps import IMAGE, Maps, get_shapes, list_levels
from detectors.models import detector_plugin
from detectors.models.anchor_coverage import AnchorCoverage
from detectors.models.backbones import Vgg16
from detectors.models.detector import Detector
from detectors.models.heads.predictor import Predictor
from detectors.models.layers import remove_single_cell_strides
from detectors.models.mac_count import count_macs
from detectors.models.ssd.anchors import AnchorFree
from detectors.models.ssd.single_shot import SingleShotDetector
from detectors.models.weights import compute_weights_digest
from detectors.plugins import describe_error

_MAX_SMALL_MODEL_SIZE = 128
# A small gain makes the initial scores nearly uniform, whatever the scale of the feature maps.
_PREDICTOR_GAIN = 0.1


Classes = int | Sequence[str]  # the class names without the background, or only their count


@dataclass(frozen=True)
class ModelStats:
    """A detector's size, and the properties that planning validates."""

    parameters: int
    macs: int  # for one image
    anchors: int | None
    min_batch_norm_cells: int | None  # per image, at any batch norm; None without batch norm
    unused_keys: tuple[str, ...] = ()  # config keys that have no effect on this detector
    unknown_classes: tuple[str, ...] = ()  # classes that the pretrained weights lack
    anchor_coverage: AnchorCoverage | None = None


def build_detector(config: ModelConfig, classes: Classes, *, pretrained: bool = True) -> Detector:
    """Return a channels-last detector in training mode. `pretrained=False` reads no weights."""
    return _build_with_batch_size(config, classes, pretrained, batch_size=1)


def _build_with_batch_size(
    config: ModelConfig, classes: Classes, pretrained: bool, batch_size: int
) -> Detector:
    class_names = tuple(map(str, range(classes)) if isinstance(classes, int) else classes)
    if config.detector:
        detector = detector_plugin.build_from_component(
            config.detector, config, class_names, pretrained
        )
    else:
        detector = _assemble_detector(config, len(class_names), pretrained, batch_size)
    if config.resize == "letterbox":
        detector.resize = Letterbox(*get_height_and_width(config.size))
    for layer in detector.modules():
        if config.bn_momentum and isinstance(layer, nn.BatchNorm2d):
            layer.momentum = config.bn_momentum
    return detector.to(memory_format=torch.channels_last)


def compute_pretrained_digests(config: ModelConfig) -> dict[tuple[str, str], str]:
    """Return the digests of the pretrained weight files, keyed by component and option name."""
    if config.detector:
        return {
            ("detector", option): digest
            for option, digest in detector_plugin.compute_file_digests(config.detector).items()
        }
    weights = config.backbone and config.backbone.options.get("weights")
    return {("backbone", "weights"): compute_weights_digest(weights)} if weights else {}


def _assemble_detector(
    config: ModelConfig, class_count: int, pretrained: bool, batch_size: int
) -> Detector:
    """Build the components in order. Each is run on zeros to get the next one's input shapes."""
    assert config.backbone
    input_shape = get_height_and_width(config.size)
    maps = {IMAGE: torch.zeros(batch_size, 3, *input_shape)}
    supplied_arguments = {"size": config.size, "classes": class_count, "pretrained": pretrained}

    with annotate_component_errors("model.backbone", config.backbone):
        backbone = config.backbone.build("backbone", shapes=get_shapes(maps), **supplied_arguments)
        maps |= _probe_component(backbone, maps[IMAGE], batch_size, input_shape)

    def build_stage(key: str, kind: str, component: Component) -> nn.Module:
        nonlocal maps
        with annotate_component_errors(key, component):
            module = component.build(kind, shapes=get_shapes(maps), **supplied_arguments)
            maps = _probe_component(module, maps, batch_size, input_shape)
        return module

    neck = [
        build_stage(f"model.neck.{slot}", "neck", component)
        for slot, component in config.stages.items()
    ]
    detector: Detector
    if config.torchvision:
        from detectors.models.torchvision.adapter import TorchvisionDetector  # slow to import

        with annotate_component_errors("model.torchvision", config.torchvision):
            net = config.torchvision.build(
                "torchvision", shapes=get_shapes(maps), **supplied_arguments
            )
            blank_maps = {IMAGE: torch.zeros(batch_size, 3, *input_shape)}
            detector = TorchvisionDetector(backbone, neck, net, blank_maps | maps)
    else:
        head = build_stage("model.head", "head", config.head)
        with annotate_component_errors("model.anchors", config.anchors):
            anchors = config.anchors.build("anchors", shapes=get_shapes(maps), **supplied_arguments)
            _validate_anchors(anchors, maps)
        gain = config.predictor_gain or _PREDICTOR_GAIN
        predictor = Predictor(
            get_shapes(maps),
            anchors.per_cell,
            class_count,
            gain,
            config.other_classes,
            uses_sigmoid=config.has_sigmoids,
            predicts_distances=isinstance(anchors, AnchorFree),
        )
        detector = SingleShotDetector(
            backbone, neck, head, predictor, anchors.boxes.float(), config.size
        )
    if isinstance(backbone, Vgg16) and backbone.learnt_input:
        detector.set_input_statistics(torch.tensor(backbone.learnt_input))
    return detector


def validate_detector(config: ModelConfig, classes: Classes) -> ModelStats:
    """Return the detector's stats, or raise InputError if it cannot be built.

    No weights are read.
    """
    with torch.random.fork_rng(devices=[]):
        # The meta device imports torch's compiler, which takes longer than building a small model.
        if config.detector or _is_small_model(config):
            return _compute_model_stats(config, classes)
        try:
            with torch.device("meta"):
                return _compute_model_stats(config, classes)
        except InputError as error:
            if error.__cause__ is None:
                raise
        # A valid component may need real values, as `.item()` and RoI pooling do.
        return _compute_model_stats(config, classes)


def _is_small_model(config: ModelConfig) -> bool:
    has_many_weights = config.backbone and config.backbone.type in ("timm", "vgg16")
    return max(get_height_and_width(config.size)) <= _MAX_SMALL_MODEL_SIZE and not has_many_weights


def _compute_model_stats(config: ModelConfig, classes: Classes) -> ModelStats:
    # A batch size of 2 detects a component that only works on a single image.
    detector = _build_with_batch_size(config, classes, pretrained=False, batch_size=2)
    try:
        macs, min_cells = count_macs(detector.eval(), detector.create_blank_images())
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot run on one image: {describe_error(error)}", "model") from error
    parameter_count = sum(parameter.numel() for parameter in detector.parameters())
    if config.detector:
        detector_plugin.validate_candidates(
            detector, config.detector, classes if isinstance(classes, int) else len(classes)
        )
        ignored_keys = detector_plugin.list_unused_keys(detector)
        return ModelStats(
            parameter_count, macs, None, min_cells, ignored_keys, detector.unknown_classes
        )
    anchor_count = len(detector.get_buffer("anchors"))
    return ModelStats(
        parameter_count,
        macs,
        anchor_count,
        min_cells,
        anchor_coverage=AnchorCoverage.from_detector(config, detector),
    )


def _probe_component(
    component: nn.Module, inputs: Tensor | Maps, batch_size: int, input_shape: tuple[int, int]
) -> Maps:
    """Run `component` on `inputs`, and return its validated feature maps.

    Batch norm statistics and the random number generator's state are left unchanged.
    """
    if not isinstance(component, nn.Module):
        raise InputError(f"should be an nn.Module, not a {type(component).__name__}")
    with torch.no_grad(), torch.random.fork_rng(devices=[]), remove_single_cell_strides(component):
        maps = component.eval()(inputs)
    component.train()
    if not isinstance(maps, Mapping):
        raise InputError(f"should return a dict of named maps, not a {type(maps).__name__}")
    for name, features in maps.items():
        actual = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        if (
            not isinstance(actual, tuple)
            or len(actual) != 4
            or actual[0] != batch_size
            or 0 in actual
        ):
            expected = f"({batch_size}, channels, height, width)"
            raise InputError(f"map '{name}' should be {expected}, not {actual}")
    grids = [tuple(maps[name].shape[2:]) for name in list_levels(maps)]
    if not grids:
        raise InputError("returns no level to predict on")
    # A map whose aspect ratio differs from the input's is most likely in NHWC order.
    tolerance = 0 if input_shape[0] == input_shape[1] else sum(input_shape)
    has_wrong_aspect = any(
        abs(height * input_shape[1] - width * input_shape[0]) > tolerance for height, width in grids
    )
    if grids != sorted(grids, reverse=True) or has_wrong_aspect:
        level_shapes = ", ".join(
            f"{name} {tuple(maps[name].shape[1:])}" for name in list_levels(maps)
        )
        expected = "(channels, height, width)" if tolerance else "(channels, side, side)"
        raise InputError(f"levels should be {expected}, fine to coarse, not {level_shapes}")
    return dict(maps)


def _validate_anchors(anchors: Any, maps: Maps) -> None:
    cell_counts = [maps[name].shape[2:].numel() for name in list_levels(maps)]
    expected_shape = (
        sum(
            cell_count * per_cell
            for cell_count, per_cell in zip(cell_counts, anchors.per_cell, strict=True)
        ),
        4,
    )
    if anchors.boxes.shape != expected_shape:
        raise InputError(
            f"boxes should have shape {expected_shape}, not {tuple(anchors.boxes.shape)}"
        )
