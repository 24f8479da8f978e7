"""Conversion of a detector's raw output to detections.

In NMS a candidate depends only on those with higher scores, and at most `eval.per_image` detections
are retained. So candidates are processed by descending score until that limit is reached. The
result equals that of running NMS on all candidates of every class.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detectors.config.evaluation import PostprocessConfig
from detectors.evaluation.detections import Detections
from detectors.models.heads.predictor import compute_class_scores
from detectors.ops.boxes import decode_boxes

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]

_GROWTH_FACTOR = 6  # initial anchors per requested detection, and the factor for each retry
_PREFILTER_THRESHOLD = 10_000
_MIN_NMS_CHUNK_SIZE, _MAX_NMS_CHUNK_SIZE = 256, 1024
_MAX_COORDINATE = 1024.0  # in image sides; coordinates are clipped to it for NMS


@torch.inference_mode()
def postprocess_outputs(
    offsets: Tensor,
    logits: Tensor,
    anchors: Tensor,
    sizes: Tensor,
    config: PostprocessConfig,
    uses_sigmoid: bool = False,
) -> Detections:
    """Return each image's detections by descending score, with boxes in its own pixels.

    `offsets` is (B, N, 4), `logits` (B, N, C), `anchors` (N, 4), and `sizes` (B, 2) holds widths
    and heights. An anchor whose scores or box are not finite yields no detection.
    """
    scores = compute_class_scores(logits, uses_sigmoid)
    # Scores have the order of their bit patterns, and a CPU reduces short integer rows much faster.
    max_scores = scores.view(torch.int32).amax(-1).view(torch.float32).nan_to_num_(0)
    scales = np.tile(sizes.cpu().numpy(), 2).astype(np.float32)
    detections: dict[int, Detections] = {}
    top_count = config.per_image
    while pending := [image for image in range(len(scores)) if image not in detections]:
        top_count = min(top_count * _GROWTH_FACTOR, len(anchors))
        top = max_scores[pending].topk(top_count, sorted=False)
        flat_indices = top.indices + len(anchors) * top.indices.new_tensor(pending)[:, None]
        decoded = decode_boxes(_gather_rows(offsets, flat_indices).float(), anchors[top.indices])
        # Every score above an image's cutoff belongs to a selected anchor. It is 0 if all are.
        score_cutoffs = top.values.amin(1) * (top_count < len(anchors))
        per_image = zip(
            pending,
            score_cutoffs.cpu().numpy(),
            top.indices.cpu().numpy(),
            _gather_rows(scores, flat_indices).cpu().numpy(),
            decoded.cpu().numpy(),
            strict=True,
        )
        for image, score_cutoff, anchor_indices, candidate_scores, boxes in per_image:
            rows, labels = _select_candidates(
                candidate_scores, boxes, anchor_indices, score_cutoff, config
            )
            boxes = boxes.clip(0, 1) if config.clip == "before_nms" else boxes
            retained = _apply_nms(boxes.take(rows, axis=0), labels, config)
            if len(retained) == config.per_image or score_cutoff <= config.score_threshold:
                rows, labels = rows[retained], labels[retained]
                output_boxes = boxes[rows].clip(0, 1) if config.clip else boxes[rows]
                detections[image] = Detections(
                    np.full(len(retained), image, np.int32),
                    output_boxes * scales[image],
                    candidate_scores[rows, labels],
                    labels.astype(np.int32),
                )
    return Detections.concatenate([detections[image] for image in sorted(detections)])


def _gather_rows(outputs: Tensor, flat_indices: Tensor) -> Tensor:
    """Return the rows of `outputs` (B, N, C) at `flat_indices` into its first two dimensions."""
    return (
        outputs.flatten(0, 1)
        .index_select(0, flat_indices.flatten())
        .unflatten(0, flat_indices.shape)
    )


def _select_candidates(
    candidate_scores: Floats,
    boxes: Floats,
    anchor_indices: Indices,
    score_cutoff: float,
    config: PostprocessConfig,
) -> tuple[Indices, Indices]:
    """Return the row and class of each score above `score_cutoff` that enters NMS, best first."""
    if not np.isfinite(boxes).all():
        candidate_scores = candidate_scores * np.isfinite(boxes).all(1, keepdims=True)
    is_candidate = candidate_scores > max(score_cutoff, config.score_threshold)
    if (
        np.count_nonzero(is_candidate) > _PREFILTER_THRESHOLD
        and len(candidate_scores) > config.candidates
    ):
        # Apply the per-class limit approximately first, to shorten the sort below.
        candidate_scores = np.where(is_candidate, candidate_scores, 0)
        is_candidate &= (
            candidate_scores
            >= np.partition(candidate_scores, -config.candidates, axis=0)[-config.candidates]
        )
    positions = np.flatnonzero(is_candidate)
    rows = positions // candidate_scores.shape[1]  # NumPy vectorises this, and not divmod
    labels = positions - rows * candidate_scores.shape[1]
    # By score, then by anchor. One key sorts several times faster than two.
    keys = anchor_indices[rows] - (
        candidate_scores[rows, labels].view(np.int32).astype(np.int64) << 32
    )
    order = keys.argsort()
    if (np.diff(keys[order]) == 0).any():  # tied classes of one anchor must keep their order
        order = keys.argsort(kind="stable")
    order = order[_mask_first_per_label(labels[order], config.candidates)]
    return rows[order], labels[order]


def _apply_nms(boxes: Floats, labels: Indices, config: PostprocessConfig) -> Indices:
    """Return the indices of the retained `boxes`, which are sorted by descending score."""
    from torchvision.ops import nms  # slow to import, and training alone does not need it

    # Each class gets a coordinate offset, so one call handles all. float64 preserves the precision.
    shifted_boxes = boxes.clip(-_MAX_COORDINATE, _MAX_COORDINATE).astype(np.float64) + labels[
        :, None
    ] * (2 * _MAX_COORDINATE)
    retained = np.empty(0, np.intp)
    processed_count, chunk_size = 0, _MIN_NMS_CHUNK_SIZE
    while processed_count < len(boxes) and len(retained) < config.per_image:
        indices = np.concatenate(
            [retained, np.arange(processed_count, min(processed_count + chunk_size, len(boxes)))]
        )
        priorities = torch.from_numpy(-indices.astype(np.float64))
        chunk_boxes = torch.from_numpy(shifted_boxes.take(indices, axis=0))
        retained = indices[nms(chunk_boxes, priorities, config.nms_iou).numpy()]
        if config.per_class is not None:
            retained = retained[_mask_first_per_label(labels[retained], config.per_class)]
        processed_count += chunk_size
        # Enough candidates to reach `per_image`, if the same fraction of them is retained.
        chunk_size = min(
            max(
                processed_count * config.per_image // len(retained) - processed_count,
                _MIN_NMS_CHUNK_SIZE,
            ),
            _MAX_NMS_CHUNK_SIZE,
        )
    return retained[: config.per_image]


def _mask_first_per_label(labels: Indices, limit: int) -> NDArray[np.bool_]:
    """Return a mask of the first `limit` occurrences of each label."""
    mask = np.ones(len(labels), bool)
    for label in np.flatnonzero(np.bincount(labels) > limit):
        mask[np.flatnonzero(labels == label)[limit:]] = False
    return mask
