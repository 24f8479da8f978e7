import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detectors.config.evaluation import PostprocessConfig
from detectors.data.augment import PARTS
from detectors.data.augment.mixing import Mixup, Mosaic
from detectors.data.resizing import PADDING_VALUE, Letterbox
from detectors.models.detector import Detector, detect_in_original_pixels

SIDE_STRATEGY = st.integers(40, 700)


def make_red_box_sample(width, height):
    """Return a black image with a red rectangle, and the rectangle's box."""
    image = np.zeros((height, width, 3), np.uint8)
    left, top, right, bottom = box = width // 4, height // 3, width - width // 8, height - 4
    image[top:bottom, left:right, 0] = 255
    return image, np.array([box], np.float32)


def find_red_box(image, channel=0):
    """Return the pixel bounding box of the bright values in `channel` of `image`."""
    rows, columns = np.nonzero(image[..., channel] > 127)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


class RedBoxDetector(Detector):
    """A detector that returns the red rectangle and a box in the bottom right corner."""

    def candidates(self, images):
        scale = torch.tensor(images.shape[:1:-1] * 2)
        box = torch.from_numpy(find_red_box(images[0].permute(1, 2, 0).numpy())) / scale
        corner_box = torch.tensor([0.999, 0.999, 1, 1])
        return torch.stack([box, corner_box])[None], torch.tensor([[[0.9], [0.5]]])


@given(SIDE_STRATEGY, SIDE_STRATEGY, st.sampled_from([(96, 160), (128, 128), (160, 64)]))
def test_letterbox_maps_boxes_to_input_and_back(width, height, size):
    (image, boxes), letterbox = make_red_box_sample(width, height), Letterbox(*size)
    resized, scale = letterbox(image), min(size[1] / width, size[0] / height)
    assert resized.shape == (*size, 3)
    np.testing.assert_allclose(find_red_box(resized), boxes[0] * scale, atol=1.6)

    flip = PARTS["flip"](size, (0, 0, 0), mirror_probability=0)
    training_image, fractions, _ = flip(
        *letterbox.render_for_training(image, boxes), [0], np.random.default_rng()
    )
    np.testing.assert_array_equal(training_image, resized)
    np.testing.assert_allclose(fractions[0] * (size[::-1] * 2), find_red_box(resized), atol=1.1)

    detector = RedBoxDetector(size)
    detector.resize = letterbox
    pixels, original_sizes = (
        torch.from_numpy(resized).permute(2, 0, 1)[None],
        torch.tensor([[width, height]]),
    )
    detections = detect_in_original_pixels(
        detector, pixels, original_sizes, PostprocessConfig(), "fp32"
    )
    np.testing.assert_allclose(detections.boxes[0], boxes[0], atol=1.1 / scale)
    assert len(detections.boxes) == (1 if (resized[-1, -1] == PADDING_VALUE).all() else 2)
    assert (detections.boxes <= [width, height] * 2).all()


def test_letterbox_keeps_at_least_one_pixel_of_thin_image():
    assert Letterbox(32, 64)(np.full((1, 5000, 3), 255, np.uint8))[:2, 0, 0].tolist() == [
        255,
        PADDING_VALUE,
    ]


@pytest.mark.parametrize("name", PARTS)
def test_augmented_boxes_align_with_objects_on_non_square_input(name):
    options = {} if name == "flip" else {"colour_probability": 0, "interpolations": ("linear",)}
    augment = PARTS[name]((64, 160), (0, 0, 0), **options)
    for seed in range(30):
        image, boxes, _ = augment(
            *make_red_box_sample(200, 150), np.array([0]), np.random.default_rng(seed)
        )
        assert image.shape == (64, 160, 3)
        if len(boxes):
            np.testing.assert_allclose(boxes[0] * [160, 64, 160, 64], find_red_box(image), atol=1.5)


def generate_grey_samples(rng):
    """Yield samples with one object each, whose grey level is 30 times its label."""
    for label in range(1, 9):
        image, (left, top) = np.zeros((60, 100, 3), np.uint8), rng.integers([60, 30])
        image[top : top + 30, left : left + 40] = 30 * label
        box = np.array([[left, top, left + 40, top + 30]]) / [100, 60, 100, 60]
        yield image, box.astype(np.float32), np.array([label])


def test_mosaic_boxes_cover_visible_region_of_each_object():
    box_count = 0
    for rng in map(np.random.default_rng, range(40)):
        samples = generate_grey_samples(rng)
        image, boxes, labels = Mosaic()(next(samples), samples.__next__, rng)
        visible_labels = [n for n in range(1, 9) if (image[..., 0] == 30 * n).sum() > 0.25 * 1200]
        assert set(visible_labels) <= set(labels) <= {1, 2, 3, 4}
        for box, label in zip(boxes, labels, strict=True):
            assert (image[..., 0] == 30 * label).sum() >= 0.25 * 1200
            expected = find_red_box(255 * (image == 30 * label))
            np.testing.assert_allclose(box * [100, 60, 100, 60], expected, atol=1e-3)
        box_count += len(labels)
    assert box_count > 40


def test_mixup_blends_two_samples_and_keeps_the_objects_of_both():
    rng = np.random.default_rng(0)
    first, second, *_ = generate_grey_samples(rng)
    image, boxes, labels = Mixup(probability=1)(first, lambda: second, rng)
    np.testing.assert_allclose(image, first[0] / 2 + second[0] / 2, atol=12)
    assert (labels.tolist(), boxes.tolist()) == ([1, 2], [*first[1].tolist(), *second[1].tolist()])
    assert Mixup(probability=0)(first, None, rng) is first
