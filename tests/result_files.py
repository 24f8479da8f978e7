"""Result files as other frameworks write them."""

from dataclasses import replace

import numpy as np

from benchmarks.compare import write_results
from benchmarks.detector_output import generate_detections, generate_split
from detectors.evaluation.detections import Detections
from detectors.evaluation.results.coco_dictionary import write_ground_truth

_SYNTHETIC_SPLIT = generate_split(60, 4, 4.0)
GROUND_TRUTH = replace(_SYNTHETIC_SPLIT, difficult=np.zeros_like(_SYNTHETIC_SPLIT.difficult))


def make_seeded_detections(seed, ground_truth=GROUND_TRUTH):
    """Return synthetic detections on `ground_truth`, about 30 per image."""
    return generate_detections(ground_truth, 30 * len(ground_truth), seed)


def write_result_files(directory, seed_count=3):
    """Write truth.json, a/seedN.json, and b/seedN.json, whose boxes are shifted by 4 pixels."""
    write_ground_truth(GROUND_TRUTH, directory / "truth.json")
    for seed in range(seed_count):
        better, worse = make_seeded_detections(seed), make_seeded_detections(100 + seed)
        write_results(better, directory / f"a/seed{seed}.json")
        write_results(replace(worse, boxes=worse.boxes + 4), directory / f"b/seed{seed}.json")


def make_near_perfect_detections(ground_truth, seed):
    """Return one detection per object, with each coordinate within 0.4 pixels."""
    rng = np.random.default_rng(seed)
    boxes = ground_truth.boxes + rng.uniform(-0.4, 0.4, ground_truth.boxes.shape)
    return Detections(ground_truth.owners(), boxes, rng.random(len(boxes)), ground_truth.labels)
