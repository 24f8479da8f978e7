"""Seeded test sets and detectors, for measuring the error rates of the result-file checks."""

from dataclasses import replace

import numpy as np

from benchmarks.detector_output import generate_split
from detectors.data.annotations import compute_offsets
from detectors.evaluation.detections import Detections


def make_ground_truth(rng, image_count, objects_per_image, layout="random", class_count=3):
    """Return a split. `layout` is `random`, `centered` (large, similar boxes) or `video`.

    A video has sequences of 50 frames.
    """
    shape = (image_count, objects_per_image, 2)
    sides, centers = rng.uniform(30, 120, shape), rng.uniform(60, 440, shape)
    labels = rng.integers(class_count, size=shape[:2])
    if layout == "centered":
        sides, centers = rng.uniform(200, 350, shape), rng.normal(250, 25, shape)
    if layout == "video":
        frames = np.arange(image_count) % 50
        starts = np.arange(image_count) - frames
        velocities = rng.normal(0, rng.choice([0.3, 2, 6]), shape)[starts]
        sides, labels = sides[starts], labels[starts]
        centers = centers[starts] + velocities * frames[:, None, None]
    boxes = np.concatenate([centers - sides / 2, centers + sides / 2], axis=2).reshape(-1, 4)
    return replace(
        generate_split(image_count, class_count, 1),
        offsets=compute_offsets(np.full(image_count, objects_per_image)),
        boxes=boxes,
        labels=labels.ravel().astype(np.int32),
        areas=sides.prod(axis=2).ravel(),
        difficult=np.zeros(len(boxes), bool),
        crowd=np.zeros(len(boxes), bool),
    )


def make_detections(
    rng, ground_truth, *, noise=0.06, recall=0.9, clutter=0.5, hard_fraction=0.0, persistence=1
):
    """Return detections with box `noise` relative to box size, constant for `persistence` images.

    On a contiguous `hard_fraction` of the images, the noise is five times as large. False
    positives, `clutter` for each object, are drawn from the distribution of the objects.
    """
    image_indices, object_count = ground_truth.owners(), len(ground_truth.boxes)
    first_hard = rng.uniform(0, 1 - hard_fraction) * len(ground_truth)
    is_hard = (image_indices >= first_hard) & (
        image_indices < first_hard + hard_fraction * len(ground_truth)
    )
    indices_in_image = np.arange(object_count) - ground_truth.offsets[image_indices]
    noise_indices = (
        ground_truth.offsets[image_indices - image_indices % persistence] + indices_in_image
    ) % object_count
    errors = rng.normal(0, noise, (object_count, 4))[noise_indices]
    errors *= np.where(is_hard, 5, 1)[:, None]
    boxes = ground_truth.boxes + errors * np.tile(
        ground_truth.boxes[:, 2:] - ground_truth.boxes[:, :2], 2
    )
    detected = np.flatnonzero(rng.random(object_count) < recall)
    copied = rng.integers(object_count, size=round(clutter * object_count))
    clutter_boxes = ground_truth.boxes[copied] + np.tile(rng.normal(0, 40, (len(copied), 2)), 2)
    corners = np.vstack([boxes[detected], clutter_boxes]).reshape(-1, 2, 2)
    return Detections(
        np.append(
            image_indices[detected], rng.integers(len(ground_truth), size=len(copied))
        ).astype(np.int32),
        np.sort(corners, axis=1).reshape(-1, 4),
        np.append(rng.beta(4, 2, len(detected)), rng.beta(2, 4, len(copied))),
        ground_truth.labels[np.append(detected, copied)],
    )


def make_random_detections(rng, ground_truth):
    """Return the output of a detector with random noise, recall and false positive rate."""
    return make_detections(
        rng,
        ground_truth,
        noise=rng.choice([0.02, 0.06, 0.15, 0.3]),
        recall=rng.choice([0.1, 0.5, 0.95]),
        clutter=rng.choice([0, 1, 5]),
        hard_fraction=rng.choice([0, 0.1, 0.4]),
        persistence=rng.choice([1, 10, 25]),
    )
