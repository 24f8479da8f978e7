"""Neck stages that normalise the backbone's feature maps."""

import torch
from pydantic import PositiveFloat
from torch import nn

from detectors.maps import Maps, Shapes, channels_of


class L2Norm(nn.Module):
    """SSD's L2 normalization over channels, followed by a learned gain per channel.

    Options:
    - `level`: the feature map to normalise. SSD uses conv4_3, which is c3.
    - `gain`: the initial value of the gain.
    """

    def __init__(self, shapes: Shapes, *, level: str = "c3", gain: PositiveFloat = 20.0) -> None:
        super().__init__()
        self.level = level
        self.gain = nn.Parameter(torch.full((channels_of(shapes, level),), gain))

    def forward(self, maps: Maps) -> Maps:
        """Return `maps` with `level` normalised and scaled."""
        features = maps[self.level].to(self.gain.dtype)
        normalized = features * (features.square().sum(dim=1, keepdim=True) + 1e-10).rsqrt()
        return {
            **maps,
            self.level: (normalized * self.gain[:, None, None]).to(maps[self.level].dtype),
        }


class BatchNorm(nn.Module):
    """A separate batch norm on each selected level, as on LRF's conv4_3 and fc7.

    Options:
    - `levels`: the feature maps to normalise.
    """

    def __init__(self, shapes: Shapes, *, levels: tuple[str, ...] = ("c3", "c5")) -> None:
        super().__init__()
        self.norms = nn.ModuleDict({n: nn.BatchNorm2d(channels_of(shapes, n)) for n in levels})

    def forward(self, maps: Maps) -> Maps:
        """Return `maps` with the selected levels normalised."""
        return {**maps, **{name: norm(maps[name]) for name, norm in self.norms.items()}}
