"""Duplicates of an image stay on one side of a holdout, and share a resampling group."""

import numpy as np
import pytest
from PIL import Image

from detectors.config.data import DataConfig
from detectors.data.dataset import open_dataset
from detectors.data.synthetic import write_synthetic_dataset

IMAGE_COUNT = 12


def write_exact_copy(image, directory):
    """Write a byte-identical copy of `image` and return its stem."""
    name = f"copy_{image.stem}"
    (directory / f"{name}.jpg").write_bytes(image.read_bytes())
    return name


def write_copy_with_comment(image, directory):
    """Write a copy of `image` with an added JPEG comment and return its stem."""
    name, content = f"copy_{image.stem}", image.read_bytes()
    (directory / f"{name}.jpg").write_bytes(content[:2] + b"\xff\xfe\x00\x04hi" + content[2:])
    return name


def write_augmented_copy(image, directory):
    """Write a darkened copy of `image` with a Roboflow-style name and return its stem."""
    name = f"{image.stem.partition('.rf.')[0]}.rf.second"
    Image.open(image).point(lambda level: level // 2).save(directory / f"{name}.jpg")
    return name


@pytest.fixture(params=[write_exact_copy, write_copy_with_comment, write_augmented_copy])
def dataset_with_duplicates(request, tmp_path):
    """A dataset in which every image but the first has a duplicate."""
    write_synthetic_dataset(tmp_path, {"all": IMAGE_COUNT})
    images, labels, names = tmp_path / "JPEGImages", tmp_path / "Annotations", ["all_0000"]
    for image in sorted(images.iterdir())[1:]:
        label = labels / f"{image.stem}.xml"
        if request.param is write_augmented_copy:
            image = image.rename(images / f"{image.stem}.rf.first.jpg")
            label = label.rename(labels / f"{image.stem}.xml")
        names += [image.stem, request.param(image, images)]
        (labels / f"{names[-1]}.xml").write_bytes(label.read_bytes())
    (tmp_path / "ImageSets/Main/all.txt").write_text("\n".join(names))
    return tmp_path


def list_source_names(split):
    """Return the stem of the original of each image in `split`."""
    return [split.path(n).name.removeprefix("copy_")[:8] for n in range(len(split))]


@pytest.mark.parametrize("seed", range(4))
def test_holdout_keeps_duplicates_together(dataset_with_duplicates, seed):
    config = DataConfig(
        path=str(dataset_with_duplicates), eval="holdout", holdout=0.3, holdout_seed=seed
    )
    dataset = open_dataset(config)
    held_out = list_source_names(dataset.eval)
    assert set(held_out).isdisjoint(list_source_names(dataset.train)) and 6 <= len(held_out) <= 8
    same_source = np.equal.outer(held_out, held_out)
    assert (np.equal.outer(dataset.eval.groups, dataset.eval.groups) == same_source).all()


def test_folds_keep_duplicates_together(dataset_with_duplicates):
    datasets = [
        open_dataset(DataConfig(path=str(dataset_with_duplicates), folds=3, fold=n))
        for n in range(3)
    ]
    assert all(
        set(list_source_names(dataset.eval)).isdisjoint(list_source_names(dataset.train))
        for dataset in datasets
    )
    assert sorted(len(dataset.eval) for dataset in datasets) == [7, 8, 8]
