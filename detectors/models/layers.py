"""Layers and tensor operations that several components share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch.nn.functional as F
from torch import Tensor, nn


def init_kaiming(layer: nn.Conv2d, *, has_relu: bool = True) -> nn.Conv2d:
    """Apply He initialisation by fan-in to `layer`, zero its bias, and return it."""
    # Fan-in counts one group's inputs, so grouped and stacked layers are scaled like separate ones.
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu" if has_relu else "linear")
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def build_conv_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    *,
    stride: int = 1,
    padding: int | None = None,
    dilation: int = 1,
    groups: int = 1,
    norm: bool = True,
    relu: bool = True,
) -> nn.Sequential:
    """Return a convolution, then batch norm if `norm` (else a bias), then ReLU if `relu`.

    `padding` defaults to "same" padding.
    """
    padding = dilation * (kernel_size // 2) if padding is None else padding
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=not norm
    )
    block = nn.Sequential(init_kaiming(conv, has_relu=relu or norm))
    if norm:
        block.append(nn.BatchNorm2d(out_channels))
    if relu:
        block.append(nn.ReLU(inplace=True))
    return block


def resize_features(features: Tensor, grid: Sequence[int], *, bilinear: bool = False) -> Tensor:
    """Resize `features` (B, C, H, W) to `grid` (height, width).

    Interpolation is nearest, or if `bilinear`, bilinear with aligned corners.
    """
    if tuple(features.shape[2:]) == tuple(grid):
        return features
    if bilinear:
        return F.interpolate(features, tuple(grid), mode="bilinear", align_corners=True)
    return F.interpolate(features, tuple(grid), mode="nearest")


class ResizingConv(nn.Conv2d):
    """A 1×1 convolution over maps of equal channel count, resized to `grid` and concatenated.

    Both steps are linear, so each map is convolved before it is upsampled.
    """

    def __init__(
        self, source_count: int, source_channels: int, out_channels: int, grid: tuple[int, int]
    ) -> None:
        super().__init__(source_count * source_channels, out_channels, 1, bias=False)
        init_kaiming(self)
        self.grid = grid

    def forward(self, sources: Sequence[Tensor]) -> Tensor:  # type: ignore[override]
        """Return (B, out_channels, *grid) for `sources`, each (B, source_channels, H, W)."""
        weights = self.weight.chunk(len(sources), dim=1)
        total = resize_features(
            F.conv2d(sources[0], weights[0], self.bias), self.grid, bilinear=True
        )
        for source, weight in zip(sources[1:], weights[1:], strict=True):
            total = total + resize_features(F.conv2d(source, weight), self.grid, bilinear=True)
        return total


def max_pool_to_grid(features: Tensor, grid: tuple[int, int]) -> Tensor:
    """Max-pool `features` to `grid` (height, width), with a power-of-two window if one fits."""
    sides = tuple(int(side) for side in features.shape[2:])  # constants, also to the ONNX tracer
    if sides == grid:
        return features
    for window in (2, 4, 8, 16, 32):
        if tuple(-(-side // window) for side in sides) == grid:
            shortfalls = [-side % window for side in sides]
            # Pad just enough to reach the far edge: 4 for LRF at 300 pixels, and none at 512.
            padding = [min(cells, window // 2) for cells in shortfalls]
            return F.max_pool2d(features, window, padding=padding)
    return F.adaptive_max_pool2d(features, grid)


@contextmanager
def remove_single_cell_strides(component: nn.Module) -> Iterator[None]:
    """Set stride 1 on each "same" convolution that receives only 1×1 maps in the `with` block.

    The output is unchanged. With a larger stride, torch 2.14 computes an incorrect weight gradient
    for such a layer on a CPU in bf16.
    """
    input_shapes = defaultdict(set)
    hooks = [
        layer.register_forward_pre_hook(
            lambda conv, inputs: input_shapes[conv].add(inputs[0].shape[2:])
        )
        for layer in component.modules()
        if isinstance(layer, nn.Conv2d) and layer.stride != (1, 1)
    ]
    yield
    for hook in hooks:
        hook.remove()
    for conv, shapes in input_shapes.items():
        same_padding = (
            d * (k - 1) / 2 for k, d in zip(conv.kernel_size, conv.dilation, strict=True)
        )
        if shapes == {(1, 1)} and conv.padding == tuple(same_padding):
            conv.stride = (1, 1)
