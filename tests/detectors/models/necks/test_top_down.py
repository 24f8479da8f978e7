import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import FeaturePyramidNetwork

from detectors.models.necks.top_down import ConcatTopDown, TopDown
from tests.detectors.model_helpers import (
    apply_conv_bn_relu,
    assert_same_outputs_and_gradients,
    make_random_feature_maps,
    randomize_batch_norms,
)

LEVELS = {"c3": (8, 19), "c5": (12, 10), "c6": (16, 5), "c7": (6, 3), "c8": (6, 1)}


def test_top_down_matches_torchvision_fpn():
    shapes, feature_maps = make_random_feature_maps(**LEVELS)
    neck = TopDown(shapes, width=7, skip=1).double()
    reference = FeaturePyramidNetwork([8, 12, 16, 6], 7).double()
    reference.inner_blocks.load_state_dict(neck.laterals.state_dict())
    reference.layer_blocks.load_state_dict(neck.outputs.state_dict())
    expected = reference({name: feature_maps[name] for name in list(feature_maps)[:4]})
    torch.testing.assert_close(neck(feature_maps), {**expected, "c8": feature_maps["c8"]})


@pytest.mark.parametrize("links", ["dense", "cascade"])
def test_concat_top_down_matches_reference_implementation(links):
    shapes, feature_maps = make_random_feature_maps(**LEVELS)
    component = randomize_batch_norms(ConcatTopDown(shapes, links=links, width=5, skip=1)).double()
    inputs = list(feature_maps.values())
    outputs = list(inputs)
    for index in (2, 1, 0):
        if links == "dense":
            coarser = [
                apply_conv_bn_relu(component.own[j], inputs[j], slice(-5, None))
                for j in range(index + 1, 3)
            ]
            coarser.append(apply_conv_bn_relu(component.reduce_top, inputs[3]))
        else:
            coarser = [
                apply_conv_bn_relu(
                    component.reduce[index] if index < 2 else component.reduce_top,
                    outputs[index + 1],
                )
            ]
        coarser = [
            F.interpolate(x, inputs[index].shape[2:], mode="bilinear", align_corners=True)
            for x in coarser
        ]
        lateral = apply_conv_bn_relu(
            component.own[index], inputs[index], slice(inputs[index].shape[1] // 2)
        )
        outputs[index] = apply_conv_bn_relu(
            component.mix[index],
            torch.cat(
                [lateral, apply_conv_bn_relu(component.gather[index], torch.cat(coarser, 1))], 1
            ),
        )
    assert_same_outputs_and_gradients(
        component, feature_maps, dict(zip(feature_maps, outputs, strict=True))
    )
