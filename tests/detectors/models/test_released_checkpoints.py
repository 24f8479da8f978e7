"""Checkpoints in their released layouts give the outputs of the original models."""

import hashlib
import os
import re

import cv2
import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torchvision.models.detection import SSD300_VGG16_Weights

from detectors.base.errors import InputError
from detectors.base.storage import Location
from detectors.engine.model_artifact import ModelArtifact
from detectors.models import released_checkpoints
from detectors.models.build import build_detector
from detectors.models.transfer import load_init_weights
from orchestrator.planning.released_weights import adapt_to_release
from orchestrator.study.recipes import load_config
from tests.studies import run_locally

CATEGORIES = torchvision.models.detection.SSD300_VGG16_Weights.COCO_V1.meta["categories"]
CLASSES = tuple(name for name in CATEGORIES[1:] if name != "N/A")


@pytest.fixture(scope="module")
def torchvision_ssd300(tmp_path_factory):
    """torchvision's SSD300 with random weights, and its checkpoint file."""
    torch.manual_seed(0)
    with torch.device("meta"):  # it builds a full classifier, which is slow to initialize
        model = torchvision.models.detection.ssd300_vgg16(weights_backbone=None)
    model.to_empty(device="cpu").eval().requires_grad_(False)
    model.anchor_generator._wh_pairs = model.anchor_generator._generate_wh_pairs(6)
    for conv in (layer for layer in model.modules() if isinstance(layer, nn.Conv2d)):
        nn.init.kaiming_uniform_(conv.weight)
        conv.bias.normal_(std=0.05)
    model.backbone.features[0].weight /= 100  # Caffe's input is not scaled
    model.backbone.scale_weight.uniform_(10, 30)
    file = tmp_path_factory.mktemp("released") / "ssd300.pth"
    torch.save(model.state_dict(), file)
    yield model, file
    file.unlink()


def load_released_model(recipe, file, classes):
    """Return the model of `recipe`, initialized from the checkpoint `file`."""
    config = adapt_to_release(load_config(recipe, [f"init={file}", "train.steps=0"]), classes)
    detector = build_detector(config.model, classes, pretrained=False)
    load_init_weights(detector, config.model, classes, str(file))
    return ModelArtifact(detector.eval(), config, classes)


@pytest.mark.slow
@torch.no_grad()
def test_torchvision_ssd_checkpoint_gives_same_detections_after_saving(
    torchvision_ssd300, tmp_path
):
    model, file = torchvision_ssd300
    image = np.random.default_rng(0).integers(256, size=(10, 10, 3), dtype=np.uint8)
    image = torch.from_numpy(cv2.resize(image, (300, 300))).permute(2, 0, 1)
    (expected,) = model([image / 255])

    classes = CLASSES[::-1]
    load_released_model("ssd300-torchvision", file, classes).to_weights_file().write(
        Location.from_uri(tmp_path / "w")
    )
    reloaded = ModelArtifact.load(Location.from_uri(tmp_path / "w"), torch.device("cpu"))
    (tmp_path / "w").unlink()
    actual = reloaded.detector.detect(image[None], torch.tensor([[300, 300]]), reloaded.config.eval)

    # Random weights also predict the ten unused COCO ids.
    valid_indices = [n for n, label in enumerate(expected["labels"]) if CATEGORIES[label] != "N/A"]
    assert len(valid_indices) > 100
    np.testing.assert_allclose(
        actual.scores[: len(valid_indices)], expected["scores"][valid_indices], atol=1e-3
    )
    for n in valid_indices:
        is_same_class = actual.labels == classes.index(CATEGORIES[expected["labels"][n]])
        assert (
            np.abs(actual.boxes[is_same_class] - expected["boxes"][n].numpy()).max(1).min() < 0.05
        )


@pytest.mark.parametrize(
    ("recipe", "classes", "message"),
    [
        (
            "ssd300-coco",
            CLASSES,
            "anchors differs from this row's; give this row's file, or use `base: ssd300-torch",
        ),
        ("ssd300-torchvision", ("person", "tvmonitor"), "only COCO's classes, and not tvmonitor"),
    ],
)
def test_checkpoint_with_mismatched_anchors_or_classes_is_rejected(
    torchvision_ssd300, recipe, classes, message
):
    with pytest.raises(InputError, match=re.escape(message)):
        load_released_model(recipe, torchvision_ssd300[1], classes)


def test_checkpoint_loading_does_not_run_pickled_code(tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"backbone.scale_weight": MkdirPayload()}, tmp_path / "code.pth")
    with pytest.raises(InputError, match="not a run's weights"):
        load_released_model("tiny", tmp_path / "code.pth", ())
    assert not (tmp_path / "made").exists()


def test_backbone_checkpoint_as_init_is_rejected_with_correct_key(tmp_path):
    torch.save({"0.weight": torch.zeros(1)}, tmp_path / "vgg.pth")
    with pytest.raises(InputError, match=r"go in model\.backbone\.weights"):
        load_released_model("tiny", tmp_path / "vgg.pth", ())


@pytest.mark.slow
def test_released_study_table_shows_published_score_and_caveats(
    torchvision_ssd300, real_data, tmp_path, cli, monkeypatch
):
    overrides = [
        f"init={torchvision_ssd300[1]}",
        f"data.path={real_data / 'tiny_coco'}",
        "data.limit=2",
    ]
    plan, _ = run_locally("released-ssd300", tmp_path / "store", *overrides)
    options = ["--store", tmp_path / "store", *(f"--set={change}" for change in overrides)]
    table_text = " ".join(cli("table", "released-ssd300", *options).stdout.split())
    assert "not the file that was released" in table_text and "(25.1)" in table_text
    assert "in both training" not in " ".join(plan.warnings)
    assert released_checkpoints.TORCHVISION_SHA256 in SSD300_VGG16_Weights.COCO_V1.url
    content = torchvision_ssd300[1].read_bytes()
    monkeypatch.setattr(
        released_checkpoints, "TORCHVISION_SHA256", hashlib.sha256(content).hexdigest()[:8]
    )
    assert released_checkpoints.parse_released_checkpoint(content).is_original
    assert "settings differ (data.limit)" in table_text and "trained on" not in table_text
