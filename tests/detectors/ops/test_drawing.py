"""Captions in any script are rendered with distinct glyphs."""

from PIL import Image

from detectors.ops.drawing import draw_boxes


def test_non_ascii_captions_give_distinct_images():
    images = []
    for caption in ("猫", "狗", "é", "ü", "α", "б"):
        image = Image.new("RGB", (120, 40))
        draw_boxes(image, [([2, 2, 110, 30], 0, caption)])
        images.append(image.tobytes())
    assert len(set(images)) == 6
