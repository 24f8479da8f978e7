"""A study whose training steps a test can count and pause, and assertions for fault recovery."""

import json
import os
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

import psutil

from orchestrator.planning.planner import make_plan
from orchestrator.study.loader import load_study
from tests import studies
from tests.studies import COMMAND, read_weights_by_run, run_locally, write_study

STEPS, CHECKPOINT_INTERVAL = 12, 4
TIMEOUT_SECONDS = 600


def wait_until(condition, *commands):
    """Return the first true value of `condition()`. Fail early if one of `commands` exits."""

    def check_condition():
        if not (value := condition()):
            for command in commands:
                assert command.poll() is None, command.output
        return value

    return studies.wait_until(
        check_condition, TIMEOUT_SECONDS, lambda: [c.output for c in commands]
    )


class BackgroundCommand(subprocess.Popen):
    """A subprocess that writes its output to files, so it never blocks on a full pipe."""

    def __init__(self, arguments, directory, env=None):
        self._output_files = [
            directory / f"{time.monotonic_ns()}.{stream}" for stream in ("out", "err")
        ]
        with (
            self._output_files[0].open("w") as stdout_file,
            self._output_files[1].open("w") as stderr_file,
        ):
            super().__init__(
                list(map(str, arguments)),
                cwd=directory,
                env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=stdout_file,
                stderr=stderr_file,
            )

    @property
    def stdout_text(self):
        """The stdout so far."""
        return self._output_files[0].read_text()

    @property
    def output(self):
        """The stdout so far, followed by the stderr."""
        return self.stdout_text + self._output_files[1].read_text()

    def assert_exit_status(self, status):
        """Assert that the process exits with `status` and no traceback, and return it."""
        assert self.wait(TIMEOUT_SECONDS) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self

    def __exit__(self, *_):
        if self.poll() is None:
            for child in psutil.Process(self.pid).children():
                child.kill()
            self.kill()
        self.wait()


class InstrumentedStudy:
    """A study whose loss is `FaultInjectionLoss`, controlled by files in `control_directory`."""

    def __init__(self, directory, set=None, **keys):
        self.directory, self.control_directory = directory, directory / "control"
        self.store = directory / "detsweep-store"
        shutil.copy(Path(__file__).with_name("fault_injection_plugin.py"), directory)
        settings = {
            "loss": {
                "type": "fault_injection_plugin:FaultInjectionLoss",
                "control": str(self.control_directory),
            },
            "train.steps": STEPS,
            "train.checkpoint_every": CHECKPOINT_INTERVAL,
            "train.precision": "fp32",
        }
        self.study = write_study(directory, set=settings | (set or {}), **keys)
        # Cache the plugin's dry run here, where it is faster than in each command's new process.
        make_plan(load_study(self.study), "fp32")
        self.control_directory.mkdir()

    def train_reference(self, *overrides):
        """Train the study without faults or Ray, and return its store directory."""
        disabled_directory = self.control_directory.rename(self.directory / "aside")
        run_locally(self.study, self.directory / "undisturbed", *overrides)
        disabled_directory.rename(self.control_directory)
        return self.directory / "undisturbed"

    def start_command(self, *arguments):
        """Start `detsweep run` on the study in the background."""
        return BackgroundCommand([*COMMAND, "run", self.study, *arguments], self.directory)

    def add_breakpoint(self, step, seed=0, rank=0):
        """Make `rank` of the run with `seed` pause once, at the start of `step`."""
        key = f"{seed}-{step}-{rank}"
        (self.control_directory / f"hold-{key}").touch()
        return Breakpoint(self.control_directory / f"held-{key}")

    def count_steps(self, fault="none"):
        """Return how often each (seed, step) of the runs with `fault` started."""
        log_file = self.control_directory / "steps"
        lines = map(str.split, log_file.read_text().splitlines() if log_file.exists() else [])
        return Counter(
            (int(seed), int(step)) for logged_fault, seed, step in lines if logged_fault == fault
        )

    def list_repeated_steps(self, seed=0):
        """Assert that every step of `seed` ran, and return each step once per repetition."""
        counts = self.count_steps()
        assert all(counts[seed, step] for step in range(STEPS))
        return [step for step in range(STEPS) for _ in range(counts[seed, step] - 1)]


class Breakpoint:
    """A pause of one worker, which lasts while `file` exists."""

    def __init__(self, file):
        self._file = file

    def wait_until_reached(self, *commands):
        """Wait until the worker pauses, and return its host name and process id."""
        wait_until(self._file.exists, *commands)
        host, pid = self._file.read_text().split()
        return host, int(pid)

    def resume_worker(self):
        """Let the paused worker continue."""
        self._file.unlink()


def list_checkpoints_at(store, step, seed=0):
    """Return the checkpoint files at `step` of the runs with `seed`."""
    run_directories = [file.parent for file in store.glob("runs/*/provenance.json")]
    seed_directories = [
        run for run in run_directories if _read_json(run / "config.json")["seed"] == seed
    ]
    checkpoint_directories = [
        store / "checkpoints" / _read_json(run / "provenance.json")["trunk"]
        for run in seed_directories
    ]
    return [
        file
        for directory in checkpoint_directories
        for file in directory.glob(f"*-{step}-*.safetensors")
    ]


def read_attempts(store):
    """Return the recorded attempts of each run in `store`, ordered by seed."""
    run_directories = sorted(
        store.glob("runs/*"), key=lambda run: _read_json(run / "config.json")["seed"]
    )
    return [_read_json(run / "provenance.json")["attempts"] for run in run_directories]


def _read_json(file):
    return json.loads(file.read_text())


def read_results(store):
    """Return the metrics and per-class scores of each run in `store`, by run id."""
    records = {
        file.parts[-4]: _read_json(file) for file in store.glob("runs/*/evaluations/*/result.json")
    }
    return {run_id: (result["metrics"], result["per_class"]) for run_id, result in records.items()}


def assert_same_runs(store, reference_store, run_ids=None):
    """Assert that weights, detections and scores are bit-identical in both stores."""
    expected = read_weights_by_run(reference_store)
    run_ids = run_ids or sorted(expected)
    assert run_ids and read_results(store).keys() >= set(run_ids)
    for run_id in run_ids:
        assert read_weights_by_run(store)[run_id] == expected[run_id]
        assert read_results(store)[run_id] == read_results(reference_store)[run_id]
        pattern = f"runs/{run_id}/evaluations/*/detections.safetensors"
        assert (
            next(store.glob(pattern)).read_bytes()
            == next(reference_store.glob(pattern)).read_bytes()
        )


def assert_synced(mlflow_runs, expected_statuses):
    """Assert that `mlflow_runs` have `expected_statuses` (by run id) and log no step twice."""
    assert sorted((run["id"], run["status"]) for run in mlflow_runs) == sorted(
        expected_statuses.items()
    )
    for run in mlflow_runs:
        assert all(len(steps) == len(set(steps)) for steps in run["steps"].values())
        if run["status"] == "FINISHED":
            assert sorted(run["steps"]["loss"]) == list(range(2, STEPS + 1, 2))
            assert STEPS in run["steps"]["mAP"]
