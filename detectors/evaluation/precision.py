"""Average precision from one class's ranked outcomes, under any number of image weightings."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from detectors.evaluation.matching import Mask
from detectors.evaluation.protocol_parameters import COCO_RECALLS, Floats
from detectors.evaluation.ranking import Indices, expand_ranges, mark_run_starts

Weights = NDArray[np.signedinteger]  # (N, B): how often each image occurs in each of B resamples

_MAX_CHUNK_ELEMENTS = 1 << 23
_CACHE_BLOCK_ELEMENTS = 1 << 16
_MIN_ROWWISE_COLUMNS = 200


@dataclass(frozen=True, eq=False)
class Outcomes:
    """One class's D detections by descending score, at T thresholds.

    Ignored ones are in neither mask.
    """

    hits: Mask  # (T, D) true positives
    misses: Mask  # (T, D) false positives
    images: Indices  # (D,)
    tie_ids: Indices  # (D,) equal for adjacent detections with the same image and score


def select_integer_dtype(max_value: int) -> type[np.signedinteger]:
    """Return int16 if it holds `max_value`, else int32.

    Sparse products are 3 times as fast in int16.
    """
    return np.int16 if max_value <= np.iinfo(np.int16).max else np.int32


def compute_average_precision(
    outcomes: Outcomes, weights: Weights, object_counts: Indices, recall_points: Floats | None
) -> Floats:
    """Return the (B,) AP, averaged over thresholds. NaN where the (B,) `object_counts` is 0."""
    outcomes, weights = _interleave_ties(outcomes, weights)
    total = np.zeros(len(object_counts))
    chunk_size = max(1, _MAX_CHUNK_ELEMENTS // max(1, int(outcomes.hits.any(axis=0).sum())))
    for start in range(0, len(object_counts), chunk_size):
        chunk = slice(start, start + chunk_size)
        for hit_counts, detection_counts in _iterate_precision_peaks(
            outcomes, np.ascontiguousarray(weights[:, chunk])
        ):
            total[chunk] += _integrate_precision(
                hit_counts, detection_counts, np.maximum(object_counts[chunk], 1), recall_points
            )
    return np.where(object_counts > 0, total / len(outcomes.hits), np.nan)


def compute_precision_curve(hits: Mask, object_count: int) -> Floats:
    """Return the (101,) interpolated precision at COCO's recall points; 0 where not reached."""
    hit_counts = np.arange(1, hits.sum() + 1)
    envelope = np.maximum.accumulate((hit_counts / (np.flatnonzero(hits) + 1))[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(hit_counts / object_count, COCO_RECALLS)]


def _iterate_precision_peaks(
    outcomes: Outcomes, weights: Weights
) -> Iterator[tuple[Weights, Weights]]:
    """For each threshold, yield the (P, B) cumulative hit and detection counts at P peaks.

    A peak is the last of consecutive hits. No other rank affects the interpolated curve.
    """

    def count_cumulative(mask: Mask, ends: Indices) -> Weights:
        rows = np.flatnonzero(mask[: ends.max(initial=-1) + 1])
        starts, images = np.append(0, np.searchsorted(rows, ends, "right")), outcomes.images[rows]
        if weights.shape[1] == 1:  # faster than building the sparse matrix below
            return np.append(0, weights.take(images).cumsum())[starts[1:], None]
        ones = np.ones(
            len(rows), select_integer_dtype(max_weight * int(np.diff(starts).max(initial=0)))
        )
        segment_counts = csr_array((ones, images, starts), (len(ends), len(weights))) @ weights
        return _accumulate_in_place(np.add, segment_counts.astype(np.int32))

    max_weight = int(weights.max(initial=0))
    # Most detections miss at every threshold, so sum all once and subtract the ignored ones.
    hit_indices = np.flatnonzero(outcomes.hits.any(axis=0))
    is_counted = outcomes.hits | outcomes.misses
    is_ever_counted = np.logical_or.reduce(is_counted)
    total_counts = count_cumulative(is_ever_counted, hit_indices)
    for hits, is_counted_at_threshold in zip(outcomes.hits, is_counted, strict=True):
        rows = np.flatnonzero(is_counted_at_threshold)
        ends = rows[np.diff(hits[rows].astype(np.int8), append=0) < 0]
        detection_counts = total_counts[np.searchsorted(hit_indices, ends)]
        if (is_ignored := is_ever_counted & ~is_counted_at_threshold).any():
            detection_counts -= count_cumulative(is_ignored, ends)
        yield count_cumulative(hits, ends), detection_counts


def _integrate_precision(
    hit_counts: Weights,
    detection_counts: Weights,
    object_counts: Indices,
    recall_points: Floats | None,
) -> Floats:
    """Return the (B,) area under the precision envelope, iterating backwards from the last peak."""
    area, max_precision = np.zeros(len(object_counts)), np.zeros((1, len(object_counts)))
    block_size = max(1, _CACHE_BLOCK_ELEMENTS // len(object_counts))
    for start in reversed(range(0, len(hit_counts), block_size)):
        block = slice(start, start + block_size)
        precision = hit_counts[block] / np.maximum(detection_counts[block], 1)
        envelope = _accumulate_in_place(
            np.maximum, np.concatenate([max_precision, precision[::-1]])
        )
        increments, max_precision = (envelope[1:] - envelope[:-1]).ravel(), envelope[-1:]
        # Each increment applies to all recall up to its peak, and few peaks have one.
        flat_indices = np.flatnonzero(increments > 0)
        columns = flat_indices % len(object_counts)
        recall = hit_counts[block][::-1].ravel()[flat_indices] / object_counts[columns]
        if recall_points is not None:
            nearest = np.rint(recall * (len(recall_points) - 1)).astype(np.intp)
            recall = (nearest + (recall_points[nearest] <= recall)) / len(recall_points)
        area += np.bincount(columns, increments[flat_indices] * recall, len(object_counts))
    return area


def _accumulate_in_place(operation: np.ufunc, values: NDArray) -> NDArray:
    """Accumulate `operation` along axis 0.

    NumPy iterates by column, which is slow for wide arrays.
    """
    if values.shape[1] < _MIN_ROWWISE_COLUMNS:
        return operation.accumulate(values, out=values)
    for previous_row, row in pairwise(values):
        operation(previous_row, row, out=row)
    return values


def _interleave_ties(outcomes: Outcomes, weights: Weights) -> tuple[Outcomes, Weights]:
    """Make the weighting exact where a hit and a miss of one image have the same score.

    Two copies of that image rank as hit, miss, hit, miss, not as hit, hit, miss, miss. Such a tie
    is therefore repeated once for each possible copy, under a virtual image of weight 0 or 1.
    """
    hits, images = outcomes.hits, outcomes.images
    is_tie_start = mark_run_starts(outcomes.tie_ids)
    is_change = np.diff(hits, prepend=False).any(axis=0) & ~is_tie_start
    if not is_change.any():
        return outcomes, weights
    starts = np.flatnonzero(is_tie_start)
    lengths = np.diff(starts, append=len(images))
    is_mixed = np.logical_or.reduceat(is_change, starts)
    copy_counts = np.ones(len(starts), np.intp)
    copy_counts[is_mixed] = weights[images[starts[is_mixed]]].max(axis=1)

    tie_indices, copy_indices = expand_ranges(np.zeros_like(copy_counts), copy_counts)
    copy_images, is_virtual = images[starts[tie_indices]], is_mixed[tie_indices]
    virtual_weights = weights[copy_images[is_virtual]] > copy_indices[is_virtual, None]
    copy_images[is_virtual] = len(weights) + np.arange(len(virtual_weights))
    tie_ids, rows = expand_ranges(starts[tie_indices], lengths[tie_indices])
    interleaved = Outcomes(hits[:, rows], outcomes.misses[:, rows], copy_images[tie_ids], tie_ids)
    return interleaved, np.concatenate([weights, virtual_weights])
