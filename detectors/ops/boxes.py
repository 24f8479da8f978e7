"""Box geometry on tensors. Boxes are x1, y1, x2, y2; anchors are centre x, centre y, w, h."""

import math

import torch
from torch import Tensor

CENTRE_VARIANCE = 0.1
SIZE_VARIANCE = 0.2
_MAX_LOG_RATIO = math.log(1000 / 16)  # keeps exp() finite on an untrained model
_MAX_LOG_DISTANCE = 10.0
EPSILON = 1e-9  # prevents division by zero


def convert_to_corners(anchors: Tensor) -> Tensor:
    """Convert (..., 4) centres and sizes to (..., 4) boxes."""
    centres, half_sizes = anchors[..., :2], anchors[..., 2:] / 2
    return torch.cat([centres - half_sizes, centres + half_sizes], dim=-1)


def compute_pairwise_iou(boxes: Tensor, other_boxes: Tensor) -> Tensor:
    """Return the (M, N) IoU of (M, 4) `boxes` with (N, 4) or (M, N, 4) `other_boxes`.

    It is fastest when `other_boxes` is column-major.
    """
    x1, y1, x2, y2 = boxes[:, :, None].unbind(1)
    left, top, right, bottom = other_boxes.unbind(-1)
    intersection = torch.minimum(x2, right).sub_(torch.maximum(x1, left)).clamp_(min=0)
    intersection *= torch.minimum(y2, bottom).sub_(torch.maximum(y1, top)).clamp_(min=0)
    areas = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top)
    return intersection.div_(areas.sub_(intersection))


def compute_iou_and_union(boxes: Tensor, other_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the differentiable elementwise IoU and union area of two (..., 4) tensors."""
    sides = boxes[..., 2:].minimum(other_boxes[..., 2:]) - boxes[..., :2].maximum(
        other_boxes[..., :2]
    )
    intersection = compute_area(sides.clamp(min=0))
    union = (
        compute_area(boxes[..., 2:] - boxes[..., :2])
        + compute_area(other_boxes[..., 2:] - other_boxes[..., :2])
        - intersection
    )
    return intersection / union.clamp(min=EPSILON), union


def compute_area(sides: Tensor) -> Tensor:
    """Return the areas of (..., 2) `sides`. The gradient of `prod` would synchronize the device."""
    return sides[..., 0] * sides[..., 1]


def convert_distances_to_offsets(log_distances: Tensor) -> Tensor:
    """Convert (..., 4) log distances from an anchor's centre to a box's edges into offsets.

    The distances are to the left, top, right and bottom, in units of half the anchor's side.
    """
    distances = log_distances.clamp(-_MAX_LOG_DISTANCE, _MAX_LOG_DISTANCE).exp() / 2
    before, after = distances[..., :2], distances[..., 2:]
    shifts, log_ratios = (after - before) / 2, (before + after).log()
    return torch.cat([shifts / CENTRE_VARIANCE, log_ratios / SIZE_VARIANCE], dim=-1)


def encode_boxes(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Return the (..., 4) offsets that transform `anchors` into `boxes`."""
    sizes = boxes[..., 2:] - boxes[..., :2]
    shifts = (boxes[..., :2] + sizes / 2 - anchors[..., :2]) / anchors[..., 2:]
    log_ratios = (sizes / anchors[..., 2:]).log()
    return torch.cat([shifts / CENTRE_VARIANCE, log_ratios / SIZE_VARIANCE], dim=-1)


def decode_boxes(offsets: Tensor, anchors: Tensor) -> Tensor:
    """Return the (..., 4) boxes that result from applying `offsets` to `anchors`."""
    centres = anchors[..., :2] + offsets[..., :2] * CENTRE_VARIANCE * anchors[..., 2:]
    ratios = (offsets[..., 2:] * SIZE_VARIANCE).clamp(max=_MAX_LOG_RATIO).exp()
    return convert_to_corners(torch.cat([centres, ratios * anchors[..., 2:]], dim=-1))
