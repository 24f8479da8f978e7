"""Filtering and ordering of detections before they are matched."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from detectors.base.errors import InputError
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.protocol_parameters import ProtocolParameters

Indices = NDArray[np.integer]

_PAIRS_PER_CHUNK = 1 << 17


def expand_ranges(starts: Indices, lengths: Indices) -> tuple[Indices, Indices]:
    """Return the range index and the value of each element of the ranges `start:start + length`."""
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    return range_indices, (starts + lengths - np.cumsum(lengths))[range_indices] + np.arange(
        len(range_indices)
    )


def mark_run_starts(values: NDArray) -> NDArray[np.bool_]:
    """Return a mask that is True at index 0 and where a value differs from the previous one."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return is_start


def rank_within_groups(groups: Indices) -> Indices:
    """Return, for each element, the number of earlier elements with the same value in `groups`."""
    order, ranks = np.argsort(groups, kind="stable"), np.empty(len(groups), np.intp)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def iterate_same_image_pairs(
    images: Indices, offsets: Indices
) -> Iterator[tuple[Indices, Indices]]:
    """Yield (detection indices, box indices) of all same-image pairs, in chunks that bound memory.

    `images` is the image of each detection, and `offsets` is the start of each image's boxes.
    """
    counts = np.diff(offsets)[images]
    boundaries = np.searchsorted(
        np.cumsum(counts), np.arange(0, counts.sum(), _PAIRS_PER_CHUNK)[1:]
    )
    for start, stop in pairwise([0, *boundaries, len(images)]):
        rows, box_indices = expand_ranges(offsets[images[start:stop]], counts[start:stop])
        yield start + rows, box_indices


def rank_images_by_id(ground_truth: Split) -> Indices:
    """Return the (N,) rank of each image by id, which pycocotools uses to order equal scores."""
    try:
        return ground_truth.image_ids.astype(np.int64).argsort(kind="stable").argsort()
    except (ValueError, OverflowError):
        return ground_truth.image_ids.argsort(kind="stable").argsort()


def require_labels(ground_truth: Split) -> None:
    """Raise InputError if `ground_truth` has no labels, images or classes."""
    if not ground_truth.labelled:
        raise InputError(
            f"split '{ground_truth.name}' has no labels, so only its evaluation server can score it"
        )
    if not len(ground_truth) or not ground_truth.classes:
        raise InputError(
            f"split '{ground_truth.name}' has no images or no classes to score against"
        )


def select_scorable_detections(ground_truth: Split, detections: Detections) -> Detections:
    """Validate both arguments, and drop the detections strictly inside an ignore region."""
    require_labels(ground_truth)
    detections.validate(len(ground_truth), len(ground_truth.classes))
    if not len(ground_truth.ignore_boxes):
        return detections
    keep_mask = np.ones(len(detections), bool)
    for detection_indices, region_indices in iterate_same_image_pairs(
        detections.images, ground_truth.ignore_offsets
    ):
        inner, outer = (
            detections.boxes[detection_indices],
            ground_truth.ignore_boxes[region_indices],
        )
        is_inside = (inner[:, :2] > outer[:, :2]) & (inner[:, 2:] < outer[:, 2:])
        keep_mask[detection_indices[is_inside.all(axis=1)]] = False
    return detections.take(np.flatnonzero(keep_mask))


def rank_detections(
    ground_truth: Split, detections: Detections, parameters: ProtocolParameters
) -> Detections:
    """Return the detections that are scored, sorted by class and then by descending score."""
    scorable_detections = select_scorable_detections(ground_truth, detections)
    if parameters.break_ties_by_image:
        scorable_detections = scorable_detections.take(
            _argsort_stable(rank_images_by_id(ground_truth)[scorable_detections.images])
        )
    # Ranking the distinct scores replaces a slow stable sort of floats with two fast sorts.
    _, score_ranks = np.unique(-scorable_detections.scores, return_inverse=True)
    order = _argsort_stable(score_ranks)
    order = order[_argsort_stable(scorable_detections.labels[order])]
    if parameters.max_detections:
        class_image_keys = (
            scorable_detections.labels.astype(np.int64) * len(ground_truth)
            + scorable_detections.images
        )[order]
        order = order[rank_within_groups(class_image_keys) < parameters.max_detections]
    return scorable_detections.take(order)


def _argsort_stable(keys: Indices) -> Indices:
    """Return a stable argsort of non-negative 31-bit `keys`, by NumPy's faster value sort."""
    return np.sort((keys.astype(np.int64) << 32) | np.arange(len(keys))) & 0xFFFFFFFF
