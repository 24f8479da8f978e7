"""Selection of the device, precision and memory format."""

import platform
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import nn

from detectors.ops.torch_internals import tree_map_only

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MIN_TENSOR_CORE_CAPABILITY, _MIN_BF16_CAPABILITY = (7, 0), (8, 0)
_MIN_LARGE_INPUT_SIDE = 300


def select_device() -> torch.device:
    """Return the current CUDA device if there is one, and otherwise the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def get_device_name(device: torch.device) -> str:
    """Return the model name of the GPU or CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def get_native_precision(device: torch.device) -> Literal["fp32", "bf16", "fp16"]:
    """Return a half precision if `device` supports one natively, and otherwise fp32.

    Emulated half precision is slower than fp32.
    """
    if device.type != "cuda":
        features = torch.cpu.get_capabilities()
        return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"
    # Reading the device's properties allocates none of its memory.
    capability = torch.cuda.get_device_capability(device)
    if capability >= _MIN_BF16_CAPABILITY:
        return "bf16"
    return "fp16" if capability >= _MIN_TENSOR_CORE_CAPABILITY else "fp32"


def select_memory_format(
    device: torch.device, input_size: tuple[int, int], model: nn.Module
) -> torch.memory_format:
    """Return the memory format for training `model` at `input_size` (height, width).

    It is channels-last, except for large inputs on AVX2, where weight gradients are faster in
    contiguous format. Depthwise convolutions are several times slower in that format, so a model
    with one always uses channels-last.
    """
    on_avx2 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    convolutions = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    is_depthwise = any(1 < layer.groups == layer.in_channels for layer in convolutions)
    is_large = min(input_size) >= _MIN_LARGE_INPUT_SIDE
    return (
        torch.contiguous_format
        if on_avx2 and is_large and not is_depthwise
        else torch.channels_last
    )


def autocast(device: torch.device, precision: str) -> AbstractContextManager:
    """Return a context manager that runs operations on `device` in `precision`."""
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


def force_float32_output(layer: torch.nn.Module) -> None:
    """Cast the outputs of `layer` to float32. Boxes decoded in bf16 would be off by pixels."""
    layer.register_forward_hook(_cast_outputs_to_float32)


def _cast_outputs_to_float32(_layer: torch.nn.Module, _inputs: object, outputs: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.Tensor.float, outputs)
