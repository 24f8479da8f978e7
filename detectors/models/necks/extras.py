"""SSD's extra stages, which extend the backbone with coarser levels."""

from itertools import count
from typing import Annotated, Literal

from pydantic import Field, PositiveInt
from torch import nn

from detectors.base.errors import InputError
from detectors.maps import Maps, Shapes, list_levels
from detectors.models.layers import build_conv_block

MAX_LEVELS = 16
_GEOMETRY = {"halve": (3, 2, 1), "k3p0": (3, 1, 0), "k4p1": (4, 1, 1)}  # kernel, stride, padding


class Extras(nn.Module):
    """SSD's extra stages c6, c7, ...: each is a 1×1 convolution, then a stride-2 3×3.

    Options:
    - `levels`: the total number of levels, including the existing ones.
    - `widths`: the output channels of each stage. The last value repeats.
    - `tail`: final stages with stride 1, named by kernel size and padding (`k3p0`, `k4p1`).
    - `squeeze`: in a stride-2 stage, the 1×1 has its input's channels divided by this. By default
      it has half the stage's output channels.
    - `norm`: use batch norm instead of biases.
    - `rectified`: if false, input and output maps are those before the ReLU, as in LRF.
    """

    def __init__(
        self,
        shapes: Shapes,
        *,
        levels: Annotated[int, Field(gt=0, le=MAX_LEVELS)],
        widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (512, 256),
        tail: tuple[Literal["k3p0", "k4p1"], ...] = (),
        squeeze: PositiveInt | None = None,
        norm: bool = True,
        rectified: bool = True,
    ) -> None:
        super().__init__()
        existing_levels = list_levels(shapes)
        strided_count = levels - len(existing_levels) - len(tail)
        if strided_count < 0:
            raise InputError(
                f"should be at least {len(existing_levels) + len(tail)} (the existing levels plus "
                f"`tail`), not {levels}",
                "levels",
            )
        self.source, self.rectified = existing_levels[-1], rectified
        self.stages = nn.ModuleDict()
        names = (name for number in count(6) if (name := f"c{number}") not in shapes)
        in_channels, side = shapes[self.source].channels, min(shapes[self.source].grid)
        for index, kind in enumerate(["halve"] * strided_count + list(tail)):
            width = widths[min(index, len(widths) - 1)]
            hidden_channels = max(
                1, in_channels // squeeze if squeeze and kind == "halve" else width // 2
            )
            kernel_size, stride, padding = _GEOMETRY[kind]
            reduction = build_conv_block(in_channels, hidden_channels, 1, norm=norm)
            if (
                side + 2 * padding < kernel_size
            ):  # pad an input smaller than the kernel to give one cell
                padding_before = (kernel_size - side) // 2
                reduction.append(
                    nn.ZeroPad2d((padding_before, kernel_size - side - padding_before) * 2)
                )
                side, padding = kernel_size, 0
            output_block = build_conv_block(
                hidden_channels,
                width,
                kernel_size,
                stride=stride,
                padding=padding,
                norm=norm,
                relu=rectified,
            )
            self.stages[next(names)] = nn.Sequential(reduction, output_block)
            in_channels, side = width, (side + 2 * padding - kernel_size) // stride + 1

    def forward(self, maps: Maps) -> Maps:
        """Return `maps` with the extra levels appended."""
        maps, features = dict(maps), maps[self.source]
        for name, stage in self.stages.items():
            maps[name] = features = stage(features if self.rectified else features.relu())
        return maps
