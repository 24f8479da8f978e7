"""ISSD's residual prediction heads."""

from pydantic import PositiveInt
from torch import Tensor, nn

from detectors.maps import Maps, Shapes
from detectors.models.heads.per_level import PerLevelHead
from detectors.models.layers import build_conv_block


class MultiPathBlock(nn.Module):
    """ReLU(shortcut + the concatenation of `path_count` bottlenecks), in three convolutions.

    The first 1×1 convolution of every path is stacked with the shortcut's. The other two layers are
    grouped convolutions.
    """

    def __init__(
        self, in_channels: int, path_count: int, width: int, path_out_channels: int
    ) -> None:
        super().__init__()
        hidden_channels, out_channels = path_count * width, path_count * path_out_channels
        self.widths = [hidden_channels, out_channels]
        self.entry = build_conv_block(in_channels, hidden_channels + out_channels, 1, relu=False)
        self.middle = build_conv_block(hidden_channels, hidden_channels, 3, groups=path_count)
        self.exit = build_conv_block(
            hidden_channels, out_channels, 1, groups=path_count, relu=False
        )

    def forward(self, features: Tensor) -> Tensor:
        """Map `features` (B, in_channels, H, W) to (B, path_count * path_out_channels, H, W)."""
        hidden, shortcut = self.entry(features).split(self.widths, dim=1)
        return (self.exit(self.middle(hidden.relu())) + shortcut).relu_()


class IdentityHead(nn.Module):
    """No head: the predictor reads the levels directly."""

    def forward(self, maps: Maps) -> Maps:
        """Return `maps` unchanged."""
        return maps


class MultiPath(PerLevelHead):
    """ISSD's multi-path head: parallel bottlenecks, concatenated and added to a shortcut.

    Options:
    - `paths`: the number of bottlenecks on each level.
    - `width`: the hidden channels of each bottleneck.
    - `outputs`: the output channels of each bottleneck. The head outputs `paths` times as many.
    """

    def __init__(
        self,
        shapes: Shapes,
        *,
        paths: PositiveInt = 32,
        width: PositiveInt = 32,
        outputs: PositiveInt = 16,
    ) -> None:
        super().__init__(
            shapes, lambda in_channels: MultiPathBlock(in_channels, paths, width, outputs)
        )


class SinglePath(MultiPath):
    """ISSD's single-path head: one bottleneck added to a shortcut.

    Options:
    - `width`: the hidden channels of the bottleneck.
    - `outputs`: its output channels. `width: 216` with `outputs: 512` matches the parameter count
      of `multi_path`.
    """

    def __init__(
        self, shapes: Shapes, *, width: PositiveInt = 128, outputs: PositiveInt = 256
    ) -> None:
        super().__init__(shapes, paths=1, width=width, outputs=outputs)
