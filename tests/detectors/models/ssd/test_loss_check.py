"""Validation of assigner, class loss, box loss and mix plugins."""

from pathlib import Path

import pytest
import torch
from torch import nn

from detectors import plugins
from detectors.base.errors import InputError
from detectors.engine.component_validation import validate_components
from orchestrator.study.recipes import load_config
from tests.detectors.models.ssd.test_loss_components import compute_tiny_losses

PLUGIN_SOURCE = """
import torch
from torch import nn

class First(nn.Module):
    def __init__(self, *, padding=False):
        super().__init__()
        self.padding = padding
    def forward(self, predicted, boxes, labels):
        present = (labels[:, :1] >= 0) | self.padding
        return (present.long() - 1).expand(predicted.scores.shape[:2]), None

class Softmax(nn.Module):
    softmax = True
    def forward(self, logits, labels, quality):
        return nn.functional.cross_entropy(logits.mT, labels + 1, reduction="sum")

class Unsummed(nn.Module):
    def forward(self, *given):
        return given[0]

def other():
    return lambda sample, draw, rng: draw()

def pixels():
    return lambda sample, draw, rng: (sample[0], sample[1] * 96, sample[2])
"""


@pytest.fixture(autouse=True)
def loss_plugins(tmp_path):
    """The test plugins and the example loss, on the plugin search path."""
    (tmp_path / "loss_parts.py").write_text(PLUGIN_SOURCE)
    plugins.set_search_path(tmp_path, Path(__file__).parents[4] / "examples/own-loss")
    yield
    plugins.set_search_path(None)


def validate_override(override):
    """Validate the components of the tiny recipe with `override`."""
    validate_components(load_config("tiny", [override]), 3)


def test_each_loss_component_can_be_replaced_by_plugin():
    assigner, class_loss = "model.assigner=loss_parts:First", "model.class_loss=loss_parts:Softmax"
    for setting in (assigner, class_loss, "model.box_loss=eiou:Eiou", "mix=loss_parts:other"):
        validate_override(setting)
    (terms, count), (_, logits, _, _, labels) = compute_tiny_losses(assigner, class_loss)
    targets = (labels[:, :1] + 1).expand(logits.shape[:2])
    expected = nn.functional.cross_entropy(logits.mT, targets, reduction="sum")
    torch.testing.assert_close((terms["class"], count.item()), (expected, 2.0 * logits.shape[1]))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.assigner={type: 'loss_parts:First', padding: true}", "never one whose label is -1"),
        ("model.class_loss=loss_parts:Unsummed", r"shape \(\), not \(2, 64, 3\)"),
        ("model.box_loss=loss_parts:Unsummed", r"shape \(3,\), not \(3, 4\)"),
        ("mix=loss_parts:pixels", "as fractions"),
    ],
)
def test_invalid_loss_plugin_is_rejected(setting, message):
    with pytest.raises(InputError, match=message):
        validate_override(setting)


def test_option_of_replaced_loss_component_is_rejected():
    with pytest.raises(InputError, match=r"no effect with model\.box_loss"):
        load_config("tiny", ["model.box_loss=giou", "loss.box_weight=2"])
