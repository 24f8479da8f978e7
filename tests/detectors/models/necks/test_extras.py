import pytest

from detectors.models.necks.extras import Extras
from tests.detectors.model_helpers import (
    apply_conv_bn,
    apply_conv_bn_relu,
    assert_same_outputs_and_gradients,
    make_random_feature_maps,
)


def test_unrectified_extras_output_features_before_relu():
    shapes, feature_maps = make_random_feature_maps(c5=(16, 7))
    component = Extras(shapes, levels=3, widths=(8,), squeeze=4, rectified=False).double()
    expected, features = {}, feature_maps["c5"]
    for name, stage in component.stages.items():
        expected[name] = features = apply_conv_bn(
            stage[1], apply_conv_bn_relu(stage[0], features.relu()), stride=2
        )
    assert list(expected) == ["c6", "c7"]
    assert_same_outputs_and_gradients(component, feature_maps, expected)


@pytest.mark.parametrize("tail_type", ["k3p0", "k4p1"])
@pytest.mark.parametrize("side", [1, 2])
def test_map_smaller_than_kernel_gives_one_cell(tail_type, side):
    shapes, feature_maps = make_random_feature_maps(c5=(4, side))
    component = Extras(shapes, levels=2, widths=(8,), tail=(tail_type,)).double()
    assert component(feature_maps)["c6"].shape == (3, 8, 1, 1)
