"""Splits and detections for the scoring tests."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from detectors.data.split import Split
from detectors.evaluation.detections import Detections


def make_split(objects, classes=("thing",), regions=None, **fields):
    """Return a split. `objects` lists, per image, (box, label) with optional "difficult" or
    "crowd".
    """
    entries = [entry for image in objects for entry in image]
    regions = regions or [[] for _ in objects]
    boxes = np.array([entry[0] for entry in entries], float).reshape(-1, 4)
    ids = [f"{i + 1:06}" for i in range(len(objects))]
    split = Split(
        name="test",
        digest="",
        root=Path(),
        labelled=True,
        classes=tuple(classes),
        class_ids=tuple(range(1, len(classes) + 1)),
        supercategories=("",) * len(classes),
        files=np.array([f"images/{name}.jpg" for name in ids], "S"),
        image_ids=np.array(ids, "S"),
        sizes=np.full((len(objects), 2), 500, np.int32),
        groups=np.arange(len(objects), dtype=np.int32),
        offsets=np.cumsum([0, *map(len, objects)]),
        boxes=boxes,
        labels=np.array([entry[1] for entry in entries], np.int32),
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1),
        difficult=np.array(["difficult" in entry[2:] for entry in entries], bool),
        crowd=np.array(["crowd" in entry[2:] for entry in entries], bool),
        ignore_offsets=np.cumsum([0, *map(len, regions)]),
        ignore_boxes=np.array([box for image in regions for box in image], float).reshape(-1, 4),
    )
    return replace(split, **fields)


def make_detections(rows):
    """Return the detections of `rows`, each (image, box, score, label)."""
    images, boxes, scores, labels = zip(*rows, strict=True) if rows else ([], [], [], [])
    return Detections(
        np.array(images, np.int32),
        np.array(boxes, float).reshape(-1, 4),
        np.array(scores, float),
        np.array(labels, np.int32),
    )


def make_random_cases(seed, image_count=6):
    """Return (objects, detections, regions) per image, with many ties and boundary areas."""
    rng = np.random.default_rng(seed)

    def sample_box():
        corner = rng.integers(0, 3, 2) * 16
        return np.array([*corner, *(corner + rng.choice([16, 32, 48, 96, 112]))])

    images = []
    for _ in range(image_count):
        flags = rng.choice(["", "difficult", "crowd"], rng.integers(0, 7), p=[0.8, 0.1, 0.1])
        objects = [(sample_box(), rng.integers(3), flag) for flag in flags]
        near_matches = [
            (b + rng.integers(0, 2, 4) * 4, k) for b, k, _ in objects * 2 if rng.random() < 0.7
        ]
        clutter = [(sample_box(), rng.integers(4)) for _ in range(rng.integers(0, 6))]
        detections = [(b, rng.integers(1, 5) / 4, k) for b, k in near_matches + clutter]
        detections = [detections[i] for i in rng.permutation(len(detections))]
        regions = [(0, 0, 80, 80)] if rng.random() < 0.2 else []
        images.append((objects, detections, regions))
    return images


def make_scoring_inputs(images, **fields):
    """Return the ground truth and detections of `images`, as `make_random_cases` gives them."""
    objects, detections, regions = zip(*images, strict=True)
    fields = {"supercategories": ("pet", "pet", "tool", "tool"), **fields}
    ground_truth = make_split(objects, ("cat", "dog", "axe", "saw"), regions, **fields)
    return ground_truth, make_detections(
        [(i, *row) for i, rows in enumerate(detections) for row in rows]
    )
