"""Every unused file under a dataset's path is reported."""

import json
import random
import re
import shutil

import pytest

from detectors.base.errors import InputError
from detectors.config.data import DataConfig
from detectors.data.report import check_dataset
from tests.detectors.data import dataset_writers
from tests.detectors.data.dataset_writers import (
    TRAIN,
    VAL,
    get_annotations,
    make_coco_content,
    open_dataset_at,
    write_file,
)

WRITERS = {
    "voc": dataset_writers.write_voc,
    "coco": dataset_writers.write_coco,
    "yolo": dataset_writers.write_yolo,
    "csv": dataset_writers.write_csv,
    "visdrone": dataset_writers.write_visdrone,
}
parametrize_formats = pytest.mark.parametrize("format", WRITERS)


def run_dataset_check(root):
    """Return the run's images and annotations, independent of file names, and the problem text."""
    try:
        report = check_dataset(DataConfig(path=str(root)))
    except InputError as error:
        return None, str(error)
    split_contents = [
        sorted(zip(split.contents.tolist(), get_annotations(split).values(), strict=False))
        for split in report.run_splits or ()
    ]
    return split_contents, "\n".join(map(str, report.problems))


@parametrize_formats
def test_clean_dataset_has_no_problems_or_warnings(tmp_path, format):
    assert run_dataset_check(WRITERS[format](tmp_path))[1] == ""
    assert open_dataset_at(tmp_path).warnings == ()


def mutate_random_file(root, rng):
    """Rename, move or add one file, and return its old and new paths."""
    file = rng.choice(sorted(path for path in root.rglob("*") if path.is_file()))
    directories = [root, root / "old", *sorted(path for path in root.rglob("*") if path.is_dir())]
    names = [
        f"other{file.suffix}",
        file.name.upper(),
        f"{file.name}.bak",
        f"{file.stem} (1){file.suffix}",
    ]
    change = rng.choice(["rename", "move", "add"])
    directory = file.parent if change == "rename" else rng.choice(directories)
    name = file.name if change == "move" else rng.choice(names)
    directory.mkdir(exist_ok=True)
    if (directory / name).exists():
        return mutate_random_file(root, rng)
    (shutil.copy if change == "add" else shutil.move)(file, directory / name)
    return [directory / name] if change == "add" else [file, directory / name]


@parametrize_formats
def test_file_mutation_is_reported_or_leaves_dataset_unchanged(tmp_path, format):
    clean_root = WRITERS[format](tmp_path / "clean")
    expected, unreported = run_dataset_check(clean_root)[0], []
    for seed in range(60):
        root = shutil.copytree(clean_root, tmp_path / str(seed))
        paths = mutate_random_file(root, random.Random(seed))
        actual, problem_text = run_dataset_check(root)
        # A label file shares its stem with its image, and a split is named by its file's stem.
        stem_pattern = "|".join(re.escape(path.stem) for path in paths)
        if actual != expected and not re.search(
            rf"[/ '](?:{stem_pattern})(\.\w|[,']|$)", problem_text
        ):
            unreported.append(([str(path.relative_to(tmp_path)) for path in paths], problem_text))
    assert unreported == []


def test_format_detection_selects_larger_format_and_warns_about_other(tmp_path):
    dataset_writers.write_yolo(tmp_path)
    write_file(tmp_path / "annotations/instances_val.json", json.dumps(make_coco_content(VAL)))
    dataset = open_dataset_at(tmp_path)
    assert (dataset.format, get_annotations(dataset.train)) == ("yolo", TRAIN)
    assert "1 file of COCO JSON not used" in dataset.warnings[0]
    assert open_dataset_at(tmp_path, format="yolo").warnings == ()


def test_warning_counts_images_in_no_split(tmp_path):
    dataset_writers.write_images(dataset_writers.write_coco(tmp_path) / "batch2", "pqrstuv")
    assert (
        "batch2: 7 files of images not used: in no split" in open_dataset_at(tmp_path).warnings[0]
    )


def test_cached_dataset_reports_file_added_later(tmp_path):
    assert open_dataset_at(dataset_writers.write_voc(tmp_path)).warnings == ()
    dataset_writers.write_xml(tmp_path / "Annotations", {"late": []})
    assert "late.xml" in open_dataset_at(tmp_path).warnings[0]


@pytest.mark.parametrize("name", ["validation", "valid", "dev", "eval", "Val", "testing"])
def test_declared_split_is_preferred_to_holdout(tmp_path, name):
    dataset_writers.write_yolo(tmp_path)
    write_file(
        tmp_path / "data.yaml", f"train: images/train\n{name}: images/val\nnames: [dog, cat]"
    )
    assert get_annotations(open_dataset_at(tmp_path).eval) == VAL


def test_holdout_warns_about_unused_split(tmp_path):
    dataset = open_dataset_at(
        dataset_writers.write_voc(tmp_path, train=TRAIN, night=VAL), holdout=0.3
    )
    assert any("split 'night' not used: it has 2 images" in line for line in dataset.warnings)


def test_voc_reader_derives_splits_from_per_class_lists(tmp_path):
    shutil.rmtree(dataset_writers.write_voc(tmp_path) / "ImageSets")
    for name in dataset_writers.CLASS_NAMES:
        write_file(tmp_path / f"ImageSets/Main/{name}_train.txt", "a.jpg 1\nb.jpg -1\nc.jpg -1")
        write_file(tmp_path / f"ImageSets/Main/{name}_val.txt", "# held back\nd.jpg 1\ne.jpg 1")
    dataset = open_dataset_at(tmp_path)
    assert (get_annotations(dataset.train), get_annotations(dataset.eval)) == (TRAIN, VAL)


def test_coco_reader_accepts_prefixed_splits_and_ignores_caption_files(tmp_path):
    for split, annotations in (("train", TRAIN), ("val", VAL)):
        write_file(
            tmp_path / f"Annotations/pets_{split}.json", json.dumps(make_coco_content(annotations))
        )
        write_file(
            tmp_path / f"Annotations/captions_{split}.json",
            json.dumps(make_coco_content(annotations)),
        )
        dataset_writers.write_images(tmp_path / f"{split}2017", annotations)
    dataset = open_dataset_at(tmp_path)
    assert (get_annotations(dataset.train), get_annotations(dataset.eval), dataset.warnings) == (
        TRAIN,
        VAL,
        (),
    )


def test_yolo_reader_accepts_stale_root_path_and_empty_split(tmp_path):
    (dataset_writers.write_yolo(tmp_path / "data") / "data.yaml").unlink()
    (tmp_path / "data/images/test").mkdir()
    splits = "".join(f"{name}: images/{name}\n" for name in ("train", "val", "test"))
    write_file(tmp_path / "pets.yaml", f"path: D:\\pets\\data\n{splits}names: [dog, cat]")
    dataset = open_dataset_at(tmp_path)
    assert (get_annotations(dataset.train), get_annotations(dataset.eval), dataset.warnings) == (
        TRAIN,
        VAL,
        (),
    )


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("annotations.xml", "<annotations><image/></annotations>", "CVAT XML.*COCO 1.0"),
        ("a.json", '{"shapes": [], "imagePath": "a.jpg"}', "LabelMe.*COCO"),
        ("train/_annotations.txt", "a.jpg 2,2,9,9,0\n", "Keras YOLO.*COCO"),
        ("train.tfrecord", "x", "TFRecord.*COCO"),
        ("labelTxt/a.txt", "2 2 6 2 6 6 2 6 cat 0\n", "oriented boxes.*OBB"),
    ],
)
def test_unsupported_format_is_rejected_by_name(tmp_path, file, content, message):
    dataset_writers.write_images(tmp_path / "images", "ab")
    write_file(tmp_path / file, content)
    with pytest.raises(InputError, match=message):
        open_dataset_at(tmp_path)


def test_darknet_image_lists_define_splits(tmp_path):
    for split, annotations in (("train", TRAIN), ("test", VAL)):
        dataset_writers.write_images(tmp_path, annotations)
        dataset_writers.write_yolo_labels(tmp_path, annotations)
        write_file(
            tmp_path / f"{split}.txt",
            "".join(f"/home/me/pets/{name}.jpg\n" for name in annotations),
        )
    write_file(tmp_path / "classes.txt", "dog\ncat")
    write_file(tmp_path / "old.names", "cat\ndog")
    dataset = open_dataset_at(tmp_path)
    assert (get_annotations(dataset.train), get_annotations(dataset.eval)) == (TRAIN, VAL)
    (warning,) = dataset.warnings
    assert re.search("old.names: lists other classes than are used.*: cat, dog", warning)


def test_yolo_split_may_be_parent_of_image_directory(tmp_path):
    for split, annotations in (("train", TRAIN), ("val", VAL)):
        dataset_writers.write_images(tmp_path / split / "images", annotations)
        dataset_writers.write_yolo_labels(tmp_path / split / "labels", annotations)
    write_file(tmp_path / "data.yaml", "train: train\nval: val\nnames: [dog, cat]")
    assert get_annotations(open_dataset_at(tmp_path).eval) == VAL


def test_csv_split_is_selectable_by_directory_or_file_name(tmp_path):
    (dataset_writers.write_csv(tmp_path) / "val/_annotations.csv").rename(
        tmp_path / "val/boxes.csv"
    )
    assert (
        get_annotations(open_dataset_at(tmp_path).eval)
        == get_annotations(open_dataset_at(tmp_path, eval="boxes").eval)
        == VAL
    )


def test_incomplete_trainval_list_warns_about_unused_split(tmp_path):
    dataset_writers.write_voc(tmp_path, train=TRAIN, trainval={"a": TRAIN["a"]}, test=VAL)
    assert "split 'train' not used: it has 2 images" in open_dataset_at(tmp_path).warnings[-1]
