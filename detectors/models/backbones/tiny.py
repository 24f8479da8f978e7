"""A backbone small enough to train from scratch on a CPU."""

from pydantic import PositiveInt
from torch import Tensor, nn

from detectors.maps import STEM, Maps
from detectors.models.layers import build_conv_block


class Tiny(nn.Module):
    """A backbone small enough to train from scratch on a CPU.

    Two stride-2 convolutions are followed by the stages c3, c4 and c5.

    Options:
    - `width`: the output channels of the first convolution. Each stage has 4 times as many.
    - `depth`: the number of 3×3 convolutions in each stage.
    """

    def __init__(self, *, width: PositiveInt = 16, depth: PositiveInt = 2) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            build_conv_block(3, width, 3, stride=2), build_conv_block(width, 2 * width, 3, stride=2)
        )
        self.stages = nn.ModuleDict()
        for name, in_channels in (("c3", 2 * width), ("c4", 4 * width), ("c5", 4 * width)):
            remaining_blocks = (build_conv_block(4 * width, 4 * width, 3) for _ in range(depth - 1))
            self.stages[name] = nn.Sequential(
                build_conv_block(in_channels, 4 * width, 3, stride=2), *remaining_blocks
            )

    def forward(self, image: Tensor) -> Maps:
        """Return the stem, c3, c4 and c5 feature maps of the normalised `image` (B, 3, H, W)."""
        features = self.stem(image)
        maps = {STEM: features}
        for name, stage in self.stages.items():
            maps[name] = features = stage(features)
        return maps
