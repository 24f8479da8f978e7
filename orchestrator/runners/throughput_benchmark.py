"""A short measurement of training throughput, for `doctor --benchmark`."""

import tempfile
from pathlib import Path

import torch

from detectors.config.train import Precision
from detectors.data.synthetic import write_synthetic_dataset
from detectors.ops.devices import get_native_precision
from orchestrator.estimation.throughput import measure_step_seconds
from orchestrator.study.recipes import load_config

_IMAGE_COUNT = 64
_BATCH_SIZES = {"small": 8, "ssd300": 32, "ssd300-resnet50": 32}
_CPU_RECIPES = ("small",)


def measure_training_throughput(
    device: torch.device, thread_count: int
) -> list[tuple[str, int, Precision, float]]:
    """Return the recipe, batch size, precision and images per second of each benchmark.

    The models are not compiled, and train on synthetic image files.
    """
    precision, throughputs = get_native_precision(device), []
    with tempfile.TemporaryDirectory() as data_directory:
        write_synthetic_dataset(Path(data_directory), {"train": _IMAGE_COUNT, "test": 1})
        overrides = [
            f"data.path={data_directory}",
            "data.train=train",
            "data.eval=test",
            "train.lr=1e-6",
        ]
        overrides += ["model.backbone.weights=null", "train.steps=1000", "train.compile=false"]
        for recipe in _BATCH_SIZES if device.type == "cuda" else _CPU_RECIPES:
            batch_size = _BATCH_SIZES[recipe]
            config = load_config(recipe, [*overrides, f"train.batch={batch_size}"])
            seconds_per_step = measure_step_seconds(
                config.resolve_defaults(_IMAGE_COUNT, precision, "voc07"), device, thread_count
            )
            throughputs.append((recipe, batch_size, precision, batch_size / seconds_per_step))
    return throughputs
