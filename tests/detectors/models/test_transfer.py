import shutil

import pytest
import torch

from detectors.base.errors import InputError
from detectors.base.storage import Location
from detectors.engine.component_validation import validate_components
from detectors.engine.model_artifact import ModelArtifact
from detectors.engine.run_ids import build_checkpoint_chain
from detectors.models.build import build_detector
from detectors.models.transfer import load_init_weights
from tests.detectors.small_torchvision import SMALL_ARCHITECTURES, make_small_config

PYRAMID = "model.neck.pyramid={type: top_down, width: 32}"


def save_random_detector(config, classes, file):
    """Save a detector with random biases to `file`, and return it."""
    detector = build_detector(config.model, len(classes)).eval()
    with torch.no_grad():
        for bias in (p for p in detector.parameters() if p.ndim == 1):
            bias.uniform_(0.5, 1)
    ModelArtifact(detector, config, classes).to_weights_file().write(Location.from_uri(file))
    return detector


def compute_class_logits(detector, images, class_count):
    """Return logits of shape (rows, `class_count`), without the background."""
    outputs = detector(images)
    if isinstance(outputs, dict):
        logits = outputs["cls_logits"]
    else:
        logits = outputs[1][0] if isinstance(outputs[1], tuple) else outputs[1]
    return logits.flatten(0, -2)[:, -class_count:]


@pytest.mark.parametrize("architecture", [None, *SMALL_ARCHITECTURES])
def test_transfer_keeps_logits_of_classes_with_same_name(tmp_path, architecture):
    config = make_small_config(architecture)
    source = save_random_detector(config, ("cat", "dog", "eel"), tmp_path / "w")
    target = build_detector(config.model, 2).eval()
    load_init_weights(target, config.model, ("eel", "fox"), str(tmp_path / "w"))
    images = torch.randint(256, (1, 3, 64, 64), dtype=torch.uint8)
    source_logits, target_logits = (
        compute_class_logits(source, images, 3),
        compute_class_logits(target, images, 2),
    )
    torch.testing.assert_close(target_logits[:, 0], source_logits[:, 2])
    assert (target_logits[:, 1:] - source_logits).abs().amax(0).min() > 1e-3


def test_transfer_keeps_neck_stage_weights_after_stage_insertion(tmp_path):
    source = save_random_detector(make_small_config(None, PYRAMID), ("cat",), tmp_path / "w")
    config = make_small_config(None, PYRAMID, "model.neck.norm=l2_norm")
    target = build_detector(config.model, 1)
    load_init_weights(target, config.model, ("cat",), str(tmp_path / "w"))
    torch.testing.assert_close(target.neck[1].state_dict(), source.neck[0].state_dict())


@pytest.mark.parametrize("change", ["width=4", "depth=1", "depth=3"])
def test_init_with_different_backbone_is_rejected_at_planning(tmp_path, change):
    save_random_detector(make_small_config(None), ("cat",), tmp_path / "w")
    with pytest.raises(InputError, match="init: has another backbone"):
        validate_components(
            make_small_config(None, f"model.backbone.{change}", f"init={tmp_path}/w"), 1
        )


def test_run_id_depends_on_init_content_and_not_path(tmp_path):
    for name in "ab":
        save_random_detector(make_small_config(None), ("cat",), tmp_path / name)
    shutil.copy(tmp_path / "a", tmp_path / "moved")
    a, b, moved, none = (
        build_checkpoint_chain(make_small_config(None, f"init={init}"), "data").run_id
        for init in (tmp_path / "a", tmp_path / "b", tmp_path / "moved", "null")
    )
    assert a == moved and len({a, b, none}) == 3


@pytest.mark.parametrize("order", [1, -1])
def test_transfer_keeps_box_weights_between_softmax_and_sigmoid_heads(tmp_path, order):
    source_config, target_config = [
        make_small_config(None),
        make_small_config(None, "model.class_loss=focal"),
    ][::order]
    source = save_random_detector(source_config, ("cat", "dog"), tmp_path / "w")
    target = build_detector(target_config.model, 2).eval()
    load_init_weights(target, target_config.model, ("cat", "dog"), str(tmp_path / "w"))
    images = torch.randint(256, (1, 3, 64, 64), dtype=torch.uint8)
    torch.testing.assert_close(target(images)[0], source(images)[0])
