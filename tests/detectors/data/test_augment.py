import random

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision import tv_tensors
from torchvision.transforms import v2

from detectors.base.errors import InputError
from detectors.config.components import AugmentComponent
from detectors.config.schema import Schema
from detectors.data.augment import PARTS
from detectors.data.augment.colour import distort_colours
from detectors.data.resizing import stretch_image
from tests.detectors.data import reference_augment

MEAN_COLOUR = (123, 117, 104)
LAYOUTS = {
    "one large": [[0.15, 0.1, 0.8, 0.75]],
    "mixed": [[0.1, 0.2, 0.6, 0.9], [0.4, 0.1, 0.9, 0.6], [0.7, 0.8, 0.73, 0.84]],
}
WIDTH, HEIGHT = 400, 300
PIXEL_SCALE = np.array([WIDTH, HEIGHT] * 2)


class AugmentSettings(Schema):
    augment: AugmentComponent


def build_augmentation(name, size, **options):
    """Build the augmentation component `name` for inputs of `size`."""
    component = AugmentSettings.parse({"augment": {"type": name, **options}}).augment
    return component.build("augment", size=size, mean_colour=MEAN_COLOUR)


def sample_augmented_boxes(name, layout, count, **options):
    """Return the output boxes of `count` draws of augmentation `name` on `layout`."""
    augment = build_augmentation(
        name, 256, colour_probability=0, interpolations=["nearest"], **options
    )
    image, boxes = np.zeros((HEIGHT, WIDTH, 3), np.uint8), np.array(layout) * PIXEL_SCALE
    rng = np.random.default_rng(0)
    return [augment(image, boxes, np.arange(len(boxes)), rng)[1] for _ in range(count)]


def compute_min_p_value(actual, expected):
    """Return the smallest Kolmogorov-Smirnov p-value over box count, position and shape."""

    def extract_features(samples):
        counts = [len(boxes) for boxes in samples]
        columns = [np.array(counts)]
        for box_index in (0, -1):
            boxes = np.array([sample[box_index] for sample in samples if len(sample)], np.float64)
            sides = boxes[:, 2:] - boxes[:, :2]
            # Use coarse bins, so that pixel rounding does not split the mode of uncropped images.
            columns += [*np.floor(np.hstack([boxes, sides]).T * 37 + 0.41)]
            columns.append(np.floor(np.log(sides[:, 0] / sides[:, 1]) * 7 + 0.41))
        return columns

    pairs = zip(extract_features(actual), extract_features(expected), strict=True)
    return min(ks_2samp(a, b, method="asymp").pvalue for a, b in pairs)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("name", "other_rule"), [("ssd", "lrf"), ("lrf", "caffe")])
def test_box_distribution_matches_reference_implementation(name, other_rule, layout):
    rng = random.Random(0)
    reference = {"ssd": reference_augment.augment_ssd, "lrf": reference_augment.augment_lrf}[name]
    expected = [reference(layout, rng) for _ in range(2500)]
    assert compute_min_p_value(sample_augmented_boxes(name, layout, 2500), expected) > 1e-3
    assert (
        compute_min_p_value(
            sample_augmented_boxes(name, layout, 2500, crop_rule=other_rule), expected
        )
        < 1e-3
    )


@torch.inference_mode()
def sample_torchvision_boxes(layout, count):
    """Return the normalized boxes of `count` draws of torchvision's SSD augmentation."""
    steps = [v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.RandomHorizontalFlip()]
    transform = v2.Compose([*steps, v2.SanitizeBoundingBoxes(labels_getter=None)])
    image = tv_tensors.Image(torch.zeros(1, HEIGHT, WIDTH, dtype=torch.uint8))
    boxes = tv_tensors.BoundingBoxes(
        layout * PIXEL_SCALE, format="XYXY", canvas_size=(HEIGHT, WIDTH)
    )
    torch.manual_seed(0)
    results = (transform(image, boxes)[1] for _ in range(count))
    return [result.numpy() / (result.canvas_size[::-1] * 2) for result in results]


@pytest.mark.parametrize(
    ("layout", "count"),
    [("mixed", 700), *(pytest.param(name, 5000, marks=pytest.mark.slow) for name in LAYOUTS)],
)
def test_torchvision_crop_rule_matches_torchvision_distribution(layout, count):
    expected = sample_torchvision_boxes(LAYOUTS[layout], count)
    actual = sample_augmented_boxes(
        "ssd", LAYOUTS[layout], 3 * count, crop_rule="torchvision", crop_tries=40
    )
    assert compute_min_p_value(actual, expected) > 1e-3
    assert (
        compute_min_p_value(sample_augmented_boxes("ssd", LAYOUTS[layout], 3 * count), expected)
        < 1e-3
    )


@pytest.mark.parametrize("name", ["ssd", "lrf"])
@pytest.mark.parametrize("interpolation", ["linear", "area", "nearest", "cubic", "lanczos"])
@given(seed=st.integers(0, 10**6))
def test_augmented_boxes_align_with_objects(name, interpolation, seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(60, 260, 2)
    image, boxes = np.zeros((height, width, 3), np.uint8), []
    for channel in range(3):
        x, y = rng.integers(width // 2), rng.integers(height // 2)
        right, bottom = rng.integers(x + width // 3, width), rng.integers(y + height // 3, height)
        image[y : bottom + 1, x : right + 1, channel] = 255
        boxes.append([x, y, right + 1, bottom + 1])
    augment = build_augmentation(name, 96, colour_probability=0, interpolations=[interpolation])
    result, output_boxes, labels = augment(image, np.float32(boxes), np.arange(3), rng)
    for box, channel in zip(output_boxes * 96, labels, strict=True):
        rows, columns = np.nonzero(result[..., channel] > 127)
        object_extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        # Half a pixel is the rounding of an edge; the rest is the blur of a corner.
        assert np.abs(box - object_extent).max() < 0.65


@pytest.mark.parametrize("name", PARTS)
@given(
    seed=st.integers(0, 10**6),
    width=st.sampled_from([1, 2, 7, 300]),
    height=st.sampled_from([1, 3, 200]),
    count=st.integers(0, 2),
)
def test_augmentation_output_is_valid_and_determined_by_seed(name, seed, width, height, count):
    image = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    boxes = np.float32([[0, 0, width, height], [width - 1, 0, width, 1]])[:count]
    sample = image, boxes, np.arange(count)
    for array in sample:
        array.flags.writeable = False
    first, second = (
        build_augmentation(name, 32)(*sample, np.random.default_rng(seed)) for _ in range(2)
    )
    np.testing.assert_equal(first, second)
    result, output_boxes, labels = first
    assert (result.shape, output_boxes.shape) == ((32, 32, 3), (len(labels), 4))
    assert (result.dtype, output_boxes.dtype, labels.dtype) == (np.uint8, np.float32, np.int64)
    assert (
        (output_boxes >= 0).all()
        and (output_boxes <= 1).all()
        and (output_boxes[:, 2:] > output_boxes[:, :2]).all()
    )


@pytest.mark.parametrize("name", ["ssd", "lrf"])
def test_colour_jitter_leaves_canvas_at_mean_colour(name):
    augment = build_augmentation(name, 64, colour_probability=1, expand_probability=1, crop_ious=[])
    image = np.full((50, 50, 3), (200, 60, 30), np.uint8)
    sample = image, np.float32([[0, 0, 50, 50]]), np.arange(1)
    colours = set()
    for seed in range(20):
        result, (box,), _ = augment(*sample, np.random.default_rng(seed))
        x1, y1, x2, y2 = np.rint(box * 64).astype(int)
        colours.add(tuple(result[y1, x1]))
        result[y1:y2, x1:x2] = MEAN_COLOUR
        assert (result == MEAN_COLOUR).all()
    assert len(colours) == 20


FACTORS = st.integers(32, 96).map(lambda n: n / 64)  # exact in float32, so rounding agrees


@given(st.integers(-32, 32), FACTORS, FACTORS, st.integers(-18, 18))
def test_recolour_matches_reference_arithmetic(brightness, contrast, saturation, hue):
    image = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)
    expected = (image + float(brightness)).clip(0, 255)
    expected = (expected * contrast).round().clip(0, 255).astype(np.uint8)
    if (saturation, hue) != (1, 0):
        hsv = cv2.cvtColor(expected, cv2.COLOR_RGB2HSV).astype(float)
        hsv[..., 0] = (hsv[..., 0] + hue) % 180
        hsv[..., 1] = (hsv[..., 1] * saturation).round().clip(0, 255)
        expected = cv2.cvtColor(hsv.astype(np.uint8), cv2.COLOR_HSV2RGB)
    actual = distort_colours(
        image, brightness=brightness, contrast=contrast, saturation=saturation, hue=hue
    )
    np.testing.assert_array_equal(actual, expected)


def test_flip_equals_mirrored_evaluation_resize():
    rng = np.random.default_rng(0)
    image = rng.integers(256, size=(50, 80, 3), dtype=np.uint8)
    augment = build_augmentation("flip", 32, mirror_probability=1)
    result, boxes, _ = augment(image, np.float32([[8, 10, 40, 50]]), np.arange(1), rng)
    np.testing.assert_array_equal(result, stretch_image(image, 32)[:, ::-1])
    np.testing.assert_allclose(boxes, [[0.5, 0.2, 0.9, 1]], rtol=1e-6)
    planes = torch.tensor(image).permute(2, 0, 1)[None].float()
    bilinear = torch.nn.functional.interpolate(planes, (32, 32), mode="bilinear")[0]
    np.testing.assert_allclose(result[:, ::-1], bilinear.permute(1, 2, 0), atol=1)


@pytest.mark.parametrize(
    "option",
    [{"crop_scale": [0.9, 0.3]}, {"expand_scale": 0.5}, {"interpolations": []}, {"hue": -1}],
)
def test_invalid_augmentation_option_is_rejected_with_its_key(option):
    with pytest.raises(InputError) as error:
        build_augmentation("ssd", 32, **option)
    assert error.value.key == f"augment.{next(iter(option))}"
