"""Compare scores on real files with the values that third-party evaluators gave."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from detectors.data.dataset import read_ground_truth
from detectors.evaluation.error_analysis import analyze_errors
from detectors.evaluation.matches import match_records
from detectors.evaluation.protocol_parameters import PROTOCOL_PARAMETERS
from detectors.evaluation.protocols import RESAMPLED_METRICS
from detectors.evaluation.results.reader import read_detections
from detectors.evaluation.scoring import score
from tests.detectors.evaluation.scoring_fixtures import make_detections, make_split

RESULTS_FILE = "output/coco_instances_results.json"
# The two Roboflow exports number annotations from 0. These values are with that corrected.
COCO_ORACLES = {
    "coco_fakebbox100": (
        "instances_val2014_100.json",
        "instances_val2014_fakebbox100_results.json",
        ".504581 .696973 .572982 .585626 .519400 .501398 "
        ".386813 .593680 .595353 .639811 .566421 .564291",
    ),
    "coco_retail": (
        "datasets/val/val.json",
        RESULTS_FILE,
        ".908922 .983603 .983603 - - .908922 .443879 .947889 .947889 - - .947889",
    ),
    "coco_medical_waste": (
        "data/test/_annotations.coco.json",
        RESULTS_FILE,
        ".217227 .454406 .177899 .262576 .235231 .222304 "
        ".205853 .387739 .443077 .402778 .486275 .470455",
    ),
}
SSD_COCO_METRICS = (
    ".496809 .781355 .540810 .003979 .195296 .588362 "
    ".485559 .599567 .607304 .031670 .381204 .684837"
)
# 11-point and all-point AP by the devkit's rule, then as published, without the + 1
SSD_CLASS_APS = {
    "aeroplane": (0.683786, 0.697938, 0.6742489426027927),
    "bicycle": (0.791367, 0.818827, 0.7913672875238116),
    "bus": (0.774230, 0.796556, 0.7742298893362103),
    "cat": (0.836068, 0.868764, 0.8360675520354323),
    "cow": (0.625011, 0.634147, 0.6244090341627014),
    "horse": (0.822183, 0.852339, 0.8202146617282785),
    "motorbike": (0.793578, 0.828750, 0.793578272243471),
}


def parse_expected_metrics(text):
    """Return the values in `text` as an approximate list, in which `-` is None."""
    return pytest.approx([None if x == "-" else float(x) for x in text.split()], abs=6e-7)


def read_text_rows(directory):
    """Return the split lines of each text file in `directory`."""
    files = sorted(directory.glob("*.txt"))
    return [[line.split() for line in file.read_text().splitlines() if line] for file in files]


def read_text_inputs(objects, detections, to_box):
    """Read ground truth (`class box`) and detections (`class score box`), one file per image."""
    objects, detections = read_text_rows(objects), read_text_rows(detections)
    classes = sorted({row[0] for rows in objects + detections for row in rows})

    def parse_box(row):
        return to_box(*map(float, row[-4:]))

    ground_truth = make_split(
        [[(parse_box(r), classes.index(r[0])) for r in rows] for rows in objects], classes
    )
    return ground_truth, make_detections(
        [
            (i, parse_box(r), r[1], classes.index(r[0]))
            for i, rows in enumerate(detections)
            for r in rows
        ]
    )


@pytest.fixture(scope="module")
def ssd_inputs(real_data):
    """The ground truth and SSD's detections for seven classes of VOC2007 test."""
    directory = real_data / "oracles/voc2007_ssd"
    label_map, paths, images = (
        json.loads((directory / f"{name}.json").read_text())
        for name in ("label_map", "TEST_images", "TEST_objects")
    )
    labels = {label_map[name]: label for label, name in enumerate(SSD_CLASS_APS)}
    objects = [
        [
            (np.add(box, [0, 0, 1, 1]), labels[class_id], "difficult" if is_difficult else "")
            for box, class_id, is_difficult in zip(
                i["boxes"], i["labels"], i["difficulties"], strict=True
            )
            if class_id in labels
        ]
        for i in images
    ]
    stems = np.array([Path(path).stem for path in paths], "S")
    ground_truth = make_split(objects, tuple(SSD_CLASS_APS), files=stems, image_ids=stems)
    detections, warnings = read_detections(directory / "eval_results", ground_truth)
    assert not warnings
    return ground_truth, detections


def remove_inclusive_pixel(ground_truth, detections):
    """Return both inputs without the pixel that VOC's inclusive corners add to each size."""
    boxes = ground_truth.boxes - [0, 0, 1, 1]
    ground_truth = replace(
        ground_truth, boxes=boxes, areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    )
    return ground_truth, replace(detections, boxes=detections.boxes - [0, 0, 1, 1])


@pytest.mark.parametrize("name", COCO_ORACLES)
def test_coco_metrics_match_reference_values(real_data, name):
    annotations, results, expected = COCO_ORACLES[name]
    ground_truth = read_ground_truth(real_data / "oracles" / name / annotations)
    detections, _ = read_detections(real_data / "oracles" / name / results, ground_truth)
    for backend in ("pycocotools", "hotcoco"):
        metrics = score(ground_truth, detections, "coco", coco_backend=backend).metrics
        assert list(metrics.values()) == parse_expected_metrics(expected)

    records, unit_weights = (
        match_records(ground_truth, detections, "coco"),
        np.ones((1, len(ground_truth)), int),
    )
    for metric in RESAMPLED_METRICS["coco"]:
        expected_value = np.nan if metrics[metric] is None else metrics[metric]
        assert records.resample(unit_weights, metric)[0] == pytest.approx(
            expected_value, abs=1e-12, nan_ok=True
        )
    present_fraction = len(np.unique(ground_truth.labels[~ground_truth.crowd])) / len(
        ground_truth.classes
    )
    assert analyze_errors(ground_truth, detections).metrics["C75"] == pytest.approx(
        metrics["AP75"] * present_fraction
    )


@pytest.mark.parametrize(("protocol", "column"), [("voc07", 0), ("voc12", 1)])
def test_ssd_class_aps_match_voc_devkit(ssd_inputs, protocol, column):
    expected = {name: row[column] for name, row in SSD_CLASS_APS.items()}
    assert score(*ssd_inputs, protocol).per_class == pytest.approx(expected, abs=6e-7)


def test_ssd_class_aps_match_published_values(ssd_inputs):
    expected = {name: row[2] for name, row in SSD_CLASS_APS.items()}
    assert score(*remove_inclusive_pixel(*ssd_inputs), "voc07").per_class == pytest.approx(expected)


def test_ssd_coco_metrics_match_reference_values(ssd_inputs):
    metrics = score(*remove_inclusive_pixel(*ssd_inputs), "coco").metrics
    assert list(metrics.values()) == parse_expected_metrics(SSD_COCO_METRICS)


def test_voc12_scores_match_cartucho_evaluator(real_data):
    directory = real_data / "oracles/voc_cartucho/input"
    inputs = read_text_inputs(
        directory / "ground-truth",
        directory / "detection-results",
        lambda a, b, c, d: (a - 1, b - 1, c, d),
    )
    scores = score(*inputs, "voc12")
    names = ("backpack", "bed", "book", "chair", "doll", "sofa", "tvmonitor")
    expected = [0.2273, 0.8594, 0.1752, 0.5384, 0, 0.9048, 0.6325]
    assert [scores.per_class[name] for name in names] == pytest.approx(expected, abs=5e-5)
    assert scores.metrics["mAP"] == pytest.approx(0.3105, abs=5e-5)
    assert list(scores.per_class.values()).count(None) == 8


@pytest.mark.parametrize(
    ("iou", "eleven_point", "all_point"),
    [
        (0.1, 0.3333333333, 0.3371980676),
        (0.3, 0.2683982683, 0.2456866804),
        (0.5, 0.0303030303, 0.0222222222),
        (0.75, 0, 0),
    ],
)
def test_voc_scores_match_padilla_evaluator(real_data, monkeypatch, iou, eleven_point, all_point):
    directory = real_data / "oracles/voc_padilla_case1"
    inputs = read_text_inputs(
        directory / "gts", directory / "dets", lambda x, y, w, h: (x - 1, y - 1, x + w, y + h)
    )
    for protocol, expected in (("voc07", eleven_point), ("voc12", all_point)):
        monkeypatch.setitem(
            PROTOCOL_PARAMETERS,
            protocol,
            replace(PROTOCOL_PARAMETERS[protocol], iou_thresholds=(iou,)),
        )
        assert score(*inputs, protocol).metrics["mAP"] == pytest.approx(expected, abs=1e-9)


def test_voc2012_sample_map_matches_reference_values(real_data, tmp_path):
    review = real_data / "voc2012_100/review"
    classes = (review / "voc.names").read_text().split()
    for file in sorted((review / "dets/abs_xyx2y2").glob("*.txt")):
        for label, score_and_box in (line.split(None, 1) for line in file.read_text().splitlines()):
            with (tmp_path / f"comp4_det_val_{classes[int(label)]}.txt").open("a") as results:
                print(file.stem, score_and_box, file=results)
    ground_truth = read_ground_truth(real_data / "voc2012_100/VOCdevkit")
    detections, _ = read_detections(tmp_path, ground_truth)
    assert score(ground_truth, detections, "voc12").metrics["mAP"] == pytest.approx(
        0.6139, abs=5e-5
    )
    without_difficult = replace(ground_truth, difficult=np.zeros_like(ground_truth.difficult))
    assert score(without_difficult, detections, "voc12").metrics["mAP"] == pytest.approx(
        0.6109, abs=5e-5
    )
