"""Building a `model.detector` component, and validating it against the `Detector` contract."""

from pathlib import Path

import torch

from detectors.base.errors import InputError
from detectors.base.files import compute_json_digest
from detectors.config.components import Component, annotate_component_errors
from detectors.config.model import REPLACED_BY_DETECTOR, ModelConfig
from detectors.models.detector import Detector
from detectors.models.weights import compute_weights_digest

_CONFIG_KEY = "model.detector"


def build_from_component(
    component: Component, config: ModelConfig, class_names: tuple[str, ...], pretrained: bool
) -> Detector:
    """Return the detector that `component` describes, in training mode."""
    supplied_arguments = {
        "classes": len(class_names),
        "class_names": class_names,
        "pretrained": pretrained,
    }
    with annotate_component_errors(_CONFIG_KEY, component):
        detector = component.build("detector", size=config.size, **supplied_arguments)
        if not isinstance(detector, Detector):
            expected = "a subclass of detectors.models.detector.Detector"
            raise InputError(f"should be {expected}, not a {type(detector).__name__}")
    if config.resize == "own" and detector.own_resize:
        detector.resize = detector.own_resize
    return detector.train()


def compute_file_digests(component: Component) -> dict[str, str]:
    """Return a digest of the files that `Detector.files` lists for each option."""
    with annotate_component_errors(_CONFIG_KEY, component):
        files_by_option = getattr(component.get_factory("detector"), "files", Detector.files)(
            component.options
        )
        for option, files in files_by_option.items():
            for file in files:
                if not Path(file).is_file():
                    raise InputError(f"'{file}' is not a file", option)
    return {
        option: compute_json_digest([compute_weights_digest(str(file)) for file in files])
        for option, files in files_by_option.items()
    }


@torch.no_grad()
def validate_candidates(detector: Detector, component: Component, class_count: int) -> None:
    """Validate the shapes and ranges of a plugin's `candidates`. The dry run checks its losses."""
    if not component.is_plugin:
        return
    with annotate_component_errors(_CONFIG_KEY, component):
        boxes, scores = detector.eval().candidates(detector.create_blank_images(2))
        box_count = boxes.shape[1] if boxes.ndim > 1 else 0
        if (boxes.shape, scores.shape) != ((2, box_count, 4), (2, box_count, class_count)):
            expected = f"boxes (B, N, 4) and scores (B, N, {class_count})"
            actual = f"{tuple(boxes.shape)} and {tuple(scores.shape)}"
            raise InputError(f"`candidates` should return {expected}, not {actual} for 2 images")
        if scores.min() < 0 or scores.max() > 1:
            raise InputError("`candidates` should return scores from 0 to 1, not logits")
        if boxes.abs().median() > 2:
            raise InputError(
                "`candidates` should return boxes as fractions of the input, not pixels"
            )


def list_unused_keys(detector: Detector) -> tuple[str, ...]:
    """Return the config keys that have no effect on `detector`."""
    keys = [*(f"model.{key}" for key in REPLACED_BY_DETECTOR), "loss", "eval.per_class"]
    if not detector.needs_nms:
        keys.append("eval.nms_iou")
    if detector.resize is detector.own_resize:
        keys.append("model.size")
    return tuple(keys)


def list_extra_libraries(config: ModelConfig) -> list[str]:
    """Return the optional libraries that affect the model's results.

    The type of a built-in `model.detector` is the name of its library.
    """
    return [config.detector.type] if config.detector and not config.detector.is_plugin else []
