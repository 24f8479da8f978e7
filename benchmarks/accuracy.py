"""COCO AP and training time of `fast`, compared with `small` and torchvision's recipe.

The networks differ; the `study` benchmark compares equal work. Each run has one core.
"""

import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

import experiments
from benchmarks.cases import Case, get_benchmark_scale, measure_seconds
from benchmarks.command import (
    DETSWEEP_EXECUTABLE,
    get_bccd_directory,
    run_in_empty_store,
    run_study,
)
from benchmarks.peers import run_ray_baseline
from orchestrator.planning.planner import make_plan
from orchestrator.store import Store
from orchestrator.study.loader import load_study
from orchestrator.study.recipes import read_yaml_mapping

LONGER_STEPS = 1400
PEER_STEPS, DETSWEEP_STEPS = 120, 100  # in the study of four rows
COMMON_SETTINGS = {"eval.protocol": "coco", "resources.cpus_per_worker": 1}


class RunResults(NamedTuple):
    """The AP in percent and the training time of each run."""

    ap: list[float]
    seconds: list[float]  # of training

    def __str__(self) -> str:
        return f"mean AP {statistics.fmean(self.ap):.1f}"


def measure_cases() -> Iterator[Case]:
    """Yield time and AP cases for BCCD, each of DETSWEEP_DATASETS, and a four-row study."""
    bccd = {"data.path": get_bccd_directory(), "data.train": "trainval", "data.eval": "test"}
    dataset_paths = filter(None, os.environ.get("DETSWEEP_DATASETS", "").split(os.pathsep))
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        store = Path(os.environ.get("DETSWEEP_BENCHMARK_STORE") or directory / "store")

        def run_seeds(study: dict, seeds: list[int]) -> RunResults:
            return _train_study(
                study | {"set": study["set"] | COMMON_SETTINGS, "seeds": seeds}, directory, store
            )

        small = run_seeds({"base": "small", "set": bccd}, [0, 1, 2])
        # A stored run may have shared its core. A step of `small` costs the same on any dataset.
        min_seconds = [min(small.seconds)]
        for name, overrides, target_ratio, target_gain in (
            ("fast", {}, 8, 0),
            (f"fast, {LONGER_STEPS} steps", {"train.steps": LONGER_STEPS}, 3, 3),
        ):
            fast = run_seeds({"base": "fast", "set": bccd | overrides}, [0, 1, 2])
            yield from _build_cases(
                f"BCCD, {name}",
                fast,
                small._replace(seconds=min_seconds),
                target_ratio,
                target_gain,
            )
        for path in map(Path, dataset_paths):
            fast = run_seeds(_generate_baseline_study(path.resolve(), directory), [0])
            small = run_seeds({"base": "small", "set": {"data.path": str(path.resolve())}}, [0])
            small = small._replace(seconds=[min(small.seconds + min_seconds)])
            yield from _build_cases(f"{path.name}, as `init` fits it", fast, small, 1, 0)
        yield from _measure_four_row_study(bccd | {"eval.protocol": "coco"}, directory)


def _train_study(study: dict, directory: Path, store: Path) -> RunResults:
    runs = run_study(store, _write_study(study, directory), "--scale", str(get_benchmark_scale()))
    records = [Store(str(store)).get_run_directory(run["id"]).provenance.read() for run in runs]
    times = [sum(attempt.seconds for attempt in record.attempts) for record in records if record]
    return RunResults([100 * run["metrics"]["AP"] for run in runs], times)


def _write_study(study: dict, directory: Path) -> Path:
    (file := directory / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    return file


def _generate_baseline_study(dataset: Path, directory: Path) -> dict:
    (file := directory / "fitted.yaml").unlink(missing_ok=True)
    subprocess.run(
        [DETSWEEP_EXECUTABLE, "init", dataset, "--out", file], check=True, capture_output=True
    )
    return {key: read_yaml_mapping(file)[key] for key in ("base", "set")}


def _build_cases(
    name: str,
    detsweep_results: RunResults,
    peer_results: RunResults,
    target_ratio: float,
    target_gain: float,
) -> Iterator[Case]:
    yield Case(f"{name}: time", detsweep_results.seconds, peer_results.seconds, "s", target_ratio)
    target_ap_ratio = 1 + target_gain / statistics.median(peer_results.ap)
    yield Case(
        f"{name}: AP",
        detsweep_results.ap,
        peer_results.ap,
        "%",
        target_ap_ratio,
        f"{detsweep_results}; the peer's {peer_results}",
    )


def _measure_four_row_study(data: dict, directory: Path) -> Iterator[Case]:
    """Time each side end to end, from an empty store."""

    def write_ablation_study(name: str, steps: int) -> Path:
        study = read_yaml_mapping(experiments.STUDIES / f"{name}.yaml")
        settings = data | {"train.steps": max(1, round(steps * get_benchmark_scale()))}
        return _write_study(study | {"set": settings, "seeds": [0]}, directory)

    plan = make_plan(load_study(write_ablation_study("finetune", PEER_STEPS)), "fp32")
    configs = [run.config.model_dump_json() for run in plan.training_runs]
    file, detsweep_results, peer = (
        write_ablation_study("finetune-fast", DETSWEEP_STEPS),
        RunResults([], []),
        RunResults([], []),
    )
    detsweep_results.seconds.append(
        measure_seconds(
            lambda: detsweep_results.ap.extend(
                100 * run["metrics"]["AP"] for run in run_in_empty_store(file)
            )
        )
    )
    peer.seconds.append(
        measure_seconds(
            lambda: peer.ap.extend(
                100 * metrics["AP"]
                for metrics in run_ray_baseline(lambda peer: peer.run_torchvision_trials(configs))
            )
        )
    )
    yield from _build_cases(
        "BCCD, four rows, beside the glued stack", detsweep_results, peer, 10, 0
    )
