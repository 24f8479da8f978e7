"""The `gpu` benchmark's measurements for the other recipes. Compilation dominates its run time."""

from collections.abc import Iterator

from benchmarks import gpu
from benchmarks.cases import Case


def measure_cases() -> Iterator[Case]:
    """Yield the throughput, peak memory and latency cases of each recipe."""
    with gpu.prepare_gpu_benchmark() as root:
        for recipe in ("ssd300-resnet50", "issd320", "lrf300"):
            yield from gpu.measure_recipe(recipe, root, batch_size=32, steps=40)
