"""Copying, saving and restoring the tensors of a module."""

import copy
import zlib
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from detectors.ops.torch_internals import get_buffer_slots, get_forward_hooks


def copy_to_cpu(tensor: Tensor) -> Tensor:
    """Return a detached, contiguous CPU copy of `tensor`."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def compute_tensor_checksum(tensors: dict[str, Tensor], checksum: int = 0) -> int:
    """Return the CRC-32 of `tensors`, continuing from `checksum`.

    They must be contiguous CPU tensors.
    """
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(
                tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum
            )
    return checksum


def select_by_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries of `tensors` whose names start with `prefix`, with the prefix removed."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def get_state_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the `state_dict` of `module`, without the non-tensor values of `get_extra_state`."""
    return {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}


def load_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Load `tensors` into `module` strictly. A buffer may be None or differ in shape."""
    device = next(module.parameters()).device
    for path, layer in module.named_modules():
        for name, buffer in get_buffer_slots(layer).items():
            stored = tensors.get(f"{path}.{name}".lstrip("."))
            if stored is not None and (buffer is None or buffer.shape != stored.shape):
                get_buffer_slots(layer)[name] = stored.to(device, copy=True)
    extra_state = {
        n: value for n, value in module.state_dict().items() if not isinstance(value, Tensor)
    }
    module.load_state_dict(extra_state | tensors)


class _DetachOnCopyMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_module[Module: nn.Module](module: Module) -> Module:
    """Return a deep copy of `module`, with its closures and hooks rebound to the copy.

    `copy.deepcopy` alone rejects a stored activation, and leaves hooks bound to the original.
    """
    # Iterators cannot be copied. The dry run rejects a plugin that advances one.
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    copies: dict[int, Any] = {id(v): v for v in attributes if isinstance(v, Iterator)}
    with _DetachOnCopyMode():
        copied = copy.deepcopy(module, copies)
    for layer in copied.modules():
        namespaces: list[dict] = [vars(layer), *get_forward_hooks(layer)]
        for functions in namespaces:
            for name, function in functions.items():
                if isinstance(function, FunctionType) and function.__closure__:
                    functions[name] = _rebind_closure(function, copies)
    return copied


def _rebind_closure(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """Return a copy of `function` whose closure refers to `copies`, keyed by original id."""
    cells = tuple(
        CellType(copies[id(cell.cell_contents)])
        if cell != CellType() and id(cell.cell_contents) in copies
        else cell
        for cell in function.__closure__ or ()
    )
    rebound = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, cells
    )
    rebound.__kwdefaults__ = function.__kwdefaults__
    vars(rebound).update(vars(function))
    return rebound
