"""Weights that are about to be loaded are not initialized, and no result changes."""

from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

from detectors.base.seeding import seed_temporarily
from detectors.base.storage import Location
from detectors.data.dataset import open_dataset
from detectors.engine.model_artifact import ModelArtifact
from detectors.engine.trainer import Trainer
from detectors.models.build import build_detector
from detectors.ops.initialization import build_uninitialized
from tests.detectors import small_torchvision, small_transformers

CPU = torch.device("cpu")
SETTINGS = {
    "pyramid": ["model.neck.pyramid={type: top_down, width: 16}", "train.ema=0.9"],
    "timm": [
        "model.backbone={type: timm, name: test_resnet}",
        *("model.size=64", "train.freeze=[backbone.c3]"),
    ],
    "plugin": [f"model.neck.context={__name__}:InitialWeightScale"],
}
FAMILIES = [*SETTINGS, "retinanet", "fcos", "ssdlite", *small_transformers.SMALL_MODELS]


class InitialWeightScale(nn.Module):
    """A plugin with an attribute that depends on its initial weights, and is in no checkpoint."""

    def __init__(self, shapes):
        super().__init__()
        self.conv = nn.Conv2d(shapes["c5"].channels, shapes["c5"].channels, 1)
        self.scale = 1 if self.conv.weight.is_meta else self.conv.weight.abs().max().item()

    def forward(self, feature_maps):
        return {
            **feature_maps,
            "c5": feature_maps["c5"] + self.scale * self.conv(feature_maps["c5"]),
        }


def make_family_config(family, make_config):
    """Return a small config for the model `family`."""
    if family in SETTINGS:
        return make_config(*SETTINGS[family])
    settings = [f"data.path={make_config().data.path}", "data.train=train", "data.eval=test"]
    module = (
        small_torchvision if family in small_torchvision.SMALL_ARCHITECTURES else small_transformers
    )
    return module.make_small_config(family, *settings, "train.steps=2")


def serialize_state(trainer):
    """Return the state of `trainer` as safetensors bytes."""
    return safetensors.torch.save(trainer.get_state())


@pytest.mark.parametrize("family", FAMILIES)
def test_resumed_and_loaded_models_are_bit_identical(family, make_config, tmp_path):
    config = make_family_config(family, make_config)
    split = open_dataset(config.data).train
    uninterrupted = Trainer(config, split, CPU)
    list(uninterrupted.train_until(1))
    resumed = Trainer(config, split, CPU, checkpoint=(1, uninterrupted.get_state()))
    for trainer in (uninterrupted, resumed):
        list(trainer.train_until(2))
    assert serialize_state(resumed) == serialize_state(uninterrupted)

    file, images = (
        Location.from_uri(tmp_path / "weights"),
        uninterrupted.batches.load_first_images(2),
    )
    ModelArtifact(uninterrupted.detector, config, split.classes).to_weights_file(
        uninterrupted.plugin_state
    ).write(file)
    all_scores = config.eval.model_copy(update={"score_threshold": 0.0})
    expected, actual = (
        detector.for_inference().detect(images, torch.ones(2, 2), all_scores)
        for detector in (uninterrupted.detector, ModelArtifact.load(file, CPU).detector)
    )
    assert len(expected.scores) > 0
    torch.testing.assert_close(vars(actual), vars(expected), rtol=0, atol=0)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "plugin"])
def test_built_in_models_skip_their_random_initialization(family, make_config):
    build = partial(build_detector, make_family_config(family, make_config).model, 3)
    layers = [m for m in build_uninitialized(build, 0).modules() if isinstance(m, nn.Conv2d)]
    assert layers
    assert not any(layer.weight.any() for layer in layers)


def test_module_with_random_buffer_is_initialized_normally():
    def build_layer():
        layer = nn.Linear(4, 4)
        layer.register_buffer("projection", torch.randn(4), persistent=False)
        return layer

    with seed_temporarily(3):
        expected = build_layer()
    assert torch.equal(build_uninitialized(build_layer, 3).projection, expected.projection)
