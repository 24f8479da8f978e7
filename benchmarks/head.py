"""ISSD's multi-path head as three convolutions, compared with 32 separate paths.

It times the forward and backward pass, on the GPU if there is one, by memory layout and precision.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.cases import Case
from benchmarks.throughput import measure_throughput
from detectors.models.heads.residual import MultiPathBlock
from detectors.models.layers import build_conv_block
from detectors.ops.devices import autocast, get_device_name, get_native_precision, select_device

IN_CHANNELS, PATH_COUNT, WIDTH, PATH_OUT_CHANNELS = 256, 32, 32, 16
LAYOUTS = {"channels-last": torch.channels_last, "channels-first": torch.contiguous_format}


class SeparatePathsBlock(nn.Module):
    """The reference implementation of the multi-path block, with one module per path."""

    def __init__(self) -> None:
        super().__init__()
        self.shortcut = build_conv_block(IN_CHANNELS, PATH_COUNT * PATH_OUT_CHANNELS, 1, relu=False)
        self.paths = nn.ModuleList(
            nn.Sequential(
                build_conv_block(IN_CHANNELS, WIDTH, 1),
                build_conv_block(WIDTH, WIDTH, 3),
                build_conv_block(WIDTH, PATH_OUT_CHANNELS, 1, relu=False),
            )
            for _ in range(PATH_COUNT)
        )

    def forward(self, features: Tensor) -> Tensor:
        """Return ReLU(the concatenated path outputs + the shortcut)."""
        path_outputs = torch.cat([path(features) for path in self.paths], dim=1)
        return (path_outputs + self.shortcut(features)).relu_()


def measure_cases() -> Iterator[Case]:
    """Yield the cases for two feature map sizes."""
    for side in (40, 10):  # two of ISSD320's levels
        yield from measure_head(side, batch_size=32 if torch.cuda.is_available() else 8)


def measure_head(side: int, batch_size: int) -> Iterator[Case]:
    """Yield a case per precision and memory layout, for a `side` × `side` feature map."""
    device = select_device()
    for precision in dict.fromkeys([get_native_precision(device), "fp32"]):
        for name, layout in LAYOUTS.items():
            features = torch.randn(batch_size, IN_CHANNELS, side, side).to(
                device, memory_format=layout
            )
            run_grouped, run_separate = (
                partial(
                    _run_forward_backward,
                    head.to(device, memory_format=layout),  # type: ignore[call-overload]
                    features,
                    precision,
                )
                for head in (
                    MultiPathBlock(IN_CHANNELS, PATH_COUNT, WIDTH, PATH_OUT_CHANNELS),
                    SeparatePathsBlock(),
                )
            )
            title = f"{side}x{side}, {precision}, {name}"
            yield measure_throughput(
                title, batch_size, run_grouped, run_separate, 1, note=get_device_name(device)
            )


def _run_forward_backward(head: nn.Module, features: Tensor, precision: str) -> None:
    inputs = features.detach().requires_grad_()
    with autocast(inputs.device, precision):
        result = head(inputs)
    gradient, *_ = torch.autograd.grad(result, [inputs, *head.parameters()], result.detach())
    gradient[0, 0, 0, 0].item()  # synchronises with the device
