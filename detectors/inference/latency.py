"""Batch-1 latency measurement, and detection of other load on the device."""

import logging
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import cache
from typing import TypedDict

import numpy as np
import psutil
import torch

from detectors.config.evaluation import PostprocessConfig
from detectors.models.detector import Detector, detect_in_original_pixels
from detectors.ops.devices import DTYPES, autocast, get_device_name

_WARM_UP_CALLS, _MIN_CALLS, _MAX_CALLS, _TARGET_SECONDS = 3, 5, 200, 1.0
_MIN_CALLS_FOR_PERCENTILES, _PERCENTILES = 20, (10, 90)
_LOAD_SAMPLE_SECONDS = 0.3
_MAX_IDLE_CORES, _MAX_IDLE_PERCENT = 0.25, 5


class Latency(TypedDict):
    """Median batch-1 times in milliseconds, and the name of the device."""

    device: str
    forward_ms: float  # the network alone
    total_ms: float  # from a decoded image to its boxes: resizing, the network and NMS
    spread_ms: tuple[float, float]  # the 10th and 90th percentiles of the total time


def measure_latency(
    detector: Detector,
    image: np.ndarray,
    postprocess_config: PostprocessConfig,
    device: torch.device,
    precision: str,
) -> Latency:
    """Return the median times on `image`, RGB uint8 (H, W, 3), with batch norm fused."""
    network = detector.for_inference().to(device)
    sizes = torch.tensor([[image.shape[1], image.shape[0]]], device=device)

    def prepare_input() -> torch.Tensor:
        pixels = torch.from_numpy(network.resize(image))
        return pixels[None].permute(0, 3, 1, 2).to(device)

    def detect_image() -> object:
        return detect_in_original_pixels(
            network, prepare_input(), sizes, postprocess_config, precision
        )

    prepared_input = prepare_input()
    cast_weights(network, precision)
    with torch.inference_mode(), autocast(device, precision):
        forward_ms = measure_median_ms(lambda: network(prepared_input), device)
        total_times_ms = _measure_times_ms(detect_image, device, _MIN_CALLS_FOR_PERCENTILES)
    low, high = np.percentile(total_times_ms, _PERCENTILES).tolist()
    return Latency(
        device=get_device_name(device),
        forward_ms=forward_ms,
        total_ms=statistics.median(total_times_ms),
        spread_ms=(low, high),
    )


def cast_weights(network: torch.nn.Module, precision: str) -> None:
    """Cast convolution and linear layers to `precision`, in place.

    Autocast would otherwise convert them on every call, unlike in a deployed model.
    """
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.to(DTYPES[precision])


def measure_median_ms(call: Callable[[], object], device: torch.device) -> float:
    """Return the median duration of `call` on `device` in milliseconds, after a warm-up."""
    return statistics.median(_measure_times_ms(call, device, _MIN_CALLS))


def _measure_times_ms(
    call: Callable[[], object], device: torch.device, min_calls: int
) -> list[float]:
    def time_call() -> float:
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    for _ in range(_WARM_UP_CALLS):
        time_call()
    seconds = [time_call() for _ in range(min_calls)]
    while len(seconds) < _MAX_CALLS and sum(seconds) < _TARGET_SECONDS:
        seconds.append(time_call())
    return [1000 * duration for duration in seconds]


def is_device_busy(device: torch.device) -> bool:
    """Return True if another process is using `device`, or if its load cannot be read."""
    return _is_gpu_busy(device) if device.type == "cuda" else _is_cpu_busy()


def _is_cpu_busy() -> bool:
    process = psutil.Process()
    process_seconds = time.process_time()
    percents = psutil.cpu_percent(_LOAD_SAMPLE_SECONDS, percpu=True)
    process_seconds = time.process_time() - process_seconds
    allowed_cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else []
    core_percents = [
        percent for core, percent in enumerate(percents) if core in allowed_cores
    ] or percents
    other_load = sum(core_percents) / 100 - process_seconds / _LOAD_SAMPLE_SECONDS
    return other_load > max(_MAX_IDLE_CORES, len(core_percents) * _MAX_IDLE_PERCENT / 100)


def _is_gpu_busy(device: torch.device) -> bool:
    """Check utilisation only, since an idle worker that holds GPU memory does not affect timing."""
    torch.cuda.synchronize(device)
    time.sleep(_LOAD_SAMPLE_SECONDS)
    gpu = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    command = ["nvidia-smi", f"--id={gpu}", "--query-gpu=utilization.gpu"]

    def is_loaded() -> bool:
        load = subprocess.check_output([*command, "--format=csv,noheader,nounits"], timeout=30)
        return int(load) > _MAX_IDLE_PERCENT

    try:
        if not is_loaded():
            return False
        time.sleep(1)  # the load is an average over up to a second, so it may be our own
        return is_loaded()
    except (OSError, subprocess.SubprocessError, ValueError) as error:
        _warn_about_unknown_load(str(error))
        return True


@cache
def _warn_about_unknown_load(cause: str) -> None:
    hint = "timing needs `nvidia-smi` on the PATH, and a whole GPU rather than a MIG slice"
    logging.getLogger(__name__).warning(f"the GPU's load cannot be read ({cause}); {hint}")
