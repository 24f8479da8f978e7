"""Counting a network's multiply-adds by intercepting its operations."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from detectors.models.layers import ResizingConv
from detectors.ops.torch_internals import BatchNorm, MultiplyAddCounter

MACS_VERSION = 2  # the first release counted only convolution and linear layers


def count_macs(network: nn.Module, images: Tensor) -> tuple[int, int | None]:
    """Return the multiply-adds per image, and the minimum cells per image at any batch norm.

    Every convolution and matrix product counts, whichever layer or function performs it. The second
    value is None if `network` has no batch norm.
    """
    counter, cell_counts = MultiplyAddCounter(), []
    totals_before: list[int] = []

    def record_output(layer: nn.Module, _inputs: object, output: Any) -> None:
        if isinstance(layer, BatchNorm):
            cell_counts.append(output.numel() // layer.num_features // len(images))
        elif isinstance(layer, ResizingConv):  # count the equivalent unoptimised convolution
            counter.total = totals_before.pop() + output.numel() * layer.weight.shape[1:].numel()

    hooks = [layer.register_forward_hook(record_output) for layer in network.modules()]
    hooks += [
        layer.register_forward_pre_hook(lambda *_: totals_before.append(counter.total))
        for layer in network.modules()
        if isinstance(layer, ResizingConv)
    ]
    # Fused kernels would hide the products inside attention and recurrent layers.
    previous_flags = torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), counter:
            network(images)
    finally:
        torch.backends.mha.set_fastpath_enabled(previous_flags[0])
        torch.backends.mkldnn.enabled = previous_flags[1]
        for hook in hooks:
            hook.remove()
    return counter.total // len(images), min(cell_counts, default=None)
