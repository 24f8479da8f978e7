"""Recognize copies of one run that differ in rounding, order, file format or post-processing.

A fingerprint has a fixed size: the best detections of a fixed sample of images, each number with
the resolution at which it was saved. Two files are copies if their detections agree to within
those resolutions, except for detections that a threshold, a limit or NMS could have removed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import Mask, compute_ious, convert_to_xywh
from detectors.evaluation.protocol_parameters import Floats
from detectors.evaluation.ranking import rank_within_groups

_IMAGE_COUNT, _DETECTIONS_PER_IMAGE = 64, 32
_MIN_BOX_TOLERANCE = 0.1  # pixels
_MIN_SCORE_TOLERANCE = 1e-3
_MIN_NMS_IOU = 0.3
_MIN_MATCH_COUNT, _MAX_MISMATCH_RATE = 5, 0.03


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """The top D detections of each of I images, by descending score, padded with NaN."""

    labels: NDArray[np.int32]  # (I, D)
    scores: NDArray[np.float32]  # (I, D)
    score_resolutions: NDArray[np.float32]  # (I, D)
    boxes: NDArray[np.float32]  # (I, D, 4)
    box_resolutions: NDArray[np.float32]  # (I, D, 4)
    is_suppressible: Mask  # (I, D) overlaps a better detection, so a stricter NMS removes it
    is_truncated: Mask  # (I,) has the file's highest count, or more than D detections


def compute_fingerprint(ground_truth: Split, detections: Detections) -> Fingerprint:
    """Return the fingerprint of `detections`, from a fixed sample of images with objects."""
    images = np.flatnonzero(np.diff(ground_truth.offsets))
    images = np.random.default_rng(0).permutation(images)[:_IMAGE_COUNT]
    sample_indices = np.full(len(ground_truth), -1)
    sample_indices[images] = np.arange(len(images))
    sample = detections.take(np.flatnonzero(sample_indices[detections.images] >= 0))
    sample = sample.take(np.lexsort((sample.boxes[:, 0], -sample.scores)))
    sample = sample.take(np.flatnonzero(rank_within_groups(sample.images) < _DETECTIONS_PER_IMAGE))
    slots = (sample_indices[sample.images], rank_within_groups(sample.images))

    def pad_per_image(values: NDArray, fill_value: np.generic) -> NDArray:
        padded = np.full((len(images), _DETECTIONS_PER_IMAGE, *values.shape[1:]), fill_value)
        with np.errstate(over="ignore"):
            padded[slots] = values
        return padded

    nan, counts = np.float32("nan"), np.bincount(detections.images, minlength=len(ground_truth))
    boxes = pad_per_image(sample.boxes, nan)
    return Fingerprint(
        labels=pad_per_image(sample.labels, np.int32(-1)),
        scores=pad_per_image(sample.scores, nan),
        score_resolutions=pad_per_image(_infer_resolutions(sample.scores, (0.001, 0.01, 0.1)), nan),
        boxes=boxes,
        box_resolutions=pad_per_image(
            _infer_box_resolutions(sample.boxes, ground_truth.sizes[sample.images]), nan
        ),
        is_suppressible=_find_overlapped(boxes),
        is_truncated=counts[images] >= min(int(counts.max()), _DETECTIONS_PER_IMAGE),
    )


def _infer_resolutions(values: NDArray, steps: Sequence[float]) -> Floats:
    """Return the coarsest grid that holds each value: one of `steps`, float16 or bfloat16; or 0."""
    values = values.astype(np.float64)
    exponents = np.frexp(values)[1]
    resolutions = np.zeros(values.shape)
    for step in (*steps, np.ldexp(1.0, exponents - 11), np.ldexp(1.0, exponents - 8)):
        with np.errstate(all="ignore"):
            is_multiple = np.abs(values / step - np.round(values / step)) < 2e-3
        # A few unrounded values lie on any grid by chance.
        if 4 * is_multiple.sum() > is_multiple.size:
            resolutions = np.where(is_multiple, np.maximum(resolutions, step), resolutions)
    return resolutions


def _infer_box_resolutions(boxes: NDArray, image_sizes: NDArray) -> Floats:
    """Return the (n, 4) pixel resolutions of boxes rounded as corners, xywh or fractions."""
    corners = _infer_resolutions(boxes, (0.1, 1))
    origins, sides = np.hsplit(_infer_resolutions(convert_to_xywh(boxes), (0.1, 1)), 2)
    scales = np.tile(image_sizes, 2).clip(1)
    low, high = np.hsplit(boxes / scales, 2)
    fractions = _infer_resolutions(np.hstack([(low + high) / 2, high - low]), (1e-4, 1e-3, 1e-2))
    from_fractions = np.tile(fractions[:, :2] + fractions[:, 2:] / 2, 2) * scales
    return np.maximum.reduce([corners, np.hstack([origins, origins + sides]), from_fractions])


def _find_overlapped(boxes: NDArray) -> Mask:
    better, worse = np.triu_indices(_DETECTIONS_PER_IMAGE, 1)
    pairs = [convert_to_xywh(boxes[:, indices].reshape(-1, 4)) for indices in (better, worse)]
    with np.errstate(all="ignore"):
        ious = compute_ious(pairs[0], pairs[1], np.zeros(len(pairs[0]), bool))
    images, pair_indices = np.nonzero(ious.reshape(-1, len(worse)) > _MIN_NMS_IOU)
    is_overlapped = np.zeros(boxes.shape[:2], bool)
    is_overlapped[images, worse[pair_indices]] = True
    return is_overlapped


def find_copy(fingerprints: Sequence[Fingerprint]) -> tuple[int, int] | None:
    """Return the indices of the first two fingerprints that come from one run."""
    top_scores = np.array([item.scores[:, 0] for item in fingerprints])
    tolerances = np.array([item.score_resolutions[:, 0] for item in fingerprints])
    tolerances += _MIN_SCORE_TOLERANCE
    index_by_ranking: dict[bytes, int] = {}
    for index, fingerprint in enumerate(fingerprints):
        if np.isfinite(fingerprint.scores).sum() >= _MIN_MATCH_COUNT:
            other_index = index_by_ranking.setdefault(_encode_ranking(fingerprint), index)
            if other_index != index:
                return other_index, index
        # The images' best scores rule out nearly every pair at little cost.
        differences = np.abs(top_scores[:index] - top_scores[index])
        differs = differences > np.maximum(tolerances[:index], tolerances[index])
        is_candidate = 4 * differs.sum(axis=1) <= np.isfinite(differences).sum(axis=1)
        for other_index in np.flatnonzero(is_candidate).tolist():
            if _is_copy(fingerprints[other_index], fingerprint):
                return other_index, index
    return None


def _encode_ranking(fingerprint: Fingerprint) -> bytes:
    """Return the boxes, labels and order of scores, which rescaling the scores does not change."""
    order = np.argsort(fingerprint.scores, axis=None, kind="stable")
    return b"".join(array.tobytes() for array in (fingerprint.boxes, fingerprint.labels, order))


def _is_copy(first: Fingerprint, second: Fingerprint) -> bool:
    # Axes: image, detection of `first`, detection of `second`.
    score_tolerances = _MIN_SCORE_TOLERANCE + np.maximum(
        first.score_resolutions[:, :, None], second.score_resolutions[:, None]
    )
    is_close = np.abs(first.scores[:, :, None] - second.scores[:, None]) <= score_tolerances
    images, rows, columns = np.nonzero(
        is_close & (first.labels[:, :, None] == second.labels[:, None])
    )
    resolutions = (first.box_resolutions[images, rows], second.box_resolutions[images, columns])
    # Truncation moves a value by up to a whole step, and rounding by up to half of one.
    box_tolerances = np.maximum(*resolutions) + np.minimum(*resolutions) / 2
    if _has_constant_scores(first) and _has_constant_scores(second):
        # Only the boxes can tell two seeds apart, and equal rounding leaves copies equal.
        box_tolerances = np.abs(resolutions[0] - resolutions[1])
    differences = np.abs(first.boxes[images, rows] - second.boxes[images, columns])
    is_match = (differences <= box_tolerances + _MIN_BOX_TOLERANCE).all(axis=1)

    mismatch_count, match_counts = 0, []
    for source, target, indices in ((first, second, rows), (second, first, columns)):
        is_matched = np.zeros(source.scores.shape, bool)
        is_matched[images[is_match], indices[is_match]] = True
        match_counts.append(int(is_matched.sum()))
        mismatch_count += int((_find_required(source, target) & ~is_matched).sum())
    counts = [np.isfinite(item.scores).sum(axis=1) for item in (first, second)]
    min_match_count = max(_MIN_MATCH_COUNT, np.minimum(*counts).sum() / 3)
    match_count = min(match_counts)
    return match_count >= min_match_count and mismatch_count <= _MAX_MISMATCH_RATE * match_count


def _has_constant_scores(fingerprint: Fingerprint) -> bool:
    return len(np.unique(fingerprint.scores[np.isfinite(fingerprint.scores)])) <= 1


def _find_required(source: Fingerprint, copy: Fingerprint) -> Mask:
    """Return the detections of `source` that no threshold, limit or NMS keeps out of `copy`."""
    image_minima = np.fmin.reduce(copy.scores, axis=1)
    threshold = np.fmin.reduce(image_minima, initial=np.inf)
    tolerance = _MIN_SCORE_TOLERANCE + np.fmax(
        source.score_resolutions, np.fmax.reduce(copy.score_resolutions, axis=1)[:, None]
    )
    if _has_constant_scores(source):  # no threshold separates them
        is_above_cutoff = np.isfinite(source.scores) & ~copy.is_truncated[:, None]
    else:
        cutoffs = np.where(copy.is_truncated, image_minima, threshold)
        is_above_cutoff = source.scores > cutoffs[:, None] + tolerance
    return is_above_cutoff & ~source.is_suppressible
