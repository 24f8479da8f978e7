import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image, ImageOps

from detectors.base.errors import InputError
from detectors.engine.model_artifact import ModelArtifact
from detectors.inference.export import _EndToEndModel, export_onnx
from detectors.inference.predict import TrainedDetector
from detectors.models.build import build_detector
from detectors.models.detector import Detector
from orchestrator.study.recipes import load_config
from tests.detectors.engine.test_trainer import ANCHOR_FREE
from tests.detectors.export_helpers import (
    assert_same_detections,
    create_onnx_session,
    make_smooth_image,
)
from tests.detectors.small_torchvision import SMALL_ARCHITECTURES, make_small_config


def assert_export_matches_predict(config, sizes):
    """Compare ONNX and `predict` outputs at each image size, and return the detector."""
    torch.manual_seed(0)
    network = build_detector(config.model, 3, pretrained=False)
    for name, weights in network.named_parameters():
        if name.startswith("net.") and weights.ndim > 1:  # or every score would be the prior
            torch.nn.init.kaiming_normal_(weights, a=1)
    detector = TrainedDetector(ModelArtifact(network, config, ("a", "b", "ç")))
    session = create_onnx_session(export_onnx(detector))
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["a", "b", "ç"]
    for width, height in sizes:
        image = make_smooth_image(width, height)
        [expected] = detector.predict(image)
        assert_same_detections(expected, *session.run(None, {"image": image}))
    return detector


@pytest.mark.parametrize(
    "settings",
    [[], ["eval.per_class=3", "eval.clip=false"], ["eval.candidates=5"], ["eval.per_image=7"]],
)
def test_exported_graph_applies_each_nms_setting(settings):
    assert_export_matches_predict(make_small_config(None, *settings), [(64, 64), (192, 64)])


@pytest.mark.parametrize("clip", ["true", "false"])
def test_exported_graph_letterboxes_like_predict(clip):
    settings = [f"eval.clip={clip}", "eval.per_image=20", "model.predictor_gain=1"]
    detector = assert_export_matches_predict(
        make_small_config(None, *ANCHOR_FREE, *settings), [(128, 96), (128, 48), (40, 96)]
    )
    # At other ratios OpenCV rounds some pixels differently, which an untrained network amplifies.
    image, captured_inputs = make_smooth_image(333, 127), []
    boxes, *_ = create_onnx_session(export_onnx(detector)).run(None, {"image": image})
    expected, input_pixel = detector.predict(image)[0].boxes, 333 / 64
    assert abs(expected[:5, None] - boxes).max(2).min(1).max() < input_pixel / 2
    detector.network.register_forward_pre_hook(lambda _, args: captured_inputs.append(args[0][0]))
    _EndToEndModel(detector.network, detector.get_postprocess_config(None))(torch.from_numpy(image))
    assert (
        abs(captured_inputs[0].permute(1, 2, 0).numpy() - detector.network.resize(image)).max() <= 1
    )


class PixelReporter(Detector):
    """Returns its resized input in place of scores."""

    def __init__(self, resize):
        super().__init__((48, 64))
        self.resize = self.own_resize = lambda image: np.array(resize(Image.fromarray(image)))

    def forward(self, images):
        return images

    def traced(self, image, config):
        return torch.ones(1, 4), image.flatten(), torch.zeros(1)


def export_resize(resize):
    """Return the ONNX graph of a `PixelReporter` with the function `resize`."""
    return export_onnx(
        TrainedDetector(ModelArtifact(PixelReporter(resize), make_small_config(None), ("a",)))
    )


@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
def test_exported_graph_antialiases_like_custom_resize(resample):
    graph = export_resize(lambda image: image.resize((64, 48), resample))
    onnx.checker.check_model(graph)
    session = create_onnx_session(graph)
    for size in [(1281, 1920), (48, 64), (31, 200), (20, 20), (1, 1)]:
        image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        expected = np.array(Image.fromarray(image).resize((64, 48), resample))
        actual = session.run(None, {"image": image})[1].reshape(3, 48, 64).transpose(1, 2, 0)
        assert abs(actual - expected).max() <= 1, size


def test_export_rejects_custom_resize_it_cannot_reproduce():
    with pytest.raises(InputError, match=r"model\.resize: square"):
        export_resize(lambda image: ImageOps.pad(image, (64, 48)))


def test_exported_graph_reads_uint8_input_only_through_cast():
    graph = onnx.load_from_string(
        export_onnx(assert_export_matches_predict(make_small_config(None), []))
    ).graph
    assert [node.op_type for node in graph.node if "image" in node.input] == ["Cast"]


def test_exported_graph_returns_empty_outputs_without_detections():
    detector = assert_export_matches_predict(make_small_config(None), [])
    outputs = create_onnx_session(export_onnx(detector, 1.0)).run(
        None, {"image": make_smooth_image(30, 20)}
    )
    assert [output.shape for output in outputs] == [(0, 4), (0,), (0,)]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SMALL_ARCHITECTURES)
def test_torchvision_detector_export_matches_predict(architecture):
    assert_export_matches_predict(
        make_small_config(architecture, "eval.per_image=20"), [(64, 64), (192, 64)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["ssd300", "issd320-resnet50", "lrf300"])
def test_paper_recipe_export_matches_predict(recipe):
    config = load_config(recipe, ["eval.per_image=20"])
    assert_export_matches_predict(config, [(config.model.size, config.model.size)])
