"""Checks of one machine, for `doctor` and `run`. A check that fails raises InputError."""

import os
import shutil
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from detectors.base.errors import InputError
from detectors.config.train import Precision
from detectors.engine.loaders import SHARED_MEMORY_HINT, SHARED_MEMORY_PATH, LoaderPool
from detectors.ops.devices import DTYPES, autocast, get_device_name, get_native_precision
from detectors.plugins import describe_error

_RELATIVE_TOLERANCE = 0.05  # of the largest value; bf16 keeps about two digits
_BATCH_SHAPE = (32, 3, 512, 512)
_MIN_SHARED_MEMORY_BYTES = 2**30  # for 16 loaders that each prefetch two such batches
_ALL_REDUCE_BYTES = 32 * 2**20
_DEVICE_BUSY_MESSAGES = ("out of memory", "busy or unavailable")


def list_devices(gpu_count: int) -> list[torch.device]:
    """Return the first `gpu_count` GPUs, or the CPU if it is 0. Raise InputError if torch sees
    fewer.
    """
    if (visible_count := torch.cuda.device_count()) < gpu_count:
        hint = "check that `nvidia-smi` works there, and that torch is a build for CUDA"
        problem = f"Ray counts {gpu_count} GPUs, but torch {torch.__version__} sees {visible_count}"
        raise InputError(f"{problem}; {hint}")
    return [torch.device("cuda", index) for index in range(gpu_count)] or [torch.device("cpu")]


def check_convolutions(gpu_count: int, precisions: Sequence[str] = tuple(DTYPES)) -> str:
    """Check a convolution on each device in each of `precisions`, and return a summary.

    torch lists a GPU even if the GPU or its driver is too old, and fails only when it is used.
    """
    descriptions = []
    for device in list_devices(gpu_count):
        try:
            # An older GPU would only emulate bf16, and no run chooses it there.
            lacks_bf16 = device.type == "cuda" and get_native_precision(device) != "bf16"
            tested_precisions = [name for name in precisions if not (lacks_bf16 and name == "bf16")]
            failed_precisions = [
                precision
                for precision in tested_precisions
                if not _is_convolution_correct(device, precision)
            ]
            descriptions.append(f"{get_device_name(device)} in {', '.join(tested_precisions)}")
        except RuntimeError as error:
            if not any(message in str(error) for message in _DEVICE_BUSY_MESSAGES):
                problem = f"a convolution on {device} fails with {describe_error(error)}"
                raise InputError(f"{problem}. {_build_install_hint(device)}") from None
            descriptions.append(f"{device} (skipped, since other processes are using it)")
            continue
        if failed_precisions:
            problem = f"a convolution on {device} is wrong in {' and '.join(failed_precisions)}"
            raise InputError(f"{problem}. {_build_install_hint(device)}")
    summaries = (f"{descriptions.count(name)} x {name}" for name in dict.fromkeys(descriptions))
    return "; ".join(summaries)


def detect_native_precisions(gpu_count: int) -> set[Precision]:
    """Return the precision that `auto` resolves to on each device. GPUs are checked first."""
    if gpu_count:
        check_convolutions(gpu_count, ["fp32"])
    return {get_native_precision(device) for device in list_devices(gpu_count)}


def _is_convolution_correct(device: torch.device, precision: str) -> bool:
    """Compare a forward and backward pass on `device` with the CPU's in double precision."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(n, 16, side, side, generator=generator) for n, side in ((2, 12), (16, 3))]

    def run_convolution(
        feature_maps: torch.Tensor, kernel: torch.Tensor, precision: str
    ) -> list[torch.Tensor]:
        with autocast(feature_maps.device, precision):
            output = torch.conv2d(feature_maps, kernel.requires_grad_())
        (gradient,) = torch.autograd.grad(output.float().square().mean(), kernel)
        return [tensor.detach().cpu().double() for tensor in (output, gradient)]

    expected = run_convolution(inputs[0].double(), inputs[1].double(), "fp32")
    actual = run_convolution(inputs[0].to(device), inputs[1].to(device), precision)
    pairs = zip(actual, expected, strict=True)
    return all(
        (value - reference).abs().max() < _RELATIVE_TOLERANCE * reference.abs().max()
        for value, reference in pairs
    )


def _build_install_hint(device: torch.device) -> str:
    if device.type != "cuda":
        return f"Reinstall torch {torch.__version__}, or set another train.precision"
    cuda_version, architectures = (
        torch.version.cuda,
        " ".join(torch.cuda.get_arch_list()) or "recent GPUs",
    )
    return (
        f"torch {torch.__version__} is built for CUDA {cuda_version} and {architectures}. Install "
        f"a driver for "
        "that CUDA (580 or newer for CUDA 13), or a torch for the version that `nvidia-smi` shows, "
        "as with `pip install torch torchvision --index-url https://download.pytorch.org/whl/cu126`"
    )


class _ConstantBatches:
    def __getitem__(self, key: int) -> torch.Tensor:
        return torch.full(_BATCH_SHAPE, key, dtype=torch.uint8)


def check_loader() -> str:
    """Check that shared memory is large enough and carries a loader's batches. Return a summary."""
    free_bytes = shutil.disk_usage(SHARED_MEMORY_PATH).free
    summary = f"{SHARED_MEMORY_PATH} has {free_bytes / 2**20:,.0f} MiB free"
    if free_bytes < _MIN_SHARED_MEMORY_BYTES:
        effect = "below 1,024 MiB the data loaders for GPUs may use a slower transfer method"
        raise InputError(f"{summary}, and {effect}; {SHARED_MEMORY_HINT}")
    for key, batch in enumerate(LoaderPool(1, False, _ConstantBatches()).fetch_batches(range(3))):
        if not (batch.is_shared() and batch.min() == batch.max() == key):
            raise InputError(
                f"a batch was not transferred through {SHARED_MEMORY_PATH}; {SHARED_MEMORY_HINT}"
            )
    return f"batches come through shared memory; {summary}"


def check_collective(device: torch.device, byte_count: int = 4) -> None:
    """Check an all-reduce of `byte_count` bytes. Every rank of the process group must call this.

    NCCL connects only at the first collective.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
    values = torch.ones(byte_count // 4, device=device)
    dist.all_reduce(values)
    if values[-1].item() != dist.get_world_size():
        raise InputError(
            f"an all-reduce over the workers gave a wrong sum on {os.uname().nodename}"
        )


def measure_collective_throughput(device: torch.device) -> float:
    """Return the all-reduce throughput on `device`, in bytes per second."""
    durations = []
    for _ in range(3):  # the first includes the connection time
        start_time = time.perf_counter()
        check_collective(device, _ALL_REDUCE_BYTES)
        durations.append(time.perf_counter() - start_time)
    return _ALL_REDUCE_BYTES / min(durations)
