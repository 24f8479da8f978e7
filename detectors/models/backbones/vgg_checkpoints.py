"""Conversion of published VGG-16 checkpoints, and detection of their input convention."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from detectors.base.errors import InputError

InputConvention = Literal["imagenet", "caffe_rgb", "caffe_bgr"]
# Mean and standard deviation, for RGB in 0-255. Caffe does not scale.
CAFFE_INPUT_STATISTICS = ((123.0, 117.0, 104.0), (1.0, 1.0, 1.0))

FC6, FC7 = "features.31", "features.33"
_FIRST_LAYER = "features.0"
_CAFFE_LAYER_INDICES = {
    **{"conv1_1": 0, "conv1_2": 2, "conv2_1": 5, "conv2_2": 7},
    **{f"conv{3 + block}_{1 + n}": 10 + 7 * block + 2 * n for block in range(3) for n in range(3)},
    **{"fc6": 31, "fc7": 33},
}
_CLASSIFIER_LAYERS = (
    ("pre_logits.fc1", "pre_logits.fc2", "head.fc"),  # timm
    ("classifier.0", "classifier.3", "classifier.6"),  # torchvision
    ("classifier.1", "classifier.4", "classifier.6"),  # early torchvision
)
# Two sets of VGG-16 weights are published, in any layout. conv1_1's first biases identify them.
_CAFFE_BIASES = (0.7343, 0.0934, 0.0678, 0.8863, 0.2599, 0.6643)
_TORCHVISION_BIASES = (0.4034, 0.3778, 0.4644, -0.3228, 0.3940, -0.3953)
_BIAS_TOLERANCE = 0.1  # allows for fine-tuning
# A unit's fan-in before subsampling, divided by its fan-in after.
_FAN_IN_RATIOS = {FC6: 49 / 9, FC7: 4}


class VggCheckpoint(NamedTuple):
    """The tensors of a converted checkpoint, and whether they expect Caffe's input statistics."""

    tensors: dict[str, Tensor]  # with `Vgg16`'s names, for RGB input; fc6 and fc7 may be missing
    is_caffe: bool


def convert_vgg_checkpoint(
    state: dict[str, Tensor], explicit_convention: InputConvention | None, rescale_fc: bool
) -> VggCheckpoint:
    """Convert the state dict `state` to the layout of `Vgg16`.

    The input convention is `explicit_convention` if set, else that of recognised weights, else the
    default for the file's layout.
    """
    tensors, layout_convention, is_subsampled = _convert_layout(state)
    convention = explicit_convention or _identify_convention(tensors) or layout_convention
    if convention == "caffe_bgr" and f"{_FIRST_LAYER}.weight" in tensors:
        tensors[f"{_FIRST_LAYER}.weight"] = tensors[f"{_FIRST_LAYER}.weight"].flip(1)
    # SSD's authors did not rescale Caffe's subsampled layers.
    if is_subsampled and rescale_fc and convention == "imagenet":
        tensors |= {
            f"{fc}.weight": tensors[f"{fc}.weight"] * ratio for fc, ratio in _FAN_IN_RATIOS.items()
        }
    return VggCheckpoint(tensors, convention != "imagenet")


def _convert_layout(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], InputConvention, bool]:
    """Return the renamed tensors, the layout's input convention, and whether fc6 was subsampled."""
    if "31.weight" in state:  # vgg16_reducedfc.pth
        return {f"features.{name}": value for name, value in state.items()}, "caffe_bgr", False
    if f"{FC6}.weight" in state:  # MMDetection's
        return dict(state), "caffe_rgb", False
    if "fc6.weight" in state and state["fc6.weight"].shape[1:] == (512, 3, 3):
        layers = ((*name.rpartition(".")[::2], value) for name, value in state.items())
        renamed = {
            f"features.{_CAFFE_LAYER_INDICES.get(layer, layer)}.{suffix}": value
            for layer, suffix, value in layers
            if layer != "fc8"
        }
        return renamed, "caffe_bgr", False
    for fc6, fc7, fc8 in _CLASSIFIER_LAYERS:
        if f"{fc6}.weight" in state:
            conv_tensors = {k: v for k, v in state.items() if not k.startswith((fc6, fc7, fc8))}
            fc_tensors = _subsample_classifier(state, fc6, fc7)
            fc6_weight = fc_tensors[f"{FC6}.weight"]
            if (
                fc6_weight.isnan().all() or not fc6_weight.any()
            ):  # torchvision's IMAGENET1K_FEATURES
                return conv_tensors, "caffe_rgb", False
            return conv_tensors | fc_tensors, "imagenet", True
    expected = "a whole VGG-16 classifier, or Caffe's reduced one with fc6 and fc7 as convolutions"
    raise InputError(f"should be {expected}", "weights")


def _subsample_classifier(state: dict[str, Tensor], fc6: str, fc7: str) -> dict[str, Tensor]:
    """Return every 4th unit of layers `fc6` and `fc7`, and every 3rd kernel position of `fc6`."""
    return {
        f"{FC6}.weight": state[f"{fc6}.weight"].view(4096, 512, 7, 7)[::4, :, ::3, ::3],
        f"{FC6}.bias": state[f"{fc6}.bias"][::4],
        f"{FC7}.weight": state[f"{fc7}.weight"].view(4096, 4096, 1, 1)[::4, ::4],
        f"{FC7}.bias": state[f"{fc7}.bias"][::4],
    }


def _identify_convention(tensors: dict[str, Tensor]) -> InputConvention | None:
    """Return the input convention if the first layer matches published weights, else None."""
    biases = tensors.get(f"{_FIRST_LAYER}.bias", torch.zeros(0))[: len(_CAFFE_BIASES)].tolist()

    def matches_biases(expected_biases: tuple[float, ...]) -> bool:
        return bool(biases) and all(
            abs(a - b) < _BIAS_TOLERANCE for a, b in zip(biases, expected_biases, strict=False)
        )

    if matches_biases(_TORCHVISION_BIASES):
        return "imagenet"
    if matches_biases(_CAFFE_BIASES):
        # The first filter's corner is 0.48 for red and 0.43 for blue.
        first, _, last = tensors[f"{_FIRST_LAYER}.weight"][0, :, 0, 0]
        return "caffe_rgb" if first > last else "caffe_bgr"
    return None
