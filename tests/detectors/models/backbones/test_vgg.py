import pytest
import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import save_file
from torch import nn

from detectors.base.errors import InputError
from detectors.base.storage import Location
from detectors.engine.model_artifact import ModelArtifact
from detectors.models.backbones.vgg import Vgg16
from detectors.models.backbones.vgg_checkpoints import convert_vgg_checkpoint
from detectors.models.transfer import load_init_weights
from orchestrator.study.recipes import load_config
from tests.detectors.model_helpers import build_seeded_detector, make_random_images


def list_convolutions(*modules):
    """Return the convolution layers of `modules`, in order."""
    return [m for module in modules for m in module.modules() if isinstance(m, nn.Conv2d)]


@torch.no_grad()
def test_ssd300_matches_torchvision_with_same_weights():
    detector = build_seeded_detector("ssd300").eval()
    detector.neck[1].gain.uniform_(10, 30)
    for conv in list_convolutions(detector):
        conv.bias.normal_(std=0.05)
    # torchvision builds a full classifier, which is slow to initialize.
    with torch.device("meta"):
        reference = torchvision.models.detection.ssd300_vgg16(weights_backbone=None, num_classes=4)
    reference.to_empty(device="cpu").eval()
    conv_lists = (
        list_convolutions(detector.backbone, detector.neck),
        list_convolutions(reference.backbone),
    )
    for source, target in zip(*conv_lists, strict=True):
        target.load_state_dict(source.state_dict())
    reference.backbone.scale_weight.copy_(detector.neck[1].gain)
    heads = (
        list_convolutions(h)
        for h in (reference.head.regression_head, reference.head.classification_head)
    )
    for source, offsets, logits in zip(detector.predictor.convs, *heads, strict=True):
        for name, value in source.state_dict().items():
            getattr(offsets, name).copy_(value[: offsets.out_channels])
            getattr(logits, name).copy_(value[offsets.out_channels :])

    images = make_random_images(detector, 1)
    normalise = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = reference.head(list(reference.backbone(normalise(images / 255)).values()))
    expected = expected["bbox_regression"], expected["cls_logits"]
    torch.testing.assert_close(detector(images), expected, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_unrectified_outputs_equal_rectified_outputs_before_relu():
    rectified, raw = Vgg16(False), Vgg16(False, rectified=False)
    raw.load_state_dict(rectified.state_dict())
    image = torch.randn(1, 3, 20, 20)
    after, before = rectified(image), raw(image)
    assert before["c3"].min() < 0 and before["c5"].min() < 0 <= before["_stem"].min()
    torch.testing.assert_close({name: F.relu(x) for name, x in before.items()}, after)


def make_classifier_state(fc6, fc7):
    """Return a VGG-16 state dict, in uint8, whose classifier weights encode their indices."""
    with torch.device("meta"):
        features = torchvision.models.vgg16().features.state_dict(prefix="features.")
    state = {
        name: torch.full(value.shape, 3, dtype=torch.uint8) for name, value in features.items()
    }
    units, kernel_positions = (torch.arange(4096) % 101).byte(), torch.arange(49).byte().repeat(512)
    state[f"{fc6}.weight"], state[f"{fc6}.bias"] = units[:, None] + kernel_positions, units.clone()
    state[f"{fc7}.weight"], state[f"{fc7}.bias"] = units[:, None] + units, units.clone()
    return state


@pytest.mark.parametrize(
    "names", [("classifier.0", "classifier.3"), ("pre_logits.fc1", "pre_logits.fc2")]
)
def test_fc6_and_fc7_are_subsampled_from_classifier(tmp_path, names):
    file = tmp_path / "vgg.safetensors"
    save_file(make_classifier_state(*names), file)
    *feature_convs, fc6, fc7 = list_convolutions(Vgg16(True, weights=str(file)))
    file.unlink()
    assert all((conv.weight == 3).all() and (conv.bias == 3).all() for conv in feature_convs)
    assert (fc6.weight[2, 9] - 8).tolist() == [[0, 3, 6], [21, 24, 27], [42, 45, 48]]
    assert fc7.weight[2, 5].item() == 8 + 20
    assert fc6.bias[:3].tolist() == fc7.bias[:3].tolist() == [0, 4, 8]


def test_vgg_weights_without_classifier_are_rejected(tmp_path):
    save_file({"features.0.weight": torch.zeros(64, 3, 3, 3)}, tmp_path / "part.safetensors")
    with pytest.raises(InputError, match="whole VGG-16") as error:
        build_seeded_detector(
            "ssd300", f"model.backbone.weights={tmp_path}/part.safetensors", pretrained=True
        )
    assert error.value.key == "model.backbone.weights"


@pytest.fixture(scope="module")
def reduced_vgg():
    """Caffe's reduced VGG, as its ports to PyTorch define it, with random weights."""
    torch.manual_seed(0)
    with torch.device("meta"):
        layers = list(torchvision.models.vgg16().features[:-1])
        layers += [nn.MaxPool2d(3, 1, 1), nn.Conv2d(512, 1024, 3, padding=6, dilation=6), nn.ReLU()]
        model = nn.Sequential(*layers, nn.Conv2d(1024, 1024, 1), nn.ReLU())
    model.to_empty(device="cpu").requires_grad_(False)
    for conv in list_convolutions(model):
        nn.init.kaiming_uniform_(conv.weight)
        conv.bias.uniform_(-0.05, 0.05)
    return model


def convert_to_caffe_layout(state):
    """Return `state` with Caffe's layer names."""
    names = [f"conv{b}_{n}" for b in range(1, 6) for n in range(1, 3 + (b > 2))] + ["fc6", "fc7"]
    keys = [f"{name}.{kind}" for name in names for kind in ("weight", "bias")]
    return dict(zip(keys, state.values(), strict=True))


def convert_to_mmdetection_layout(state):
    """Return `state` with MMDetection's layer names."""
    return {f"features.{name}": value for name, value in state.items()}


@pytest.mark.parametrize(
    ("layout", "is_bgr"),
    [(dict, True), (convert_to_caffe_layout, True), (convert_to_mmdetection_layout, False)],
)
@torch.no_grad()
def test_caffe_vgg_weights_select_caffe_input_normalisation(reduced_vgg, tmp_path, layout, is_bgr):
    file = tmp_path / "vgg.pth"
    torch.save(layout(reduced_vgg.state_dict()), file, _use_new_zipfile_serialization=not is_bgr)
    overrides = ["model.size=32", f"model.backbone.weights={file}"]
    detector = build_seeded_detector("ssd300", *overrides, pretrained=True)
    file.unlink()
    images = make_random_images(detector, 1)
    bgr = images.flip(1) - torch.tensor([104.0, 117, 123]).view(3, 1, 1)
    actual = detector.backbone(detector.normalised(images))["c5"]
    torch.testing.assert_close(
        actual, reduced_vgg(bgr if is_bgr else bgr.flip(1)), atol=0.01, rtol=1e-3
    )
    assert detector.mean_colour == (123, 117, 104)

    if layout is dict:  # a run initialized from this one does not reference the Caffe file
        config = load_config("ssd300", ["model.size=32"])
        ModelArtifact(detector, config, ("a", "b", "c")).to_weights_file().write(
            Location.from_uri(file)
        )
        target = build_seeded_detector("ssd300", "model.size=32")
        load_init_weights(target, config.model, ("a", "b", "c"), str(file))
        file.unlink()
        torch.testing.assert_close(target(images), detector(images))


CAFFE_BIASES = [0.73429835, 0.09340367, 0.06775674, 0.8862966, 0.25994542, 0.66426694]
CAFFE_RGB_CORNER = [0.4800154, 0.55037946, 0.42947057]


def make_first_layer_state(biases, corner):
    """Return a state dict of the first convolution, with weights `corner` and `biases`."""
    weight = torch.tensor(corner).view(1, 3, 1, 1)
    return {"features.0.weight": weight, "features.0.bias": torch.tensor(biases)}


def make_constant_classifier_state(value):
    """Return a classifier state dict filled with `value`."""
    shapes = {"0.weight": (4096, 25088), "3.weight": (4096, 4096), "0.bias": (4096,)}
    shapes["3.bias"] = (4096,)
    return {f"classifier.{name}": torch.tensor(value).expand(s) for name, s in shapes.items()}


@pytest.mark.parametrize("corner", [CAFFE_RGB_CORNER, CAFFE_RGB_CORNER[::-1]])
@pytest.mark.parametrize(
    "other_tensors", [make_constant_classifier_state(1.0), {"features.31.weight": torch.ones(1)}]
)
def test_caffe_weights_are_detected_in_any_layout_and_channel_order(corner, other_tensors):
    tensors, is_caffe = convert_vgg_checkpoint(
        make_first_layer_state(CAFFE_BIASES, corner) | other_tensors, None, rescale_fc=True
    )
    assert is_caffe and (tensors["features.31.weight"] == 1).all()
    assert tensors["features.0.weight"].flatten().tolist() == pytest.approx(CAFFE_RGB_CORNER)


def test_torchvision_weights_in_caffe_layout_keep_input_unless_overridden():
    state = make_first_layer_state([0.4034, 0.3778, 0.4644, -0.3228, 0.394, -0.3953], [1.0, 2, 3])
    state["features.31.weight"] = torch.ones(1)
    assert not convert_vgg_checkpoint(state, None, False).is_caffe
    assert convert_vgg_checkpoint(state, "caffe_rgb", False).is_caffe


def test_nan_classifier_weights_give_no_fc6():
    state = make_first_layer_state([0.0] * 6, [1.0, 2, 3])
    assert convert_vgg_checkpoint(
        state | make_constant_classifier_state(torch.nan), None, True
    ) == (state, True)
