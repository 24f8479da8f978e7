"""LRF's expected values were measured on its authors' release.

The others follow from layer sizes.
"""

import pytest
import torch

from detectors.models.build import build_detector, validate_detector
from detectors.models.mac_count import count_macs
from tests.detectors.model_helpers import load_model_config


@pytest.mark.parametrize(
    ("recipe", "class_count", "parameters", "macs", "anchors"),
    [
        ("lrf300", 80, 77_062_496, 53_022_412_800, 11_620),
        ("lrf512", 80, 80_543_454, 151_546_831_872, 32_756),
        ("lrf300", 1, 65_774_976, 48_038_450_688, 11_620),
        ("lrf512", 1, 68_163_364, 137_476_995_072, 32_756),
    ],
)
def test_lrf_cost_matches_authors_release(recipe, class_count, parameters, macs, anchors):
    model_stats = validate_detector(load_model_config(recipe), class_count)
    assert (model_stats.parameters, model_stats.macs, model_stats.anchors) == (
        parameters,
        macs,
        anchors,
    )


LRF_COMPONENT_COSTS = {  # parameters and multiply-adds at 300, then at 512
    "backbone": (20_483_904, 29_898_443_776, 20_483_904, 86_083_895_296),
    "neck.0": (2_461_440, 230_588_416, 2_691_328, 610_992_128),
    "neck.1": (3_072, 0, 3_072, 0),
    "neck.2.scratch": (1_155_968, 573_351_424, 1_246_720, 1_622_147_072),
    "neck.2.mix": (14_750_208, 7_064_322_048, 15_340_544, 19_978_518_528),
    "neck.2.links": (10_620_416, 2_204_762_112, 11_210_752, 6_124_732_416),
    "neck.3": (15_442_688, 7_688_454_144, 16_246_784, 21_988_114_432),
    "predictor": (12_144_800, 5_362_490_880, 13_320_350, 15_138_432_000),
}


@pytest.mark.parametrize(("recipe", "column"), [("lrf300", 0), ("lrf512", 2)])
def test_lrf_component_costs_match_authors_release(recipe, column):
    config, macs = load_model_config(recipe), {}
    with torch.device("meta"):
        detector = build_detector(config, 80, pretrained=False).eval()
    for layer in detector.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(
                lambda conv, _, out: macs.update({conv: conv.weight.numel() * out[0, 0].numel()})
            )
    detector(detector.create_blank_images())
    for name, expected in LRF_COMPONENT_COSTS.items():
        component = detector.get_submodule(name)
        parameters = sum(weight.numel() for weight in component.parameters())
        actual = parameters, sum(macs.get(layer, 0) for layer in component.modules())
        assert actual == expected[column : column + 2], name


FPN = ("model.backbone.levels=[c3, c4, c5]", "model.backbone.output_stride=32")
NO_PYRAMID = (*FPN, "model.neck.pyramid=null")
NO_CONTEXT, PLAIN_HEAD, SINGLE_PATH_HEAD = (
    "model.neck.context=null",
    "model.head=plain",
    "model.head=single_path",
)


@pytest.mark.parametrize(
    ("recipe", "overrides", "class_count", "parameters", "gmacs", "anchors"),
    [
        ("ssd300", (), 20, 26_285_486, 31.374, 8_732),
        ("ssd512", (), 20, 27_188_676, 90.208, 24_564),
        ("ssd300-resnet50", (), 80, 42_293_046, 17.642, 8_732),
        ("lrf300-resnet101", (), 80, 175_029_856, 67.147, 11_620),
        ("issd320-resnet50", (*NO_PYRAMID, NO_CONTEXT, PLAIN_HEAD), 20, 30_743_704, 10.376, 12_750),
        ("issd320-resnet50", (*FPN, NO_CONTEXT, PLAIN_HEAD), 20, 30_006_424, 10.781, 12_750),
        ("issd320-resnet50", (*NO_PYRAMID, NO_CONTEXT), 20, 35_540_120, 12.775, 12_750),
        ("issd320-resnet50", (*FPN, NO_CONTEXT, SINGLE_PATH_HEAD), 20, 31_126_680, 11.373, 12_750),
        ("issd320-resnet50", (*FPN, NO_CONTEXT), 20, 34_231_448, 13.013, 12_750),
        ("issd320-resnet50", FPN, 20, 42_883_224, 13.878, 12_750),
        ("issd320-resnet50", (NO_CONTEXT,), 20, 34_396_056, 17.662, 12_750),
        ("issd320-resnet50", (), 20, 43_047_832, 21.122, 12_750),
        ("issd320", (), 20, 62_039_960, 28.698, 12_750),
        ("issd512", (), 20, 64_426_286, 73.506, 32_736),
    ],
)
def test_recipe_has_expected_parameters_macs_and_anchors(
    recipe, overrides, class_count, parameters, gmacs, anchors
):
    model_stats = validate_detector(load_model_config(recipe, *overrides), class_count)
    actual = model_stats.parameters, round(model_stats.macs / 1e9, 3), model_stats.anchors
    assert actual == (parameters, gmacs, anchors)


def test_mac_count_includes_grouped_transposed_and_linear_layers():
    network = torch.nn.Sequential(
        torch.nn.Conv2d(4, 6, 3, groups=2),  # to 3 × 3
        torch.nn.BatchNorm2d(6),
        torch.nn.ConvTranspose2d(6, 5, 2, stride=2),  # to 6 × 6
        torch.nn.Linear(6, 7),
    )
    expected = 9 * (6 * 2 * 9) + 9 * (6 * 5 * 4) + 5 * 6 * (6 * 7)
    assert count_macs(network, torch.zeros(2, 4, 5, 5)) == (expected, 9)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("need_weights", [True, False])
def test_mac_count_includes_attention_and_functional_layers(device, need_weights):
    class AttentionModel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.MultiheadAttention(8, 2, batch_first=True)
            self.weight = torch.nn.Parameter(torch.ones(3, 8))

        def forward(self, tokens):
            attended, _ = self.attention(tokens, tokens, tokens, need_weights=need_weights)
            return torch.nn.functional.linear(attended, self.weight)

    projections, products = 4 * 5 * 8 * 8, 2 * 5 * 5 * 8
    with torch.device(device):
        macs, _ = count_macs(AttentionModel().eval(), torch.zeros(2, 5, 8))
    assert macs == projections + products + 5 * 8 * 3
