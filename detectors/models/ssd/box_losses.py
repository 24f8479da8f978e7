"""Box losses. Each maps predicted and true boxes (K, 4), in input pixels, to losses (K,)."""

import math

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from detectors.ops.boxes import EPSILON, compute_area, compute_iou_and_union


class IouLoss(nn.Module):
    """IoU loss: 1 - IoU.

    Options:
    - `weight`: the factor on the loss.
    """

    def __init__(self, *, weight: NonNegativeFloat = 2.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, predicted: Tensor, true: Tensor) -> Tensor:
        """Return the losses (K,) of boxes (K, 4), given as x1, y1, x2, y2 in input pixels."""
        iou, union = compute_iou_and_union(predicted, true)
        return self.weight * (1 - iou + self._compute_penalty(predicted, true, iou, union))

    def _compute_penalty(
        self, predicted: Tensor, true: Tensor, iou: Tensor, union: Tensor
    ) -> Tensor:
        return torch.zeros_like(iou)


class GiouLoss(IouLoss):
    """Generalized IoU loss (Rezatofighi et al., 2019).

    1 - IoU, plus the fraction of the enclosing box that neither box covers.

    Options:
    - `weight`: the factor on the loss.
    """

    def _compute_penalty(
        self, predicted: Tensor, true: Tensor, iou: Tensor, union: Tensor
    ) -> Tensor:
        return 1 - union / compute_area(_compute_enclosing_size(predicted, true)).clamp(min=EPSILON)


class DiouLoss(IouLoss):
    """Distance IoU loss (Zheng et al., 2020).

    1 - IoU, plus the squared distance between the centres, divided by the enclosing box's squared
    diagonal.

    Options:
    - `weight`: the factor on the loss.
    """

    def _compute_penalty(
        self, predicted: Tensor, true: Tensor, iou: Tensor, union: Tensor
    ) -> Tensor:
        centre_offsets = (predicted[:, :2] + predicted[:, 2:] - true[:, :2] - true[:, 2:]) / 2
        return centre_offsets.square().sum(1) / _compute_enclosing_size(
            predicted, true
        ).square().sum(1).clamp(min=EPSILON)


class CiouLoss(DiouLoss):
    """Complete IoU loss: `diou` plus an aspect ratio term (Zheng et al., 2020).

    Options:
    - `weight`: the factor on the loss.
    """

    def _compute_penalty(
        self, predicted: Tensor, true: Tensor, iou: Tensor, union: Tensor
    ) -> Tensor:
        mismatch = (
            2 / math.pi * (_compute_aspect_angle(predicted) - _compute_aspect_angle(true))
        ).square()
        trade_off = (mismatch / (1 - iou + mismatch).clamp(min=EPSILON)).detach()
        return super()._compute_penalty(predicted, true, iou, union) + trade_off * mismatch


def _compute_enclosing_size(boxes: Tensor, other_boxes: Tensor) -> Tensor:
    """Return the width and height (K, 2) of the smallest box that contains each pair."""
    return boxes[:, 2:].maximum(other_boxes[:, 2:]) - boxes[:, :2].minimum(other_boxes[:, :2])


def _compute_aspect_angle(boxes: Tensor) -> Tensor:
    return torch.atan2(boxes[:, 2] - boxes[:, 0], (boxes[:, 3] - boxes[:, 1]).clamp(min=EPSILON))


PARTS = {"iou": IouLoss, "giou": GiouLoss, "diou": DiouLoss, "ciou": CiouLoss}
