"""All uses of torch's private API. tests/test_internals.py detects changes to it."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules._functions import SyncBatchNorm
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

BatchNorm = nn.modules.batchnorm._BatchNorm
foreach_multiply, foreach_lerp = torch._foreach_mul_, torch._foreach_lerp_
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
shape_as_tensor = torch._shape_as_tensor
fused_shared_batch_norm = SyncBatchNorm.apply


class MultiplyAddCounter(TorchDispatchMode):
    """Count multiply-adds in `total`, using torch's FLOP formulas.

    torch's FlopCounterMode imports the compiler, which takes seconds.
    """

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result) // 2
        elif func.name() == "torchvision::deform_conv2d":
            self.total += result.numel() * args[1].shape[1:].numel()
        return result


def get_buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the buffer dictionary of `module`. Unlike `named_buffers`, it includes None values."""
    return module._buffers


def get_forward_hooks(module: nn.Module) -> list[dict]:
    """Return the dictionaries of forward hooks and forward pre-hooks of `module`."""
    return [module._forward_hooks, module._forward_pre_hooks]


def import_compiler() -> None:
    """Import `torch._dynamo`, which would delay the first optimizer by over a second."""
    importlib.import_module("torch._dynamo")


def mark_dynamic(tensor: Tensor, dimension: int) -> None:
    """Tell `torch.compile` that `dimension` of `tensor` may vary in size."""
    importlib.import_module("torch._dynamo").maybe_mark_dynamic(tensor, dimension)


def get_default_compile_cache_directory() -> str:
    """Return TorchInductor's default cache directory."""
    return importlib.import_module("torch._inductor.runtime.cache_dir_utils").default_cache_dir()
