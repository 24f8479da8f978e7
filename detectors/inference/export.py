"""ONNX export of a trained detector, with resizing and NMS inside the graph."""

import io
import json
import warnings

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detectors import plugins
from detectors.base.errors import InputError
from detectors.config.evaluation import PostprocessConfig
from detectors.data.resizing import OVERSAMPLING, PADDING_VALUE
from detectors.inference.graph_resize import find_resize_filter, resize_pixels
from detectors.inference.predict import TrainedDetector
from detectors.models.detector import Detector, get_letterbox
from detectors.ops.torch_internals import shape_as_tensor

_OPSET, _ANTIALIASING_OPSET = 17, 18
_OUTPUT_NAMES = ["boxes", "scores", "labels"]


class _EndToEndModel(nn.Module):
    """Maps an RGB uint8 image (H, W, 3) to boxes (D, 4) in its pixels, scores and labels."""

    def __init__(self, network: Detector, postprocess_config: PostprocessConfig) -> None:
        super().__init__()
        self.network, self.postprocess_config = network, postprocess_config
        wide, tall = (np.zeros((*shape, 3), np.uint8) for shape in ((60, 80), (80, 60)))
        self.input_shape = network.resize(wide).shape[:2]
        if network.resize(tall).shape[:2] != self.input_shape:
            hint = "export a run with model.resize: square"
            raise InputError(
                f"the model's input shape varies by image, but an ONNX graph needs a fixed one; "
                f"{hint}"
            )
        is_letterbox = get_letterbox(network) is not None
        self.antialias_filter = (
            None if is_letterbox else find_resize_filter(network.resize, self.input_shape)
        )

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        image = image.float()  # first: TensorRT accepts uint8 only as the input of a cast
        pixels = image.permute(2, 0, 1)[None]
        height, width = shape_as_tensor(image)[:2]
        if not (letterbox := get_letterbox(self.network)):
            pixels = resize_pixels(pixels, self.input_shape, self.antialias_filter)
            boxes, scores, labels = self.network.traced(pixels, self.postprocess_config)
            return boxes * torch.stack([width, height] * 2).float(), scores, labels
        window_width, window_height = (
            OVERSAMPLING * side for side in letterbox.compute_content_size(width, height)
        )
        padding = (
            OVERSAMPLING * letterbox.width - window_width,
            OVERSAMPLING * letterbox.height - window_height,
        )
        padded = F.pad(
            resize_pixels(pixels, (window_height, window_width)),
            (0, padding[0], 0, padding[1]),
            value=PADDING_VALUE,
        )
        # The reshape tells the exporter, whose shape inference fails here, that the shape is
        # static.
        pixels = resize_pixels(padded, self.input_shape).reshape(1, 3, *self.input_shape)
        boxes, scores, labels = self.network.traced(pixels, self.postprocess_config)
        boxes = boxes * torch.stack(letterbox.compute_input_extent(width, height) * 2)
        image_limits = torch.stack([width, height] * 2).float()
        inside_indices = (
            (boxes[:, 0] < image_limits[0]) & (boxes[:, 1] < image_limits[1])
        ).nonzero()[:, 0]
        return (
            (boxes.minimum(image_limits) if self.postprocess_config.clip else boxes)[
                inside_indices
            ],
            scores[inside_indices],
            labels[inside_indices],
        )


def export_onnx(detector: TrainedDetector, min_score: float | None = None) -> bytes:
    """Return the serialised ONNX model of `detector`, which must be on the CPU.

    The input `image` is RGB uint8 (H, W, 3), of any size. The outputs are `boxes` (D, 4) in its
    pixels, `scores` (D,) and `labels` (D,), which index the metadata entry `classes`. `min_score`
    overrides `eval.score_threshold`.
    """
    end_to_end_model = _EndToEndModel(
        detector.network, detector.get_postprocess_config(min_score)
    ).eval()
    example = torch.zeros(60, 80, 3, dtype=torch.uint8)
    dynamic_axes = {"image": {0: "height", 1: "width"}} | {
        name: {0: "detections"} for name in _OUTPUT_NAMES
    }
    buffer = io.BytesIO()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            plugins.activate_plugins(detector.loaded_plugins),
        ):
            end_to_end_model(example)  # so that lazy imports happen before tracing
            # The tracing exporter, which torchvision's detectors are written for.
            torch.onnx.export(
                end_to_end_model,
                (example,),
                buffer,  # type: ignore[arg-type]
                input_names=["image"],
                output_names=_OUTPUT_NAMES,
                dynamic_axes=dynamic_axes,
                opset_version=_ANTIALIASING_OPSET if end_to_end_model.antialias_filter else _OPSET,
                dynamo=False,
            )
    except RuntimeError as error:
        raise InputError(
            f"this model cannot be exported to ONNX: {plugins.describe_error(error)}"
        ) from error
    model = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(model, {"classes": json.dumps(detector.classes)})
    return model.SerializeToString()
