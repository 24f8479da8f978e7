"""Feature pyramids, which propagate features from coarse levels to finer ones."""

from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from detectors.maps import Maps, Shapes, list_finest_levels
from detectors.models.layers import ResizingConv, build_conv_block, resize_features


class TopDown(nn.Module):
    """FPN: 1×1 laterals, nearest upsampling and addition, then a 3×3 on every level.

    Options:
    - `width`: the output channels of every level of the pyramid.
    - `skip`: the number of coarsest levels that are left unchanged.
    """

    def __init__(
        self, shapes: Shapes, *, width: PositiveInt = 256, skip: NonNegativeInt = 0
    ) -> None:
        super().__init__()
        self.levels = list_finest_levels(shapes, skip)
        self.laterals, self.outputs = nn.ModuleList(), nn.ModuleList()
        for name in self.levels:
            self.laterals.append(
                build_conv_block(shapes[name].channels, width, 1, norm=False, relu=False)
            )
            self.outputs.append(build_conv_block(width, width, 3, norm=False, relu=False))

    def forward(self, maps: Maps) -> Maps:
        """Return `maps` with the pyramid's levels replaced by its outputs."""
        maps, merged = dict(maps), None
        for index, name in reversed(list(enumerate(self.levels))):
            lateral = self.laterals[index](maps[name])
            merged = (
                lateral if merged is None else lateral + resize_features(merged, lateral.shape[2:])
            )
            maps[name] = self.outputs[index](merged)
        return maps


class ConcatTopDown(nn.Module):
    """LRF's top-down fusion: each level is concatenated with upsampled coarser levels.

    Half of the input to each level's 3×3 convolution comes from the coarser levels.

    Options:
    - `links`: `dense` uses the input of every coarser level, and `cascade` the result of the next
      coarser one.
    - `width`: the channels that each coarser level is reduced to.
    - `skip`: the number of coarsest levels that are left unchanged.
    """

    def __init__(
        self,
        shapes: Shapes,
        *,
        links: Literal["dense", "cascade"] = "dense",
        width: PositiveInt = 128,
        skip: NonNegativeInt = 0,
    ) -> None:
        super().__init__()
        *self.levels, self.top = list_finest_levels(shapes, skip)
        self.dense, self.width = links == "dense", width
        self.reduce_top = build_conv_block(shapes[self.top].channels, width, 1)
        # These attribute names are keys of stored weights. `own` holds the lateral convolutions.
        self.own, self.gather, self.mix, self.reduce = (nn.ModuleList() for _ in range(4))
        for index, name in enumerate(self.levels):
            channels, half_channels = shapes[name].channels, (shapes[name].channels + 1) // 2
            # A dense link and the lateral convolution read the same map, so they are stacked.
            self.own.append(
                build_conv_block(
                    channels, half_channels + (width if index and self.dense else 0), 1
                )
            )
            source_count = len(self.levels) - index if self.dense else 1
            gather = ResizingConv(source_count, width, half_channels, shapes[name].grid)
            self.gather.append(
                nn.Sequential(gather, nn.BatchNorm2d(half_channels), nn.ReLU(inplace=True))
            )
            self.mix.append(build_conv_block(2 * half_channels, channels, 3))
            if index and not self.dense:
                self.reduce.append(build_conv_block(channels, width, 1))

    def forward(self, maps: Maps) -> Maps:
        """Return `maps` with the fused levels replaced by their results."""
        maps = dict(maps)
        sources: list[Tensor] = [self.reduce_top(maps[self.top])]
        for index, name in reversed(list(enumerate(self.levels))):
            lateral, top_down = self.own[index](maps[name]), self.gather[index](sources)
            if index and self.dense:
                lateral, reduced = lateral.split([top_down.shape[1], self.width], dim=1)
                sources = [reduced, *sources]
            maps[name] = self.mix[index](torch.cat([lateral, top_down], dim=1))
            if index and not self.dense:
                sources = [self.reduce[index - 1](maps[name])]
        return maps
