"""Greedy assignment of detections to ground-truth objects, shared by all protocols."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.protocol_parameters import AREA_RANGES, Floats
from detectors.evaluation.ranking import Indices, iterate_same_image_pairs, mark_run_starts

Mask = NDArray[np.bool_]


def convert_to_xywh(boxes: NDArray[np.floating]) -> Floats:
    """Convert (n, 4) `boxes` from corners to left, top, width, height."""
    columns = boxes.T.astype(np.float64, order="C")  # NumPy is slow on rows of two elements
    sides = columns[2:] - columns[:2]
    # (x + w) - x can differ from the w in the file, which changes a match exactly at a threshold.
    rounded_sides = sides.round(9)
    columns[2:] = np.where(columns[:2] + rounded_sides == columns[2:], rounded_sides, sides)
    return columns.T


def get_unscored_mask(ground_truth: Split) -> Mask:
    """Return the (M,) mask of VOC's difficult objects and COCO's crowds."""
    return ground_truth.difficult | ground_truth.crowd


def get_counted_mask(ground_truth: Split, size: str) -> Mask:
    """Return the (M,) mask of the objects of `size` that count in the denominator of recall."""
    return ~get_unscored_mask(ground_truth) & _is_in_size_range(ground_truth.areas, size)


def _is_in_size_range(areas: Floats, size: str) -> Mask:
    low, high = AREA_RANGES[size]
    return (areas >= low) & (areas <= high)


def compute_ious(detection_boxes: Floats, object_boxes: Floats, is_crowd: Mask) -> Floats:
    """Return the (P,) IoUs of (P, 4) xywh box pairs, with pycocotools' arithmetic.

    Where `is_crowd` is set, the union is the area of the detection.
    """
    (x, y, w, h), (ox, oy, ow, oh) = detection_boxes.T, object_boxes.T
    width = np.minimum(x + w, ox + ow) - np.maximum(x, ox)
    height = np.minimum(y + h, oy + oh) - np.maximum(y, oy)
    intersection = width.clip(0) * height.clip(0)
    union = np.where(is_crowd, w * h, w * h + ow * oh - intersection)
    return np.divide(intersection, union, out=np.zeros_like(intersection), where=intersection > 0)


@dataclass(frozen=True, eq=False)
class CandidatePairs:
    """P overlapping (detection, object) pairs, sorted by detection and then by descending IoU."""

    detection_indices: Indices
    object_indices: Indices
    ious: Floats

    def take(self, indices: Mask | Indices) -> Self:
        """Return the pairs selected by `indices`, an index array or a mask."""
        return type(self)(
            self.detection_indices[indices], self.object_indices[indices], self.ious[indices]
        )


def find_candidate_pairs(
    ground_truth: Split,
    ranked: Detections,
    min_iou: float,
    *,
    match_next_best: bool,
    any_class: bool = False,
) -> CandidatePairs:
    """Return the pairs of a detection and an object of its image whose IoU is at least `min_iou`.

    Without `match_next_best`, keep only each detection's best object. With `any_class`, the labels
    may differ.
    """
    object_boxes, is_crowd = (
        np.ascontiguousarray(convert_to_xywh(ground_truth.boxes)),
        get_unscored_mask(ground_truth) & match_next_best,
    )
    chunks = []
    for detection_indices, object_indices in iterate_same_image_pairs(
        ranked.images, ground_truth.offsets
    ):
        if not any_class:
            same_class = np.flatnonzero(
                ranked.labels[detection_indices] == ground_truth.labels[object_indices]
            )
            detection_indices, object_indices = (
                detection_indices[same_class],
                object_indices[same_class],
            )
        boxes = convert_to_xywh(ranked.boxes.take(detection_indices, axis=0))
        ious = compute_ious(
            boxes, object_boxes.take(object_indices, axis=0), is_crowd[object_indices]
        )
        overlapping = np.flatnonzero(ious >= min_iou)
        chunks.append(
            (detection_indices[overlapping], object_indices[overlapping], ious[overlapping])
        )
    pairs = CandidatePairs(*map(np.concatenate, zip(*chunks, strict=True)))
    # For two objects with equal IoU, COCO selects the later and the VOC devkit the earlier.
    tie_break = -pairs.object_indices if match_next_best else pairs.object_indices
    pairs = pairs.take(np.lexsort((tie_break, -pairs.ious, pairs.detection_indices)))
    return pairs if match_next_best else pairs.take(mark_run_starts(pairs.detection_indices))


def classify_detections(
    ground_truth: Split,
    ranked: Detections,
    pairs: CandidatePairs,
    thresholds: tuple[float, ...],
    size: str,
) -> tuple[Mask, Mask]:
    """Return the true and false positive masks, each (len(thresholds), D).

    A detection that is in neither is ignored.
    """
    is_same_class = (
        ground_truth.labels[pairs.object_indices] == ranked.labels[pairs.detection_indices]
    )
    is_counted = get_counted_mask(ground_truth, size)[pairs.object_indices] & is_same_class
    order = np.argsort(2 * pairs.detection_indices + ~is_counted, kind="stable")
    pairs, is_counted = pairs.take(order), is_counted[order]
    is_reusable = get_unscored_mask(ground_truth)[pairs.object_indices]
    # Classes are scored separately, so an object can be matched once in each class.
    keys = pairs.object_indices * len(ground_truth.classes) + ranked.labels[pairs.detection_indices]
    _, slots = np.unique(keys, return_inverse=True)

    hits = np.zeros((len(thresholds), len(ranked)), bool)
    misses = np.ones_like(hits)
    if size != "all":
        misses[:] = _is_in_size_range(convert_to_xywh(ranked.boxes)[:, 2:].prod(axis=1), size)
    for row, threshold in enumerate(thresholds):
        overlapping = np.flatnonzero(pairs.ious >= threshold)
        matched = overlapping[
            _assign_greedily(
                pairs.detection_indices[overlapping], slots[overlapping], is_reusable[overlapping]
            )
        ]
        hits[row, pairs.detection_indices[matched]] = is_counted[matched]
        misses[row, pairs.detection_indices[matched]] = False
    return hits, misses


def _assign_greedily(detection_indices: Indices, slots: Indices, is_reusable: Mask) -> Indices:
    """Return the matched pairs' indices, when each detection in turn takes its first free slot.

    This is vectorized as deferred acceptance: all detections propose at once, and each slot rejects
    all but its highest-ranked proposer, until none is rejected. All slots rank the detections in
    the same order, so the result equals the sequential matching.
    """
    remaining = np.arange(len(detection_indices))
    slot_owners = np.full(slots.max(initial=0) + 1, np.iinfo(np.int64).max)
    while True:
        proposals = remaining[mark_run_starts(detection_indices[remaining])]
        exclusive = proposals[~is_reusable[proposals]]
        np.minimum.at(slot_owners, slots[exclusive], detection_indices[exclusive])
        if (detection_indices[proposals] <= slot_owners[slots[proposals]]).all():
            return proposals
        remaining = remaining[detection_indices[remaining] <= slot_owners[slots[remaining]]]
