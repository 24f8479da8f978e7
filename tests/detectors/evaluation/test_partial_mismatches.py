from dataclasses import replace

import numpy as np
import pytest

from detectors.data.dataset import read_ground_truth
from detectors.evaluation.results.partial_mismatches import find_partial_mismatches
from detectors.evaluation.results.reader import read_detections
from tests.detectors.evaluation.simulated_detectors import (
    make_detections,
    make_ground_truth,
    make_random_detections,
)


def format_warnings(ground_truth, detections):
    return "".join(warning.message for warning in find_partial_mismatches(ground_truth, detections))


def rescale_boxes(detections, mask, scale):
    return replace(detections, boxes=detections.boxes * np.where(mask, scale, 1)[:, None])


@pytest.mark.parametrize("mapping", [(1, 2, 0), (1, 0, 2)])
@pytest.mark.parametrize(("start", "stop"), [(140, 200), (0, 30), (60, 160)])
def test_renumbered_classes_in_a_range_are_reported(mapping, start, stop):
    rng = np.random.default_rng(0)
    ground_truth = make_ground_truth(rng, 200, 3)
    detections = make_detections(rng, ground_truth)
    is_affected = (detections.images >= start) & (detections.images < stop)
    labels = np.where(is_affected, np.array(mapping)[detections.labels], detections.labels)
    message = format_warnings(ground_truth, replace(detections, labels=labels))
    assert "classes are numbered differently from image" in message


@pytest.mark.parametrize("scale", [0.5, 0.9, 1.25])
@pytest.mark.parametrize("fraction", [0.3, 1])
def test_rescaled_boxes_are_reported_with_their_factor(scale, fraction):
    rng = np.random.default_rng(0)
    ground_truth = make_ground_truth(rng, 200, 3)
    detections = make_detections(rng, ground_truth)
    mask = (rng.random(200) < fraction)[detections.images]
    message = format_warnings(ground_truth, rescale_boxes(detections, mask, scale))
    factor = float(message.partition("multiplied by ")[2].partition(";")[0])
    assert factor == pytest.approx(1 / scale, rel=0.02)


@pytest.mark.parametrize("layout", ["random", "centered", "video"])
def test_correct_file_is_accepted_for_any_detector_quality(layout):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        ground_truth = make_ground_truth(rng, rng.choice([20, 200]), rng.choice([1, 3, 10]), layout)
        detections = make_random_detections(rng, ground_truth)
        is_confused = rng.random(len(detections)) < rng.choice([0, 0.2, 0.6])
        labels = np.where(is_confused, rng.integers(3, size=len(detections)), detections.labels)
        assert not format_warnings(ground_truth, replace(detections, labels=labels)), seed


def test_real_detections_are_accepted_until_rescaled(real_data):
    directory = real_data / "oracles/coco_retail"
    ground_truth = read_ground_truth(next((directory / "datasets/val").glob("*.json")))
    file = directory / "output/coco_instances_results.json"
    detections, warnings = read_detections(file, ground_truth)
    assert not warnings
    rescaled = rescale_boxes(detections, detections.images < len(ground_truth) // 2, 0.8)
    assert "multiplied by 1.2" in format_warnings(ground_truth, rescaled)
