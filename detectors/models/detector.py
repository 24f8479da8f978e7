"""The base class of all detectors. docs/guides/detector-plugins.md describes the contract."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from detectors.base.errors import InputError
from detectors.config.evaluation import PostprocessConfig
from detectors.config.model import Size, get_height_and_width
from detectors.data.resizing import Letterbox, stretch_image
from detectors.evaluation.detections import Detections
from detectors.models.conv_bn_fusion import fuse_batch_norm
from detectors.ops.cpu_fast_paths import can_read_values
from detectors.ops.devices import autocast
from detectors.ops.tensors import copy_module

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
INPUT_STATISTICS_KEY = "learnt_input"
_EXAMPLE_IMAGE_SHAPE = (480, 640, 3)

Losses = tuple[dict[str, Tensor], Tensor]  # summed terms, and the count to divide them by
Targets = list[dict[str, Tensor]]  # each image's `boxes` (n, 4) as fractions, and `labels` (n,)
ImageDetections = tuple[Tensor, Tensor, Tensor]  # one image's boxes as fractions, scores and labels
Resize = Callable[[np.ndarray], np.ndarray]


class Batch(NamedTuple):
    """A training batch of B images, padded to M objects per image."""

    images: Tensor  # (B, 3, H, W) uint8
    boxes: Tensor  # (B, M, 4) x1, y1, x2, y2 as fractions of the input
    labels: Tensor  # (B, M) class indices from 0; -1 is padding


class Detector(nn.Module):
    """Base class of every detector, including a plugin that `model.detector` names.

    Images are RGB uint8 (B, 3, H, W) at `size`. Boxes are x1, y1, x2, y2 as fractions of the input,
    and labels count from 0.

    A subclass calls `super().__init__(size)` and implements:
    - `forward(images, targets)`: return a dict of loss terms, each summed over the images, and the
      count to divide them by. `targets` has a dict per image, with `boxes` (n, 4) and `labels`
      (n,); n may be 0. Sums and counts are added over all workers before the division.
    - `forward(images)`: return the network's raw outputs, in any form. This call is timed, and its
      multiply-adds are counted.
    - `candidates(images)`: return boxes and scores.

    These methods run in the run's precision, so call `.float()` on an output before computing a box
    from it. A subclass may also override `parameter_groups`, `files` and `saved_options`, set
    `needs_nms = False` if it predicts a set, and name a submodule `backbone` for `train.freeze_bn:
    backbone`.
    """

    mean: Tensor  # (3, 1, 1), for pixel values in [0, 255]
    std: Tensor  # (3, 1, 1), for pixel values in [0, 255]
    learnt_input: Tensor | None  # see `set_input_statistics`
    needs_nms = True
    has_fixed_shapes = False  # of all tensors in training; only then is compilation likely to help
    own_resize: Resize | None = None  # the model's native test-time resize, for `model.resize: own`
    unknown_classes: tuple[str, ...] = ()  # classes that the pretrained weights lack

    def __init__(
        self, size: Size, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
    ) -> None:
        """Set the input `size`, a side or (height, width), and the normalization statistics.

        `mean` and `std` are per RGB channel, for pixel values in [0, 1].
        """
        super().__init__()
        self.size = size
        self.resize: Resize = partial(stretch_image, size=size)  # applied to test images
        mean, std = ([255 * float(value) for value in values] for values in (mean, std))
        self.mean_colour = tuple(round(value) for value in mean)
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1), persistent=False)
        self.register_buffer(INPUT_STATISTICS_KEY, None)

    def set_input_statistics(self, statistics: Tensor) -> None:
        """Normalise inputs by `statistics` (2, 3): the mean and std for pixel values in [0, 255].

        They come from a weights file and not from the config, so they are saved in a buffer.
        """
        self.learnt_input = statistics.to(self.mean).reshape(2, 3, 1, 1)
        self.mean_colour = tuple(map(round, self.learnt_input[0].flatten().tolist()))

    def candidates(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return boxes (B, N, 4) and their scores (B, N, classes) in [0, 1] for `images`.

        The caller applies the score threshold, NMS and the limits of `eval`, except
        `eval.per_class`. ONNX export traces this method.
        """
        raise InputError("should have a method `candidates(images)` that returns boxes and scores")

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the parameter groups that need their own optimizer settings.

        Each dict has `params`, and `lr_scale` or optimizer options such as `weight_decay`.
        Parameters in no group use the defaults.
        """
        return []

    @staticmethod
    def files(options: dict[str, Any]) -> dict[str, list[Path]]:
        """Return the files, such as weights, that `options` refer to, keyed by option name.

        The run id covers their content instead of the option's value, and each node is checked for
        them.
        """
        return {}

    def saved_options(self) -> dict[str, Any]:
        """Return option overrides with which the detector can be built without its `files`.

        They are saved with the trained weights, for `predict` and `export`.
        """
        return {}

    def get_class_row_keys(self, classes: Sequence[str]) -> dict[str, list[Hashable]]:
        """Return, for each layer whose width depends on the classes, a key for each output row.

        The rows are those that the layer would have with `classes`. `init` copies rows with equal
        keys.
        """
        return {}

    def losses(self, run: Callable[..., Any], loss: nn.Module, batch: Batch) -> Losses:
        """Return the summed loss terms of `batch`, and the count to divide them by.

        `run` calls this module as the engine does: compiled, distributed and in the run's
        precision. `loss` is the configured loss module, which only the SSD family uses.
        """
        images, boxes, labels = batch
        height, width = get_height_and_width(self.size)
        pixel_boxes = torch.stack([boxes[..., ::2] * width, boxes[..., 1::2] * height], -1).flatten(
            -2
        )
        valid_masks = (labels >= 0) & (pixel_boxes[..., 2:] > pixel_boxes[..., :2]).all(-1)
        targets = [
            {"boxes": image_boxes[is_valid], "labels": image_labels[is_valid]}
            for image_boxes, image_labels, is_valid in zip(boxes, labels, valid_masks, strict=True)
        ]
        result = run(images, targets)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)):
            expected = "a dict of summed terms, and the count to divide them by"
            raise InputError(f"`forward(images, targets)` should return {expected}")
        terms, count = result
        return {name: term.float() for name, term in terms.items()}, torch.as_tensor(count)

    def select(self, images: Tensor, config: PostprocessConfig) -> list[ImageDetections]:
        """Return each image's boxes as fractions, scores and labels, by descending score."""
        boxes, scores = self.candidates(images)
        pairs = zip(boxes.float(), scores.float(), strict=True)
        return [_select_detections(*pair, config, self.needs_nms) for pair in pairs]

    def traced(self, image: Tensor, config: PostprocessConfig) -> ImageDetections:
        """Return the detections of `image` (1, 3, H, W), using only ONNX operators."""
        return self.select(image, config)[0]

    @torch.no_grad()
    def detect(
        self, images: Tensor, sizes: Tensor, config: PostprocessConfig, precision: str = "fp32"
    ) -> Detections:
        """Return each image's detections by descending score, with boxes in pixels.

        `sizes` (B, 2) holds the width and height that each image's boxes are scaled to.
        """
        with autocast(images.device, precision):
            per_image = self.select(images, config)
        detections = Detections.concatenate(
            [
                Detections(
                    np.full(len(scores), image_index, np.int32),
                    (boxes * sizes[image_index].repeat(2)).cpu().numpy(),
                    scores.cpu().numpy(),
                    labels.int().cpu().numpy(),
                )
                for image_index, (boxes, scores, labels) in enumerate(per_image)
            ]
        )
        return detections.take(np.flatnonzero(np.isfinite(detections.boxes).all(axis=1)))

    @property
    def device(self) -> torch.device:
        """The device that holds the detector's buffers."""
        return self.mean.device

    def normalised(self, images: Tensor) -> Tensor:
        """Return `images` (B, 3, H, W), valued in [0, 255], as floats normalised per channel."""
        statistics = self.learnt_input
        mean, std = (self.mean, self.std) if statistics is None else (statistics[0], statistics[1])
        if can_read_values(images) and not torch.jit.is_tracing() and images.stride(-3) == 1:
            # A CPU vectorises over a row of channels-last pixels, but not over one pixel's
            # channels.
            mean, std = (
                values.flatten().repeat(images.shape[-1], 1).T[:, None] for values in (mean, std)
            )
        return (images.to(mean.dtype) - mean) / std

    def create_blank_images(self, count: int = 1) -> Tensor:
        """Return `count` all-zero uint8 input images on the detector's device."""
        shape = self.resize(np.zeros(_EXAMPLE_IMAGE_SHAPE, np.uint8)).shape
        return self.mean.new_zeros(count, *shape, dtype=torch.uint8).permute(0, 3, 1, 2)

    def for_inference(self) -> Self:
        """Return a frozen eval-mode copy, with batch norm fused into convolutions where exact."""
        frozen = copy_module(self).eval().requires_grad_(False)
        fuse_batch_norm(frozen, frozen.create_blank_images())
        return frozen.to(memory_format=torch.channels_last)


def get_letterbox(detector: Detector) -> Letterbox | None:
    """Return the detector's resize if it is a letterbox, else None."""
    return detector.resize if isinstance(detector.resize, Letterbox) else None


def detect_in_original_pixels(
    detector: Detector, images: Tensor, sizes: Tensor, config: PostprocessConfig, precision: str
) -> Detections:
    """Run `detector.detect`, and return boxes in the pixels of the images before `resize`.

    `sizes` (B, 2) holds their original widths and heights. Boxes that lie entirely in a letterbox's
    padding are dropped.
    """
    if not (letterbox := get_letterbox(detector)):
        return detector.detect(images, sizes, config, precision)
    original_sizes = sizes.cpu().long()
    padded_sizes = torch.stack(letterbox.compute_input_extent(*original_sizes.T), 1).to(
        sizes.device
    )
    detections = detector.detect(images, padded_sizes, config, precision)
    image_limits = original_sizes.float().numpy()[detections.images]
    boxes = (
        np.minimum(detections.boxes, np.tile(image_limits, 2)) if config.clip else detections.boxes
    )
    inside_indices = np.flatnonzero((detections.boxes[:, :2] < image_limits).all(1))
    return replace(detections, boxes=boxes).take(inside_indices)


def get_input_statistics(backbone: nn.Module) -> tuple[Sequence[float], Sequence[float]]:
    """Return the input mean and standard deviation that the weights of `backbone` expect."""
    mean = getattr(backbone, "input_mean", IMAGENET_MEAN)
    return mean, getattr(backbone, "input_std", IMAGENET_STD)


def _select_detections(
    boxes: Tensor, scores: Tensor, config: PostprocessConfig, apply_nms: bool
) -> ImageDetections:
    """Filter one image's `boxes` (N, 4) and `scores` (N, classes) as `config` specifies."""
    top_scores, box_indices = scores.T.topk(min(config.candidates, len(scores)))
    labels, ranks = (top_scores > config.score_threshold).nonzero().unbind(1)
    boxes, scores = boxes[box_indices[labels, ranks]], top_scores[labels, ranks]
    # A regressed width or height may be negative, which no scorer accepts.
    boxes = torch.cat([boxes[:, :2], boxes[:, 2:].maximum(boxes[:, :2])], 1)
    boxes = boxes.clamp(0, 1) if config.clip == "before_nms" else boxes
    if apply_nms:
        from torchvision.ops import batched_nms  # slow to import

        order = batched_nms(boxes, scores, labels, config.nms_iou)
    else:
        order = scores.argsort(descending=True)
    order = order[: config.per_image]
    return boxes[order].clamp(0, 1) if config.clip else boxes[order], scores[order], labels[order]
