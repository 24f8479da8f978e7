"""Making a transformers backbone trainable. The library assumes that it is pretrained."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

# timm starts the last gain of a residual block at 0, so that the block is the identity.
_RANDOM_BACKBONE_GAIN = 1.0
_ADDED_BLOCK_GAIN = 0.01  # leaves the surrounding pretrained features nearly unchanged


class UnfrozenBatchNorm(nn.BatchNorm2d):
    """Replaces a frozen batch norm. In eval mode it runs the frozen layer's own `forward`.

    Stored weights thus give identical outputs, at the same latency, in either layer.
    """

    def __init__(self, frozen: Any) -> None:
        super().__init__(len(frozen.weight))
        self.load_state_dict(dict(frozen.state_dict()))
        self._frozen_forward = type(frozen).forward

    def forward(self, features: Tensor) -> Tensor:
        """Normalise `features` with batch statistics in training, else as the frozen layer does."""
        return super().forward(features) if self.training else self._frozen_forward(self, features)


def find_backbone(net: nn.Module) -> tuple[str, nn.Module]:
    """Return the backbone's path and module, or an empty module if `net` has none."""
    backbones = (item for item in net.named_modules() if item[0].endswith("backbone"))
    return next(backbones, ("", nn.Identity()))


def find_random_frozen_norms(net: nn.Module, pretrained_names: Collection[str]) -> list[str]:
    """Return the paths of the frozen batch norms that are not in `pretrained_names`."""
    prefix, backbone = find_backbone(net)
    return [
        path
        for path, layer in backbone.named_modules(prefix=prefix)
        if type(layer).__name__.endswith("FrozenBatchNorm2d")
        and f"{path}.weight" not in pretrained_names
    ]


@torch.no_grad()
def unfreeze_backbone(
    net: nn.Module, pretrained_names: Collection[str], *, keep_norms_frozen: bool
) -> None:
    """Make every parameter trainable, and every batch norm that has no pretrained statistics."""
    prefix, backbone = find_backbone(net)
    backbone.requires_grad_(True)
    is_pretrained = any(name.startswith(f"{prefix}.") for name in pretrained_names)
    gain = _ADDED_BLOCK_GAIN if is_pretrained else _RANDOM_BACKBONE_GAIN
    for path in find_random_frozen_norms(net, pretrained_names):
        norm: Any = net.get_submodule(path)
        norm.weight.masked_fill_(norm.weight == 0, gain)
        if not keep_norms_frozen:
            net.set_submodule(path, UnfrozenBatchNorm(norm))
