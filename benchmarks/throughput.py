"""Throughput comparisons, in images per second."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch

from benchmarks.cases import Case, measure_interleaved


def measure_throughput(
    name: str,
    image_count: int,
    run_detsweep: Callable[[], object],
    run_peer: Callable[[], object],
    target: float,
    repeats: int = 5,
    note: str = "",
) -> Case:
    """Return a case in images/s. Each call of either side processes `image_count` images."""
    our_seconds, peer_seconds, warm_up_note = measure_interleaved(run_detsweep, run_peer, repeats)
    our_throughputs, peer_throughputs = (
        [image_count / s for s in side] for side in (our_seconds, peer_seconds)
    )
    return Case(
        name,
        our_throughputs,
        peer_throughputs,
        "images/s",
        target,
        f"{warm_up_note}; {note}".rstrip("; "),
    )


def create_step_runner(loop: Iterator[float], steps: int) -> Callable[[], object]:
    """Return a function that runs `steps` more steps of `loop`, and synchronises the device."""

    def run_steps() -> None:
        list(islice(loop, steps))
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return run_steps
