"""Dataset digests depend on content, and the cache never returns stale data."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from detectors.data import images
from detectors.data.annotations import AnnotationBuilder
from tests.detectors.data.dataset_writers import (
    TRAIN,
    VAL,
    get_annotations,
    open_dataset_at,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
    write_yolo_labels,
)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """An empty `DETSWEEP_CACHE` directory."""
    monkeypatch.setenv("DETSWEEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def wait_until_cacheable(root):
    """Wait until the files under `root` are old enough to be cached, and return `root`."""
    time.sleep(0.03)  # very recently modified files bypass the cache
    return root


def get_split_digests(root):
    """Return the digests of the training and evaluation splits under `root`."""
    dataset = open_dataset_at(root)
    return dataset.train.digest, dataset.eval.digest


def edit_in_place(path, original, replacement):
    """Replace `original` with `replacement` in `path`, keeping its size, inode and mtime."""
    old_stat, content = path.stat(), path.read_bytes()
    assert original in content and len(original) == len(replacement)
    path.write_bytes(content.replace(original, replacement, 1))
    os.utime(path, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("write_dataset", "file", "original", "replacement", "split_index"),
    [
        (write_voc, "Annotations/a.xml", b"<xmax>30", b"<xmax>31", 0),
        (write_voc, "Annotations/d.xml", b"dog", b"emu", 1),
        (write_voc, "JPEGImages/a.jpg", b"JFIF\0\1\1", b"JFIF\0\1\2", 0),
        (write_voc, "ImageSets/Main/train.txt", b"a\nb", b"b\na", 0),
        (write_coco, "annotations/instances_val2017.json", b"[8, 8", b"[9, 8", 1),
        (write_coco, "val2017/d.jpg", b"JFIF\0\1\1", b"JFIF\0\1\2", 1),
        (write_yolo, "labels/train/b.txt", b"1 ", b"0 ", 0),
    ],
)
def test_file_edit_changes_only_digest_of_its_split(
    tmp_path, write_dataset, file, original, replacement, split_index
):
    root = wait_until_cacheable(write_dataset(tmp_path / "set"))
    before = get_split_digests(root)
    edit_in_place(root / file, original, replacement)
    after = get_split_digests(root)
    assert (
        after[split_index] != before[split_index]
        and after[1 - split_index] == before[1 - split_index]
    )


def test_cache_detects_new_files_and_renamed_classes(tmp_path):
    root = wait_until_cacheable(write_yolo(tmp_path / "set"))
    open_dataset_at(root)
    write_images(root / "images/train", ["new"])
    assert get_annotations(open_dataset_at(wait_until_cacheable(root)).train) == {
        **TRAIN,
        "new": [],
    }
    write_yolo_labels(root / "labels/train", {"new": TRAIN["b"]})
    assert get_annotations(open_dataset_at(wait_until_cacheable(root)).train) == {
        **TRAIN,
        "new": TRAIN["b"],
    }
    edit_in_place(root / "data.yaml", b"dog", b"emu")
    assert open_dataset_at(root).classes == ("emu", "cat")


@pytest.mark.parametrize("write_dataset", [write_voc, write_coco, write_yolo])
def test_cache_avoids_rereading_and_digest_is_independent_of_path(
    tmp_path, monkeypatch, write_dataset
):
    root = wait_until_cacheable(write_dataset(tmp_path / "set"))
    files = {path: path.stat().st_ctime_ns for path in root.rglob("*")}
    before = get_split_digests(root)
    assert {path: path.stat().st_ctime_ns for path in root.rglob("*")} == files
    monkeypatch.setattr(images, "inspect_image", None)
    with monkeypatch.context() as patch:
        patch.setattr(AnnotationBuilder, "build_annotations", None)
        patch.setattr(images, "_inspect_images", None)
        assert get_split_digests(root) == before
    moved = shutil.copytree(root, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    shutil.rmtree(root)
    assert get_split_digests(moved) == before
    assert open_dataset_at(moved).train.path(0).exists()


def test_corrupt_cache_is_rebuilt(tmp_path, cache_directory):
    root = wait_until_cacheable(write_voc(tmp_path / "set"))
    before = get_split_digests(root)
    for entry in (cache_directory / "datasets").iterdir():
        entry.write_bytes(entry.read_bytes()[:-20])
    assert get_split_digests(root) == before


def test_pickled_split_references_its_cache_file(tmp_path):
    train = open_dataset_at(write_voc(tmp_path / "set")).train
    pickled = pickle.dumps(train)
    assert b"numpy" not in pickled and get_annotations(pickle.loads(pickled)) == TRAIN
    assert not pickle.loads(pickled).boxes.flags.writeable
    changed = pickle.loads(pickle.dumps(replace(train, boxes=train.boxes + 1)))
    assert changed.boxes[0, 0] == train.boxes[0, 0] + 1


def test_concurrent_processes_open_dataset_without_importing_torch(tmp_path):
    root = write_coco(tmp_path / "set")
    program = (
        "import sys; from detectors.data.dataset import DataConfig, open_dataset;"
        "print(open_dataset(DataConfig(path=sys.argv[1])).train.digest, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, root]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert {process.communicate()[0] for process in processes} == {
        f"{get_split_digests(root)[0]} False\n"
    }


def test_cache_detects_edit_to_split_named_holdout(tmp_path):
    root = wait_until_cacheable(write_voc(tmp_path / "set", train=TRAIN, holdout=VAL))
    assert get_annotations(open_dataset_at(root, eval="holdout").eval) == VAL
    edit_in_place(root / "Annotations/d.xml", b"<xmax>40", b"<xmax>41")
    assert get_annotations(open_dataset_at(root, eval="holdout").eval)["d"] == [
        ("dog", (8, 8, 41, 44))
    ]
