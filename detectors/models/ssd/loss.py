"""SSD's multibox loss, on padded targets."""

from typing import Annotated, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from detectors.models.ssd.assignment import match_anchors
from detectors.ops import cpu_fast_paths
from detectors.ops.boxes import encode_boxes


class MatchedPairs(NamedTuple):
    """K anchors that include every positive one, each with its object's box, in float32."""

    indices: Tensor  # (K,) into the flattened (B, N) anchors
    is_positive: Tensor  # (K, 1); where it is false, the offsets are 0
    offsets: Tensor
    anchors: Tensor
    boxes: Tensor

    @staticmethod
    def from_matches(
        offsets: Tensor, anchors: Tensor, boxes: Tensor, object_indices: Tensor, is_positive: Tensor
    ) -> "MatchedPairs":
        """Gather the pairs from each anchor's `object_indices` (B, N) and `is_positive` (B, N)."""
        indices = cpu_fast_paths.find_covering_rows(is_positive)
        is_selected_positive = is_positive.flatten()[indices, None]
        predicted = (
            cpu_fast_paths.take_rows(offsets.flatten(0, 1), indices)
            .float()
            .where(is_selected_positive, 0)
        )
        matched_boxes = boxes[indices // len(anchors), object_indices.flatten()[indices]]
        return MatchedPairs(
            indices,
            is_selected_positive,
            predicted,
            anchors[indices % len(anchors)].float(),
            matched_boxes.float(),
        )


class MultiboxLoss(nn.Module):
    """SSD's loss: cross-entropy with hard negative mining, and smooth L1 on positives.

    Options:
    - `match_iou`: the minimum IoU at which an anchor matches its best object. Each object's best
      free anchor is matched at any positive IoU.
    - `negatives_per_positive`: the hard negatives per positive in each image, rounded up.
    - `box_weight`: the factor on the box term.
    - `beta`: the error at which smooth L1 changes from quadratic to linear.
    """

    def __init__(
        self,
        *,
        match_iou: Annotated[float, Field(gt=0, le=1)] = 0.5,
        negatives_per_positive: PositiveFloat = 3.0,
        box_weight: NonNegativeFloat = 1.0,
        beta: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__()
        self.match_iou = match_iou
        self.negatives_per_positive = negatives_per_positive
        self.box_weight = box_weight
        self.beta = beta

    def forward(
        self, offsets: Tensor, logits: Tensor, anchors: Tensor, boxes: Tensor, labels: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the summed float32 terms, and the number of positives to divide them by.

        `offsets` is (B, N, 4), `logits` (B, N, classes + 1) and `anchors` (N, 4). `boxes` (B, M, 4)
        are fractions of the input. `labels` (B, M) count from 0, and -1 is padding.
        """
        matched = match_anchors(anchors, boxes, labels >= 0, self.match_iou)
        is_positive, object_indices = matched >= 0, matched.clamp(min=0)
        pairs = MatchedPairs.from_matches(offsets, anchors, boxes, object_indices, is_positive)
        terms = {
            "class": self.compute_class_loss(logits, labels, object_indices, is_positive),
            "box": self.box_weight * self.compute_box_losses(pairs).sum(),
        }
        return terms, is_positive.sum()

    def compute_class_loss(
        self, logits: Tensor, labels: Tensor, object_indices: Tensor, is_positive: Tensor
    ) -> Tensor:
        """Return the cross-entropy summed over the positives and the hard negatives."""
        classes = (labels.gather(1, object_indices) + 1) * is_positive  # 0 is the background
        is_selected = is_positive | self._select_hard_negatives(logits.detach(), is_positive)
        indices = cpu_fast_paths.find_covering_rows(is_selected)
        predicted = cpu_fast_paths.take_rows(logits.flatten(0, 1), indices).float()
        losses = functional.cross_entropy(predicted, classes.flatten()[indices], reduction="none")
        return losses.where(is_selected.flatten()[indices], 0).sum()

    def _select_hard_negatives(self, logits: Tensor, is_positive: Tensor) -> Tensor:
        """Return a (B, N) mask. It includes positives in an image with too few negatives."""
        chunks = logits.flatten(0, 1).split(
            cpu_fast_paths.get_chunk_row_count(logits, logits.shape[-1])
        )
        losses = torch.cat([-chunk.log_softmax(1, dtype=torch.float32)[:, 0] for chunk in chunks])
        losses = losses.view_as(is_positive).masked_fill_(is_positive, -torch.inf)
        quotas = (is_positive.sum(1, keepdim=True) * self.negatives_per_positive).ceil()
        max_quota = cpu_fast_paths.compute_upper_bound(quotas, is_positive.shape[1])
        within_quota = torch.arange(max_quota, device=logits.device) < quotas
        return torch.zeros_like(is_positive).scatter_(
            1, losses.topk(max_quota).indices, within_quota
        )

    def compute_box_losses(self, pairs: MatchedPairs) -> Tensor:
        """Return the smooth L1 losses (K, 4) of the offsets in `pairs`."""
        targets = encode_boxes(pairs.boxes, pairs.anchors).where(pairs.is_positive, 0)
        return functional.smooth_l1_loss(pairs.offsets, targets, reduction="none", beta=self.beta)


PARTS = {"multibox": MultiboxLoss}
