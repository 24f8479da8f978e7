"""The published counts of real datasets, and their boxes against independent readers."""

import numpy as np
import pytest
from pycocotools.coco import COCO

from detectors.config.data import DataConfig
from detectors.data.dataset import read_ground_truth
from detectors.data.report import check_dataset
from tests.detectors.data.dataset_writers import get_annotations, open_dataset_at

VOC_IMAGES = "voc2012_100/VOCdevkit/VOC2012/JPEGImages"
BCCD_COUNTS = {"train": (205, 2805), "val": (87, 1138), "trainval": (292, 3943), "test": (72, 945)}


@pytest.mark.parametrize(
    ("path", "class_count", "splits"),
    [
        ("bccd", 3, BCCD_COUNTS),
        ("bccd/BCCD", 3, BCCD_COUNTS),
        ("voc2012_100", 20, {"default": (100, 273)}),
        ("voc2012_100/VOCdevkit/VOC2012", 20, {"default": (100, 273)}),
        ("voc2012_100/review/gts/coco_format_v1", 20, {"default": (100, 273)}),
        ("voc2012_100/review/gts/yolo_format", 20, {"train": (100, 273)}),
        ("tiny_coco", 80, {"train2017": (50, 470), "val2017": (50, 382)}),
        ("coco8_yolo", 80, {"train": (4, 13), "val": (4, 42)}),
        ("uavdt", 1, {"all": (2925, 19668)}),
        ("oracles/coco_retail/datasets", 2, {"val": (75, 166)}),
        ("oracles/coco_medical_waste/data", 4, {"test": (25, 140)}),
    ],
)
def test_real_dataset_has_published_counts(real_data, path, class_count, splits):
    summary = check_dataset(DataConfig(path=str(real_data / path))).build_summary()
    assert len(summary["classes"]) == class_count
    assert {n: (s["images"], s["annotations"]) for n, s in summary["splits"].items()} == splits
    assert not any(problem["fatal"] for problem in summary["problems"])


def test_known_anomalies_of_real_datasets_are_detected(real_data):
    bccd = check_dataset(DataConfig(path=str(real_data / "bccd")))
    files = sorted(problem["file"][-9:] for problem in bccd.build_summary()["problems"])
    assert files == ["00338.jpg", "00343.jpg"]
    assert np.bincount(read_ground_truth(real_data / "bccd", "all").labels).tolist() == [
        361,
        4155,
        372,
    ]
    assert read_ground_truth(real_data / "voc2012_100").difficult.sum() == 38
    assert len(read_ground_truth(real_data / "uavdt").ignore_boxes) == 1360


def test_voc_coco_and_yolo_exports_give_same_boxes(real_data):
    def read_objects(path, shift=0, **settings):
        dataset = open_dataset_at(real_data / "voc2012_100" / path, **settings)
        annotations = get_annotations(dataset.train) | get_annotations(dataset.eval)
        rows = [
            (image, name, *np.add(box, [shift, shift, 0, 0]).round(2))
            for image, items in annotations.items()
            for name, box in items
        ]
        return sorted(rows)

    voc = read_objects("VOCdevkit", shift=1)
    assert len(voc) == 273
    for format_directory in ("coco_format_v1", "yolo_format"):
        assert (
            read_objects(f"review/gts/{format_directory}", images=str(real_data / VOC_IMAGES))
            == voc
        )


def test_coco_reader_matches_pycocotools(real_data):
    file = real_data / "tiny_coco/annotations/instances_val2017.json"
    expected, actual = COCO(file), read_ground_truth(file)
    for image, image_id in enumerate(actual.image_ids):
        box_indices = range(actual.offsets[image], actual.offsets[image + 1])
        for box_index, record in zip(box_indices, expected.imgToAnns[int(image_id)], strict=True):
            x, y, width, height = record["bbox"]
            assert actual.boxes[box_index].tolist() == [x, y, x + width, y + height]
            assert actual.class_ids[actual.labels[box_index]] == record["category_id"]
            assert (actual.areas[box_index], actual.crowd[box_index]) == (
                record["area"],
                record["iscrowd"],
            )
