import json
import shutil

import pytest

from detectors.base.errors import InputError
from detectors.config.data import DataConfig
from detectors.data.dataset import open_dataset, read_ground_truth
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
    write_yolo,
)


def make_dog_annotations(*image_names):
    """Return annotations with one dog in each of `image_names`."""
    return {name: [("dog", (4, 4, 20, 20))] for name in image_names}


def list_image_names(split):
    """Return the file stem of each image in `split`."""
    return [split.path(image).stem for image in range(len(split))]


@pytest.fixture(scope="module")
def devkit(tmp_path_factory):
    """A VOCdevkit directory with 2007 and 2012 splits."""
    root = tmp_path_factory.mktemp("voc") / "VOCdevkit"
    write_voc(
        root / "VOC2007",
        train=make_dog_annotations("a"),
        val=make_dog_annotations("b"),
        trainval=make_dog_annotations("a", "b"),
        test=make_dog_annotations("c"),
    )
    write_voc(
        root / "VOC2012",
        trainval=make_dog_annotations("d", "e"),
        test=make_dog_annotations("f", "g"),
    )
    (root / "VOC2012/Annotations/f.xml").unlink()
    return root


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        (None, "abde"),
        ("07+12", "abde"),
        ("2007/trainval + 2012/trainval", "abde"),
        ("2007/train+2007/trainval", "ab"),
    ],
)
def test_split_expression_gives_union_of_devkit_splits(devkit, train, expected):
    dataset = open_dataset_at(devkit, train=train)
    assert (list_image_names(dataset.train), list_image_names(dataset.eval)) == (
        list(expected),
        ["c"],
    )
    assert dataset.train.groups.tolist() == list(range(len(expected)))


def test_voc2012_test_split_is_unlabelled(devkit):
    dataset = open_dataset_at(devkit, train="07++12", eval="2012/test")
    assert list_image_names(dataset.train) == list("abcde")
    assert (dataset.eval.labelled, len(dataset.eval), len(dataset.eval.boxes)) == (False, 2, 0)
    with pytest.raises(InputError, match="no labels to train on"):
        open_dataset_at(devkit, train="2012/test", eval="2007/test")


def test_default_splits_never_overlap(devkit, tmp_path):
    assert open_dataset_at(devkit, train="07++12").eval.name == "holdout"
    assert list_image_names(open_dataset_at(devkit / "VOC2007", eval="val").train) == ["a"]
    assert list_image_names(open_dataset_at(devkit / "VOC2007", eval="2007/test").train) == [
        "a",
        "b",
    ]
    with pytest.raises(InputError, match="no default that is disjoint"):
        open_dataset_at(devkit / "VOC2007", eval="all")
    write_yolo(tmp_path, train=make_dog_annotations(*"abcde"))
    write_file(tmp_path / "data.yaml", "train: images/train\nval: images/train\nnames: [dog]")
    dataset = open_dataset_at(tmp_path)
    assert sorted(list_image_names(dataset.train) + list_image_names(dataset.eval)) == list("abcde")


def test_coco_test_dev_is_unlabelled_and_not_the_default(tmp_path):
    content = make_coco_content(make_dog_annotations("x"))
    del content["annotations"]
    write_file(
        write_coco(tmp_path) / "annotations/image_info_test-dev2017.json", json.dumps(content)
    )
    write_images(tmp_path / "test2017", ["x"])
    assert open_dataset_at(tmp_path).eval.name == "val2017"
    split = open_dataset_at(tmp_path, eval="test-dev2017").eval
    assert (split.labelled, list_image_names(split), split.class_ids) == (False, ["x"], (2, 1))


def test_overlapping_splits_are_accepted_with_warning(tmp_path):
    write_voc(tmp_path)
    assert (
        "3 images are in both" in open_dataset_at(tmp_path, train="train", eval="train").warnings[0]
    )
    shutil.copy(tmp_path / "JPEGImages/a.jpg", tmp_path / "JPEGImages/d.jpg")
    assert "1 images are in both" in open_dataset_at(tmp_path).warnings[0]


def test_holdout_and_limit_are_seeded(tmp_path):
    write_voc(tmp_path, train=make_dog_annotations(*"abcdefghijklmnopqrst"))
    first, same_seed, other_seed = (
        open_dataset_at(tmp_path, holdout=0.25, holdout_seed=s) for s in (1, 1, 2)
    )
    assert (len(first.train), len(first.eval)) == (15, 5)
    assert not set(list_image_names(first.train)) & set(list_image_names(first.eval))
    assert (
        list_image_names(first.eval)
        == list_image_names(same_seed.eval)
        != list_image_names(other_seed.eval)
    )
    limited = open_dataset_at(tmp_path, holdout=0.25, holdout_seed=1, limit=6)
    assert len(limited.train) == 6 and set(list_image_names(limited.train)) < set(
        list_image_names(first.train)
    )
    assert list_image_names(limited.eval) == list_image_names(first.eval)


@pytest.mark.parametrize("seed", range(3))
def test_holdout_keeps_related_images_together(tmp_path, seed):
    write_uavdt(tmp_path / "video", dict.fromkeys(["M0101", "M0202", "M0203", "M0207"]))
    held_out = open_dataset_at(tmp_path / "video", holdout=0.3, holdout_seed=seed).eval
    assert len(held_out) == 3 and len({held_out.path(i).parent for i in range(3)}) == 1
    write_voc(
        tmp_path / "copies",
        train=make_dog_annotations(*(f"{a}_jpg.rf.{b}" for a in "wxyz" for b in "123")),
    )
    held_out = open_dataset_at(tmp_path / "copies", holdout=0.3, holdout_seed=seed).eval
    assert len(held_out) == 3 and len({name[0] for name in list_image_names(held_out)}) == 1


def test_class_only_in_evaluation_split_is_ordered_last(tmp_path):
    val = {**VAL, "f": [("ant", (1, 1, 9, 9))]}
    dataset = open_dataset_at(write_voc(tmp_path, train=TRAIN, val=val))
    assert (dataset.classes, dataset.eval.classes) == (("cat", "dog"), ("cat", "dog", "ant"))
    assert get_annotations(dataset.eval) == val
    assert "ant" in dataset.warnings[0]


def test_data_classes_sets_class_order(tmp_path):
    dataset = open_dataset_at(write_voc(tmp_path), classes=["dog", "emu", "cat"])
    assert dataset.classes == dataset.eval.classes == ("dog", "emu", "cat")
    assert get_annotations(dataset.train) == TRAIN


@pytest.mark.parametrize(
    ("settings", "key", "message"),
    [
        ({"path": None}, "data.path", "required"),
        ({"path": "pet"}, "data.path", "did you mean 'pets'"),
        ({"train": "trian"}, "data.train", "did you mean 'train'"),
        ({"eval": "vall"}, "data.eval", "did you mean 'val'"),
        ({"images": "nowhere"}, "data.images", "does not exist"),
    ],
)
def test_invalid_data_setting_is_rejected_with_its_key(
    tmp_path, monkeypatch, settings, key, message
):
    monkeypatch.chdir(write_voc(tmp_path / "pets").parent)
    with pytest.raises(InputError, match=message) as error:
        open_dataset(DataConfig(**{"path": "pets", **settings}))
    assert error.value.key == key


def test_ground_truth_with_several_splits_requires_split_name(tmp_path):
    with pytest.raises(InputError, match="train2017, val2017"):
        read_ground_truth(write_coco(tmp_path))
