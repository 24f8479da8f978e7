"""A head of plain convolutions, as in RetinaNet and FCOS."""

from itertools import pairwise

from pydantic import PositiveInt
from torch import nn

from detectors.maps import Shapes
from detectors.models.heads.per_level import PerLevelHead
from detectors.models.layers import build_conv_block


class Convs(PerLevelHead):
    """A stack of 3×3 convolutions with batch norm and ReLU on each level, as in RetinaNet.

    Options:
    - `depth`: the number of convolutions.
    - `width`: their output channels. The default is the level's channel count.
    """

    def __init__(
        self, shapes: Shapes, *, depth: PositiveInt = 2, width: PositiveInt | None = None
    ) -> None:
        def build_tower(in_channels: int) -> nn.Module:
            widths = [in_channels] + [width or in_channels] * depth
            return nn.Sequential(*(build_conv_block(*pair, 3) for pair in pairwise(widths)))

        super().__init__(shapes, build_tower)
