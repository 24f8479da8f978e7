"""End-to-end time of studies on BCCD, with equal steps and networks on both sides.

The peer is Tune, Train and MLflow around torchvision's SSD recipe. Each side runs once.
"""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

import experiments
from benchmarks.cases import Case, get_benchmark_scale, measure_seconds
from benchmarks.command import get_bccd_directory, run_in_empty_store
from benchmarks.networks import describe_precision
from benchmarks.peers import run_ray_baseline
from orchestrator.planning.planner import make_plan
from orchestrator.study.loader import load_study
from orchestrator.study.recipes import read_yaml_mapping

ABLATION_STEPS = 100


def measure_cases() -> Iterator[Case]:
    """Yield the cases for an ablation study and a sweep of schedules."""
    data = {"data.path": get_bccd_directory(), "data.train": "trainval", "data.eval": "test"}
    ablation = read_yaml_mapping(experiments.STUDIES / "finetune.yaml")
    steps = round(ABLATION_STEPS * get_benchmark_scale())
    ablation |= {"set": data | {"train.steps": steps}, "seeds": [0, 1]}
    yield from measure_study(f"4 rows, 2 seeds, {steps} steps", ablation, 3)

    milestones = [(first, first + gap) for first in (40, 50, 60, 70) for gap in (10, 20)]
    schedules = {
        f"{a}-{b}": {"train.schedule": {"type": "step", "at": [a, b]}} for a, b in milestones
    }
    sweep = {"base": "small", "set": data | {"train.steps": 90}, "factors": {"drops": schedules}}
    yield from measure_study("8 schedules, 90 steps", sweep, 6)


def measure_study(name: str, study: dict, target: float) -> Iterator[Case]:
    """Run `study` on both sides, and yield a time case and an mAP case."""
    our_metrics: list[dict] = []
    peer_metrics: list[dict] = []
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "study.yaml"
        file.write_text(yaml.safe_dump(study, sort_keys=False))
        configs = [
            run.config.model_dump_json()
            for run in make_plan(load_study(file), "fp32").training_runs
        ]
        our_seconds = measure_seconds(
            lambda: our_metrics.extend(run["metrics"] for run in run_in_empty_store(file))
        )
    peer_seconds = measure_seconds(
        lambda: peer_metrics.extend(
            run_ray_baseline(lambda peer: peer.run_torchvision_trials(configs))
        )
    )
    yield Case(name, [our_seconds], [peer_seconds], "s", target, describe_precision())
    scores = [[100 * metrics["mAP"] for metrics in side] for side in (our_metrics, peer_metrics)]
    note = "means {:.1f} and {:.1f}".format(*map(statistics.fmean, scores))
    yield Case(f"{name}: mAP of the runs", scores[0], scores[1], "%", 1, note)
