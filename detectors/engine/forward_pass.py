"""The forward pass from a batch to its losses: eager or compiled, local or distributed."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from detectors.engine.batch_norm import SyncBatchNormMode
from detectors.models.detector import Batch, Detector, Losses
from detectors.ops.devices import autocast
from detectors.ops.torch_internals import mark_dynamic

_MIN_PADDED_OBJECTS = 16

ForwardPass = Callable[[Batch], Losses]


@dataclass(frozen=True)
class EagerPass:
    """Computes a batch's losses under autocast, with synchronised batch norm if that is set."""

    model: Detector
    loss: nn.Module
    precision: str
    sync_batch_norm: SyncBatchNormMode | None
    network: Callable[..., Any] | None = None  # if set, it is called instead of `model`

    def __call__(self, batch: Batch) -> Losses:
        return self.model.losses(self._run_network, self.loss, batch)

    def _run_network(self, *inputs: object) -> Any:
        with autocast(self.model.device, self.precision), self.sync_batch_norm or nullcontext():
            return (self.model if self.network is None else self.network)(*inputs)

    def compile_graph(self, *, with_loss: bool, **options: Any) -> ForwardPass:
        """Return a compiled pass: the network, and the loss too if `with_loss`.

        `options` are passed to `torch.compile`.
        """
        if not with_loss:
            return replace(self, network=torch.compile(self.model, dynamic=False, **options))
        return partial(
            _run_with_padded_targets, torch.compile(self.__call__, dynamic=False, **options)
        )


def _run_with_padded_targets(compiled_pass: ForwardPass, batch: Batch) -> Losses:
    """Pad the targets to a power of two, since each target count needs its own CUDA graph.

    One compiled graph handles every count.
    """
    object_count = batch.labels.shape[1]
    padding = max(_MIN_PADDED_OBJECTS, 1 << (object_count - 1).bit_length()) - object_count
    boxes, labels = (
        F.pad(batch.boxes, (0, 0, 0, padding)),
        F.pad(batch.labels, (0, padding), value=-1),
    )
    mark_dynamic(boxes, 1)
    mark_dynamic(labels, 1)
    return compiled_pass(Batch(batch.images, boxes, labels))


class _DdpWrapper(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, forward: ForwardPass, batch: Batch) -> Losses:
        return forward(batch)


def wrap_in_ddp(model: Detector, *, find_unused_parameters: bool) -> DistributedDataParallel:
    """Return a module that takes a pass and a batch, and averages gradients over the workers."""
    return DistributedDataParallel(
        _DdpWrapper(model), broadcast_buffers=False, find_unused_parameters=find_unused_parameters
    )
