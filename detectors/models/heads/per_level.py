"""The base class of the built-in heads."""

from collections.abc import Callable

from torch import nn

from detectors.maps import Maps, Shapes, list_levels


class PerLevelHead(nn.Module):
    """Applies a separate block to each level. `build_block` receives the level's channel count."""

    def __init__(self, shapes: Shapes, build_block: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.levels = list_levels(shapes)
        self.blocks = nn.ModuleList(build_block(shapes[name].channels) for name in self.levels)

    def forward(self, maps: Maps) -> Maps:
        """Return `maps` with each level replaced by the output of its block."""
        blocks = zip(self.levels, self.blocks, strict=True)
        return {**maps, **{name: block(maps[name]) for name, block in blocks}}
