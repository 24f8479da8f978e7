from dataclasses import replace

import numpy as np
import pytest

from detectors.data.dataset import read_ground_truth
from detectors.evaluation.results.mismatch_checks import find_mismatches
from detectors.evaluation.results.reader import read_detections
from tests.result_files import GROUND_TRUTH, make_seeded_detections

DETECTIONS = make_seeded_detections(0)


def select_detections(keep_mask):
    """Return the rows of DETECTIONS where `keep_mask` is true."""
    return DETECTIONS.take(np.flatnonzero(keep_mask))


@pytest.mark.parametrize(
    ("mismatched", "message"),
    [
        (select_detections(DETECTIONS.images < 30), "only part of the test set"),
        (select_detections(DETECTIONS.images < 55), "only part of the test set"),
        (select_detections(DETECTIONS.images % 2 == 0), "only part of the test set"),
        (replace(DETECTIONS, images=(DETECTIONS.images + 1) % len(GROUND_TRUTH)), "another split"),
        (replace(DETECTIONS, labels=(DETECTIONS.labels + 1) % 4), "number the classes differently"),
        (
            replace(DETECTIONS, labels=np.array([0, 2, 1, 3])[DETECTIONS.labels]),
            "number the classes",
        ),
    ],
)
def test_mismatch_check_warns_about_results_for_other_test_set(mismatched, message):
    (warning,) = find_mismatches(GROUND_TRUTH, mismatched)
    assert message in warning.message


@pytest.mark.parametrize("seed", range(10))
def test_mismatch_check_accepts_weak_confused_or_thresholded_detector(seed):
    baseline, rng = make_seeded_detections(seed), np.random.default_rng(seed)
    random_labels = rng.integers(4, size=len(baseline))
    confused = replace(
        baseline, labels=np.where(rng.random(len(baseline)) < 0.6, random_labels, baseline.labels)
    )
    untrained = replace(
        baseline, images=rng.permutation(baseline.images), scores=baseline.scores / 10
    )
    thresholded = baseline.take(np.flatnonzero(baseline.scores > 0.5))
    assert [
        find_mismatches(GROUND_TRUTH, variant)
        for variant in (baseline, confused, untrained, thresholded)
    ] == [[]] * 4


def test_mismatch_check_accepts_real_detections(real_data):
    ground_truth = read_ground_truth(real_data / "voc2012_100/VOCdevkit")
    file = real_data / "voc2012_100/review/dets/coco_format/coco_dets.json"
    assert find_mismatches(ground_truth, read_detections(file, ground_truth)[0]) == []
