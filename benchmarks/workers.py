"""Two CPU workers, compared with plain DistributedDataParallel without synchronised batch norm.

Both sides use our network, loss and batches, so the difference is the communication cost.
"""

import copy
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.cases import Case
from benchmarks.networks import CPU, DISPLAY_NAMES, build_untrained_config, describe_precision
from benchmarks.synthetic import VOC_LIKE, create_temp_dataset
from benchmarks.throughput import create_step_runner, measure_throughput
from detectors.data.dataset import read_ground_truth
from detectors.engine.trainer import Trainer
from detectors.ops.devices import autocast
from orchestrator.cluster import WORKER_ENVIRONMENT

_WORKER_COUNT = 2


def measure_cases() -> Iterator[Case]:
    """Yield the throughput case of the `small` recipe."""
    os.environ.update(WORKER_ENVIRONMENT)  # for both sides
    with create_temp_dataset(VOC_LIKE, 64) as root:
        yield measure_workers("small", root, batch_size=16, steps=4, repeats=7)


def measure_workers(recipe: str, root: Path, batch_size: int, steps: int, repeats: int) -> Case:
    """Run both sides in `_WORKER_COUNT` processes, and return rank 0's case."""
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(_WORKER_COUNT, context) as pool,
    ):
        arguments = (Path(directory, "rendezvous"), recipe, root, batch_size, steps, repeats)
        futures = [pool.submit(_measure_on_rank, rank, *arguments) for rank in range(_WORKER_COUNT)]
        return futures[0].result()


def _measure_on_rank(
    rank: int,
    rendezvous_file: Path,
    recipe: str,
    root: Path,
    batch_size: int,
    steps: int,
    repeats: int,
) -> Case:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous_file.as_uri(), world_size=_WORKER_COUNT, rank=rank)
    config = build_untrained_config(recipe, batch_size)
    trainer = Trainer(config, read_ground_truth(root / "VOCdevkit", "train"), CPU)
    loops = (
        trainer.train_until(config.train.length),
        _run_plain_ddp_loop(trainer, copy.deepcopy(trainer.model)),
    )
    name = f"{DISPLAY_NAMES[recipe]}, batch {batch_size} on {_WORKER_COUNT} workers"
    run_detsweep, run_peer = (create_step_runner(loop, steps) for loop in loops)
    case = measure_throughput(
        name, batch_size * steps, run_detsweep, run_peer, 0.9, repeats, describe_precision()
    )
    dist.destroy_process_group()
    return case


def _run_plain_ddp_loop(trainer: Trainer, model: torch.nn.Module) -> Iterator[float]:
    train, ddp = trainer.config.train, DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), train.lr, 0.9, weight_decay=5e-4, fused=True)
    for step in count():
        ((images, boxes, labels),) = trainer.batches[step]
        with autocast(CPU, train.precision):
            outputs = ddp(images.contiguous(memory_format=trainer.memory_format))
        terms, positives = trainer.loss(*outputs, model.anchors, boxes, labels)
        optimizer.zero_grad()
        (sum(terms.values()) / positives.clamp(min=1)).backward()
        if train.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_norm, foreach=True)
        optimizer.step()
        yield step
