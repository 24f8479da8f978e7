"""Small studies on synthetic data, and helpers that run them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import psutil
import yaml

from detectors.data.synthetic import write_synthetic_dataset
from orchestrator.execution.pipeline import execute_plan, prepare_study
from orchestrator.runners.local_executor import LocalExecutor
from orchestrator.store import Store
from orchestrator.study.loader import load_study

COMMAND = [str(Path(sys.executable).with_name("detsweep"))]

# About a hundred steps a second.
SMALL_SETTINGS = {
    "model.size": 48,
    "model.backbone.width": 4,
    "model.backbone.depth": 1,
    "data.train": "train",
    "data.eval": "test",
    "train.steps": 12,
    "train.batch": 4,
    "train.warmup": 0,
    "train.lr": 1e-2,
    "train.schedule": {"type": "constant"},
    "train.log_every": 2,
    "resources.cpus_per_worker": 1,
    "resources.gpus_per_worker": 0,
    "resources.max_concurrent": 1,
}


@cache
def _create_cached_dataset():
    directory = tempfile.TemporaryDirectory()
    write_synthetic_dataset(Path(directory.name), {"train": 24, "val": 8, "test": 20})
    return directory


def write_study(directory, name="trial", set=None, **study_keys):
    """Write a study file in `directory`, beside a synthetic dataset of 24 + 8 + 20 images."""
    data_directory = directory / "shapes"
    if not data_directory.exists():
        shutil.copytree(
            _create_cached_dataset().name, data_directory, copy_function=shutil.copyfile
        )
        data_directory.chmod(0o755)
    study = {
        "name": name,
        "base": "tiny",
        "set": {"data.path": "shapes"} | SMALL_SETTINGS | (set or {}),
    }
    file = (
        directory / "study.yaml" if name == "trial" else directory / f"study-{abs(hash(name))}.yaml"
    )
    file.write_text(yaml.safe_dump(study | study_keys, sort_keys=False), encoding="utf-8")
    return file


def run_detsweep(*arguments, cwd, env=None, timeout=600):
    """Run the installed command in a subprocess. Its store is `cwd`/detsweep-store."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run_locally(file, store_directory, *overrides, fork_server=None, device="cpu"):
    """Prepare and execute a study with the local executor. Return the plan and the store.

    With `fork_server`, each job runs in its own process, as a job with a plugin does on a cluster.
    """
    store, executor = Store(store_directory), LocalExecutor(device, "fp32", fork_server=fork_server)
    plan = prepare_study(load_study(file, overrides), store, executor)
    execute_plan(plan, store, executor)
    return plan, store


def read_run_record(store_directory, run_id, file_name):
    """Return the parsed JSON file `file_name` of run `run_id`."""
    return json.loads((store_directory / "runs" / run_id / file_name).read_text())


def count_trained_steps(store_directory):
    """Return the number of trained steps that the engine recorded over all runs in the store."""
    files = Path(store_directory).glob("runs/*/provenance.json")
    attempts = [attempt for file in files for attempt in json.loads(file.read_text())["attempts"]]
    return sum(attempt["steps_trained"] for attempt in attempts)


def read_weights_by_run(store_directory):
    """Return the bytes of each run's weights file, keyed by run id."""
    files = Path(store_directory).glob("runs/*/weights.safetensors")
    return {file.parent.name: file.read_bytes() for file in files}


def list_mlflow_runs(uri):
    """Return an MLflow client for `uri` and the synced training runs."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([e.experiment_id for e in client.search_experiments()])
    return client, [run for run in runs if "detsweep.run_id" in run.data.tags]


def start_detsweep(*arguments, cwd, env=None, wrapper=()):
    """Start the command without waiting. `list_descendant_processes` finds its processes."""
    # SPT_NOENV stops Ray's process titles from overwriting the environment.
    marker_env = {"DETSWEEP_TEST_FAMILY": str(cwd), "SPT_NOENV": "1"}
    return subprocess.Popen(
        [*wrapper, *COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | marker_env | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def list_descendant_processes(cwd):
    """Return the live processes of the commands started in `cwd`, including orphans."""
    processes = psutil.process_iter(["environ"])
    return [
        p for p in processes if (p.info["environ"] or {}).get("DETSWEEP_TEST_FAMILY") == str(cwd)
    ]


def sleep_between_polls(poll_start_time):
    """Sleep 9 times as long as the last poll took (0.05 to 3 s), to limit polling's CPU use."""
    time.sleep(min(max(0.05, 9 * (time.monotonic() - poll_start_time)), 3))


def wait_until(condition, timeout=300, get_message=lambda: "timed out", pause=sleep_between_polls):
    """Poll `condition` and return its first true value. Fail after `timeout` seconds."""
    deadline = (poll_start_time := time.monotonic()) + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, get_message()
        pause(poll_start_time)
        poll_start_time = time.monotonic()
    return result
