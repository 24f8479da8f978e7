"""transformers' losses, computed over the global batch of all workers.

They are not sums over images: DETR averages over queries, D-FINE weights a batch's matched and
unmatched queries, and denoising depends on the image with the most objects. So each worker gathers
the outputs, computes the global batch's loss, and backpropagates through its own images.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from detectors.models.detector import Losses, Targets
from detectors.ops import distributed

DENOISING_FUNCTION_NAME = (
    "get_contrastive_denoising_training_group"  # in a model's module, and not public
)


def compute_global_batch_losses(net: Any, image: Tensor, targets: Targets) -> Losses:
    """Return this worker's loss term and image count. Every rank must call this.

    `image` is the normalised local batch (B, 3, H, W), and `targets` has one entry per image.
    """
    shards = distributed.all_gather(
        [{key: value.cpu() for key, value in target.items()} for target in targets]
    )
    labels = [_convert_target(target, image.device) for shard in shards for target in shard]
    start_index = sum(map(len, shards[: distributed.get_rank()]))
    local_slice = slice(start_index, start_index + len(targets))
    with (
        _patch_denoising(net, local_slice, image.device),
        _patch_loss_function(net, local_slice, len(labels)),
    ):
        loss = net(pixel_values=image, labels=labels).loss
    # Summed over workers, the value and the gradient are the global batch size times the loss's.
    term = len(targets) * loss.detach() + len(labels) * (loss - loss.detach())
    return {"set": term}, image.new_tensor(len(targets), dtype=torch.float32)


def _convert_target(target: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    top_left, bottom_right = target["boxes"].to(device).split(2, dim=1)
    boxes = torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], 1)
    return {"class_labels": target["labels"].to(device), "boxes": boxes}


@contextmanager
def _patch_denoising(net: nn.Module, local_slice: slice, device: torch.device) -> Iterator[None]:
    """Sample the denoising noise for the global batch, identically on every worker."""
    module = sys.modules[type(net).__module__]
    if (original_function := getattr(module, DENOISING_FUNCTION_NAME, None)) is None:
        yield
        return
    seed = distributed.broadcast_from_rank_zero(int(torch.randint(2**31, ())))

    def sample_local_group(*arguments: Any, **options: Any) -> tuple:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            classes, boxes, *other_outputs = original_function(*arguments, **options)
        return (
            (classes, boxes, *other_outputs)
            if classes is None
            else (classes[local_slice], boxes[local_slice], *other_outputs)
        )

    setattr(module, DENOISING_FUNCTION_NAME, sample_local_group)
    try:
        yield
    finally:
        setattr(module, DENOISING_FUNCTION_NAME, original_function)


@contextmanager
def _patch_loss_function(net: Any, local_slice: slice, global_batch_size: int) -> Iterator[None]:
    """Make `net.loss_function` gather all workers' outputs and compute in float32."""
    library_loss: Callable = net.loss_function

    def compute_loss(*arguments: Any, **options: Any) -> tuple:
        # Stacked layer outputs are (B, layers, ...) in RT-DETR's family, (layers, B, ...) in DETR.
        batch_dim = 0 if "enc_topk_logits" in options else 1

        def gather_value(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return _gather_outputs(
                value.float(), batch_dim if value.ndim == 4 else 0, local_slice, global_batch_size
            )

        global_arguments, global_options = (
            [*map(gather_value, arguments)],
            {key: gather_value(v) for key, v in options.items()},
        )
        outputs = [
            value
            for value in (*global_arguments, *global_options.values())
            if isinstance(value, Tensor)
        ]
        if torch.stack([value.isnan().any() for value in outputs]).any():  # matching would raise
            return sum(value.sum() for value in outputs), {}, None
        with torch.autocast(outputs[0].device.type, enabled=False):
            return library_loss(*global_arguments, **global_options)

    net.loss_function = compute_loss
    try:
        yield
    finally:
        net.loss_function = library_loss


def _gather_outputs(values: Tensor, dim: int, local_slice: slice, global_batch_size: int) -> Tensor:
    """Concatenate all workers' `values` along `dim`. Only the local slice keeps its gradient."""
    if distributed.get_world_size() == 1:
        return values
    values = values.movedim(dim, 0)
    global_values = values.new_zeros(global_batch_size, *values.shape[1:])
    global_values[local_slice] = values.detach()
    distributed.all_reduce_sum(global_values)
    return torch.cat(
        [global_values[: local_slice.start], values, global_values[local_slice.stop :]]
    ).movedim(0, dim)
