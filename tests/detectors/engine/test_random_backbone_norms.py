"""`train.freeze_bn` on a timm backbone that has no pretrained statistics."""

import pytest
import torch

from detectors.engine.freezing import freeze_and_group_parameters
from detectors.engine.run_ids import build_hashed_config
from detectors.models.build import build_detector
from orchestrator.study.recipes import load_config

RANDOM_WEIGHTS_OVERRIDE = "model.backbone.weights=null"


def create_config(scope, *overrides):
    """Return a small resolved config with `train.freeze_bn` set to `scope`."""
    config = load_config("small", ["model.size=64", f"train.freeze_bn={scope}", *overrides])
    return config.resolve_defaults(8, "fp32", "voc07")


@pytest.mark.parametrize(
    ("overrides", "is_same_run"),
    [
        ([RANDOM_WEIGHTS_OVERRIDE], True),
        ([], False),
        ([RANDOM_WEIGHTS_OVERRIDE, "model.backbone.name=convnext_atto"], False),
    ],
)
def test_freeze_bn_keeps_run_id_only_for_random_batch_norms(overrides, is_same_run):
    frozen, unfrozen = (
        build_hashed_config(create_config(scope, *overrides), "data", read_weights=False)
        for scope in ("backbone", "none")
    )
    assert (frozen == unfrozen) is is_same_run


def test_freeze_bn_all_freezes_only_norms_outside_random_backbone():
    config = create_config("all", RANDOM_WEIGHTS_OVERRIDE)
    model = build_detector(config.model, 3)
    freeze_and_group_parameters(model, config)
    norms = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.BatchNorm2d)}
    states = {(n.partition(".")[0], m.training, m.weight.requires_grad) for n, m in norms.items()}
    assert states == {("backbone", True, True), ("neck", False, False)}
    assert build_hashed_config(config, "data")["revisions"] == ["backbone"]
