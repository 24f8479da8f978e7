import numpy as np
import pytest
from PIL import Image

from detectors.config.data import DataConfig
from detectors.data.dataset import open_dataset

IMAGE_COUNT = 4


def write_sample(root, split, name, image, **save_options):
    """Write `image` and one box, in YOLO's format."""
    for kind in ("images", "labels"):
        (root / kind / split).mkdir(parents=True, exist_ok=True)
    image.save(root / "images" / split / name, **save_options)
    (root / "labels" / split / name).with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2\n")
    (root / "classes.txt").write_text("cat\n")


def make_image(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(9, 12, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((500, 375), Image.Resampling.BICUBIC)


@pytest.mark.parametrize(
    ("name", "size", "quality"),
    [("copy.png", (500, 375), 95), ("copy.jpg", (500, 375), 50), ("copy.jpg", (320, 320), 90)],
)
def test_converted_copy_of_a_training_image_counts_as_overlap(tmp_path, name, size, quality):
    for index in range(IMAGE_COUNT):
        write_sample(tmp_path, "train", f"{index}.jpg", make_image(index))
    for index in range(IMAGE_COUNT, 2 * IMAGE_COUNT - 1):
        write_sample(tmp_path, "val", f"{index}.jpg", make_image(index))
    with Image.open(tmp_path / "images/train/1.jpg") as image:
        write_sample(tmp_path, "val", name, image.resize(size), quality=quality)
    dataset = open_dataset(DataConfig.parse({"path": str(tmp_path), "eval": "val"}))
    assert dataset.leaked_fraction == 1 / IMAGE_COUNT
