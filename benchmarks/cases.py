"""The result type and the timing functions that all benchmarks share."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """Repeated measurements of detsweep (`ours`) and a `peer`, and the `target` ratio.

    Higher is better for the unit `%` and for units that end in `/s`.
    """

    name: str
    ours: Sequence[float]
    peer: Sequence[float]
    unit: str
    target: float
    note: str = ""

    def summarize_results(self) -> dict[str, object]:
        """Return the medians, their ratio and their ranges. A ratio above 1 favours detsweep."""
        our_median, peer_median = statistics.median(self.ours), statistics.median(self.peer)
        return {
            "name": self.name,
            "ours": our_median,
            "peer": peer_median,
            "unit": self.unit,
            "ratio": our_median / peer_median
            if self.unit.endswith(("/s", "%"))
            else peer_median / our_median,
            "target": self.target,
            "ours_range": [min(self.ours), max(self.ours)],
            "peer_range": [min(self.peer), max(self.peer)],
            "note": self.note,
        }


def get_benchmark_scale() -> float:
    """Return the fraction of their work that long benchmarks do: DETSWEEP_BENCHMARK_SCALE, or 1."""
    return float(os.environ.get("DETSWEEP_BENCHMARK_SCALE", 1))


def scale_repeats(repeats: int) -> range:
    """Return a range of `repeats` times the benchmark scale, with at least one element."""
    return range(max(1, round(repeats * get_benchmark_scale())))


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall-clock duration of `function()` in seconds."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_interleaved(
    run_detsweep: Callable[[], object], run_peer: Callable[[], object], repeats: int = 5
) -> tuple[list[float], list[float], str]:
    """Return each side's durations in seconds, and a note on the warm-up calls.

    The calls are interleaved, so that drift affects both sides equally.
    """
    warm_up_note = (
        f"first call {measure_seconds(run_detsweep):.3g} s, peer's "
        f"{measure_seconds(run_peer):.3g} s"
    )
    pairs = [
        (measure_seconds(run_detsweep), measure_seconds(run_peer)) for _ in scale_repeats(repeats)
    ]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs], warm_up_note
