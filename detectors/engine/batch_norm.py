"""Batch norm synchronised over all workers, on any device. torch's supports only GPUs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from detectors.ops import distributed
from detectors.ops.torch_internals import fused_shared_batch_norm


class SyncBatchNormMode(TorchFunctionMode):
    """A context in which every training-mode `F.batch_norm` call uses all workers' images."""

    was_used = False

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is F.batch_norm and kwargs and kwargs["training"]:
            self.was_used, func = True, _apply_sync_batch_norm
        return func(*args, **(kwargs or {}))


def _apply_sync_batch_norm(
    features: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if features.is_cuda:
        arguments = (features, weight, bias, running_mean, running_var, eps, momentum)
        return fused_shared_batch_norm(
            *arguments, torch.distributed.group.WORLD, distributed.get_world_size()
        )
    with torch.no_grad():
        # The statistics have the running buffers' dtype, or without buffers that of the input.
        unused_running_stats = torch.zeros(2, features.shape[1], device=features.device)
        # Sums of squares lose precision, so ranks exchange them in float64.
        mean, variance = (
            statistic.double()
            for statistic in torch.batch_norm_update_stats(
                features, unused_running_stats[0], unused_running_stats[1], 0
            )
        )
        value_count = features.numel() // features.shape[1]
        local_sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * value_count
        total_count, value_sum, square_sum = distributed.all_reduce_sum(local_sums)
        mean = value_sum / total_count
        variance = (square_sum / total_count - mean**2).clamp_(min=0)
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.float(), momentum)
            running_var.lerp_((variance * total_count / (total_count - 1)).float(), momentum)
    return _SyncNormalization.apply(
        features, weight, bias, mean.float(), variance.float(), total_count.float(), eps
    )


class _SyncNormalization(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        total_count: Tensor,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(features, weight, mean, torch.rsqrt(variance + eps), total_count)
        return F.batch_norm(features, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, mean, inverse_std, total_count = ctx.saved_tensors
        gain = torch.ones_like(mean) if weight is None else weight
        _, weight_gradient, bias_gradient = torch.ops.aten.native_batch_norm_backward(
            gradient, features, gain, None, None, mean, inverse_std, True, 0.0, [False, True, True]
        )
        mean_gradient, mean_projection = (
            distributed.all_reduce_sum(torch.stack([bias_gradient, weight_gradient])) / total_count
        )
        # gain * inverse_std * (gradient - mean_gradient - mean_projection * normalised features),
        # computed with torch's batch norm kernels.
        input_gradient = _apply_affine(
            features, mean, -mean_projection * inverse_std, -mean_gradient
        ).add_(gradient)
        zeros = torch.zeros_like(mean)
        needs_gradient = ctx.needs_input_grad
        return (
            _apply_affine(input_gradient, zeros, gain * inverse_std, zeros),
            weight_gradient if needs_gradient[1] else None,
            bias_gradient if needs_gradient[2] else None,
            *[None] * 4,
        )


def _apply_affine(features: Tensor, centre: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Return (features - centre) * scale + shift, per channel."""
    return F.batch_norm(features, centre, torch.zeros_like(centre), scale, shift, False, 0.0, 1.0)
