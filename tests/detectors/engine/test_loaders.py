"""Data loader processes. On the CPU they are used only when requested."""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass

import pytest

from detectors.base import LOADER_COUNT_VARIABLE
from detectors.base.errors import InputError
from detectors.data.dataset import open_dataset
from detectors.engine import loaders
from detectors.engine.detect import detect_split
from tests.detectors.engine.test_trainer import CPU, create_trainer, run_training, serialize_state

LARGE_BATCH_SCRIPT = """
import torch
from detectors.engine.loaders import prefetch_batches

class Source:
    def __getitem__(self, key):
        return [torch.full((32, 3, 512, 512), key, dtype=torch.uint8)]

batches = prefetch_batches(Source(), range(9), torch.device("cpu"), has_plugins=True)
print(*(int(images.max()) for (images,) in batches))
"""


@dataclass
class FakeSource:
    """A source that returns each key with its process id, or fails as `failure_mode` specifies."""

    failure_mode: str = ""

    def __getitem__(self, key):
        if self.failure_mode == "input":
            raise InputError("is no longer a readable image", source="a.jpg")
        if self.failure_mode == "odd":
            raise ValueError("cannot be pickled", lambda: None)
        if self.failure_mode == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return key, os.getpid()


@pytest.fixture(autouse=True)
def two_loaders(monkeypatch):
    """Two loader processes per pool, and no idle pools."""
    monkeypatch.setenv(LOADER_COUNT_VARIABLE, "2")
    monkeypatch.setattr(loaders, "_idle_pools", [])


def collect_loader_pids(source, has_plugins=False):
    """Prefetch four items from `source` and return the ids of the loader processes."""
    keys, pids = zip(
        *loaders.prefetch_batches(source, range(4), CPU, has_plugins=has_plugins), strict=True
    )
    assert keys == (0, 1, 2, 3)
    return set(pids) - {os.getpid()}


def test_loaders_are_reused_but_not_shared_with_plugins():
    class Unpicklable(FakeSource):
        pass

    reused_pids, plugin_pids = (
        collect_loader_pids(FakeSource()),
        collect_loader_pids(Unpicklable(), has_plugins=True),
    )
    assert len(reused_pids) == len(plugin_pids) == 2 and not reused_pids & plugin_pids
    assert collect_loader_pids(FakeSource()) == reused_pids


@pytest.mark.parametrize(
    ("failure_mode", "error_type", "message"),
    [
        ("input", InputError, "^a.jpg: is no longer a readable image"),
        ("odd", RuntimeError, "^ValueError: .'cannot be pickled"),
        ("kill", RuntimeError, "DataLoader worker"),
    ],
)
def test_loader_error_keeps_its_message_and_later_loading_works(failure_mode, error_type, message):
    with pytest.raises(error_type, match=message):
        collect_loader_pids(FakeSource(failure_mode))
    assert len(collect_loader_pids(FakeSource())) == 2


def test_runs_with_reused_loaders_equal_runs_without_loaders(make_config, monkeypatch):
    configs = [make_config("train.steps=4", f"seed={seed}") for seed in (0, 1)]
    actual, split = [], open_dataset(configs[0].data).eval
    for config in configs:
        trainer = create_trainer(config)
        for step in trainer.train_until(4):
            if step == 2:  # while the training loaders are active
                assert len(detect_split(trainer.detector, split, config))
        actual.append(serialize_state(trainer))
    assert len(loaders._idle_pools) == 2
    monkeypatch.delenv(LOADER_COUNT_VARIABLE)
    assert actual == [serialize_state(run_training(config)) for config in configs]


@pytest.mark.slow
def test_prefetch_works_with_64_mb_of_shared_memory():
    mount_script = 'mount -t tmpfs -o size=64m small /dev/shm && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", mount_script, "sh", sys.executable, "-c"]
    result = subprocess.run(
        [*command, LARGE_BATCH_SCRIPT], capture_output=True, text=True, timeout=120
    )
    assert result.stdout == "0 1 2 3 4 5 6 7 8\n" and "--shm-size" in result.stderr, result.stderr
