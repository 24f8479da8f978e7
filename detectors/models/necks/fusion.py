"""LRF's light-weight scratch network (LSN) and bottom-up fusion, which share 3×3 convolutions."""

from collections.abc import Sequence
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from detectors.maps import (
    IMAGE,
    STEM,
    Maps,
    Shape,
    Shapes,
    channels_of,
    list_finest_levels,
    list_levels,
)
from detectors.models.layers import build_conv_block, max_pool_to_grid, resize_features

_SCRATCH_WIDTH = 128


class ScratchNetwork(nn.Module):
    """A shallow network on the pooled image or stem that outputs a gate for each level."""

    def __init__(self, shapes: Shapes, source: str, levels: Sequence[Shape]) -> None:
        super().__init__()
        self.source, self.grids = source, [level.grid for level in levels]
        self.entry, self.steps, self.gates = nn.Sequential(), nn.ModuleList(), nn.ModuleList()
        in_channels = channels_of(shapes, source)
        if source == IMAGE:
            self.entry.append(build_conv_block(in_channels, _SCRATCH_WIDTH, 3))
            self.entry.append(build_conv_block(_SCRATCH_WIDTH, _SCRATCH_WIDTH, 1))
            in_channels = _SCRATCH_WIDTH
        for index, level in enumerate(levels):
            hidden_channels = max(1, level.channels // 4)
            self.steps.append(
                build_conv_block(in_channels, hidden_channels, 3, stride=2 if index else 1)
            )
            self.gates.append(build_conv_block(hidden_channels, level.channels, 1, relu=False))
            in_channels = hidden_channels

    def forward(self, maps: Maps) -> list[Tensor]:
        """Return a gate for each level, with that level's shape."""
        features, gates = self.entry(max_pool_to_grid(maps[self.source], self.grids[0])), []
        for step, gate, grid in zip(self.steps, self.gates, self.grids, strict=True):
            features = resize_features(step(features), grid)
            gates.append(gate(features))
        return gates


class Fusion(nn.Module):
    """LRF's scratch network and bottom-up fusion.

    From fine to coarse, each level becomes a 3×3 convolution of ReLU(gate × level + links). A level
    with neither a gate nor a link only passes through a ReLU.

    Options:
    - `scratch`: the source of the gates. `image` runs the scratch network on the image, and `stem`
      on the backbone's stem. `ones` is a control with only the 3×3 convolutions. null disables
      gates.
    - `depth`: the number of finest levels that get a gate; all by default. The last fused level
      never gets one.
    - `links`: `cascade` adds the previous level's downsampled result, `dense` adds every finer
      level's, and null adds none.
    - `skip`: the number of coarsest levels that are not fused.
    """

    def __init__(
        self,
        shapes: Shapes,
        *,
        scratch: Literal["image", "stem", "ones"] | None = "image",
        depth: PositiveInt | None = None,
        links: Literal["cascade", "dense"] | None = "cascade",
        skip: NonNegativeInt = 0,
    ) -> None:
        super().__init__()
        fused_shapes = [shapes[name] for name in list_finest_levels(shapes, skip)]
        gated_shapes = fused_shapes[:-1][:depth] if scratch else []
        self.levels, self.grids = list_levels(shapes), [level.grid for level in fused_shapes]
        self.scratch = None
        if scratch in ("image", "stem"):
            self.scratch = ScratchNetwork(
                shapes, IMAGE if scratch == "image" else STEM, gated_shapes
            )
        self.sources: list[list[int]] = [[] for _ in self.levels]
        self.links, self.mix = nn.ModuleDict(), nn.ModuleDict()
        for index, level in enumerate(fused_shapes):
            if links and index:
                self.sources[index] = list(range(index)) if links == "dense" else [index - 1]
            for source_index in self.sources[index]:
                link = build_conv_block(
                    fused_shapes[source_index].channels, level.channels, 3, stride=2, relu=False
                )
                self.links[f"{source_index}_to_{index}"] = link
            if self.sources[index] or index < len(gated_shapes):
                self.mix[str(index)] = build_conv_block(level.channels, level.channels, 3)

    def forward(self, maps: Maps) -> Maps:
        """Return `maps` with each level replaced by its fused result."""
        gates = [] if self.scratch is None else self.scratch(maps)
        results: list[Tensor] = []
        for index, name in enumerate(self.levels):
            features = maps[name] * gates[index] if index < len(gates) else maps[name]
            for source_index in self.sources[index]:
                link = self.links[f"{source_index}_to_{index}"](
                    max_pool_to_grid(results[source_index], self.grids[index - 1])
                )
                features = features + resize_features(link, self.grids[index])
            features = features.relu()
            results.append(self.mix[str(index)](features) if str(index) in self.mix else features)
        return {**maps, **dict(zip(self.levels, results, strict=True))}
