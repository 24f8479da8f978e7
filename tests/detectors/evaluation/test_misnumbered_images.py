import re
from dataclasses import replace

import numpy as np
import pytest

from detectors.data.dataset import read_ground_truth
from detectors.evaluation.results.misnumbered_images import find_misnumbered_images
from detectors.evaluation.results.reader import read_detections
from tests.detectors.evaluation.simulated_detectors import (
    make_detections,
    make_ground_truth,
    make_random_detections,
)


def get_message(ground_truth, detections, image_mapping=None):
    """Return the misnumbering warnings for `detections` after applying `image_mapping`."""
    if image_mapping is not None:
        detections = replace(detections, images=image_mapping[detections.images])
    return "".join(warning.message for warning in find_misnumbered_images(ground_truth, detections))


def parse_ranges(message):
    """Return (first id, last id, shift) of the images that the detections really belong to."""
    pattern = r"fit images (\d+) to (\d+) \(a shift of ([+-]\d+)"
    return [tuple(map(int, match)) for match in re.findall(pattern, message)]


@pytest.mark.parametrize(
    ("layout", "objects_per_image", "start", "stop", "offset"),
    [
        ("random", 3, 0, 20, 3),
        ("random", 3, 140, 200, -1),
        ("random", 3, 100, 106, 7),
        ("random", 3, 20, 40, 100),
        ("random", 1, 60, 90, 1),
        ("centered", 1, 100, 200, -2),
        ("video", 5, 100, 200, -30),
    ],
)
def test_shifted_id_range_is_reported(layout, objects_per_image, start, stop, offset):
    rng = np.random.default_rng(0)
    ground_truth = make_ground_truth(rng, 200, objects_per_image, layout)
    mapping = np.arange(200)
    mapping[start:stop] += offset
    ((first, last, shift),) = parse_ranges(
        get_message(ground_truth, make_detections(rng, ground_truth), mapping)
    )
    assert shift == -offset
    assert (first, last) == pytest.approx((start + 1, stop), abs=3)


def test_each_of_several_id_shifts_is_reported():
    rng = np.random.default_rng(0)
    ground_truth, mapping = make_ground_truth(rng, 200, 3), np.arange(200)
    mapping[50:] -= 1
    mapping[120:] -= 1
    ranges = parse_ranges(get_message(ground_truth, make_detections(rng, ground_truth), mapping))
    np.testing.assert_allclose(ranges, [(51, 120, 1), (121, 200, 2)], atol=1)


@pytest.mark.parametrize(
    ("objects_per_image", "indices"),
    [(3, range(40, 50)), (1, range(130, 200)), (3, range(0, 200, 10)), (7, (3, 150))],
)
def test_permuted_image_ids_are_reported(objects_per_image, indices):
    rng = np.random.default_rng(0)
    ground_truth, mapping = make_ground_truth(rng, 200, objects_per_image), np.arange(200)
    mapping[list(indices)] = indices[::-1]
    message = get_message(ground_truth, make_detections(rng, ground_truth), mapping)
    image_id, true_id = map(int, re.search(r"(\d+) fits (\d+)", message).groups())
    assert mapping[true_id - 1] == image_id - 1


@pytest.mark.parametrize("layout", ["random", "centered", "video"])
def test_correct_ids_are_accepted_for_any_detector_quality(layout):
    for seed in range(15):
        rng = np.random.default_rng(seed)
        ground_truth = make_ground_truth(rng, rng.choice([20, 200]), rng.choice([1, 3, 10]), layout)
        assert not get_message(ground_truth, make_random_detections(rng, ground_truth)), seed


def test_box_offset_along_the_motion_in_a_video_is_accepted():
    rng = np.random.default_rng(0)
    ground_truth = make_ground_truth(rng, 300, 6)
    motion = np.arange(300).repeat(6)[:, None] * [5.0, 0, 5, 0]
    ground_truth = replace(ground_truth, boxes=np.tile(ground_truth.boxes[:6], (300, 1)) + motion)
    detections = make_detections(rng, ground_truth, noise=0.02)
    assert not get_message(ground_truth, replace(detections, boxes=detections.boxes + motion[12]))


@pytest.mark.parametrize(
    ("name", "split"), [("coco_retail", "datasets/val"), ("coco_medical_waste", "data/test")]
)
def test_real_detections_are_accepted_until_shifted(real_data, name, split):
    directory = real_data / "oracles" / name
    ground_truth = read_ground_truth(next((directory / split).glob("*.json")))
    detections, warnings = read_detections(
        directory / "output/coco_instances_results.json", ground_truth
    )
    assert not warnings
    mapping = np.arange(len(ground_truth))
    mapping[len(ground_truth) // 2 :] -= 1
    assert "a shift of +1" in get_message(ground_truth, detections, mapping)
