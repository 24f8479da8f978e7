"""Orchestration overhead of near-empty trials, from a cold start until all processes exit.

detsweep's trials build, train, checkpoint and score a very small detector. The peer's train a
linear layer, and save nothing.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.cases import Case, measure_seconds
from benchmarks.command import run_in_empty_store
from benchmarks.peers import run_ray_baseline
from detectors.data.synthetic import write_synthetic_dataset

TRIAL_COUNT, STEPS = 16, 2


def measure_cases() -> Iterator[Case]:
    """Yield the total time of `TRIAL_COUNT` trials on each side."""
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        write_synthetic_dataset(directory / "shapes", {"train": 4, "test": 2})
        settings = {"data.path": "shapes", "model.size": 48, "model.backbone.width": 4}
        settings |= {"train.steps": STEPS, "train.batch": 2, "train.warmup": 0}
        lr_levels = {f"lr{n}": {"train.lr": (n + 1) * 1e-4} for n in range(TRIAL_COUNT)}
        study = {"base": "tiny", "set": settings, "factors": {"rate": lr_levels}}
        (directory / "study.yaml").write_text(yaml.safe_dump(study))
        times = [
            measure_seconds(lambda: run_in_empty_store(directory / "study.yaml")) for _ in range(3)
        ]
    peer_seconds = measure_seconds(
        lambda: run_ray_baseline(lambda baseline: baseline.run_empty_trials(TRIAL_COUNT, STEPS))
    )
    yield Case(
        f"{TRIAL_COUNT} almost empty trials", times, [peer_seconds], "s", 8, "the peer runs once"
    )
