"""Validation of labels that parse but are implausible."""

import json

import pytest

from detectors.base.errors import InputError
from detectors.data.dataset import read_ground_truth
from tests.detectors.data import dataset_writers
from tests.detectors.data.dataset_writers import (
    TRAIN,
    VAL,
    get_annotations,
    make_coco_content,
    open_dataset_at,
    write_file,
)

DUPLICATED_VAL = {image: objects * 2 for image, objects in VAL.items()}


def make_coco_val(**fields):
    """Return the COCO validation content with `fields` set on every annotation."""
    content = make_coco_content(VAL)
    content["annotations"] = [item | fields for item in content["annotations"]]
    return content


def test_duplicate_boxes_are_dropped_for_yolo_and_kept_for_coco(tmp_path):
    yolo = open_dataset_at(dataset_writers.write_yolo(tmp_path / "yolo", val=DUPLICATED_VAL))
    coco = open_dataset_at(
        dataset_writers.write_coco(tmp_path / "coco", val=make_coco_content(DUPLICATED_VAL))
    )
    assert (get_annotations(yolo.eval), get_annotations(coco.eval)) == (VAL, DUPLICATED_VAL)
    assert all(
        dataset.warnings[0].startswith("3 boxes are exact repeats") for dataset in (yolo, coco)
    )


@pytest.mark.parametrize("area", [0, 1, 64 * 48 * 4])
def test_implausible_coco_area_is_replaced_by_box_area(tmp_path, area):
    dataset = open_dataset_at(dataset_writers.write_coco(tmp_path, val=make_coco_val(area=area)))
    assert dataset.eval.areas.tolist() == [32 * 36, 32 * 36, 8 * 10]
    assert "`area` values do not fit" in dataset.warnings[0]


def test_coco_mask_area_is_kept(tmp_path):
    dataset = open_dataset_at(dataset_writers.write_coco(tmp_path, val=make_coco_val(area=50)))
    assert (dataset.eval.areas.tolist(), dataset.warnings) == ([50] * 3, ())


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ([0.1, 0.2, 0.3, 0.4], "in fractions of the image"),
        ([40, 30, 60, 46], "all fit as x1, y1, x2, y2"),
        ([4, 4, 8, 8, 0.5], r"annotations\[0\].bbox.*no angle"),
    ],
)
def test_coco_reader_rejects_boxes_in_other_convention(tmp_path, box, message):
    with pytest.raises(InputError, match=message):
        open_dataset_at(dataset_writers.write_coco(tmp_path, val=make_coco_val(bbox=box)))


@pytest.mark.parametrize("similar_name", ["Cat", "c\xa0at", "cat_"])
def test_similar_class_names_give_warning(tmp_path, similar_name):
    train = TRAIN | {"c": [(similar_name, (1, 1, 9, 9))]}
    dataset = open_dataset_at(dataset_writers.write_voc(tmp_path, train=train, val=VAL))
    assert repr(similar_name) in dataset.warnings[0]


def test_blank_yolo_class_name_defaults_to_its_index(tmp_path):
    names = "train: images/train\nval: images/val\nnames:\n  0:\n  1: cat"
    write_file(dataset_writers.write_yolo(tmp_path) / "data.yaml", names)
    assert open_dataset_at(tmp_path).classes == ("0", "cat")


def test_conflicting_class_lists_fail_for_yolo_and_join_by_name_for_coco(tmp_path):
    (dataset_writers.write_yolo(yolo := tmp_path / "yolo") / "data.yaml").unlink()
    write_file(yolo / "labels/train/classes.txt", "dog\ncat\n")
    write_file(yolo / "labels/val/classes.txt", "cat\ndog\n")
    with pytest.raises(InputError, match="lists other classes than"):
        open_dataset_at(yolo)
    coco = open_dataset_at(
        dataset_writers.write_coco(tmp_path / "coco", val=make_coco_content(VAL, ["cat", "dog"]))
    )
    assert get_annotations(coco.eval) == VAL
    assert "joined by name" in coco.warnings[0]


@pytest.mark.parametrize(
    ("degrees", "box"), [(90, (28, 12, 36, 36)), (30, (19.608, 14.536, 44.392, 33.464))]
)
def test_cvat_rotated_box_is_read_as_enclosing_box(tmp_path, degrees, box):
    annotations = {"a": [("cat", (20, 20, 44, 28))]}
    content = make_coco_content(annotations)
    content["annotations"][0]["attributes"] = {"rotation": degrees}
    rotation_xml = (
        f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute>"
    )
    xml = dataset_writers.render_voc_xml(annotations["a"]).replace(
        "</object>", f"{rotation_xml}</attributes></object>"
    )
    write_file(tmp_path / "voc/a.xml", xml)
    for path in (write_file(tmp_path / "coco.json", json.dumps(content)), tmp_path / "voc"):
        assert read_ground_truth(path).boxes[0] == pytest.approx(box, abs=1e-3)


@pytest.mark.parametrize("extra_columns", ["7", "0.87", "0.2 0.4 2 0.3 0.6 2", "0.2 0.4 2"])
def test_yolo_keypoints_and_extra_columns_are_not_read_as_polygons(tmp_path, extra_columns):
    dataset_writers.write_images(tmp_path / "images", "a")
    write_file(tmp_path / "labels/a.txt", f"0 0.25 0.5 0.25 0.5 {extra_columns}\n")
    assert read_ground_truth(tmp_path).boxes.tolist() == [[8, 12, 24, 36]]


def test_readers_accept_polygon_without_box_and_object_with_two_boxes(tmp_path):
    content = make_coco_val(bbox=None, segmentation=[[4, 4, 20, 6, 8, 30], [30, 9, 31, 9, 31, 12]])
    coco = write_file(tmp_path / "coco.json", json.dumps(content))
    assert read_ground_truth(coco).boxes[0].tolist() == [4, 4, 31, 30]
    merged_xml = dataset_writers.render_voc_xml(VAL["e"]).replace(
        "</object>\n<object><name>dog</name>", ""
    )
    assert len(read_ground_truth(write_file(tmp_path / "voc/e.xml", merged_xml).parent).boxes) == 2
