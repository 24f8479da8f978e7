"""The filters that VisDrone's toolkit applies before matching."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detectors.data.annotations import compute_offsets
from detectors.data.split import Split
from detectors.data.subsets import OBJECT_FIELDS
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import Mask, convert_to_xywh
from detectors.evaluation.ranking import Indices, rank_within_groups, require_labels


def drop_ignored_objects(ground_truth: Split) -> Split:
    """Return `ground_truth` without ignore regions, or objects that they half cover."""
    keep_mask = ~_compute_ignored_mask(ground_truth, ground_truth.owners(), ground_truth.boxes)
    return replace(
        ground_truth,
        **{name: getattr(ground_truth, name)[keep_mask] for name in OBJECT_FIELDS},
        offsets=compute_offsets(
            np.bincount(ground_truth.owners()[keep_mask], minlength=len(ground_truth))
        ),
        ignore_offsets=np.zeros_like(ground_truth.ignore_offsets),
        ignore_boxes=ground_truth.ignore_boxes[:0],
    )


def drop_ignored_detections(ground_truth: Split, detections: Detections) -> Detections:
    """Validate both arguments, and drop the detections that ignore regions at least half cover."""
    require_labels(ground_truth)
    detections.validate(len(ground_truth), len(ground_truth.classes))
    return detections.take(
        np.flatnonzero(~_compute_ignored_mask(ground_truth, detections.images, detections.boxes))
    )


def limit_detections_per_image(detections: Detections, max_count: int) -> Detections:
    """Keep the first `max_count` detections of each image, of any class.

    The toolkit does not sort first.
    """
    return detections.take(np.flatnonzero(rank_within_groups(detections.images) < max_count))


def is_sorted_by_score(detections: Detections) -> bool:
    """Return True if the detections of each image are in descending order of score."""
    order = np.argsort(detections.images, kind="stable")
    return not (
        (np.diff(detections.scores[order]) > 0) & (np.diff(detections.images[order]) == 0)
    ).any()


def _compute_ignored_mask(
    ground_truth: Split, images: Indices, boxes: NDArray[np.floating]
) -> Mask:
    """Return the mask of `boxes` that ignore regions at least half cover, in integer pixels."""
    is_ignored, order = np.zeros(len(images), bool), np.argsort(images, kind="stable")
    bounds = np.searchsorted(images[order], np.arange(len(ground_truth) + 1))
    for image in np.flatnonzero(np.diff(ground_truth.ignore_offsets)):
        rows = order[bounds[image] : bounds[image + 1]]
        regions = ground_truth.ignore_boxes[slice(*ground_truth.ignore_offsets[image : image + 2])]
        size = np.where(ground_truth.sizes[image] > 0, ground_truth.sizes[image], np.inf)
        # The toolkit rasterizes a region from its first (1-based) pixel, and a box from the next.
        corner, sides = _round_to_pixels(regions)
        low, high = corner - 1, np.minimum(corner + sides, size)
        corner, sides = _round_to_pixels(boxes[rows])
        # The regions' edges divide the image into cells, each fully inside or outside a region.
        in_region, lengths = [], []
        for axis in (0, 1):
            edges = np.unique([low[:, axis], high[:, axis]])
            in_region.append((low[:, [axis]] <= edges[:-1]) & (edges[1:] <= high[:, [axis]]))
            lengths.append(np.diff(edges.clip(corner[:, [axis]], (corner + sides)[:, [axis]])))
        covered_areas = (lengths[0] @ (in_region[0].T @ in_region[1]) * lengths[1]).sum(axis=1)
        is_ignored[rows] = covered_areas >= sides.prod(axis=1) / 2
    return is_ignored


def _round_to_pixels(boxes: NDArray[np.floating]) -> list[NDArray]:
    """Return the (n, 2) top-left corners and the (n, 2) sizes. Halves round up, as in MATLAB."""
    return np.hsplit(np.floor(convert_to_xywh(boxes) + 0.5).clip(1), 2)
