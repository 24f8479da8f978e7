import pytest
import torch
import torchvision
from safetensors.torch import save_file

from detectors.base.errors import InputError
from detectors.models.build import validate_detector
from tests.detectors.model_helpers import (
    assert_uses_every_parameter,
    build_seeded_detector,
    load_model_config,
)


@pytest.fixture(scope="module")
def resnet18():
    """torchvision's ResNet-18 with random weights and running statistics."""
    torch.manual_seed(5)
    network = torchvision.models.resnet18(num_classes=7)
    network(torch.randn(2, 3, 64, 64))  # updates the running statistics
    return network.eval()


def build_with_backbone_weights(tmp_path, state):
    """Build the small recipe with the state dict `state` as its backbone weights."""
    save_file(state, tmp_path / "w.safetensors")
    weights_override = f"model.backbone.weights={tmp_path}/w.safetensors"
    return build_seeded_detector("small", "model.size=64", weights_override, pretrained=True)


def test_loaded_backbone_matches_torchvision_features(tmp_path, resnet18):
    image = torch.randn(1, 3, 64, 64)
    feature_maps = build_with_backbone_weights(tmp_path, resnet18.state_dict()).backbone.eval()(
        image
    )
    layers = torch.nn.Sequential(*resnet18.children())
    for name, depth in (("_stem", 3), ("c3", 6), ("c4", 7), ("c5", 8)):
        torch.testing.assert_close(feature_maps[name], layers[:depth](image), atol=1e-4, rtol=1e-4)


def test_loading_backbone_weights_keeps_initialization_of_other_layers(tmp_path, resnet18):
    pretrained, from_scratch = (
        build_with_backbone_weights(tmp_path, resnet18.state_dict()),
        build_seeded_detector("small", "model.size=64"),
    )
    assert torch.equal(pretrained.predictor.convs[0].weight, from_scratch.predictor.convs[0].weight)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("layer3.1.conv2.weight", None, "lack 'layer3.1.conv2.weight'"),
        ("bn1.running_var", None, "lack 'bn1.running_var'"),
        ("layer1.2.conv1.weight", torch.zeros(1), "unknown 'layer1.2.conv1.weight'"),
        ("conv1.weight", torch.zeros(64, 3, 3, 3), "size mismatch for conv1.weight"),
    ],
)
def test_mismatched_backbone_weights_are_rejected(tmp_path, resnet18, name, value, message):
    state = {**resnet18.state_dict(), name: value}
    with pytest.raises(InputError, match=message):
        build_with_backbone_weights(
            tmp_path, {key: tensor for key, tensor in state.items() if tensor is not None}
        )


def test_dilated_conv5_matches_torchvision():
    actual = build_seeded_detector(
        "issd320-resnet50", "model.size=48", "model.head=plain"
    ).backbone.net
    with torch.device("meta"):
        expected = torchvision.models.resnet50(replace_stride_with_dilation=[False, False, True])

    def list_strides_and_dilations(stage):
        return [(block.conv2.stride, block.conv2.dilation) for block in stage]

    assert list_strides_and_dilations(actual.layer4) == list_strides_and_dilations(expected.layer4)


@pytest.mark.parametrize(
    ("name", "levels", "size"),
    [
        ("resnet10t", "[c2, c3]", 70),
        ("mobilenetv3_small_050", "[c3, c4]", 70),
        ("test_convnext", "[c3, c4, c5]", 70),
        ("test_vit", "[c4, c5]", 64),
        ("swin_tiny_patch4_window7_224", "[c3, c4]", 64),
    ],
)
def test_other_timm_families_build_without_unused_parameters(name, levels, size):
    backbone = f"model.backbone={{type: timm, name: {name}, levels: {levels}}}"
    overrides = (backbone, f"model.size={size}", "model.neck.fusion=fusion")
    detector = build_seeded_detector("small", *overrides)
    assert_uses_every_parameter(detector)
    model_stats = validate_detector(load_model_config("small", *overrides), 3)
    assert model_stats.parameters == sum(weight.numel() for weight in detector.parameters())


def test_input_normalisation_matches_pretrained_config():
    assert build_seeded_detector("small", "model.size=32").mean_colour == (124, 116, 104)
    backbone = "model.backbone={type: timm, name: tf_mobilenetv3_small_075.in1k}"
    assert build_seeded_detector("small", "model.size=32", backbone).mean_colour == (128, 128, 128)
