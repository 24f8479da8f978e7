"""The detector of the SSD family: offsets and logits for every anchor, in one pass."""

from collections.abc import Callable, Hashable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from detectors.config.evaluation import PostprocessConfig
from detectors.config.model import Size
from detectors.evaluation.detections import Detections
from detectors.maps import IMAGE
from detectors.models.detector import Batch, Detector, ImageDetections, Losses, get_input_statistics
from detectors.models.heads.predictor import Predictor, compute_class_scores
from detectors.models.ssd.postprocess import postprocess_outputs
from detectors.ops.boxes import decode_boxes
from detectors.ops.devices import autocast


class _OnnxNms(torch.autograd.Function):
    """ONNX's NMS: maps boxes (C, K, 4) and scores (C, 1, K) to rows of (class, 0, candidate)."""

    @staticmethod
    def forward(_context: Any, boxes: Tensor, *_settings: Tensor) -> Tensor:
        # Tracing needs only the rank and dtype of the result.
        return boxes.new_zeros(2, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("NonMaxSuppression", *inputs)


class SingleShotDetector(Detector):
    """A backbone, neck stages, a head and a predictor, with fixed anchors."""

    anchors: Tensor  # (N, 4) cx, cy, w, h as fractions of the input
    has_fixed_shapes = True

    def __init__(
        self,
        backbone: nn.Module,
        neck: Sequence[nn.Module],
        head: nn.Module,
        predictor: Predictor,
        anchors: Tensor,
        size: Size,
    ) -> None:
        super().__init__(size, *get_input_statistics(backbone))
        self.register_buffer("anchors", anchors, persistent=False)
        self.backbone, self.neck = backbone, nn.Sequential(*neck)
        self.head, self.predictor = head, predictor

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return offsets (B, N, 4) and logits (B, N, C) for `images`; see `Predictor.forward`."""
        image = self.normalised(images)
        return self.predictor(self.head(self.neck({IMAGE: image, **self.backbone(image)})))

    def losses(self, run: Callable[..., Any], loss: nn.Module, batch: Batch) -> Losses:
        """Return the result of `loss` on the outputs of `run` and the padded targets."""
        return loss(*run(batch.images), self.anchors, batch.boxes, batch.labels)

    def detect(
        self, images: Tensor, sizes: Tensor, config: PostprocessConfig, precision: str = "fp32"
    ) -> Detections:
        """Return each image's detections; see `postprocess_outputs`."""
        with autocast(images.device, precision):
            offsets, logits = self(images)
        return postprocess_outputs(
            offsets, logits, self.anchors, sizes, config, self.predictor.uses_sigmoid
        )

    def traced(self, image: Tensor, config: PostprocessConfig) -> ImageDetections:
        """Return the same detections as `postprocess_outputs`, using ONNX's per-class NMS."""
        offsets, logits = self(image)
        candidate_count = min(config.candidates, len(self.anchors))
        scores, anchor_indices = compute_class_scores(
            logits[0], self.predictor.uses_sigmoid
        ).T.topk(candidate_count)
        boxes = decode_boxes(offsets[0], self.anchors)[anchor_indices]
        boxes = boxes.clamp(0, 1) if config.clip == "before_nms" else boxes
        max_per_class = config.per_class or config.per_image
        limits = (
            torch.tensor([x]) for x in (max_per_class, config.nms_iou, config.score_threshold)
        )
        selected = _OnnxNms.apply(boxes, scores[:, None], *limits)
        labels, ranks = selected[:, 0], selected[:, 2]
        order = scores[labels, ranks].argsort(descending=True)[: config.per_image]
        labels, ranks = labels[order], ranks[order]
        output_boxes = boxes[labels, ranks]
        return (
            output_boxes.clamp(0, 1) if config.clip else output_boxes,
            scores[labels, ranks],
            labels,
        )

    def get_class_row_keys(self, classes: Sequence[str]) -> dict[str, list[Hashable]]:
        """Return a key per predictor output channel: offset indices, then (anchor, class)."""
        names = [*classes] if self.predictor.uses_sigmoid else [None, *classes]
        return {
            f"predictor.convs.{level}": [
                *range(offset_count),
                *product(range(offset_count // 4), names),
            ]
            for level, (offset_count, _) in enumerate(self.predictor.widths)
        }
