"""Training throughput from JPEG files, batch-1 latency and peak memory on a GPU.

It needs no Ray or MLflow. The peer of SSD300-VGG16 is torchvision's, in mixed precision.
torchvision has none of the other networks, so their peer is our own code in eager fp32. Each side
runs alone and continuously: interleaving would let its loaders prefetch, and hide the input cost.
"""

import resource
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks import gpu_sweep
from benchmarks.cases import Case, measure_seconds, scale_repeats
from benchmarks.networks import build_peer_model, build_untrained_config
from benchmarks.peers import torchvision_ssd
from benchmarks.synthetic import VOC_LIKE, create_temp_dataset
from benchmarks.throughput import create_step_runner
from detectors.data.dataset import read_ground_truth
from detectors.data.samples import load_image
from detectors.data.split import Split
from detectors.engine.compilation import release_gpu_memory
from detectors.engine.loaders import count_warmup_steps
from detectors.engine.trainer import Trainer
from detectors.inference.latency import cast_weights, measure_latency, measure_median_ms
from detectors.models.build import build_detector
from detectors.ops.devices import autocast, get_device_name, get_native_precision, select_device

_TARGET_IMAGES_PER_SECOND = 1500
_REPEATS = 3


@dataclass
class _Measurement:
    throughputs: list[float]
    peak_gibibytes: float  # reserved memory, which includes that of CUDA graphs; 0 on a CPU
    note: str
    latency_ms: float = 0


def measure_cases() -> Iterator[Case]:
    """Yield the cases of SSD300-VGG16, and of a sweep of small runs on one GPU."""
    with prepare_gpu_benchmark() as root:
        training, *other_cases = measure_recipe("ssd300", root, batch_size=32, steps=40)
        yield training
        name = "ssd300 beside the rate wanted of an H100"
        yield Case(
            name,
            training.ours,
            [_TARGET_IMAGES_PER_SECOND],
            "images/s",
            1,
            get_device_name(select_device()),
        )
        yield from other_cases
        yield gpu_sweep.measure_sweep(root, worker_count=5, batch_size=8, steps=200)


def prepare_gpu_benchmark() -> AbstractContextManager[Path]:
    """Configure this process like a GPU worker, and return a temporary dataset's context."""
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    torch.backends.cudnn.benchmark = True
    # The peer's loader holds a file open for each tensor in flight.
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    return create_temp_dataset(VOC_LIKE, 512)


def measure_recipe(recipe: str, root: Path, batch_size: int, steps: int) -> Iterator[Case]:
    """Yield the throughput, peak memory and latency cases of `recipe` on the dataset in `root`."""
    device, split = select_device(), read_ground_truth(root / "VOCdevkit", "train")
    measurement = _measure_detsweep(
        recipe, split, batch_size, steps, f"train.precision={get_native_precision(device)}"
    )
    release_gpu_memory()
    if recipe == "ssd300":
        name = f"{recipe} beside torchvision in mixed precision"
        peer_measurement = _measure_torchvision(recipe, root, split, batch_size, steps)
    else:
        name = f"{recipe} beside our eager fp32"
        peer_measurement = _measure_detsweep(
            recipe, split, batch_size, steps, "train.precision=fp32", "train.compile=false"
        )
    release_gpu_memory()

    note = f"{measurement.note}; peer's {peer_measurement.note}; {get_device_name(device)}"
    yield Case(
        f"{name}: training",
        measurement.throughputs,
        peer_measurement.throughputs,
        "images/s",
        2,
        note,
    )
    if measurement.peak_gibibytes:
        yield Case(
            f"{name}: peak memory",
            [measurement.peak_gibibytes],
            [peer_measurement.peak_gibibytes],
            "GiB",
            1,
        )
    yield Case(
        f"{name}: batch-1 latency", [measurement.latency_ms], [peer_measurement.latency_ms], "ms", 2
    )


def _measure_detsweep(
    recipe: str, split: Split, batch_size: int, steps: int, *overrides: str
) -> _Measurement:
    device, config = select_device(), build_untrained_config(recipe, batch_size, *overrides)
    trainer = Trainer(config, split, device)

    def reset_timers() -> None:
        trainer.input_wait_seconds = trainer.training_seconds = 0.0

    measurement = _measure_training_loop(
        trainer.train_until(config.train.length), batch_size, steps, reset_timers
    )
    measurement.note += (
        f", {trainer.input_wait_seconds / trainer.training_seconds:.0%} waiting for data"
    )
    measurement.note += f", {trainer.compile_status or 'eager'}"
    image, precision = load_image(split, 0), config.train.precision
    latency = measure_latency(trainer.model, image, config.eval, device, precision)
    measurement.latency_ms = latency["total_ms"]
    return measurement


def _measure_torchvision(
    recipe: str, root: Path, split: Split, batch_size: int, steps: int
) -> _Measurement:
    device = select_device()
    detector = build_detector(build_untrained_config(recipe, batch_size).model, len(split.classes))
    model = build_peer_model(recipe, detector, len(split.classes)).to(device)
    samples = torchvision_ssd.VocSamples(root, split.classes)
    mixed_precision = get_native_precision(device) != "fp32"
    measurement = _measure_training_loop(
        torchvision_ssd.train_model(model, samples, batch_size, lambda _: 1e-6, mixed_precision),
        batch_size,
        steps,
    )
    measurement.latency_ms = _measure_torchvision_latency_ms(
        model.eval(), load_image(split, 0), device
    )
    return measurement


def _measure_training_loop(
    loop: Generator, batch_size: int, steps: int, after_warm_up: Callable[[], None] = lambda: None
) -> _Measurement:
    warm_up_seconds = measure_seconds(create_step_runner(loop, count_warmup_steps(select_device())))
    after_warm_up()
    if on_gpu := torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    throughputs = [
        batch_size * steps / measure_seconds(create_step_runner(loop, steps))
        for _ in scale_repeats(_REPEATS)
    ]
    peak_gibibytes = torch.cuda.max_memory_reserved() / 2**30 if on_gpu else 0
    loop.close()  # stops its loader processes
    return _Measurement(throughputs, peak_gibibytes, f"warm-up {warm_up_seconds:.3g} s")


def _measure_torchvision_latency_ms(
    model: torch.nn.Module, image: np.ndarray, device: torch.device
) -> float:
    def detect_image() -> None:
        (detections,) = model([torch.from_numpy(image).to(device).permute(2, 0, 1) / 255])
        detections["boxes"].cpu()

    precision = get_native_precision(device)
    cast_weights(model, precision)
    with torch.inference_mode(), autocast(device, precision):
        return measure_median_ms(detect_image, device)
