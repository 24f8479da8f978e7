"""The `data check` command."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from detectors.models.anchor_coverage import AnchorCoverage
from tests.detectors.data.dataset_writers import (
    TRAIN,
    VAL,
    open_dataset_at,
    render_voc_xml,
    write_coco,
    write_file,
    write_voc,
    write_yolo,
)


@pytest.mark.parametrize("write_dataset", [write_voc, write_coco, write_yolo])
def test_data_check_reports_split_statistics(cli, tmp_path, write_dataset):
    result = cli("data", "check", write_dataset(tmp_path), "--json")
    report = json.loads(result.stdout)
    train, val = report["splits"].values()
    assert (result.returncode, sorted(report["classes"]), report["problems"]) == (
        0,
        ["cat", "dog"],
        [],
    )
    assert (train["images"], train["boxes"], train["empty_images"], val["images"]) == (3, 3, 1, 2)
    assert train["per_class"] == {"cat": 2, "dog": 1}
    assert (train["box_size"]["p50"], train["aspect_ratio"]["p50"]) == (28.28, 1.33)


def test_data_check_lists_every_problem_with_its_file(cli, tmp_path):
    write_voc(tmp_path, train={**TRAIN, "[red]f": [("[b]ant", (4, 4, 5, 5))]}, val=VAL)
    write_file(tmp_path / "Annotations/b.xml", render_voc_xml([("cat", (20, 5, 10, 9))]))
    (tmp_path / "JPEGImages/c.jpg").unlink()
    shutil.copy(tmp_path / "JPEGImages/a.jpg", tmp_path / "JPEGImages/d.jpg")
    result = cli("data", "check", tmp_path, "--json")
    problems = json.loads(result.stdout)["problems"]
    assert result.returncode == 2
    assert [(p["kind"], p["file"].rpartition("/")[2], p["fatal"]) for p in problems] == [
        ("annotation", "b.xml", True),
        ("missing_image", "c.jpg", True),
        ("zero_size", "[red]f.jpg", False),
        ("overlap", "d.jpg", False),
    ]
    text = cli("data", "check", tmp_path).stdout
    assert all(f"{problem['file']}: {problem['message']}" in text for problem in problems)


def test_data_check_reports_other_splits_when_one_is_unreadable(cli, tmp_path):
    write_file(write_coco(tmp_path) / "annotations/instances_val2017.json", "{")
    report = json.loads(cli("data", "check", tmp_path, "--json").stdout)
    assert list(report["splits"]) == ["train2017"]
    assert "not valid JSON" in report["problems"][0]["message"]


def test_data_check_accepts_annotations_without_images(cli, tmp_path):
    shutil.rmtree(write_yolo(tmp_path) / "images")
    result = cli("data", "check", tmp_path, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["splits"]["val"]["boxes"]) == (0, 3)
    assert report["splits"]["val"]["box_size"] is None
    assert [problem["kind"] for problem in report["problems"]] == ["no_images"] * 2


def test_anchor_coverage_returns_fraction_of_matched_objects(tmp_path):
    # The top left quarter of the image: IoU 1 with the first object, 1/2 and 1/4 with the others.
    objects = [("dog", (0, 0, 32, 24)), ("dog", (0, 0, 64, 24)), ("dog", (0, 0, 64, 48))]
    split = open_dataset_at(write_voc(tmp_path, train={"a": objects}, val=VAL)).train
    anchors = torch.tensor([[0.25, 0.25, 0.5, 0.5]])
    assert AnchorCoverage(anchors, None, None).compute_covered_fraction(
        split, 0.5
    ) == pytest.approx(2 / 3)
    # With an assigner and two cells, the first object is half a cell.
    assert AnchorCoverage(anchors, 2, None).compute_covered_fraction(split, 0.9) == pytest.approx(
        2 / 3
    )


def test_data_check_writes_contact_sheet_but_never_over_dataset_image(cli, tmp_path):
    root, contact_sheet_file = write_voc(tmp_path / "set"), tmp_path / "sheet.png"
    result = cli("data", "check", root, "--recipe", "tiny", "--sheet", contact_sheet_file, "--json")
    assert 0 < json.loads(result.stdout)["splits"]["train"]["anchor_match"] <= 1
    pixels = np.asarray(Image.open(contact_sheet_file))
    assert pixels.shape == (3 * 324, 4 * 324, 3) and pixels.std() > 10
    dataset_image = root / "JPEGImages/a.jpg"
    original_content = dataset_image.read_bytes()
    assert cli("data", "check", root, "--recipe", "tiny", "--sheet", dataset_image).returncode == 2
    assert dataset_image.read_bytes() == original_content
