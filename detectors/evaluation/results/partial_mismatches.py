"""Test whether class ids or the box scale are wrong in any part of a result file.

A poor score on some images is no evidence, since images may be hard. Each test requires a
correction under which those images fit, and that does not help by chance.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import Mask, find_candidate_pairs
from detectors.evaluation.protocol_parameters import Floats
from detectors.evaluation.ranking import Indices, iterate_same_image_pairs, rank_images_by_id
from detectors.evaluation.results import image_matches
from detectors.evaluation.results.common import decode_names
from detectors.evaluation.results.image_matches import MIN_IOU
from detectors.evaluation.results.misnumbered_images import find_max_subarray
from detectors.evaluation.results.result_warnings import ResultWarning, WarningKind

_MIN_GROUP_COUNT = 8  # independent images or videos that show the mismatch
_MIN_OBJECT_COUNT = 16
_MIN_CONSISTENCY = 0.75  # the fraction of objects that must agree with a correction
_MAX_SCALE_PROBES = 20_000
_LOG_SCALE_WINDOW = 0.04
_MIN_LOG_SCALE = 0.03
_MIN_RESCALED_IOU, _MIN_IOU_GAIN = 0.6, 0.2


def find_partial_mismatches(ground_truth: Split, detections: Detections) -> Iterator[ResultWarning]:
    """Yield a warning for images whose classes are renumbered, and one for rescaled boxes."""
    if len(ground_truth.boxes) >= _MIN_OBJECT_COUNT and len(detections):
        probes = image_matches.select_probes(ground_truth, detections).detections
        yield from _find_renumbered_classes(ground_truth, probes)
        yield from _find_rescaled_boxes(ground_truth, probes)


def _count_groups(ground_truth: Split, images: Indices) -> int:
    return len(np.unique(ground_truth.groups[images]))


def _find_renumbered_classes(ground_truth: Split, probes: Detections) -> Iterator[ResultWarning]:
    """Find a range of images in which two or more classes always get other labels than outside."""
    pairs = find_candidate_pairs(
        ground_truth, probes, MIN_IOU, match_next_best=False, any_class=True
    )
    objects, first_indices = np.unique(pairs.object_indices, return_index=True)
    matched = probes.take(pairs.detection_indices[first_indices])
    expected, class_count = ground_truth.labels[objects], len(ground_truth.classes)
    is_correct = matched.labels == expected
    for ranks in (
        rank_images_by_id(ground_truth),
        ground_truth.files.argsort(kind="stable").argsort(),
    ):
        object_ranks = ranks[matched.images]
        # Weighted so that the range extends over the classes that keep their ids.
        excess = np.where(is_correct, 0, 1) - min(
            0.5, 1.5 * (~is_correct).sum() / (len(objects) + 1)
        )
        _, first, last = find_max_subarray(np.bincount(object_ranks, excess, len(ground_truth)))
        is_inside = (object_ranks >= first) & (object_ranks <= last)
        confusions, counts = np.unique(
            np.column_stack([expected, matched.labels])[is_inside & ~is_correct],
            axis=0,
            return_counts=True,
        )
        inside_counts, outside_counts, correct_counts = (
            np.bincount(expected[mask], minlength=class_count)[confusions[:, 0]]
            for mask in (is_inside, ~is_inside, ~is_inside & is_correct)
        )
        is_renumbered = (counts >= np.maximum(3, _MIN_CONSISTENCY * inside_counts)) & (
            correct_counts >= np.maximum(3, _MIN_CONSISTENCY * outside_counts)
        )
        is_affected = is_inside & ~is_correct & np.isin(expected, confusions[is_renumbered, 0])
        if (
            is_renumbered.sum() >= 2
            and is_affected.sum() >= _MIN_OBJECT_COUNT
            and _count_groups(ground_truth, matched.images[is_affected]) >= _MIN_GROUP_COUNT
        ):
            first_id, last_id = decode_names(
                ground_truth.image_ids[np.argsort(ranks)[[first, last]]]
            )
            true_label, label = confusions[np.where(is_renumbered, counts, 0).argmax()]
            yield ResultWarning(
                WarningKind.WRONG_CLASSES,
                f"its classes are numbered differently from image {first_id} to {last_id}: "
                f"{is_affected.sum():,} objects there have another class's label, such as "
                f"'{ground_truth.classes[label]}' for '{ground_truth.classes[true_label]}', which "
                "is labelled correctly elsewhere; correct the class ids",
            )
            return


def _find_rescaled_boxes(ground_truth: Split, probes: Detections) -> Iterator[ResultWarning]:
    """Find images whose boxes fit once multiplied by one factor, but not by its reciprocal."""
    stride = len(probes) // _MAX_SCALE_PROBES + 1
    probes = probes.take(np.flatnonzero(probes.images % stride == 0))
    ious = image_matches.compute_best_ious(ground_truth, probes)[0]
    if (scale := _estimate_scale(ground_truth, probes, ious)) is None:
        return

    def mask_improved(factor: float) -> Mask:
        """Return which probes improve by `factor`, in the images where most probes do."""
        rescaled = replace(probes, boxes=probes.boxes * factor)
        rescaled_ious = image_matches.compute_best_ious(ground_truth, rescaled)[0]
        is_improved = rescaled_ious >= np.maximum(_MIN_RESCALED_IOU, ious + _MIN_IOU_GAIN)
        votes = np.bincount(probes.images, np.where(is_improved, 1, -1), len(ground_truth))
        return is_improved & (votes[probes.images] > 0)

    is_improved, chance_count = mask_improved(scale), mask_improved(1 / scale).sum()
    images = np.unique(probes.images[is_improved])
    min_count = max(_MIN_OBJECT_COUNT, 5 * int(chance_count), len(probes) / 20)
    if is_improved.sum() >= min_count and _count_groups(ground_truth, images) >= _MIN_GROUP_COUNT:
        yield ResultWarning(
            WarningKind.BOX_FORMAT,
            f"the boxes of about {len(images) * stride:,} images (first: "
            f"{decode_names(ground_truth.image_ids[images[:1]])[0]}) fit their objects far better "
            f"when multiplied by {scale:.2f}; give all boxes in the pixels of the original images",
        )


def _estimate_scale(ground_truth: Split, probes: Detections, ious: Floats) -> float | None:
    """Return the most common factor other than 1 that maps a poorly fitting probe to an object."""
    probes = probes.take(np.flatnonzero((ious < 1 - _MIN_IOU_GAIN) & probes.boxes.any(axis=1)))
    batches = [np.empty(0)]
    for probe_indices, objects in iterate_same_image_pairs(probes.images, ground_truth.offsets):
        boxes, targets = probes.boxes[probe_indices].astype(np.float64), ground_truth.boxes[objects]
        with np.errstate(all="ignore"):  # a box may be too large or too small to square
            scales = (boxes * targets).sum(axis=1) / (boxes * boxes).sum(axis=1)  # least squares
            errors = np.abs(boxes * scales[:, None] - targets)
        is_close = (errors < np.tile(targets[:, 2:] - targets[:, :2], 2) / 5).all(axis=1)
        batches.append(np.log(scales[is_close & (scales > 0)]))
    log_scales = np.concatenate(batches)
    log_scales = np.sort(log_scales[np.abs(log_scales) >= _MIN_LOG_SCALE])
    if len(log_scales) < _MIN_OBJECT_COUNT:
        return None
    ends = np.searchsorted(log_scales, log_scales + _LOG_SCALE_WINDOW)
    start = (ends - np.arange(len(ends))).argmax()
    return float(np.exp(np.median(log_scales[start : ends[start]])))
