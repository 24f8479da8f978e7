"""ISSD's context module."""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import nn

from detectors.maps import Maps, Shapes, channels_of
from detectors.models.layers import build_conv_block


class Context(nn.Module):
    """ISSD's context module: parallel dilated 3×3 convolutions, concatenated.

    Options:
    - `level`: the feature map that the concatenation replaces.
    - `width`: the output channels of each branch.
    - `dilations`: the dilation of each branch.
    """

    def __init__(
        self,
        shapes: Shapes,
        *,
        level: str = "c5",
        width: PositiveInt = 128,
        dilations: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (2, 4, 6, 8),
    ) -> None:
        super().__init__()
        self.level = level
        in_channels = channels_of(shapes, level)
        self.branches = nn.ModuleList(
            build_conv_block(in_channels, width, 3, dilation=d) for d in dilations
        )

    def forward(self, maps: Maps) -> Maps:
        """Return `maps` with `level` replaced by the concatenated branch outputs."""
        branches = [branch(maps[self.level]) for branch in self.branches]
        return {**maps, self.level: torch.cat(branches, dim=1)}
