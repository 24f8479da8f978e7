"""Assigners, which choose the object that each anchor is trained on.

Each takes an `AssignerInput`, ground truth `boxes` (B, M, 4) in input pixels, and `labels` (B, M),
where -1 is padding. It returns each anchor's object index (B, N), with -1 for the background, and
its weight (B, N), or None if all weights are 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from detectors.config.evaluation import Fraction
from detectors.models.heads.predictor import Grid
from detectors.ops import cpu_fast_paths
from detectors.ops.boxes import compute_pairwise_iou

_SMALLEST_FLOAT = torch.finfo(torch.float32).tiny


class AssignerInput(NamedTuple):
    """The network's output, without gradients. Boxes are x1, y1, x2, y2 in input pixels."""

    anchors: Tensor  # (N, 4), ordered by level, row, column and shape
    boxes: Tensor  # (B, N, 4)
    scores: Tensor  # (B, N, classes)
    grids: tuple[Grid, ...]  # finest first
    stride: float  # of the finest level


class _CandidateAnchors(NamedTuple):
    """The K candidate anchors of each of T objects. All fields are (T, K)."""

    anchors: Tensor
    ious: Tensor  # negative if not a candidate; the object with the highest IoU gets the anchor
    alignments: Tensor


class Atss(nn.Module):
    """Adaptive training sample selection (Zhang et al., 2020).

    A candidate anchor is positive if its centre is inside the object and its IoU reaches the mean
    plus standard deviation of the object's candidates.

    Options:
    - `nearest`: the number of cells nearest to the object's centre, on each level, whose anchors
      are candidates.
    """

    def __init__(self, *, nearest: PositiveInt = 9) -> None:
        super().__init__()
        self.nearest = nearest

    def forward(
        self, predicted: AssignerInput, boxes: Tensor, labels: Tensor
    ) -> tuple[Tensor, None]:
        """Return each anchor's object index (B, N), or -1, and None for the weights."""
        x, y = centres = _compute_centres(predicted.anchors)

        def select_candidates(
            _images: Tensor, objects: Tensor, _labels: Tensor
        ) -> _CandidateAnchors:
            object_x, object_y = _compute_centres(objects)[..., None]
            anchor_indices, start = [], 0
            for rows, columns, per_cell in predicted.grids:
                cells = slice(start, start := start + rows * columns * per_cell, per_cell)
                distances = (x[cells] - object_x).square() + (y[cells] - object_y).square()
                nearest = distances.topk(min(self.nearest, rows * columns), largest=False).indices
                anchor_indices += [
                    cells.start + nearest * per_cell + shape_index
                    for shape_index in range(per_cell)
                ]
            anchors = torch.cat(anchor_indices, 1)
            ious = compute_pairwise_iou(objects, predicted.anchors[anchors])
            threshold = ious.mean(1, keepdim=True) + ious.std(1, keepdim=True).nan_to_num()
            is_positive = (ious >= threshold) & _is_inside(
                centres[:, anchors], objects, predicted.stride
            )
            return _CandidateAnchors(anchors, ious.where(is_positive, -1), ious)

        return _resolve_assignments(select_candidates, predicted, boxes, labels)[0], None


class TaskAligned(nn.Module):
    """Task-aligned assignment by score ** alpha * IoU ** beta (Feng et al., 2021).

    The weight of each positive anchor is proportional to that alignment. An object's highest weight
    is its best IoU.

    Options:
    - `best`: the number of top anchors per object, among those centred inside it.
    - `alpha`: the exponent of the predicted class score.
    - `beta`: the exponent of the predicted box's IoU.
    - `floor`: a lower bound on an object's highest weight. At 0, a small object starts with almost
      no gradient.
    """

    def __init__(
        self,
        *,
        best: PositiveInt = 10,
        alpha: NonNegativeFloat = 0.5,
        beta: NonNegativeFloat = 6.0,
        floor: Fraction = 0.0,
    ) -> None:
        super().__init__()
        self.best, self.alpha, self.beta, self.floor = best, alpha, beta, floor

    def forward(
        self, predicted: AssignerInput, boxes: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each anchor's object index (B, N), or -1, and its weight (B, N)."""
        centres = _compute_centres(predicted.anchors)
        predicted_boxes, scores = predicted.boxes.mT.contiguous(), predicted.scores.mT

        def select_candidates(
            images: Tensor, objects: Tensor, object_labels: Tensor
        ) -> _CandidateAnchors:
            ious = compute_pairwise_iou(objects, predicted_boxes[images].mT)
            alignments = scores[images, object_labels] ** self.alpha * ious**self.beta
            alignments = alignments.where(_is_inside(centres, objects, predicted.stride), -1)
            alignments, anchors = alignments.topk(min(self.best, alignments.shape[1]))
            return _CandidateAnchors(
                anchors, ious.gather(1, anchors).where(alignments >= 0, -1), alignments
            )

        objects, assigned = _resolve_assignments(select_candidates, predicted, boxes, labels)
        alignments = assigned.alignments.where(assigned.ious >= 0, 0)
        relative_alignments = alignments / alignments.amax(1, keepdim=True).clamp(
            min=_SMALLEST_FLOAT
        )
        candidate_weights = relative_alignments * assigned.ious.amax(1, keepdim=True).clamp(
            min=self.floor
        )
        weights = candidate_weights.new_zeros(objects.numel())
        weights.scatter_reduce_(0, assigned.anchors.flatten(), candidate_weights.flatten(), "amax")
        return objects, weights.view_as(objects)


def _compute_centres(boxes: Tensor) -> Tensor:
    """Return the centres (2, n) of `boxes` (n, 4)."""
    return ((boxes[:, :2] + boxes[:, 2:]) / 2).T.contiguous()


def _is_inside(centres: Tensor, objects: Tensor, stride: float) -> Tensor:
    """Return a (T, n) mask of the `centres` inside each of T `objects`.

    An object narrower than `stride` counts as that wide, so that it contains a centre.
    """
    object_x, object_y = _compute_centres(objects)[..., None]
    half_width, half_height = (objects[:, 2:] - objects[:, :2]).clamp(min=stride).T[..., None] / 2
    return ((centres[0] - object_x).abs() <= half_width) & (
        (centres[1] - object_y).abs() <= half_height
    )


def _resolve_assignments(
    select_candidates: Callable[[Tensor, Tensor, Tensor], _CandidateAnchors],
    predicted: AssignerInput,
    boxes: Tensor,
    labels: Tensor,
) -> tuple[Tensor, _CandidateAnchors]:
    """Assign each anchor to the object with the highest IoU among those that selected it.

    Return the object indices (B, N) and the candidates, with anchors indexed across the batch and
    an IoU of -1 where the candidate was not assigned.
    """
    (batch_size, max_objects), anchor_count = labels.shape, len(predicted.anchors)
    rows = cpu_fast_paths.find_covering_rows(labels >= 0)
    rows = rows if rows.numel() else rows.new_zeros(1)  # padding, whose candidates are masked below
    images, object_labels, objects = (
        rows // max_objects,
        labels.flatten()[rows],
        boxes.flatten(0, 1)[rows],
    )
    chunks = [
        select_candidates(images[chunk], objects[chunk], object_labels[chunk].clamp(min=0))
        for chunk in cpu_fast_paths.list_chunk_slices(rows, anchor_count)
    ]
    anchors, ious, alignments = map(torch.cat, zip(*chunks, strict=True))
    anchors, ious = (
        anchors + images[:, None] * anchor_count,
        ious.where(object_labels[:, None] >= 0, -1),
    )
    max_ious = ious.new_zeros(batch_size * anchor_count)
    max_ious.scatter_reduce_(0, anchors.flatten(), ious.flatten(), "amax")
    object_indices = torch.where(
        ious >= max_ious[anchors], (rows % max_objects)[:, None], max_objects
    )
    assigned_objects = object_indices.new_full((batch_size * anchor_count,), max_objects)
    # A tie goes to the first object.
    assigned_objects.scatter_reduce_(0, anchors.flatten(), object_indices.flatten(), "amin")
    is_assigned = (object_indices == assigned_objects[anchors]) & (object_indices < max_objects)
    assignments = assigned_objects.where(assigned_objects < max_objects, -1).view(
        batch_size, anchor_count
    )
    return assignments, _CandidateAnchors(anchors, ious.where(is_assigned, -1), alignments)


PARTS = {"atss": Atss, "task_aligned": TaskAligned}
