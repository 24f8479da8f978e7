import errno
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

from detectors.base.storage import DiskFullError, Location
from detectors.data.dataset import open_dataset
from detectors.engine.checkpoints import CheckpointStore
from detectors.engine.fit import load_checkpoint, train_with_checkpoints
from detectors.engine.trainer import DivergenceError, Trainer
from orchestrator.planning.planner import make_plan
from orchestrator.study.loader import load_study
from tests.studies import write_study


def create_trainer_and_checkpoints(directory, **settings):
    """Return a trainer for a small study in `directory`, and its checkpoint storage."""
    torch.set_num_threads(1)
    run = make_plan(load_study(write_study(directory, set=settings)), "fp32").runs[0]
    trainer = Trainer(run.config, open_dataset(run.config.data).train, torch.device("cpu"))
    return trainer, CheckpointStore(Location.from_uri(directory / "checkpoints"), run.chain)


def test_diverged_state_is_never_checkpointed(tmp_path):
    trainer, checkpoints = create_trainer_and_checkpoints(
        tmp_path, **{"train.checkpoint_seconds": 1e-9}
    )
    with pytest.raises(DivergenceError):
        for step in train_with_checkpoints(trainer, checkpoints, 12):
            if step == 6:
                next(trainer.model.parameters()).data.fill_(torch.nan)
    assert trainer.step <= 11
    step, content = checkpoints.read_latest(12)
    assert step == 6
    assert all(value.isfinite().all() for value in safetensors.torch.load(content).values())


def test_full_disk_stops_training_and_keeps_last_checkpoint(tmp_path, monkeypatch):
    settings = {"train.steps": 1000, "train.checkpoint_seconds": 1e9}
    trainer, checkpoints = create_trainer_and_checkpoints(tmp_path, **settings)
    list(train_with_checkpoints(trainer, checkpoints, 2))

    def raise_disk_full(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(DiskFullError, match="the disk is full"):
        for _ in train_with_checkpoints(trainer, checkpoints, 1000, branch_steps=[4]):
            time.sleep(0.01)  # lets the checkpoint writer run
    assert trainer.step < 100
    monkeypatch.undo()
    trainer, _ = create_trainer_and_checkpoints(tmp_path, **settings)
    trainer.load_state(*load_checkpoint(checkpoints, 1000))
    assert trainer.step == 2


def test_corrupt_checkpoint_falls_back_to_previous_one(tmp_path):
    trainer, checkpoints = create_trainer_and_checkpoints(tmp_path, **{"train.checkpoint_every": 2})
    list(train_with_checkpoints(trainer, checkpoints, 8))
    assert [checkpoint.step for checkpoint in checkpoints.list_checkpoints()] == [8, 6]
    next(tmp_path.glob("checkpoints/*/*-8-*")).write_text("torn")
    assert checkpoints.read_latest(12)[0] == 6
