"""A synthetic test split, and synthetic detections of medium accuracy."""

from pathlib import Path

import numpy as np

from detectors.data.split import Split
from detectors.evaluation.detections import Detections


def _generate_boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    sides = np.exp(
        rng.uniform(np.log(15), np.log(350), (count, 1)) + rng.normal(0, 0.2, (count, 2))
    )
    corners = rng.uniform(0, 1, (count, 2)) * (500 - sides).clip(0)
    return np.hstack([corners, corners + sides])


def generate_split(image_count: int, class_count: int, objects_per_image: float) -> Split:
    """Return a deterministic split of 500×500 images, with annotations but no image files."""
    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.poisson(objects_per_image, image_count).cumsum())
    boxes = _generate_boxes(rng, offsets[-1]).round()
    class_weights = 1 / np.arange(
        1, class_count + 1
    )  # the first class dominates, like `person` in COCO
    names = np.arange(1, image_count + 1).astype("S")
    return Split(
        name="test",
        digest="",
        root=Path(),
        labelled=True,
        classes=tuple(f"class{k}" for k in range(class_count)),
        class_ids=tuple(range(class_count)),
        supercategories=("",) * class_count,
        files=names,
        image_ids=names,
        sizes=np.full((image_count, 2), 500, np.int32),
        groups=np.arange(image_count, dtype=np.int32),
        offsets=offsets,
        boxes=boxes,
        labels=rng.choice(class_count, len(boxes), p=class_weights / class_weights.sum()).astype(
            np.int32
        ),
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1),
        difficult=rng.random(len(boxes)) < 0.1,
        crowd=np.zeros(len(boxes), bool),
        ignore_offsets=np.zeros(image_count + 1, np.int64),
        ignore_boxes=np.zeros((0, 4)),
    )


def generate_detections(ground_truth: Split, count: int, seed: int = 0) -> Detections:
    """Return `count` detections, sorted by image.

    Most objects get one accurate box and two inaccurate ones. The rest are random background boxes.
    """
    rng = np.random.default_rng(seed)
    object_indices = np.tile(np.arange(len(ground_truth.boxes)), 3)
    is_accurate = (np.arange(len(object_indices)) < len(ground_truth.boxes)) & (
        rng.random(len(object_indices)) < 0.85
    )
    sides = np.tile(ground_truth.boxes[:, 2:] - ground_truth.boxes[:, :2], 2)[object_indices]
    jitter = rng.uniform(-1, 1, sides.shape) * np.where(is_accurate, 0.12, 0.45)[:, None]
    background_count = count - len(object_indices)
    scores = np.where(
        is_accurate, rng.beta(3, 1, len(object_indices)), rng.beta(1, 6, len(object_indices))
    )
    detections = Detections(
        np.append(
            ground_truth.owners()[object_indices],
            rng.integers(len(ground_truth), size=background_count),
        ).astype(np.int32),
        np.vstack(
            [
                ground_truth.boxes[object_indices] + jitter * sides,
                _generate_boxes(rng, background_count),
            ],
            dtype=np.float32,
        ),
        np.append(scores, rng.beta(1, 15, background_count)).astype(np.float32),
        np.append(
            ground_truth.labels[object_indices], rng.choice(ground_truth.labels, background_count)
        ),
    )
    return detections.take(np.argsort(detections.images, kind="stable"))
