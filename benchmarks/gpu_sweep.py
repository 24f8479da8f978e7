"""Small runs that share one GPU and its cores, compared with the same runs in sequence.

The workers are warmed-up processes, as in a study, but there is no Ray, store or MLflow.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch

from benchmarks.cases import Case, measure_seconds
from benchmarks.networks import build_untrained_config
from detectors.data.dataset import read_ground_truth
from detectors.engine.trainer import Trainer
from detectors.ops.devices import get_native_precision, select_device


def measure_sweep(root: Path, worker_count: int, batch_size: int, steps: int) -> Case:
    """Return the time of `worker_count` concurrent runs against that of sequential ones."""
    train = partial(_train_small_recipe, root, batch_size)
    concurrent_seconds, sequential_seconds = (
        _time_runs(train, worker_count, concurrency, steps) for concurrency in (worker_count, 1)
    )
    name = f"{worker_count} runs of `small` at once, beside one at a time"
    return Case(name, [concurrent_seconds], [sequential_seconds], "s", 3, f"{steps} steps each")


def _time_runs(train: Callable[[int], None], run_count: int, concurrency: int, steps: int) -> float:
    context = multiprocessing.get_context("spawn")
    initializer_arguments = (
        train,
        max(1, torch.get_num_threads() // concurrency),
        context.Barrier(concurrency),
    )
    with ProcessPoolExecutor(concurrency, context, _warm_up_worker, initializer_arguments) as pool:
        list(pool.map(int, range(concurrency)))  # waits until every worker has warmed up
        return measure_seconds(lambda: list(pool.map(train, [steps] * run_count)))


def _warm_up_worker(train: Callable[[int], None], thread_count: int, barrier: Barrier) -> None:
    torch.set_num_threads(thread_count)
    torch.backends.cudnn.benchmark = True
    train(1)
    barrier.wait()


def _train_small_recipe(root: Path, batch_size: int, steps: int) -> None:
    device = select_device()
    config = build_untrained_config(
        "small", batch_size, f"train.precision={get_native_precision(device)}"
    )
    list(Trainer(config, read_ground_truth(root / "VOCdevkit", "train"), device).train_until(steps))
