"""Large studies: planning time, result reading time, and memory use as runs pass through Ray.

No other tool does these tasks, so each peer value is a fixed budget.
"""

import contextlib
import io
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import yaml

from benchmarks.cases import Case, measure_seconds
from benchmarks.command import DETSWEEP_EXECUTABLE
from detectors.data.synthetic import write_synthetic_dataset
from orchestrator.cli import app
from orchestrator.planning.planner import make_plan
from orchestrator.study.loader import load_study

_SEED_COUNT = 5
_MAX_MEMORY_GROWTH = 1.1
_BUDGET_NOTE = "the peer figure is the budget"


def _write_study(
    directory: Path, run_count: int, seed_count: int = _SEED_COUNT, base_lr: float = 1e-4
) -> Path:
    """Write a grid of 2 widths, 5 weight decays and enough learning rates for `run_count` runs."""
    settings: dict = {"data.path": "shapes", "model.size": 48, "train.precision": "fp32"}
    settings |= {"train.steps": 2, "train.batch": 2, "train.warmup": 0}
    lr_multiples = range(1, run_count // (10 * seed_count) + 1)
    factors = {
        "width": {f"w{n}": {"model.backbone.width": n} for n in (4, 8)},
        "decay": {f"d{n}": {"train.optimizer.weight_decay": n * 1e-4} for n in range(5)},
        "rate": {f"lr{n}": {"train.lr": n * base_lr} for n in lr_multiples},
    }
    study = {"base": "tiny", "set": settings | {"resources.cpus_per_worker": 1}, "factors": factors}
    file = directory / "scale.yaml"
    file.write_text(yaml.safe_dump(study | {"seeds": list(range(seed_count))}), encoding="utf-8")
    return file


def _time_command(name: str, study: Path, store: Path) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        arguments = [name, str(study), "--store", str(store)]
        return measure_seconds(lambda: app(arguments, standalone_mode=False))


def _measure_planning(directory: Path, run_count: int) -> Case:
    store = directory / "empty"
    _time_command("plan", _write_study(directory, 50), store)  # warms up the imports
    # Different learning rates each time, so that no cached result is reused.
    studies = (
        _write_study(directory, run_count, base_lr=base_lr) for base_lr in (1.1e-6, 1.3e-6, 1.7e-6)
    )
    times = [_time_command("plan", study, store) for study in studies]
    return Case(
        f"plan {run_count:,} runs",
        times,
        [5],
        "s",
        1,
        f"{run_count // _SEED_COUNT:,} rows; {_BUDGET_NOTE}",
    )


def _measure_memory_growth(study: Path, store: Path, run_count: int) -> Case:
    command = [DETSWEEP_EXECUTABLE, "run", str(study), "--store", str(store)]
    samples = []  # runs started, timestamp, and the processes' unique set size in megabytes
    with tempfile.TemporaryFile() as output:
        with psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT) as process:
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    processes = [process, *process.children(recursive=True)]
                    memory = sum(member.memory_full_info().uss for member in processes) / 1e6
                    samples.append((len(list(store.glob("runs/*"))), time.monotonic(), memory))
                time.sleep(1)
        output.seek(0)
        if process.returncode:
            raise RuntimeError(output.read().decode())
    early = [sample for sample in samples if 0.2 * run_count <= sample[0] < 0.4 * run_count]
    late = [sample for sample in samples if 0.8 * run_count <= sample[0] < run_count]
    runs_per_second = (late[-1][0] - early[0][0]) / (late[-1][1] - early[0][1])
    return Case(
        f"memory after {run_count:,} runs through Ray",
        [memory for *_, memory in late],
        [memory * _MAX_MEMORY_GROWTH for *_, memory in early],
        "MB",
        1,
        f"last fifth of the runs; the budget is the second fifth's plus 10%; "
        f"{runs_per_second:.1f} runs/s",
    )


def _measure_result_reading(directory: Path, store: Path, trained_count: int) -> Iterator[Case]:
    study = _write_study(directory, 2 * trained_count, 2 * _SEED_COUNT)
    for row in make_plan(load_study(study), "fp32").rows:
        for original, copy in zip(row[:_SEED_COUNT], row[_SEED_COUNT:], strict=True):
            shutil.copytree(store / "runs" / original.id, store / "runs" / copy.id)
    for name in ("status", "table"):
        first_call_seconds, *times = (_time_command(name, study, store) for _ in range(4))
        note = (
            f"half the runs are copies; first call {first_call_seconds:.3g} s, with imports; "
            f"{_BUDGET_NOTE}"
        )
        yield Case(f"{name} of {2 * trained_count:,} finished runs", times, [3], "s", 1, note)


def measure_cases(planned_count: int = 10_000, trained_count: int = 500) -> Iterator[Case]:
    """Yield the cases for planning `planned_count` runs, and for running `trained_count`."""
    with tempfile.TemporaryDirectory() as temp_directory:
        directory, store = Path(temp_directory), Path(temp_directory) / "store"
        write_synthetic_dataset(directory / "shapes", {"train": 4, "test": 2})
        yield _measure_planning(directory, planned_count)
        yield _measure_memory_growth(_write_study(directory, trained_count), store, trained_count)
        yield from _measure_result_reading(directory, store, trained_count)
