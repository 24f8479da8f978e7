"""Corrections of transformers' training defaults, and their effect on run ids."""

import json

import pytest
import torch

from detectors.base.storage import Location
from detectors.data.synthetic import CLASSES
from detectors.engine.model_artifact import ModelArtifact
from detectors.engine.run_ids import build_hashed_config
from detectors.models.build import build_detector
from detectors.models.transfer import WeightsFile
from detectors.ops.devices import autocast
from tests.detectors.small_transformers import (
    make_small_component,
    make_small_config,
    save_small_model,
)

TIMM_RESNET = {"model_type": "timm_backbone", "backbone": "resnet10t", "out_indices": [4]}
DEEPER = {"backbone_config": {"backbone": "resnet26t"}}
FROZEN_NORMS = {"freeze_backbone_batch_norms": True}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A directory of small saved models of each type."""
    root = tmp_path_factory.mktemp("checkpoints")
    save_small_model("detr", root / "detr")
    save_small_model("detr", root / "timm", backbone_config=TIMM_RESNET | {"backbone": "resnet14t"})
    for model_type in ("rt_detr", "d_fine"):
        save_small_model(model_type, root / model_type, **FROZEN_NORMS)
    return root


def create_config(checkpoint, *overrides, **options):
    """Return a small config that loads the model directory `checkpoint`."""
    return make_small_config(
        {"type": "transformers", "name": str(checkpoint), **options}, *overrides
    )


def create_images():
    """Return two seeded random images."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8, generator=generator)


def list_convolutions_with_gradients(detector):
    """Return the names of the backbone convolutions that get a nonzero gradient."""
    boxes, labels = torch.tensor([[[0.1, 0.2, 0.6, 0.7]]] * 2), torch.zeros(2, 1, dtype=torch.long)
    terms, _ = detector.losses(detector, None, (create_images(), boxes, labels))
    sum(terms.values()).backward()
    layers = detector.backbone.named_modules()
    gradients = {n: m.weight.grad for n, m in layers if isinstance(m, torch.nn.Conv2d)}
    return [name for name, gradient in gradients.items() if gradient is not None and gradient.any()]


def list_layers(module, layer_type):
    """Return the names of the layers of `layer_type` in `module`."""
    return [name for name, layer in module.named_modules() if isinstance(layer, layer_type)]


@pytest.mark.parametrize("weights", [True, False])
def test_every_convolution_of_transformers_resnet_has_gradient(weights, checkpoints):
    detector = build_detector(create_config(checkpoints / "detr", weights=weights).model, CLASSES)
    expected = list_layers(detector.backbone, torch.nn.Conv2d)
    assert list_convolutions_with_gradients(detector) == expected
    assert bool(list_layers(detector.backbone, torch.nn.BatchNorm2d)) is not weights


def test_every_convolution_of_a_random_timm_resnet_has_a_gradient():
    config = make_small_config(make_small_component("detr", backbone_config=TIMM_RESNET))
    detector = build_detector(config.model, CLASSES)
    expected = list_layers(detector.backbone, torch.nn.Conv2d)
    assert list_convolutions_with_gradients(detector) == expected


def test_added_blocks_train_and_pretrained_batch_norms_stay_frozen(checkpoints):
    detector = build_detector(create_config(checkpoints / "timm", config=DEEPER).model, CLASSES)
    added = [f"model.layer{stage}.1.bn{index}" for stage in (1, 2, 3, 4) for index in (1, 2, 3)]
    assert list_layers(detector.backbone, torch.nn.BatchNorm2d) == added
    convolutions = {name.replace("bn", "conv") for name in added}
    assert convolutions <= set(list_convolutions_with_gradients(detector))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_frozen_batch_norm_weights_load_and_match_transformers_outputs(precision, tmp_path):
    model, _ = save_small_model("detr", tmp_path / "model")
    for name, buffer in model.model.backbone.named_buffers():
        buffer.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.2, 0.2)))
    config = make_small_config("detr")
    metadata = (
        ModelArtifact(build_detector(config.model, CLASSES), config, CLASSES)
        .to_weights_file()
        .metadata
    )
    tensors = {f"net.{name}": tensor for name, tensor in model.state_dict().items()}
    WeightsFile(tensors, metadata).write(file := Location.from_uri(str(tmp_path / "weights")))
    detector = ModelArtifact.load(file, torch.device("cpu")).detector.for_inference()
    model.to(memory_format=torch.channels_last)
    pixels = detector.normalised(create_images())
    with torch.no_grad(), autocast(pixels.device, precision):
        assert detector.net(pixel_values=pixels).logits.equal(model(pixel_values=pixels).logits)


@pytest.mark.parametrize("model_type", ["rt_detr", "d_fine"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0.01),
        ({"weights": False}, 0.01),
        ({"config": {"initializer_bias_prior_prob": 0.2}}, 0.2),
    ],
)
def test_replaced_classifier_is_initialized_to_its_prior(
    model_type, options, expected, checkpoints
):
    model = build_detector(
        create_config(checkpoints / model_type, **options).model, ["yak"]
    ).net.model
    priors = [
        head.bias.sigmoid().item() for head in (model.enc_score_head, *model.decoder.class_embed)
    ]
    assert priors == pytest.approx([expected] * 3, rel=0.01)


@pytest.mark.parametrize("dilation", [False, True])
def test_a_directory_saved_by_transformers_4_needs_no_hub(dilation, tmp_path, monkeypatch):
    arguments = {"out_indices": [1, 2, 3, 4]} | ({"output_stride": 16} if dilation else {})
    model, _ = save_small_model("detr", tmp_path, backbone_config=TIMM_RESNET | arguments)
    settings = json.loads((tmp_path / "config.json").read_text()) | {
        "backbone": "resnet10t",
        "backbone_config": None,
        "backbone_kwargs": arguments | {"in_chans": 3},
        "dilation": dilation,
        "use_timm_backbone": True,
        "use_pretrained_backbone": True,
        "transformers_version": "4.57.0",
    }
    (tmp_path / "config.json").write_text(json.dumps(settings))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    config = create_config(tmp_path, config={"dropout": 0.1})
    assert "revisions" not in build_hashed_config(config, "data")
    detector, images = build_detector(config.model, CLASSES).eval(), create_images()
    expected = model(pixel_values=detector.normalised(images)).logits
    torch.testing.assert_close(detector(images)[0], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("checkpoint", "options", "classes", "steps", "expected"),
    [
        ("timm", {}, ["yak"], 2, []),
        ("timm", {"config": {"backbone_config": {"output_stride": 16}}}, CLASSES, 2, []),
        ("timm", {"config": DEEPER}, CLASSES, 2, ["backbone"]),
        ("timm", {"weights": False}, CLASSES, 2, ["backbone"]),
        ("detr", {}, CLASSES, 2, ["backbone"]),
        ("detr", {}, CLASSES, 0, []),
        ("rt_detr", {}, CLASSES, 2, []),
        ("rt_detr", {}, [*CLASSES, "yak"], 2, []),
        ("rt_detr", {}, ["yak"], 2, ["class_prior"]),
        ("rt_detr", {}, None, 2, ["class_prior"]),
        ("rt_detr", {"config": {"initializer_bias_prior_prob": 0.01}}, ["yak"], 2, []),
        ("rt_detr", {"config": {"decoder_layers": 3}}, CLASSES, 2, ["class_prior"]),
        ("rt_detr", {"weights": False}, CLASSES, 2, ["backbone", "class_prior"]),
        ("rt_detr", {"weights": False, "config": FROZEN_NORMS}, CLASSES, 2, ["class_prior"]),
        ("d_fine", {}, CLASSES, 2, ["d_fine_loss"]),
        ("d_fine", {}, CLASSES, 0, []),
    ],
)
def test_run_id_covers_only_revisions_that_affect_the_run(
    checkpoint, options, classes, steps, expected, checkpoints
):
    config = create_config(checkpoints / checkpoint, f"train.steps={steps}", **options)
    assert build_hashed_config(config, "data", classes=classes).get("revisions", []) == expected


@pytest.mark.parametrize(("classes", "expected"), [(["yak"], []), (["emu"], ["class_prior"])])
def test_class_prior_revision_applies_with_init_only_for_new_classes(classes, expected, tmp_path):
    config, file = make_small_config("rt_detr"), tmp_path / "weights"
    trained = ModelArtifact(build_detector(config.model, ["yak"]), config, ("yak",))
    trained.to_weights_file().write(Location.from_uri(str(file)))
    setup = build_hashed_config(
        make_small_config("rt_detr", f"init={file}"), "data", classes=classes
    )
    assert setup.get("revisions", []) == expected
