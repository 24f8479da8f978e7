"""Test whether image ids are wrong in any part of a result file: shifted, or permuted.

Each test sums approximate log likelihood ratios against chance. Ranges and shifts are in ranks:
the indices of the images when they are sorted, usually by id.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from detectors.data.annotations import MAX_COORDINATE
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import Mask, find_candidate_pairs
from detectors.evaluation.protocol_parameters import Floats
from detectors.evaluation.ranking import Indices, rank_images_by_id
from detectors.evaluation.results import image_matches
from detectors.evaluation.results.common import decode_names
from detectors.evaluation.results.image_matches import MIN_IOU, ImageMatches, Neighbors, Probes
from detectors.evaluation.results.result_warnings import ResultWarning, WarningKind

_MIN_LOG_RATIO = 12.0
_SHIFTS_PER_RANKING = 4
_MAX_VOTING_PROBES = 4000
_MIN_PAIRED_GAIN = 0.1  # IoU
# A detector repeats its errors from frame to frame, so in a video a match and a probe count less.
_VIDEO_WEIGHTS = (1 / 3, 1 / 15)
_MIN_CLOSER_FRACTION = 0.05


class _ShiftedRange(NamedTuple):
    first: int
    last: int
    shift: int


def find_misnumbered_images(
    ground_truth: Split, detections: Detections, *, any_class: bool = False
) -> Iterator[ResultWarning]:
    """Yield one warning that names the affected id ranges and their shifts, or nothing."""
    if len(ground_truth.boxes) <= image_matches.NEIGHBOR_COUNT or not len(detections):
        return
    if any_class:
        ground_truth = replace(ground_truth, labels=np.zeros_like(ground_truth.labels))
        detections = replace(detections, labels=np.zeros_like(detections.labels))
    if max(detections.boxes.max(), -detections.boxes.min()) > MAX_COORDINATE:
        boxes = detections.boxes.clip(-MAX_COORDINATE, MAX_COORDINATE)  # squares would overflow
        detections = replace(detections, boxes=boxes)
    probes = image_matches.select_probes(ground_truth, detections)
    neighbors = image_matches.find_neighbors(ground_truth, probes)
    matches = image_matches.match_images(ground_truth, neighbors)
    order_name, ranks = _select_order(ground_truth, matches)
    image_ids = decode_names(ground_truth.image_ids[np.argsort(ranks)])

    descriptions, is_unexplained = [], np.ones(len(ground_truth), bool)
    find_permuted = partial(_find_permuted_images, ground_truth, ranks, probes, neighbors, matches)
    # If some images are known to be misnumbered, the shift tests only have to describe them.
    is_confirmed = len(find_permuted(is_unexplained).sources) > 0
    weights = _VIDEO_WEIGHTS if not is_confirmed and _is_video(ground_truth, ranks) else (1, 1)
    for first, last, shift in _find_shifted_ranges(ground_truth, ranks, probes, matches, *weights):
        if first == last and is_confirmed:
            continue  # one image of a permutation
        descriptions.append(
            f"the detections with image ids {image_ids[first]} to {image_ids[last]} fit images "
            f"{image_ids[first + shift]} to {image_ids[last + shift]} "
            f"(a shift of {shift:+} in {order_name} order)"
        )
        is_unexplained &= (ranks < first) | (ranks > last)
    permuted = find_permuted(is_unexplained)
    if len(permuted.sources):
        sources, targets = ranks[permuted.sources], ranks[permuted.targets]
        examples = ", ".join(
            f"{image_ids[source]} fits {image_ids[target]} (a shift of {target - source:+})"
            for source, target in zip(sources[:3], targets[:3], strict=True)
        )
        descriptions.append(
            f"the detections of about {len(sources):,} image ids from {image_ids[sources.min()]} "
            f"to {image_ids[sources.max()]} fit other images: {examples}"
        )
    if descriptions:
        message = f"its images are misnumbered: {'; '.join(descriptions)}; correct the image ids"
        yield ResultWarning(WarningKind.MISNUMBERED_IMAGES, message)


def _select_order(ground_truth: Split, matches: ImageMatches) -> tuple[str, Indices]:
    """Return the name and ranks of the image order in which most `matches` share a shift."""
    orders = {
        "id": rank_images_by_id(ground_truth),
        "file name": ground_truth.files.argsort(kind="stable").argsort(),
        "annotation file": np.arange(len(ground_truth)),
    }

    def count_common_shift(ranks: Indices) -> int:
        shifts = ranks[matches.targets] - ranks[matches.sources]
        return int(np.bincount(shifts + len(ground_truth)).max(initial=0))

    counts = {name: count_common_shift(ranks) for name, ranks in orders.items()}
    name = max(counts, key=counts.__getitem__)
    name = name if counts[name] > counts["id"] + 2 else "id"  # a few agree by chance
    return name, orders[name]


def _find_shifted_ranges(
    ground_truth: Split,
    ranks: Indices,
    probes: Probes,
    matches: ImageMatches,
    match_weight: float,
    probe_weight: float,
) -> list[_ShiftedRange]:
    image_count, detections = len(ground_truth), probes.detections
    if not (shifts := _propose_shifts(ground_truth, ranks, detections, matches)):
        return []
    probe_ranks, source_ranks = ranks[detections.images], ranks[matches.sources]
    match_shifts = ranks[matches.targets] - source_ranks
    detected_counts = np.bincount(
        ranks[ground_truth.owners()], probes.object_ious >= MIN_IOU, image_count
    )
    is_undetected = 2 * detected_counts < np.diff(ground_truth.offsets)[np.argsort(ranks)]
    unbiased = _subtract_median_offset(ground_truth, probes)
    unbiased_ious = image_matches.compute_best_ious(ground_truth, unbiased)[0]
    threshold = _MIN_LOG_RATIO + 2 * np.log(image_count)  # for every start and every shift

    candidates = []
    for shift in shifts:
        # Test 1: matches with this shift. An image whose objects are detected counts against it.
        matched = -np.log(2) * np.roll(detected_counts, -shift) - 0.1
        matched[source_ranks[match_shifts == shift]] = matches.log_ratios[match_shifts == shift]
        # Test 2: a sign test on IoUs, for images so similar that a box also fits the wrong one.
        shifted_ious = _compute_shifted_ious(ground_truth, ranks, unbiased, shift)
        gains = np.where(
            np.maximum(shifted_ious, unbiased_ious) >= MIN_IOU, shifted_ious - unbiased_ious, 0
        )
        signs = np.sign(gains) * (np.abs(gains) > _MIN_PAIRED_GAIN)
        is_match = (gains > MIN_IOU) & np.roll(is_undetected, -shift)[probe_ranks]
        weights = np.where(is_match, match_weight, probe_weight)
        paired = np.bincount(probe_ranks, weights * np.log1p(0.8 * signs), image_count)
        total, first, last = max(map(find_max_subarray, (match_weight * matched, paired)))
        if total >= threshold:
            # The IoUs locate the ends of the range more exactly than either test.
            image_gains = np.bincount(probe_ranks, gains.clip(-0.2), image_count)
            mean_gain = image_gains[first : last + 1].mean()
            gain, start, end = find_max_subarray(image_gains - 0.25 * abs(mean_gain))
            if start <= last and end >= first:
                first, last = start, end
            first, last = max(first, -shift), min(last, image_count - 1 - shift)
            candidates.append((gain, _ShiftedRange(first, last, shift)))

    # In a video, shifts next to the true one pass too.
    ranges: list[_ShiftedRange] = []
    for _, item in sorted(candidates, reverse=True):
        overlap = sum(
            max(0, min(item.last, accepted.last) - max(item.first, accepted.first))
            for accepted in ranges
        )
        if 2 * overlap <= item.last - item.first:
            ranges.append(item)
    return sorted(ranges)


def _propose_shifts(
    ground_truth: Split, ranks: Indices, probes: Detections, matches: ImageMatches
) -> list[int]:
    """Return the shifts worth testing: those of strong matches, and of many nearest objects."""
    image_count = len(ground_truth)
    sample = probes.take(np.arange(min(len(probes), _MAX_VOTING_PROBES)))
    objects = image_matches.find_nearest_objects(ground_truth, sample.boxes, 1)[1]
    nearest_shifts = ranks[ground_truth.owners()[objects]] - ranks[sample.images]
    nearest_shifts = nearest_shifts[nearest_shifts != 0]
    match_shifts = ranks[matches.targets] - ranks[matches.sources]
    proposed = set()
    for shifts, weights, min_total in (
        (match_shifts, matches.log_ratios.clip(0), _MIN_LOG_RATIO + np.log(image_count)),
        (nearest_shifts, None, 5 + 3 * len(nearest_shifts) / image_count),
    ):
        totals = np.bincount(shifts + image_count, weights)
        best = np.argsort(-totals, kind="stable")[:_SHIFTS_PER_RANKING]
        proposed.update((best[totals[best] >= min_total] - image_count).tolist())
    return sorted(proposed)


def _compute_shifted_ious(
    ground_truth: Split, ranks: Indices, probes: Detections, shift: int
) -> Floats:
    """Return each probe's best IoU in the image at its rank plus `shift`, or 0 if there is none."""
    shifted_ranks = ranks[probes.images] + shift
    shifted = replace(
        probes, images=np.argsort(ranks)[shifted_ranks % len(ground_truth)].astype(np.int32)
    )
    is_inside = (shifted_ranks >= 0) & (shifted_ranks < len(ground_truth))
    return np.where(is_inside, image_matches.compute_best_ious(ground_truth, shifted)[0], 0)


def _subtract_median_offset(ground_truth: Split, probes: Probes) -> Detections:
    """Remove the median box offset, which would make boxes fit a later frame of moving objects."""
    detections = probes.detections
    pairs = find_candidate_pairs(
        ground_truth, detections, 0.2, match_next_best=False, any_class=True
    )
    if not len(pairs.detection_indices):
        return detections
    offset = np.median(
        detections.boxes[pairs.detection_indices] - ground_truth.boxes[pairs.object_indices], axis=0
    )
    return replace(detections, boxes=detections.boxes - offset)


def _is_video(ground_truth: Split, ranks: Indices) -> bool:
    """Return True if objects fit the next image better than they fit a distant one."""
    objects = Detections(
        ground_truth.owners().astype(np.int32),
        ground_truth.boxes,
        ground_truth.areas,
        ground_truth.labels,
    )
    sample = objects.take(np.arange(0, len(objects), len(objects) // _MAX_VOTING_PROBES + 1))
    half = len(ground_truth) // 2
    adjacent, *distant = (
        _compute_shifted_ious(ground_truth, ranks, sample, shift) for shift in (1, half, -half)
    )
    return bool(adjacent.mean() > np.maximum(*distant).mean() + 0.05)


def find_max_subarray(values: Floats) -> tuple[float, int, int]:
    """Return the largest sum of a contiguous range, and that range's first and last index."""
    sums = np.append(0, values.cumsum())
    stop = int((sums - np.minimum.accumulate(sums)).argmax())
    start = stop - int(sums[stop::-1].argmin())
    return float(sums[stop] - sums[start]), start, stop - 1


def _find_permuted_images(
    ground_truth: Split,
    ranks: Indices,
    probes: Probes,
    neighbors: Neighbors,
    matches: ImageMatches,
    image_mask: Mask,
) -> ImageMatches:
    """Return the likely matches within `image_mask`, best first, if they are significant."""
    missed_excess = np.where(probes.object_ious < MIN_IOU, 1, -1)
    is_target = np.bincount(ground_truth.owners(), missed_excess, len(ground_truth)) > 0
    matches = matches.take(np.flatnonzero(image_mask[matches.sources] & is_target[matches.targets]))
    if not len(matches.sources):
        return matches

    # Test 1: several probes of an image fit one other image, which could have been any target.
    log_ratios = matches.log_ratios - np.log(is_target.sum())
    priors = np.array([0.001, 0.01, 0.1, 0.5])  # that an image is misnumbered
    totals = np.logaddexp(0, log_ratios + np.log(priors / (1 - priors))[:, None]).sum(axis=1)
    totals += np.log1p(-priors) * image_mask[np.unique(neighbors.images)].sum()
    if totals.max() >= _MIN_LOG_RATIO:
        return matches.take(np.flatnonzero(log_ratios >= min(2, log_ratios.max())))

    # Test 2, for images with few objects: within a range, a probe's nearest object is available
    # more often than its other neighbors are.
    is_tested = image_mask[neighbors.images] & (neighbors.closer_fractions >= _MIN_CLOSER_FRACTION)
    hits = np.flatnonzero(is_tested & neighbors.is_hit[:, 0])
    hits = hits[image_matches.find_first_indices(neighbors.objects[hits, 0])]
    ratios = np.zeros(len(is_tested))
    ratios[hits] = 1 / neighbors.is_available[hits].mean(axis=1)
    total, first, last = max(
        find_max_subarray(
            np.bincount(
                ranks[neighbors.images],
                is_tested * np.log1p(rate * (ratios - 1)),
                len(ground_truth),
            )
            - 0.02
        )
        for rate in (0.2, 0.6)  # of the probes whose nearest object is the true one
    )
    is_in_range = (ranks[matches.sources] >= first) & (ranks[matches.sources] <= last)
    is_significant = total >= _MIN_LOG_RATIO + np.log(len(ground_truth))
    return matches.take(np.flatnonzero(is_in_range & is_significant))
