"""Interval coverage in simulated studies. `pytest -s` prints the documented values."""

import numpy as np
import pytest

from detectors.evaluation.detections import Detections
from detectors.evaluation.matches import match_records
from orchestrator.statistics.contrasts import build_interactions, difference
from orchestrator.statistics.inference import compare
from orchestrator.statistics.noise import Run
from orchestrator.statistics.resampling import draw_weights
from tests.detectors.evaluation.scoring_fixtures import make_split

pytestmark = pytest.mark.slow

STUDY_COUNT = 2000
# Standard deviations, in metric units, of the seed effect, the row x image effect and the
# run x image effect, followed by the number of image groups.
REGIMES = {
    "seed noise dominant": (1.0, 0.2, 0.2, 100),
    "test noise dominant": (0.2, 1.0, 0.2, 100),
    "luck dominant": (0.2, 0.2, 1.0, 100),
    "all equal": (1.0, 1.0, 1.0, 100),
    "six sequences": (0.2, 1.0, 0.2, 6),
}


def simulate_rows(rng, true_means, seed_count, regime, weights):
    """Return the runs of each row.

    The metric is a mean over groups whose difficulty all rows share.
    """
    seed_std, row_image_std, run_image_std, group_count = regime
    shape = (len(true_means), seed_count, group_count)
    group_effects = 3 * rng.normal(size=group_count) + row_image_std * rng.normal(
        size=(len(true_means), 1, group_count)
    )
    values = (group_effects + run_image_std * rng.normal(size=shape)) * group_count**0.5
    values += seed_std * rng.normal(size=(*shape[:2], 1)) + np.reshape(true_means, (-1, 1, 1))
    resampled = values @ weights.T / group_count
    return {
        str(r): [Run(f"{r}/{s}", values[r, s].mean(), resampled[r, s]) for s in range(seed_count)]
        for r in range(len(true_means))
    }


def estimate_coverage(true_means, contrast, true_value, seed_count, regime):
    """Return the fraction of simulated intervals for `contrast` that contain `true_value`."""
    rng, weights = np.random.default_rng(seed_count), draw_weights(regime[-1], 200).astype(float)
    covered_count = 0
    for _ in range(STUDY_COUNT):
        rows = simulate_rows(rng, true_means, seed_count, regime, weights)
        test_result = compare(rows, {"it": contrast}, regime[-1])["it"]
        covered_count += test_result.low <= true_value <= test_result.high
    return covered_count / STUDY_COUNT


@pytest.mark.parametrize("seed_count", [3, 5])
@pytest.mark.parametrize("regime", REGIMES)
def test_difference_interval_has_nominal_coverage(regime, seed_count):
    coverage = estimate_coverage([0, 30], difference("1", "0"), 30, seed_count, REGIMES[regime])
    print(f"difference, {regime}, {seed_count} seeds: {coverage:.1%}")
    assert 0.92 <= coverage <= 0.99


@pytest.mark.parametrize("seed_count", [3, 5])
@pytest.mark.parametrize("regime", list(REGIMES)[:2])
def test_interaction_interval_has_nominal_coverage(regime, seed_count):
    cells = {str(i): {"a": str(i % 2), "b": str(i // 2)} for i in range(4)}
    [contrast] = build_interactions(cells, {"a": "0", "b": "0"}).values()
    coverage = estimate_coverage([0, 1, 2, 43], contrast, 40, seed_count, REGIMES[regime])
    print(f"interaction, {regime}, {seed_count} seeds: {coverage:.1%}")
    assert 0.92 <= coverage <= 0.99


@pytest.mark.parametrize(("regime", "seed_std"), [("seed noise", 0.6), ("test noise", 0.05)])
def test_map_difference_interval_has_nominal_coverage(regime, seed_std):
    """Each image has one true and one false positive.

    Both rows have one distribution, so the true difference is 0.
    """
    image_count, study_count = 150, 1000
    rng, weights = np.random.default_rng(5), draw_weights(image_count, 200)
    ground_truth = make_split([[((0, 0, 9, 9), i % 3)] for i in range(image_count)], "abc")
    image_indices, is_true_positive = (
        np.arange(2 * image_count) // 2,
        np.arange(2 * image_count) % 2,
    )
    boxes = np.array([[20, 20, 29, 29], [0, 0, 9, 9]], float)[is_true_positive]

    def simulate_run(name, row_scores):
        scores = (
            row_scores
            + is_true_positive * rng.normal(1.5, seed_std)
            + rng.normal(0, 0.2, len(is_true_positive))
        )
        records = match_records(
            ground_truth, Detections(image_indices, boxes, scores, image_indices % 3), "voc07"
        )
        return Run(name, records.compute_class_ap().mean(), records.resample(weights))

    covered_counts = {3: 0, 5: 0}  # by the number of seeds
    for _ in range(study_count):
        row_effects = rng.normal(size=len(is_true_positive)) + rng.normal(
            0, 0.7, (2, len(is_true_positive))
        )
        runs = {
            str(r): [simulate_run(f"{r}/{s}", row_effects[r]) for s in range(5)] for r in (0, 1)
        }
        for seed_count in covered_counts:
            rows = {row: row_runs[:seed_count] for row, row_runs in runs.items()}
            test_result = compare(rows, {"it": difference("1", "0")}, image_count)["it"]
            covered_counts[seed_count] += test_result.low <= 0 <= test_result.high
    for seed_count, count in covered_counts.items():
        print(f"mAP, {regime} dominant, {seed_count} seeds: {count / study_count:.1%}")
        assert 0.92 <= count / study_count <= 0.99
