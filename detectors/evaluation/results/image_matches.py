"""Match a result file's confident detections to the objects of images other than their own.

A poor fit alone does not show a wrong image id, since an image may be hard. The evidence here is
positive: detections that miss the objects of their own image coincide with objects of another
image, which that image's own detections miss.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import Mask, compute_ious, convert_to_xywh, find_candidate_pairs
from detectors.evaluation.protocol_parameters import Floats
from detectors.evaluation.ranking import Indices, iterate_same_image_pairs, rank_within_groups

MIN_IOU = 0.5
NEIGHBOR_COUNT = 16

_MAX_PROBES_PER_IMAGE = 8
_MIN_IOU_GAIN = 0.3
_MIN_EXPECTED_NEIGHBORS = 0.02  # bounds the likelihood ratio of one probe
_SAMPLE_SIZE, _BATCH_SIZE = 512, 2048


@dataclass(frozen=True)
class Probes:
    """The P most confident detections, and how well they fit the images that the file names."""

    detections: Detections
    ious: Floats  # (P,) with the best object of the probe's own image
    object_ious: Floats  # (M,) with the best confident detection of the object's own image


@dataclass(frozen=True)
class Neighbors:
    """For U probes that match no object of their own image, the K nearest objects of any image."""

    images: Indices  # (U,) of the probes
    objects: Indices  # (U, K) nearest first
    distances: Floats  # (U, K)
    ious: Floats  # (U, K)
    is_available: Mask  # (U, K) has the probe's class, and its own image's detections miss it
    is_hit: Mask  # (U, K) is available, and fits far better than the probe's own image does
    closer_fractions: Floats  # (U,) of all objects, those nearer than any of the probe's own image


@dataclass(frozen=True)
class ImageMatches:
    """The detections of image `sources[i]` fit the objects of image `targets[i]`."""

    sources: Indices
    targets: Indices
    log_ratios: Floats  # approximate log likelihood ratios against chance

    def take(self, indices: Indices) -> Self:
        """Return the matches at `indices`."""
        return type(self)(self.sources[indices], self.targets[indices], self.log_ratios[indices])


def select_probes(ground_truth: Split, detections: Detections) -> Probes:
    """Select the confident detections: the top M for M objects, and the top one of each image."""
    scores = detections.scores
    cutoff_index = max(0, len(scores) - len(ground_truth.boxes))
    best_scores = np.full(len(ground_truth), -np.inf, scores.dtype)
    np.maximum.at(best_scores, detections.images, scores)
    min_scores = np.minimum(best_scores, np.partition(scores, cutoff_index)[cutoff_index])
    indices = np.flatnonzero(scores >= min_scores[detections.images])
    confident = detections.take(indices[np.argsort(-scores[indices], kind="stable")])
    ious, object_ious = compute_best_ious(ground_truth, confident)
    indices = np.flatnonzero(rank_within_groups(confident.images) < _MAX_PROBES_PER_IMAGE)
    return Probes(confident.take(indices), ious[indices], object_ious)


def compute_best_ious(ground_truth: Split, detections: Detections) -> tuple[Floats, Floats]:
    """Return the best IoU of each detection and of each object, within its image, in any class."""
    pairs = find_candidate_pairs(
        ground_truth, detections, 1e-9, match_next_best=False, any_class=True
    )
    detection_ious, object_ious = np.zeros(len(detections)), np.zeros(len(ground_truth.boxes))
    detection_ious[pairs.detection_indices] = pairs.ious
    np.maximum.at(object_ious, pairs.object_indices, pairs.ious)
    return detection_ious, object_ious


def find_nearest_objects(
    ground_truth: Split, boxes: np.ndarray, count: int
) -> tuple[Floats, Indices]:
    """Return the distances and indices of the `count` objects nearest to each box, by corners."""
    from scipy.spatial import KDTree

    return KDTree(ground_truth.boxes).query(boxes, count)


def find_neighbors(ground_truth: Split, probes: Probes) -> Neighbors:
    """Return the nearest objects, in any image, of the probes unmatched in their own."""
    indices = np.flatnonzero(probes.ious < MIN_IOU)
    unmatched = probes.detections.take(indices)
    distances, objects = find_nearest_objects(ground_truth, unmatched.boxes, NEIGHBOR_COUNT)
    ious = compute_ious(
        convert_to_xywh(unmatched.boxes.repeat(NEIGHBOR_COUNT, axis=0)),
        convert_to_xywh(ground_truth.boxes[objects.ravel()]),
        np.zeros(objects.size, bool),
    ).reshape(objects.shape)
    object_ious = probes.object_ious[objects]
    is_available = (object_ious < MIN_IOU) & (
        ground_truth.labels[objects] == unmatched.labels[:, None]
    )
    min_ious = np.maximum(probes.ious[indices, None], object_ious) + _MIN_IOU_GAIN
    is_hit = is_available & (ious >= min_ious.clip(MIN_IOU))
    fractions = _estimate_closer_fractions(ground_truth, unmatched)
    return Neighbors(unmatched.images, objects, distances, ious, is_available, is_hit, fractions)


def _estimate_closer_fractions(ground_truth: Split, probes: Detections) -> Floats:
    """Estimate the fraction of all objects that are nearer to each probe than any in its own image.

    The fraction is small for an imprecise box in a video, which fits nearby frames by chance.
    """
    from scipy.spatial.distance import cdist

    same_image_distances = np.full(len(probes), np.inf)
    for probe_indices, objects in iterate_same_image_pairs(probes.images, ground_truth.offsets):
        differences = probes.boxes[probe_indices] - ground_truth.boxes[objects]
        np.minimum.at(same_image_distances, probe_indices, np.linalg.norm(differences, axis=1))
    sample = np.random.default_rng(0).choice(ground_truth.boxes, _SAMPLE_SIZE)
    fractions = np.empty(len(probes))
    for start in range(0, len(probes), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        is_closer = cdist(probes.boxes[batch], sample) < same_image_distances[batch, None]
        fractions[batch] = is_closer.mean(axis=1)
    return fractions


def match_images(ground_truth: Split, neighbors: Neighbors) -> ImageMatches:
    """Return a one-to-one mapping, so that a static false positive in a video counts once."""
    image_count, object_images = len(ground_truth), ground_truth.owners()
    # Count a probe and an object at most once for each pair of images.
    hits = np.flatnonzero(neighbors.is_hit)
    if not len(hits):
        return ImageMatches(hits, hits, np.zeros(0))
    hits = hits[np.argsort(-neighbors.ious.ravel()[hits], kind="stable")]
    probe_indices, objects = hits // NEIGHBOR_COUNT, neighbors.objects.ravel()[hits]
    sources, targets = neighbors.images[probe_indices].astype(np.int64), object_images[objects]
    unique = find_first_indices(probe_indices * image_count + targets)
    unique = unique[find_first_indices((objects * image_count + sources)[unique])]

    closer_counts = neighbors.closer_fractions[probe_indices] * len(ground_truth.boxes)
    expected_counts = _estimate_neighbor_counts(neighbors.distances).ravel()[hits]
    normalizer = 1 + np.log(NEIGHBOR_COUNT / _MIN_EXPECTED_NEIGHBORS)
    ratios = np.minimum(closer_counts, image_count) / (normalizer * expected_counts)

    # A probe fits its true image with prior probability 1/2, so it contributes (1 + ratio) / 2.
    keys, pair_indices = np.unique((sources * image_count + targets)[unique], return_inverse=True)
    sources, targets = np.divmod(keys, image_count)
    probe_counts = np.bincount(neighbors.images)[sources]
    log_ratios = np.bincount(pair_indices, np.log1p(ratios[unique])) - np.log(2) * probe_counts
    matches = ImageMatches(sources, targets, log_ratios).take(np.argsort(-log_ratios))
    matches = matches.take(find_first_indices(matches.sources))
    return matches.take(find_first_indices(matches.targets))


def find_first_indices(keys: Indices) -> Indices:
    """Return the index of each distinct key's first occurrence, in ascending order."""
    return np.sort(np.unique(keys, return_index=True)[1])


def _estimate_neighbor_counts(distances: Floats) -> Floats:
    """Return how many objects chance puts within each of the (U, K) sorted `distances`.

    The count grows as distance ** dimension. The dimension is 4 for arbitrary boxes, 2 for boxes
    of one size, and 1 along a track in a video, so it is estimated from the distances.
    """
    relative = (distances + 1e-6) / (distances[:, -1:] + 1e-6)
    quarter_distance = min(float(np.median(relative[:, NEIGHBOR_COUNT // 4 - 1])), 0.99)
    dimension = np.clip(np.log(1 / 4) / np.log(quarter_distance), 1, 4)
    counts = np.maximum(NEIGHBOR_COUNT * relative**dimension, np.arange(NEIGHBOR_COUNT))
    return counts.clip(_MIN_EXPECTED_NEIGHBORS)
