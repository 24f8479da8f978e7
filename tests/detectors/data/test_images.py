import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from detectors.base.errors import InputError
from detectors.data.samples import load_image, load_training_sample
from tests.detectors.data.dataset_writers import (
    HEIGHT,
    WIDTH,
    get_annotations,
    open_dataset_at,
    render_voc_xml,
    write_file,
    write_voc,
    write_yolo,
)

ORANGE, GREY = (204, 102, 51), (120, 120, 120)


def make_solid_image(colour, mode="RGB"):
    """Return an image of one `colour`, converted to `mode`."""
    return Image.new("RGB", (WIDTH, HEIGHT), colour).convert(mode)


@pytest.mark.parametrize(
    ("image", "image_format", "name", "colour"),
    [
        (make_solid_image(GREY, "L"), "JPEG", "a.jpg", GREY),
        (make_solid_image(GREY, "LA"), "PNG", "a.png", GREY),
        (make_solid_image(ORANGE, "CMYK"), "JPEG", "a.jpeg", ORANGE),
        (make_solid_image(ORANGE, "CMYK"), "TIFF", "a.tif", ORANGE),
        (make_solid_image(ORANGE, "RGBA"), "PNG", "a.png", ORANGE),
        (make_solid_image(ORANGE, "P"), "PNG", "a.png", ORANGE),
        (Image.new("I;16", (WIDTH, HEIGHT), 120 * 257), "PNG", "a.png", GREY),
        (Image.new("I;16", (WIDTH, HEIGHT), 120 * 257), "TIFF", "a.tiff", GREY),
        (make_solid_image(ORANGE), "PNG", "a.jpg", ORANGE),
        (make_solid_image(ORANGE), "JPEG", "a.JPG", ORANGE),
        (make_solid_image(ORANGE), "BMP", "a.bmp", ORANGE),
        (make_solid_image(ORANGE), "WEBP", "a.webp", ORANGE),
    ],
)
def test_load_image_converts_every_mode_to_rgb(tmp_path, image, image_format, name, colour):
    (write_voc(tmp_path) / "JPEGImages/a.jpg").unlink()
    image.save(tmp_path / "JPEGImages" / name, image_format)
    pixels = load_image(open_dataset_at(tmp_path).train, 0)
    assert (pixels.shape, pixels.dtype) == ((HEIGHT, WIDTH, 3), np.uint8)
    assert np.abs(pixels.astype(int) - colour).max() <= 3


def save_oriented_image(path, orientation):
    """Save a white patch with EXIF `orientation`. Return the stored and the upright image."""
    stored = Image.new("RGB", (WIDTH, HEIGHT))
    stored.paste("white", (8, 8, 32, 16))
    exif = Image.Exif()
    exif[274] = orientation
    stored.save(path, exif=exif, quality=100)
    with Image.open(path) as saved:
        return stored, ImageOps.exif_transpose(saved)


def find_patch_box(image):
    """Return the bounding box of the white pixels of `image`."""
    return image.convert("L").point(lambda value: 255 * (value > 127)).getbbox()


def assert_box_matches_patch(split):
    """Assert that the first sample's box and size agree with its pixels."""
    pixels, boxes, _ = load_training_sample(split, 0)
    assert boxes.round().tolist() == [list(find_patch_box(Image.fromarray(pixels)))]
    assert split.sizes[0].tolist() == [pixels.shape[1], pixels.shape[0]]


@pytest.mark.parametrize(
    ("orientation", "suffix"), [*((n, "jpg") for n in range(1, 9)), (6, "png"), (6, "tif")]
)
def test_boxes_annotated_on_upright_image_align_with_pixels(tmp_path, orientation, suffix):
    (write_voc(tmp_path) / "JPEGImages/a.jpg").unlink()
    _, upright = save_oriented_image(tmp_path / f"JPEGImages/a.{suffix}", orientation)
    write_file(
        tmp_path / "Annotations/a.xml",
        render_voc_xml([("dog", find_patch_box(upright))], upright.size),
    )
    assert_box_matches_patch(open_dataset_at(tmp_path).train)


def test_boxes_annotated_on_stored_orientation_align_with_warning(tmp_path):
    stored, _ = save_oriented_image(write_voc(tmp_path) / "JPEGImages/a.jpg", 6)
    write_file(
        tmp_path / "Annotations/a.xml",
        render_voc_xml([("dog", find_patch_box(stored))], stored.size),
    )
    dataset = open_dataset_at(tmp_path)
    assert_box_matches_patch(dataset.train)
    assert "EXIF" in dataset.warnings[0]


def test_yolo_coordinates_are_relative_to_upright_image(tmp_path):
    save_oriented_image(write_yolo(tmp_path) / "images/train/a.jpg", 6)
    write_file(tmp_path / "labels/train/a.txt", f"0 {36 / 48} {20 / 64} {8 / 48} {24 / 64}")
    assert_box_matches_patch(open_dataset_at(tmp_path).train)


def test_annotated_size_that_matches_no_orientation_is_rejected(tmp_path):
    write_file(write_voc(tmp_path) / "Annotations/c.xml", render_voc_xml([], (128, 96)))
    with pytest.raises(InputError, match=r"c\.jpg: the image is 64x48, but is annotated as 128x96"):
        open_dataset_at(tmp_path)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_missing_and_truncated_images_are_listed_or_skipped_on_request(tmp_path, image_format):
    images = write_voc(tmp_path) / "JPEGImages"
    Image.open(images / "a.jpg").save(images / "b.jpg", image_format)
    write_file(images / "b.jpg", (images / "b.jpg").read_bytes()[:-400])
    write_file(images / "c.jpg", b"")
    (images / "e.jpg").unlink()
    expected_pattern = r"(?s)b\.jpg: .*truncated.*c\.jpg.*e\.jpg: .*missing.*data\.skip_bad"
    with pytest.raises(InputError, match=expected_pattern):
        open_dataset_at(tmp_path)
    dataset = open_dataset_at(tmp_path, skip_bad=True)
    assert (list(get_annotations(dataset.train)), list(get_annotations(dataset.eval))) == (
        ["a"],
        ["d"],
    )
    assert "3 bad images are skipped" in dataset.warnings[0]


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [13_000, 100_000])
def test_oversized_image_is_rejected_from_its_header(tmp_path, side):
    path = write_voc(tmp_path) / "JPEGImages/a.jpg"
    make_solid_image(GREY).save(path, "PNG")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    write_file(path, content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"a\.jpg: .*limit of 150,000,000 pixels"):
        open_dataset_at(tmp_path)
