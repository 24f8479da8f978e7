import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detectors.base.errors import InputError
from detectors.evaluation import ranking
from detectors.evaluation.error_analysis import analyze_errors
from detectors.evaluation.protocols import ERROR_KINDS, ERROR_METRICS, METRICS, SIZES
from detectors.evaluation.scoring import score
from tests.detectors.evaluation import reference_scoring
from tests.detectors.evaluation.scoring_fixtures import (
    make_detections,
    make_random_cases,
    make_scoring_inputs,
    make_split,
)

BOX, DISTANT_BOX = (0, 0, 100, 100), (300, 300, 400, 400)
SEEDS = st.integers(0, 10**6)


@pytest.mark.parametrize("protocol", ["voc07", "voc12", "uavdt"])
@given(seed=SEEDS)
def test_class_ap_matches_reference_implementation(protocol, seed):
    images = make_random_cases(seed)
    expected = [reference_scoring.compute_class_ap(images, label, protocol) for label in range(4)]
    assert list(score(*make_scoring_inputs(images), protocol).per_class.values()) == pytest.approx(
        expected
    )


@given(seed=SEEDS)
@settings(max_examples=25)
def test_hotcoco_matches_pycocotools(seed):
    images = make_random_cases(seed)
    actual, expected = (
        score(*make_scoring_inputs(images), "coco", coco_backend=name)
        for name in ("hotcoco", "pycocotools")
    )
    assert actual.metrics == pytest.approx(expected.metrics, abs=1e-12)
    assert actual.per_class == pytest.approx(expected.per_class, abs=1e-12)
    cat_precision = reference_scoring.compute_coco_precision(images, 0, np.linspace(0.5, 0.95, 10))[
        ..., 0
    ].mean()
    assert actual.per_class["cat"] == pytest.approx(None if cat_precision < 0 else cat_precision)


@given(seed=SEEDS)
@settings(max_examples=15)
def test_error_analysis_matches_adapted_pycocotools(seed):
    images = make_random_cases(seed)
    expected = []
    for label in range(4):
        similar_labels = (0, 1) if label < 2 else (2, 3)
        stages = [([0.75, 0.5, 0.1], ()), ([0.1], similar_labels), ([0.1], range(4))]
        precision = np.concatenate(
            [reference_scoring.compute_coco_precision(images, label, *s) for s in stages]
        ).clip(0)
        expected.append([*precision, precision[-1] > 0, np.ones_like(precision[-1])])
    expected = np.mean(expected, axis=0)
    analysis = analyze_errors(*make_scoring_inputs(images))
    assert tuple(analysis.metrics) == ERROR_METRICS
    assert analysis.metrics["Sim"] == pytest.approx(expected[3, :, 0].mean())
    for size, curves in analysis.curves.items():
        precision = [curves[kind] for kind in ERROR_KINDS]
        np.testing.assert_allclose(precision, expected[..., SIZES.index(size)], atol=1e-12)


def test_error_analysis_leaves_absent_size_undefined():
    analysis = analyze_errors(
        make_split([[(BOX, 0)]]), make_detections([(0, (0, 0, 100, 60), 1, 0)])
    )
    assert [analysis.metrics[name] for name in ("C75", "C50", "C50_small")] == [0, 1, None]
    assert list(analysis.curves) == ["all", "large"]


def test_chunked_matching_gives_same_scores(monkeypatch):
    inputs = make_scoring_inputs(make_random_cases(3, 20))
    expected = score(*inputs, "uavdt")
    monkeypatch.setattr(ranking, "_PAIRS_PER_CHUNK", 3)
    assert score(*inputs, "uavdt") == expected


def test_voc_matches_best_object_and_uavdt_matches_best_unmatched_object():
    ground_truth = make_split([[(BOX, 0), ((0, 0, 100, 90), 0)]])
    duplicates = make_detections([(0, BOX, 0.9, 0), (0, BOX, 0.8, 0)])
    assert score(ground_truth, duplicates, "voc12").metrics == {"mAP": 0.5}
    assert score(ground_truth, duplicates, "uavdt").metrics == {"AP": 1}


@pytest.mark.parametrize("protocol", [name for name in METRICS if name != "visdrone"])
@pytest.mark.parametrize(("left", "expected"), [(299, 1), (300, 0.5)])
def test_only_detections_strictly_inside_ignore_region_are_dropped(protocol, left, expected):
    ground_truth = make_split([[(BOX, 0)]], regions=[[(left, 299, 401, 401)]])
    detections = make_detections([(0, DISTANT_BOX, 0.9, 0), (0, BOX, 0.8, 0)])
    assert score(ground_truth, detections, protocol).per_class["thing"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("detected_count", "point_count"), [(3, 3), (4, 5), (6, 6), (7, 7), (8, 9)]
)
def test_voc07_recall_thresholds_match_python_ports_of_devkit(detected_count, point_count):
    detections = make_detections([(i, BOX, 1, 0) for i in range(detected_count)])
    scores = score(make_split([[(BOX, 0)]] * 10), detections, "voc07")
    assert scores.metrics["mAP"] == pytest.approx(point_count / 11)


def test_score_ties_use_file_order_for_voc_and_image_id_for_coco():
    ground_truth = make_split([[(BOX, 0)], []], image_ids=np.array([b"9", b"10"]))
    detections = make_detections([(1, BOX, 1, 0), (0, BOX, 1, 0)])
    assert score(ground_truth, detections, "voc12").metrics["mAP"] == 0.5
    assert score(ground_truth, detections, "coco").metrics["AP"] == pytest.approx(1)
    swapped = replace(ground_truth, image_ids=ground_truth.image_ids[::-1])
    assert score(swapped, detections, "coco").metrics["AP"] == pytest.approx(0.5)


@pytest.mark.parametrize("backend", ["hotcoco", "pycocotools"])
@pytest.mark.parametrize("protocol", METRICS)
def test_score_is_zero_without_detections_and_undefined_without_objects(protocol, backend, capfd):
    def score_rows(objects, rows):
        ground_truth = make_split([objects], classes="ab")
        return score(ground_truth, make_detections(rows), protocol, coco_backend=backend)

    empty_scores = score_rows([(BOX, 0), ((5, 5, 5, 5), 0)], [])
    assert tuple(empty_scores.metrics) == METRICS[protocol]
    assert empty_scores.per_class == {"a": 0, "b": None}
    assert empty_scores.metrics[METRICS[protocol][0]] == 0
    assert set(score_rows([], [(0, (5, 5, 5, 5), 7, 0)]).metrics.values()) == {None}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((0, BOX, np.nan, 0), "score is not a finite"),
        ((0, (0, 0, np.inf, 1), 1, 0), "coordinate is not a finite"),
        ((0, (5, 0, 4, 1), 1, 0), "swapped corners"),
        ((-1, BOX, 1, 0), "image -1"),
        ((0, BOX, 1, 1), "class 1"),
    ],
)
@pytest.mark.parametrize("protocol", ["voc07", "coco"])
def test_score_rejects_invalid_detections(protocol, row, message):
    with pytest.raises(InputError, match=f"detection 1: .*{message}"):
        score(make_split([[(BOX, 0)]]), make_detections([(0, BOX, 1, 0), row]), protocol)


def test_score_rejects_unlabelled_split():
    with pytest.raises(InputError, match="no labels"):
        score(make_split([[]], labelled=False), make_detections([]), "coco")


def test_evaluation_modules_do_not_import_torch():
    modules = ("scoring", "error_analysis", "submission", "results.reader")
    imports = ", ".join(f"detectors.evaluation.{name}" for name in modules)
    code = (
        f"import sys, {imports}, orchestrator.statistics.inference; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
