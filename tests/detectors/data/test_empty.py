"""Training without objects, and scoring without detections."""

import numpy as np
import pytest
import torch

from detectors.engine.trainer import Trainer
from detectors.evaluation.detections import Detections
from detectors.evaluation.protocols import METRICS
from detectors.evaluation.scoring import score
from orchestrator.study.recipes import load_config
from tests.detectors.data.dataset_writers import TRAIN, VAL, open_dataset_at, write_voc


def test_training_on_batch_without_objects_stays_finite(tmp_path):
    train = {"a": TRAIN["a"], **{f"empty{index}": [] for index in range(5)}}
    split = open_dataset_at(write_voc(tmp_path, train=train, val=VAL)).train
    config = load_config("tiny", ["train.batch=2", "train.steps=3", "train.warmup=0"])
    config = config.resolve_defaults(len(split), "fp32", "voc07")
    trainer = Trainer(config, split, torch.device("cpu"))
    assert len(split) == 6 and list(trainer.train_until(3)) == [1, 2, 3]
    assert (trainer.losses["box"][:3] == 0).sum() >= 2
    assert all(torch.isfinite(values).all() for values in trainer.losses.values())
    assert all(torch.isfinite(weights).all() for weights in trainer.model.parameters())


@pytest.mark.parametrize("protocol", ["voc07", "coco"])
def test_empty_detections_score_zero(tmp_path, protocol):
    empty_indices = np.zeros(0, np.int32)
    detections = Detections(empty_indices, np.zeros((0, 4)), np.zeros(0), empty_indices)
    scores = score(open_dataset_at(write_voc(tmp_path)).eval, detections, protocol)
    assert scores.metrics[METRICS[protocol][0]] == 0
