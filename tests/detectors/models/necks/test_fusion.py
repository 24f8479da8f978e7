import pytest
import torch
import torch.nn.functional as F

from detectors.models.layers import max_pool_to_grid
from detectors.models.necks.fusion import Fusion
from tests.detectors.model_helpers import (
    apply_conv_bn,
    apply_conv_bn_relu,
    assert_same_outputs_and_gradients,
    make_random_feature_maps,
    randomize_batch_norms,
)

LEVELS = {"c3": (8, 10), "c5": (16, 5), "c6": (8, 3), "c7": (4, 2), "c8": (4, 1)}
POOLS = {(0, 1): (2, 0), (0, 2): (4, 2), (1, 2): (2, 1)}  # between levels: window, padding


def compute_reference_gates(network, feature_maps, scratch, count):
    """Yield the first `count` gates of the scratch `network`, computed layer by layer."""
    features = F.max_pool2d(
        feature_maps["image" if scratch == "image" else "_stem"], 8, 8, padding=4
    )
    if scratch == "image":
        features = apply_conv_bn_relu(
            network.entry[1], apply_conv_bn_relu(network.entry[0], features)
        )
    for index in range(count):
        features = apply_conv_bn_relu(network.steps[index], features, stride=2 if index else 1)
        yield apply_conv_bn(network.gates[index], features)


@pytest.mark.parametrize("links", [None, "cascade", "dense"])
@pytest.mark.parametrize(
    ("scratch", "depth", "gated_count"),
    [(None, None, 0), ("image", None, 3), ("image", 1, 1), ("stem", None, 3), ("ones", None, 3)],
)
def test_fusion_matches_reference_implementation(scratch, depth, gated_count, links):
    shapes, feature_maps = make_random_feature_maps(image=(3, 76), _stem=(5, 76), **LEVELS)
    component = randomize_batch_norms(
        Fusion(shapes, scratch=scratch, depth=depth, links=links, skip=1)
    )
    component.double()
    gates = [1] * gated_count
    if scratch in ("image", "stem"):
        gates = list(compute_reference_gates(component.scratch, feature_maps, scratch, gated_count))
    outputs = []
    for index, name in enumerate(LEVELS):
        features = feature_maps[name] * gates[index] if index < gated_count else feature_maps[name]
        sources = (
            {None: [], "cascade": [index - 1], "dense": range(index)}[links]
            if 0 < index < 4
            else []
        )
        for source_index in sources:
            window, padding = POOLS.get((source_index, index - 1), (1, 0))
            source = F.max_pool2d(outputs[source_index], window, padding=padding)
            features = features + apply_conv_bn(
                component.links[f"{source_index}_to_{index}"], source, stride=2
            )
        outputs.append(
            apply_conv_bn_relu(component.mix[str(index)], features.relu())
            if index < gated_count or sources
            else features.relu()
        )
    assert_same_outputs_and_gradients(
        component, feature_maps, dict(zip(LEVELS, outputs, strict=True))
    )


@pytest.mark.parametrize(("side", "padding"), [(300, 4), (512, 0)])
def test_image_pooling_matches_authors_release(side, padding):
    image = torch.randn(1, 1, side, side)
    expected = F.max_pool2d(image, 8, 8, padding)
    assert torch.equal(max_pool_to_grid(image, tuple(expected.shape[2:])), expected)


def test_pooling_reaches_any_grid_size_and_covers_edges():
    for side in range(1, 40):
        corner = torch.zeros(1, 1, side, side)
        corner[..., -1, -1] = 1
        for output_side in range(1, side + 1):
            result = max_pool_to_grid(corner, (output_side, output_side))
            assert result.shape[2:] == (output_side, output_side)
            assert result[..., -1, -1] == 1
