"""Each labelling tool's layout is detected from its path and gives the same annotations."""

import json
import shutil

import pytest

from detectors.base.errors import InputError
from detectors.data.dataset import read_ground_truth
from detectors.data.samples import load_training_sample
from tests.detectors.data.dataset_writers import (
    TRAIN,
    VAL,
    get_annotations,
    make_coco_content,
    open_dataset_at,
    write_coco,
    write_file,
    write_images,
    write_uavdt,
    write_voc,
    write_xml,
    write_yolo,
    write_yolo_labels,
)

ALL_ANNOTATIONS = {**TRAIN, **VAL}
EXPORTED_SPLITS = (("train", TRAIN), ("valid", VAL))


def write_voc_devkit(root):
    year_directory = write_voc(root / "VOCdevkit/VOC2007")
    write_file(year_directory / "ImageSets/Main/dog_train.txt", "a  1\nb -1\nc  0\n")


def write_voc_with_stale_paths(root):
    write_voc(root)
    write_file(root / "ImageSets/Main/train.txt", "/old/JPEGImages/a.jpg\nC:\\old\\b.jpg\nc.xml\n")


def write_cvat_voc(root):
    write_voc(root)
    write_file(root / "labelmap.txt", "background:0,0,0::\ndog:1,1,1::\n")
    (root / "Annotations/c.xml").unlink()


def write_roboflow_voc(root):
    for split, annotations in EXPORTED_SPLITS:
        write_xml(root / split, annotations)
        write_images(root / split, annotations)
    write_file(root / "README.roboflow.txt", "words")


def write_voc_grouped_by_file_type(root):
    for split, annotations in EXPORTED_SPLITS:
        write_xml(root / "annotations" / split, annotations)
        write_images(root / "images" / split, annotations)


def write_voc_grouped_by_split(root):
    for split, annotations in EXPORTED_SPLITS:
        write_xml(root / split / "annotations", annotations)
        write_images(root / split / "images", annotations, ".png")


def write_roboflow_coco(root):
    for split, annotations in EXPORTED_SPLITS:
        content = make_coco_content(annotations)
        content["categories"].insert(0, {"id": 0, "name": "dog", "supercategory": "none"})
        write_file(root / split / "_annotations.coco.json", json.dumps(content))
        write_images(root / split, annotations)


def write_cvat_coco(root):
    for split, annotations in (("Train", TRAIN), ("Validation", VAL)):
        write_file(
            root / f"annotations/instances_{split}.json", json.dumps(make_coco_content(annotations))
        )
        write_images(root / "images" / split, annotations)
    write_file(root / "annotations/instances_Test_results.json", "[]")
    write_file(root / "annotations/captions_Train.json", '{"images": [], "annotations": [{}]}')


def write_coco_with_stale_paths(root):
    for split, annotations in EXPORTED_SPLITS:
        content = make_coco_content(annotations)
        for image in content["images"]:
            image["file_name"] = "C:\\old\\" + image["file_name"]
        write_file(root / f"{split}.json", json.dumps(content))
        write_images(root / "images", annotations)


def write_yolo_with_stale_paths(root):
    write_yolo(root)
    text = "path: /old/pets\ntrain: /old/pets/images/train\nval: [images/val]\ntest:\n"
    write_file(root / "data.yaml", text + "names:\n  0: dog\n  1: cat\n")


def write_roboflow_yolo(root):
    for split, annotations in EXPORTED_SPLITS:
        write_images(root / split / "images", annotations)
        write_yolo_labels(root / split / "labels", annotations)
    text = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write_file(root / "data.yaml", text + "nc: 2\nnames: ['dog', 'cat']\n")


def write_roboflow_darknet(root):
    for split, annotations in EXPORTED_SPLITS:
        write_images(root / split, annotations)
        write_yolo_labels(root / split, annotations)
        write_file(root / split / "_darknet.labels", "dog\ncat")


def write_cvat_yolo(root):
    for split, annotations in EXPORTED_SPLITS:
        write_images(root / f"obj_{split}_data", annotations)
        write_yolo_labels(root / f"obj_{split}_data", annotations)
        write_file(
            root / f"{split}.txt", "".join(f"data/obj_{split}_data/{n}.jpg\n" for n in annotations)
        )
    write_file(root / "obj.names", "dog\ncat\n")
    text = "classes = 2\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n"
    write_file(root / "obj.data", text)


def write_cvat_ultralytics(root):
    write_yolo(root)
    (root / "labels/train/c.txt").unlink()
    for split, annotations in (("train", TRAIN), ("val", VAL)):
        write_file(
            root / f"{split}.txt", "".join(f"data/images/{split}/{n}.jpg\n" for n in annotations)
        )
    write_file(
        root / "data.yaml", "names:\n  0: dog\n  1: cat\npath: .\ntrain: train.txt\nval: val.txt"
    )


def write_yolo_with_class_list_only(root):
    write_yolo(root)
    (root / "data.yaml").unlink()
    write_file(root / "classes.txt", "dog\ncat\n")
    write_file(root / "notes.json", '{"categories": [{"id": 0, "name": "dog"}]}')


@pytest.mark.parametrize(
    "write_layout",
    [
        write_voc,
        write_voc_devkit,
        write_voc_with_stale_paths,
        write_cvat_voc,
        write_roboflow_voc,
        write_voc_grouped_by_file_type,
        write_voc_grouped_by_split,
        write_coco,
        write_roboflow_coco,
        write_cvat_coco,
        write_coco_with_stale_paths,
        write_yolo,
        write_yolo_with_stale_paths,
        write_roboflow_yolo,
        write_roboflow_darknet,
        write_cvat_yolo,
        write_cvat_ultralytics,
        write_yolo_with_class_list_only,
    ],
)
@pytest.mark.parametrize("input_path", ["pets", "."])
def test_layout_with_splits_is_detected_and_read(tmp_path, write_layout, input_path):
    write_layout(tmp_path / "pets")
    dataset = open_dataset_at(tmp_path / input_path)
    assert (get_annotations(dataset.train), get_annotations(dataset.eval)) == (TRAIN, VAL)
    assert sorted(dataset.classes) == ["cat", "dog"]
    assert dataset.protocol == ("voc07" if dataset.format == "voc" else "coco")
    assert get_annotations(read_ground_truth(tmp_path / input_path, "all")) == ALL_ANNOTATIONS
    assert get_annotations(read_ground_truth(tmp_path / input_path, "valid")) == VAL


@pytest.mark.parametrize(
    ("labels", "images", "input_path"),
    [
        (".", ".", "."),
        ("annotations", "images", "."),
        ("marks", "photos", "."),
        ("xml", "images", "xml"),
    ],
)
def test_xml_files_without_split_lists_form_split_all(tmp_path, labels, images, input_path):
    write_xml(tmp_path / labels, ALL_ANNOTATIONS)
    write_images(tmp_path / images, [*ALL_ANNOTATIONS, "not yet labelled"])
    write_file(tmp_path / labels / "._a.xml", b"\0\5\26\7")
    dataset = open_dataset_at(tmp_path / input_path)
    assert (dataset.train.name, dataset.eval.name) == ("all", "holdout")
    assert get_annotations(dataset.train) | get_annotations(dataset.eval) == ALL_ANNOTATIONS
    assert "1 images have no XML" in dataset.warnings[0]


@pytest.mark.parametrize(("labels", "images"), [(".", "."), ("labels", "images")])
def test_labelimg_yolo_layout_is_read(tmp_path, labels, images):
    write_yolo_labels(tmp_path / labels, ALL_ANNOTATIONS)
    write_images(tmp_path / images, ALL_ANNOTATIONS)
    write_file(tmp_path / labels / "classes.txt", "dog\ncat\n")
    assert get_annotations(read_ground_truth(tmp_path)) == ALL_ANNOTATIONS


def test_dataset_path_may_be_an_annotation_file(tmp_path):
    coco, yolo = write_coco(tmp_path / "coco"), write_yolo(tmp_path / "yolo")
    dataset = open_dataset_at(coco / "annotations/instances_train2017.json")
    assert get_annotations(dataset.train) | get_annotations(dataset.eval) == TRAIN
    assert get_annotations(open_dataset_at(yolo / "data.yaml").eval) == VAL


@pytest.mark.parametrize(
    ("write_layout", "directories"),
    [(write_voc, ["JPEGImages"]), (write_coco, ["train2017", "val2017"]), (write_yolo, ["images"])],
)
def test_data_images_locates_images_outside_dataset(tmp_path, write_layout, directories):
    root = write_layout(tmp_path / "labels only")
    for directory in directories:
        shutil.rmtree(root / directory)
    with pytest.raises(InputError) as error:
        open_dataset_at(root)
    assert error.value.key == "data.images"
    write_images(tmp_path / "photos", ALL_ANNOTATIONS)
    dataset = open_dataset_at(root, images=str(tmp_path / "photos"))
    assert (get_annotations(dataset.train), get_annotations(dataset.eval)) == (TRAIN, VAL)


def test_data_format_overrides_format_detection(tmp_path):
    write_coco(write_voc(tmp_path))
    assert open_dataset_at(tmp_path).format == "voc"
    assert open_dataset_at(tmp_path, format="coco").format == "coco"
    with pytest.raises(InputError, match="no uavdt dataset"):
        open_dataset_at(tmp_path, format="uavdt")


def test_directory_with_two_datasets_is_rejected(tmp_path):
    write_voc(tmp_path / "one")
    write_yolo(tmp_path / "two")
    with pytest.raises(InputError, match=r"one \(voc\), two \(yolo\)"):
        open_dataset_at(tmp_path)


def test_yolo_polygon_and_pose_rows_give_bounding_boxes(tmp_path):
    write_yolo(tmp_path)
    write_file(tmp_path / "labels/val/d.txt", "0 0.25 0.5 0.75 0.25 0.5 1.0\n")
    assert get_annotations(open_dataset_at(tmp_path).eval)["d"] == [("dog", (16, 12, 48, 48))]
    write_file(tmp_path / "labels/val/d.txt", "0 0.5 0.5 0.5 0.5 0.1 0.1 2\n")
    write_file(tmp_path / "data.yaml", (tmp_path / "data.yaml").read_text() + "kpt_shape: [1, 3]\n")
    assert get_annotations(open_dataset_at(tmp_path).eval)["d"] == [("dog", (16, 12, 48, 36))]


def test_uavdt_reader_gives_groups_boxes_and_ignore_regions(tmp_path):
    write_uavdt(tmp_path, {"M0101": "train", "M0202": "train", "M0701": "test"})
    dataset = open_dataset_at(tmp_path)
    assert (dataset.classes, dataset.protocol) == (("vehicle",), "uavdt")
    assert dataset.train.groups.tolist() == [0, 0, 0, 1, 1, 1]
    assert dataset.eval.boxes.tolist() == [[1, 4, 21, 14], [2, 4, 22, 14], [3, 4, 23, 14]]
    black_masks = [
        (load_training_sample(dataset.eval, frame)[0] == 0).all(axis=2) for frame in (0, 1)
    ]
    assert not black_masks[0].any()
    assert black_masks[1][20:28, 40:50].all() and black_masks[1].sum() == 80


def test_yolo_reader_rejects_missing_train_directory(tmp_path):
    write_file(
        write_yolo(tmp_path) / "data.yaml", "train: images/trian\rval: images/val\rnames: [a, b]"
    )
    with pytest.raises(InputError, match="train: images/trian does not exist"):
        open_dataset_at(tmp_path)
