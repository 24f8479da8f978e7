"""YOLO labels and predictions whose four numbers are not a center and a size."""

import numpy as np
import pytest
from PIL import Image

from detectors.base.errors import InputError
from detectors.data.dataset import read_ground_truth
from detectors.data.formats.yolo_rows import detect_wrong_box_format
from detectors.evaluation.results.reader import read_detections

FORMATS = {
    "center": lambda low, high: np.hstack([(low + high) / 2, high - low]),
    "two corners": lambda low, high: np.hstack([low, high]),
    "a top left corner": lambda low, high: np.hstack([low, high - low]),
}


def make_corners(rng, count, min_side=0.05, max_side=0.4, overhang=0.0):
    """Return box corners. A box may extend past an edge by `overhang` of its size."""
    sides = rng.uniform(min_side, max_side, (count, 2))
    low = rng.uniform(-overhang * sides, 1 - sides + overhang * sides)
    return low, low + sides


def write_rows(directory, box_format, suffix=""):
    """Write 60 boxes in `box_format` to 10 label files, appending `suffix` to each row."""
    directory.mkdir(exist_ok=True)
    table = FORMATS[box_format](*make_corners(np.random.default_rng(0), 60))
    for index, rows in enumerate(np.split(table, 10)):
        lines = [f"0 {' '.join(f'{value:.6f}' for value in row)}{suffix}\n" for row in rows]
        (directory / f"{index}.txt").write_text("".join(lines))


@pytest.fixture
def dataset(tmp_path):
    """A directory with 10 images and no labels."""
    (tmp_path / "images").mkdir()
    for index in range(10):
        Image.new("RGB", (96, 64), (20 * index, 0, 0)).save(tmp_path / f"images/{index}.png")
    return tmp_path


@pytest.mark.parametrize("box_format", ["two corners", "a top left corner"])
def test_yolo_labels_in_other_box_format_are_rejected(dataset, box_format):
    write_rows(dataset / "labels", box_format)
    with pytest.raises(InputError, match=f"fit as {box_format}"):
        read_ground_truth(dataset)


@pytest.mark.parametrize("box_format", ["two corners", "a top left corner"])
def test_yolo_predictions_in_other_box_format_are_rejected(dataset, tmp_path_factory, box_format):
    write_rows(dataset / "labels", "center")
    ground_truth, predictions = read_ground_truth(dataset), tmp_path_factory.mktemp("predictions")
    write_rows(predictions, "center", " 0.9")
    np.testing.assert_allclose(
        read_detections(predictions, ground_truth)[0].boxes, ground_truth.boxes, atol=1e-3
    )
    write_rows(predictions, box_format, " 0.9")
    with pytest.raises(InputError, match=f"fit far better as {box_format}"):
        read_detections(predictions, ground_truth)


@pytest.mark.parametrize("overhang", [0, 0.05, 0.3])
@pytest.mark.parametrize("sides", [(0.01, 0.1), (0.05, 0.6), (0.6, 1), (0.9, 1)])
def test_box_format_check_accepts_valid_labels(sides, overhang):
    for seed in range(200):
        rng = np.random.default_rng(seed)
        corners = make_corners(rng, rng.choice([3, 10, 30, 300]), *sides, overhang)
        assert detect_wrong_box_format(FORMATS["center"](*corners).tolist()) is None, seed
