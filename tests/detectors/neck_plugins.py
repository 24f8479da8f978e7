"""Neck plugins for tests, both valid and faulty."""

import torch
from torch import nn

from detectors.maps import Maps, Shapes


class Gate(nn.Module):
    """A neck that multiplies one level by a learned gain per channel."""

    def __init__(self, shapes: Shapes, *, level: str = "c5") -> None:
        super().__init__()
        self.level = level
        self.gain = nn.Parameter(torch.ones(shapes[level].channels, 1, 1))

    def forward(self, feature_maps: Maps) -> Maps:
        return {**feature_maps, self.level: feature_maps[self.level] * self.gain}


class Faulty(nn.Module):
    """A neck whose output has the defect that `defect` names."""

    def __init__(self, *, defect: str) -> None:
        super().__init__()
        self.defect = defect

    def forward(self, feature_maps):
        c5 = feature_maps["c5"]
        match self.defect:
            case "list":
                return list(feature_maps.values())
            case "flat":
                return {**feature_maps, "c5": c5.flatten(2)}
            case "nhwc":
                return {**feature_maps, "c5": c5.permute(0, 2, 3, 1)}
            case "one_image":
                return {**feature_maps, "c5": c5.reshape(1, *c5.shape[1:])}
            case "first_image":
                return {**feature_maps, "c5": c5[:1]}
            case _:  # valid, but it reads tensor values and draws random numbers
                return {**feature_maps, "c5": c5 + torch.rand(1).item()}
