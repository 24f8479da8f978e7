"""Single-machine fault recovery, with the real command and its embedded Ray."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from orchestrator.store import Store
from tests.orchestrator.cluster.faults import (
    STEPS,
    BackgroundCommand,
    InstrumentedStudy,
    assert_same_runs,
    assert_synced,
    list_checkpoints_at,
    read_attempts,
    read_results,
    wait_until,
)
from tests.orchestrator.cluster.mlflow_view import read_mlflow_runs
from tests.studies import COMMAND

pytestmark = pytest.mark.slow


def list_synced_runs(store):
    """Return the runs in the embedded MLflow database of `store`."""
    return read_mlflow_runs(f"sqlite:///{store}/mlflow.db", Store(store).id)


def is_trial_process(process):
    """Return a true value if `process` is a Ray Tune trial."""
    with suppress(psutil.Error):
        return re.match(r"ray::\w+\.train\b", " ".join(process.cmdline()))
    return False


def build_finished_statuses(store):
    """Return the MLflow status FINISHED for each scored run of `store`, by run id."""
    return dict.fromkeys(read_results(store), "FINISHED")


def test_killed_worker_is_retried_and_broken_variants_fail(tmp_path):
    variants = {
        "sound": {},
        "raises": {"loss.fault": "raise"},
        "greedy": {"loss.fault": "memory"},
    }
    instrumented_study = InstrumentedStudy(tmp_path, factors={"variant": variants})
    store, pause = instrumented_study.store, instrumented_study.add_breakpoint(6)
    with instrumented_study.start_command("--json") as command:
        _, worker_pid = pause.wait_until_reached(command)
        wait_until(lambda: list_checkpoints_at(store, 4), command)
        children = psutil.Process(command.pid).children(recursive=True)
        (trial,) = [child for child in children if is_trial_process(child)]
        assert worker_pid in [child.pid for child in children]
        trial.kill()
        os.kill(worker_pid, signal.SIGKILL)
        command.assert_exit_status(1)

    healthy, raising, out_of_memory = json.loads(command.stdout_text)["runs"]
    assert [run["state"] for run in (healthy, raising, out_of_memory)] == [
        "done",
        "failed",
        "failed",
    ]
    assert raising["reason"] == "ValueError: this variant is broken"
    assert "allocate" in out_of_memory["reason"]
    assert (
        instrumented_study.count_steps("raise")
        == instrumented_study.count_steps("memory")
        == {(0, 0): 3}
    )
    assert instrumented_study.list_repeated_steps() == [4, 5, 6]
    assert_same_runs(store, instrumented_study.train_reference(), [healthy["id"]])
    failed = {raising["id"]: "FAILED", out_of_memory["id"]: "FAILED"}
    assert_synced(list_synced_runs(store), build_finished_statuses(store) | failed)
    table = (store / "tables" / "trial.md").read_text().splitlines()
    rows = [line for line in table if line.startswith("|")][2:]
    assert ["failed" in row for row in rows] == [False, True, True]


def test_concurrent_commands_train_each_run_once(tmp_path):
    instrumented_study = InstrumentedStudy(tmp_path)
    pauses = [instrumented_study.add_breakpoint(1, seed) for seed in (0, 1)]
    with (
        instrumented_study.start_command("--set", "seeds=[0, 1, 2]") as first,
        instrumented_study.start_command("--set", "seeds=[0, 1, 3]") as second,
    ):
        # Each command has one worker group, so both are training, and one found seed 0 locked.
        assert len({pause.wait_until_reached(first, second) for pause in pauses}) == 2
        for pause in pauses:
            pause.resume_worker()
        first.assert_exit_status(0), second.assert_exit_status(0)

    assert instrumented_study.count_steps() == {
        (seed, step): 1 for seed in range(4) for step in range(STEPS)
    }
    assert [len(run_attempts) for run_attempts in read_attempts(instrumented_study.store)] == [
        1
    ] * 4
    assert_same_runs(
        instrumented_study.store, instrumented_study.train_reference("seeds=[0, 1, 2, 3]")
    )
    assert_synced(
        list_synced_runs(instrumented_study.store),
        build_finished_statuses(instrumented_study.store),
    )


@pytest.fixture
def small_disk(tmp_path):
    """A command prefix under which `tmp_path`/disk is a small tmpfs, and its external path."""
    disk = tmp_path / "disk"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=24m disk "$0" && echo mounted && exec cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        ["unshare", "--mount", "sh", "-c", script, disk], **pipes
    ) as namespace_process:
        assert namespace_process.stdout.readline() == b"mounted\n"
        yield (
            ["nsenter", "-m", "-t", namespace_process.pid],
            Path(f"/proc/{namespace_process.pid}/root{disk}"),
        )


def test_run_recovers_from_full_disk_and_corrupt_checkpoint(tmp_path, small_disk):
    prefix, disk = small_disk
    instrumented_study = InstrumentedStudy(tmp_path, set={"train.checkpoint_every": 2})
    run_arguments = [
        *prefix,
        *COMMAND,
        "run",
        instrumented_study.study,
        "--store",
        tmp_path / "disk" / "store",
    ]
    store, pause = disk / "store", instrumented_study.add_breakpoint(5)
    with BackgroundCommand(run_arguments, tmp_path) as command:
        pause.wait_until_reached(command)
        wait_until(lambda: list_checkpoints_at(store, 4), command)
        with (disk / "ballast").open("wb", buffering=0) as filler_file, pytest.raises(OSError):
            while True:
                filler_file.write(bytes(4096))
        pause.resume_worker()
        command.assert_exit_status(1)
    assert "the disk is full" in command.output and "run the same command again" in command.output

    (disk / "ballast").unlink()
    last_started_step = max(step for _, step in instrumented_study.count_steps())
    (newest,) = list_checkpoints_at(store, 4)
    newest.write_bytes(newest.read_bytes()[:-100])
    with BackgroundCommand(run_arguments, tmp_path) as command:
        command.assert_exit_status(0)
    assert "is damaged; using the one before it" in command.output
    assert instrumented_study.list_repeated_steps() == list(range(2, last_started_step + 1))
    copy = shutil.copytree(store, tmp_path / "copy")
    assert_same_runs(copy, instrumented_study.train_reference())
    assert_synced(list_synced_runs(copy), build_finished_statuses(copy))
