"""Data-dependent initialisation of a new FPN, on a few training images.

FPN has no normalization, and the activations of a pretrained backbone's last stage are up to ten
times larger than the others'. Unscaled, they dominate the fine levels and make the first updates
diverge. This is LSUV (Mishkin and Matas, 2016), with the mean removed too.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from detectors.models.detector import Detector
from detectors.models.necks.top_down import TopDown
from detectors.ops.tensors import copy_module
from detectors.ops.torch_internals import BatchNorm

IMAGE_COUNT = 8
_TARGET_STD = 0.5


def find_layers_to_initialize(model: Detector, loaded_names: Collection[str]) -> list[str]:
    """Return the names of the FPN convolutions whose weights are not in `loaded_names`."""
    return [
        name
        for path, stage in model.named_modules()
        if isinstance(stage, TopDown)
        for name, layer in stage.named_modules(prefix=path)
        if isinstance(layer, nn.Conv2d) and layer.bias is not None
        if f"{name}.weight" not in loaded_names
    ]


@torch.no_grad()
def initialize_layers(model: Detector, layer_names: list[str], images: Tensor) -> None:
    """Rescale each of `layer_names` so that its output on `images` has mean 0 and std 0.5."""
    # Run a copy, so that the model's running statistics and counters do not change.
    model_copy = copy_module(model)
    for layer in model_copy.modules():
        layer.training &= isinstance(layer, BatchNorm)
    originals = {model_copy.get_submodule(name): model.get_submodule(name) for name in layer_names}

    def rescale_layer(layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        mean = output.mean((0, 2, 3))
        centred = output - mean[:, None, None]
        if not (std := centred.std()) > 1e-6:  # a constant output gives no scale estimate
            return output
        originals[layer].get_parameter("weight").mul_(_TARGET_STD / std)
        originals[layer].get_parameter("bias").sub_(mean).mul_(_TARGET_STD / std)
        return centred * (_TARGET_STD / std)

    for layer in originals:
        layer.register_forward_hook(rescale_layer)
    model_copy(images)
