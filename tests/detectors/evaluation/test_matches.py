import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load, save

from detectors.base.errors import InputError
from detectors.evaluation import precision
from detectors.evaluation.matches import MatchRecords, match_records
from detectors.evaluation.protocols import METRICS, RESAMPLED_METRICS
from detectors.evaluation.scoring import score
from tests.detectors.evaluation import reference_scoring
from tests.detectors.evaluation.scoring_fixtures import (
    make_detections,
    make_random_cases,
    make_scoring_inputs,
    make_split,
)
from tests.result_files import GROUND_TRUTH, make_seeded_detections


@pytest.mark.parametrize("protocol", METRICS)
@given(seed=st.integers(0, 10**6))
@settings(max_examples=15)
def test_resample_equals_score_of_duplicated_images(protocol, seed):
    images, groups = make_random_cases(seed), np.array([0, 0, 1, 2, 3, 3], np.int32)
    records = match_records(*make_scoring_inputs(images, groups=groups), protocol)
    records = MatchRecords.from_arrays(load(save(records.to_arrays())))
    weights = np.random.default_rng(seed).multinomial(5, [0.25] * records.group_count, 3)
    resampled = {name: records.resample(weights, name) for name in RESAMPLED_METRICS[protocol]}
    for draw, counts in enumerate(weights):
        copies = [images[i] for i in np.repeat(np.arange(6), counts[groups])]
        expected = score(*make_scoring_inputs(copies), protocol).metrics
        for name, values in resampled.items():
            expected_value = np.nan if expected[name] is None else expected[name]
            assert values[draw] == pytest.approx(expected_value, abs=1e-12, nan_ok=True)


def test_resampled_copies_of_tied_detections_interleave():
    box, distant_box = (0, 0, 9, 9), (50, 50, 60, 60)
    tied_detections = make_detections([(0, box, 1, 0), (0, distant_box, 1, 0)])
    records = match_records(make_split([[(box, 0)]]), tied_detections, "voc12")
    assert records.resample(np.array([[2]])) == pytest.approx([(1 + 2 / 3) / 2])


def test_chunked_resampling_gives_same_result(monkeypatch):
    records = match_records(*make_scoring_inputs(make_random_cases(5)), "voc07")
    weights = np.random.default_rng(0).integers(0, 3, (9, 6))
    expected = records.resample(weights)
    monkeypatch.setattr(precision, "_MAX_CHUNK_ELEMENTS", 10)
    assert records.resample(weights) == pytest.approx(expected)


def test_precision_curves_match_pycocotools():
    images = make_random_cases(2, 20)
    curves = match_records(*make_scoring_inputs(images), "coco").curves("AP75")
    np.testing.assert_allclose(
        curves[1], reference_scoring.compute_coco_precision(images, 1, [0.75])[0, :, 0]
    )
    assert np.isnan(curves[3]).all()


@pytest.mark.parametrize("preceding_count", [99, 100])
def test_coco_counts_100_detections_per_image_and_class(preceding_count):
    box = (0, 0, 9, 9)
    ground_truth = make_split([[(box, 0)], []], classes="ab")
    rows = [(0, (50, 50, 60, 60), 0.9, 0)] * preceding_count + [(0, box, 1, 1), (1, box, 1, 0)]
    detections = make_detections([*rows, (0, box, 0.1, 0)])
    expected = pytest.approx(1 / 101 if preceding_count == 99 else 0)
    assert match_records(ground_truth, detections, "coco").compute_class_ap()[0, 0] == expected
    assert score(ground_truth, detections, "coco").metrics["AP"] == expected


@pytest.mark.parametrize("protocol", METRICS)
def test_empty_match_records_round_trip_through_serialization(protocol):
    records = match_records(make_split([[((0, 0, 9, 9), 0)]]), make_detections([]), protocol)
    records = MatchRecords.from_arrays(load(save(records.to_arrays())))
    assert records.resample(np.array([[1]])).tolist() == [0]
    assert not records.curves().any()
    with pytest.raises(InputError, match="AR1"):
        records.resample(np.array([[1]]), "AR1")


@pytest.mark.parametrize("weight", [1, 3000, 40000])
def test_batched_resamples_match_single_ones_without_overflow(weight):
    records = match_records(GROUND_TRUTH, make_seeded_detections(0), "coco")
    weights = np.random.default_rng(0).poisson(1, (300, len(GROUND_TRUTH)))
    expected = [records.resample(weights[[n]])[0] for n in (0, 150, 299)]
    assert records.resample(weight * weights)[[0, 150, 299]] == pytest.approx(expected, abs=1e-12)
