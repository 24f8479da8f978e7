import pytest
import torch

from detectors.models.heads import PARTS
from tests.detectors.model_helpers import (
    apply_conv_bn,
    apply_conv_bn_relu,
    assert_same_outputs_and_gradients,
    make_random_feature_maps,
    randomize_batch_norms,
)


@pytest.mark.parametrize(
    ("name", "paths", "width", "outputs"),
    [("multi_path", 32, 32, 16), ("single_path", 1, 128, 256)],
)
def test_residual_head_matches_separately_computed_paths(name, paths, width, outputs):
    shapes, feature_maps = make_random_feature_maps(c3=(8, 4))
    head = randomize_batch_norms(PARTS[name](shapes)).double()
    block, bodies = head.blocks[0], []
    for path in range(paths):
        inner = slice(path * width, (path + 1) * width)
        body = apply_conv_bn_relu(
            block.middle, apply_conv_bn_relu(block.entry, feature_maps["c3"], inner), inner
        )
        bodies.append(apply_conv_bn(block.exit, body, slice(path * outputs, (path + 1) * outputs)))
    shortcut = apply_conv_bn(block.entry, feature_maps["c3"], slice(paths * width, None))
    assert_same_outputs_and_gradients(
        head, feature_maps, {"c3": (torch.cat(bodies, dim=1) + shortcut).relu()}
    )


@pytest.mark.parametrize(
    ("name", "options", "weight_count"),
    [
        ("single_path", {}, 278_528),
        ("multi_path", {}, 704_512),
        ("multi_path", {"paths": 16}, 352_256),
        ("single_path", {"width": 216, "outputs": 512}, 716_864),
    ],
)
def test_residual_head_has_expected_weight_count(name, options, weight_count):
    head = PARTS[name](make_random_feature_maps(c3=(256, 1))[0], **options)
    assert sum(p.numel() for p in head.parameters() if p.ndim == 4) == weight_count


def test_multi_path_weights_are_initialized_with_per_path_fan_in():
    block = PARTS["multi_path"](make_random_feature_maps(c3=(256, 1))[0]).blocks[0]
    for layer, fan_in in ((block.entry, 256), (block.middle, 32 * 9), (block.exit, 32)):
        assert layer[0].weight.var().item() == pytest.approx(2 / fan_in, rel=0.05)
