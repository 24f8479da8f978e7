"""The recipes that are timed end to end, and their torchvision equivalents."""

import torch
from torch import nn

from benchmarks.peers import torchvision_ssd
from detectors.config.run import RunConfig
from detectors.ops.devices import get_native_precision
from orchestrator.study.recipes import load_config

CPU = torch.device("cpu")
DISPLAY_NAMES = {"small": "ResNet-18 SSD", "ssd300": "SSD300-VGG16"}


def build_untrained_config(recipe: str, batch_size: int = 8, *overrides: str) -> RunConfig:
    """Return the config of `recipe` with random weights and a learning rate too low to diverge."""
    settings = ["model.backbone.weights=null", "train.steps=100000", "train.lr=1e-6"]
    settings += [
        f"train.batch={batch_size}",
        f"train.precision={get_native_precision(CPU)}",
        *overrides,
    ]
    return load_config(recipe, settings)


def build_peer_model(recipe: str, detector: nn.Module, class_count: int) -> nn.Module:
    """Return torchvision's equivalent of `recipe`.

    It must have as many parameters as `detector`.
    """
    builders = {"small": torchvision_ssd.build_small_ssd, "ssd300": torchvision_ssd.build_ssd300}
    peer = builders[recipe](class_count)
    parameter_counts = [sum(p.numel() for p in model.parameters()) for model in (detector, peer)]
    if parameter_counts[0] != parameter_counts[1]:
        raise RuntimeError(
            f"'{recipe}' has {parameter_counts[0]:,} parameters, but its peer has "
            f"{parameter_counts[1]:,}"
        )
    return peer


def describe_precision() -> str:
    """Return a note on the precision that detsweep uses on this CPU."""
    has_native_bf16 = get_native_precision(CPU) == "bf16"
    return "ours in bf16" if has_native_bf16 else "ours in fp32: this CPU has no native bf16"
