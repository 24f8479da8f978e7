"""The `score` command."""

import json

import numpy as np
import pytest

from detectors.data.dataset import read_ground_truth
from detectors.evaluation.detections import Detections
from detectors.evaluation.submission import write_submission

ANNOTATION = {"image_id": 0, "category_id": 0, "bbox": [10, 10, 50, 50]}


@pytest.fixture
def input_files(tmp_path):
    """The paths of a COCO ground-truth file and a result file, each with one box."""
    ground_truth = {
        "images": [{"id": 0, "file_name": "a.jpg", "width": 99, "height": 99}],
        "categories": [{"id": 0, "name": "[bold]1e3"}, {"id": 5, "name": "absent"}],
        "annotations": [ANNOTATION | {"id": 0, "area": 2500, "iscrowd": 0}],
    }
    (tmp_path / "truth.json").write_text(json.dumps(ground_truth))
    (tmp_path / "found.json").write_text(json.dumps([ANNOTATION | {"score": 0.5}]))
    return tmp_path / "truth.json", tmp_path / "found.json"


def run_score(cli, *arguments):
    """Run `score --json`, assert that it succeeds, and return the parsed output."""
    result = cli("score", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_score_prints_metrics_as_json(cli, input_files):
    result = run_score(cli, *input_files, "--errors")
    assert result["protocol"] == "coco"
    assert result["per_class"] == {"[bold]1e3": pytest.approx(1), "absent": None}
    assert [result["metrics"][name] for name in ("AP_small", "Loc")] == [None, 0.5]


def test_score_prints_class_names_verbatim_in_table(cli, input_files):
    lines = [
        line.split()
        for line in cli("score", *input_files, "--protocol", "voc12").stdout.split("\n")
    ]
    assert ["[bold]1e3", "100.00"] in lines
    assert ["mAP", "100.00"] in lines


def test_score_exits_with_2_on_invalid_input(cli, input_files):
    result = cli("score", *input_files, "--protocol", "voc7")
    assert (result.returncode, result.stdout) == (2, "")
    assert "did you mean 'voc07'" in result.stderr
    assert "`score` - at `$.annotations[0]`" in cli("score", input_files[0], input_files[0]).stderr


def test_score_matches_coco_dictionary_to_ground_truth_by_name(cli, real_data):
    sample = real_data / "voc2012_100"
    result_file = sample / "review/dets/coco_format/coco_dets.json"
    exported = sample / "review/gts/coco_format_v1/instances_default.json"
    # The reference values use boxes one pixel wider on both sides, hence the tolerance.
    for ground_truth, expected in ((sample / "VOCdevkit", 0.6139), (exported, 0.6109)):
        result = run_score(cli, ground_truth, result_file, "--protocol", "voc12")
        assert result["metrics"]["mAP"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("dataset_path", "split", "protocol"),
    [
        ("bccd", "test", "voc07"),
        ("tiny_coco", "val2017", "coco"),
        ("coco8_yolo", "val", "coco"),
        ("uavdt/UAV-benchmark-MOTD_v1.0/GT", "all", "uavdt"),
    ],
)
def test_ground_truth_as_submission_gets_maximum_score(
    cli, real_data, tmp_path, dataset_path, split, protocol
):
    ground_truth = read_ground_truth(real_data / dataset_path, split)
    detections = Detections(
        ground_truth.owners(),
        ground_truth.boxes,
        np.ones(len(ground_truth.boxes)),
        ground_truth.labels,
    )
    submission = write_submission(ground_truth, detections, protocol, tmp_path, "truth")
    result = run_score(cli, real_data / dataset_path, submission, "--split", split)
    assert result["protocol"] == protocol
    # An object inside an ignore region still counts, though its detection is dropped.
    expected = 1 - count_boxes_in_ignore_regions(ground_truth) / len(ground_truth.boxes)
    assert next(iter(result["metrics"].values())) == pytest.approx(expected)


def count_boxes_in_ignore_regions(ground_truth):
    """Return the number of ground-truth boxes that lie inside an ignore region."""
    regions = np.split(ground_truth.ignore_boxes, ground_truth.ignore_offsets[1:-1])
    return sum(
        any(a < x1 and b < y1 and x2 < c and y2 < d for a, b, c, d in regions[image])
        for image, (x1, y1, x2, y2) in zip(ground_truth.owners(), ground_truth.boxes, strict=True)
    )


def test_score_warns_about_unsorted_visdrone_detections(cli, input_files):
    assert run_score(cli, *input_files, "--protocol", "visdrone")["warnings"] == []
    input_files[1].write_text(json.dumps([ANNOTATION | {"score": score} for score in (0.2, 0.5)]))
    assert (
        "sort it by score" in run_score(cli, *input_files, "--protocol", "visdrone")["warnings"][0]
    )
