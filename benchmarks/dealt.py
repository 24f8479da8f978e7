"""False positive rate on trained seeds of one recipe, split at random into two rows."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np

import detsweep
from benchmarks.cases import Case, get_benchmark_scale
from benchmarks.seeds import STUDY_COUNT
from benchmarks.simulated import (
    MAX_SEEDS,
    SEED_STRATEGIES,
    STRATEGY_LABELS,
    Scenario,
    SimulatedStudy,
    has_verdict,
)
from orchestrator.api import load_manifest_and_store
from orchestrator.statistics.noise import Run
from orchestrator.store.matches import read_resampled

SEED_COUNT = 48
STUDY_YAML = f"""
base: tiny
set:
  data: {{path: drawn, train: train, eval: val}}
  augment: flip
  train: {{optimizer: adamw, lr: 4e-3, warmup: 4, steps: 40, batch: 8}}
seeds: {list(range(SEED_COUNT))}
"""


def train_seeds(directory: Path) -> tuple[list[Run], int]:
    """Train every seed, and return the runs and the number of test images."""
    (file := directory / "study.yaml").write_text(STUDY_YAML)
    detsweep.run(file, directory / "store")
    manifest, store = load_manifest_and_store(file, directory / "store")
    runs = []
    for run in manifest.runs:
        resampled = read_resampled(
            store.get_evaluation_directory(run), manifest.rows[0].data.protocol, "mAP"
        )
        observed = store.get_status(run).metrics["mAP"]
        assert resampled and observed is not None
        runs.append(Run(run.id, observed, resampled.values))
    assert resampled
    return runs, resampled.groups


def measure_cases() -> Iterator[Case]:
    """Yield the false positive rate of each strategy for adding seeds."""
    with tempfile.TemporaryDirectory() as directory:
        runs, image_count = train_seeds(Path(directory))
    scores, rng = [100 * run.observed for run in runs], np.random.default_rng(0)

    def sample_study() -> SimulatedStudy:
        order = [runs[index] for index in rng.permutation(SEED_COUNT)]
        return SimulatedStudy(
            Scenario([0, 0]), {"0": order[:MAX_SEEDS], "1": order[-MAX_SEEDS:]}, image_count
        )

    note = f"no peer: 5 is promised. mAP {np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}"
    for strategy in SEED_STRATEGIES:
        repetitions = range(max(2, round(STUDY_COUNT * get_benchmark_scale() / 2)))
        rate = 100 * fmean(
            has_verdict(strategy(sample_study(), "clear"), "clear") for _ in repetitions
        )
        name = f"false clear, {STRATEGY_LABELS[strategy]}"
        yield Case(name, [max(rate, 1e-9)], [5], "in 100", 1, note)
