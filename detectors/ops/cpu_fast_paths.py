"""Data-dependent fast paths for the CPU, with fixed-shape fallbacks for accelerators.

Reading a tensor's values is free on a CPU. It synchronizes an accelerator, and it breaks the graph
under `torch.compile`, so in those cases each function returns the worst case, whose shape is fixed.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_CACHE_ELEMENTS = 2**17
_DEVICE_ELEMENTS = 2**25


def can_read_values(tensor: Tensor) -> bool:
    """Return whether the values of `tensor` can be read without a device sync or a graph break."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()


def find_covering_rows(mask: Tensor) -> Tensor:
    """Return indices into the flattened `mask` that include every true element."""
    if can_read_values(mask):
        return mask.flatten().nonzero()[:, 0]
    return torch.arange(mask.numel(), device=mask.device)


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return a differentiable `table[rows]`. `rows` must come from `find_covering_rows`."""
    return _TakeRows.apply(table, rows) if can_read_values(table) else table


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = table.shape
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Page faults on the zeros dominate this pass. NumPy requests huge pages; torch does not.
        zeros = torch.from_numpy(np.zeros(ctx.shape.numel() * gradient.itemsize, np.uint8))
        table_gradient = zeros.view(gradient.dtype).view(ctx.shape)
        return table_gradient.index_copy_(0, ctx.saved_tensors[0], gradient), None


def compute_upper_bound(counts: Tensor, limit: int) -> int:
    """Return an upper bound on `counts`, clamped to the range 1 to `limit`."""
    return max(1, min(int(counts.max()), limit)) if can_read_values(counts) else limit


def get_chunk_row_count(tensor: Tensor, width: int) -> int:
    """Return how many rows of `width` elements to process per chunk on the device of `tensor`.

    A chunk fits in a CPU's cache, or bounds an accelerator's memory use.
    """
    return max(1, (_CACHE_ELEMENTS if can_read_values(tensor) else _DEVICE_ELEMENTS) // width)


def list_chunk_slices(rows: Tensor, width: int) -> list[slice]:
    """Return slices that divide `rows` into chunks of `get_chunk_row_count` rows.

    Under `torch.compile` there is one slice, since the compiler would unroll the loop.
    """
    if torch.compiler.is_compiling():
        return [slice(None)]
    chunk_size = get_chunk_row_count(rows, width)
    return [slice(start, start + chunk_size) for start in range(0, len(rows), chunk_size)]
