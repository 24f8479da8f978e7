"""Lazy crops and expansions of an image. No pixel is copied until the canvas is rendered."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from detectors.config.model import Size, get_height_and_width
from detectors.data.resizing import Image

Boxes = NDArray[np.floating]  # (n, 4) x1, y1, x2, y2
Labels = NDArray[np.int64]  # (n,)
Window = tuple[int, int, int, int]  # left, top, right, bottom


def is_centred_in(boxes: Boxes, windows: NDArray) -> NDArray[np.bool_]:
    """Return a (T, n) mask of which of n `boxes` have their centre strictly inside T `windows`."""
    x, y = (boxes[:, :2] + boxes[:, 2:]).T / 2
    left, top, right, bottom = windows.T[:, :, None]
    return (left < x) & (x < right) & (top < y) & (y < bottom)


@dataclass(frozen=True)
class Canvas:
    """A canvas of `width` by `height` with `pixels` pasted at `left`, `top`, and its objects."""

    pixels: Image
    left: int
    top: int
    width: int
    height: int
    boxes: Boxes
    labels: Labels

    @classmethod
    def from_image(cls, image: Image, boxes: Boxes, labels: Labels) -> Self:
        """Return a canvas that `image` fills. `boxes` are in pixels."""
        return cls(image, 0, 0, image.shape[1], image.shape[0], boxes.astype(np.float64), labels)

    def expand(self, width: int, height: int, left: int, top: int) -> Self:
        """Return a canvas of `width` by `height` with this one pasted at `left`, `top`."""
        boxes = self.boxes + np.array([left, top, left, top])
        return replace(
            self, left=self.left + left, top=self.top + top, width=width, height=height, boxes=boxes
        )

    def crop(self, window: Window) -> Self:
        """Return the region `window`. Objects centred inside it are kept and clipped."""
        left, top, right, bottom = window
        width, height = right - left, bottom - top
        is_inside = is_centred_in(self.boxes, np.array([window]))[0]
        boxes = self.boxes[is_inside] - np.array([left, top, left, top])
        rows = slice(max(top - self.top, 0), max(bottom - self.top, 0))
        columns = slice(max(left - self.left, 0), max(right - self.left, 0))
        return type(self)(
            self.pixels[rows, columns],
            max(self.left - left, 0),
            max(self.top - top, 0),
            width,
            height,
            np.minimum(np.maximum(boxes, 0), [width, height, width, height]),
            self.labels[is_inside],
        )

    def render(
        self,
        size: Size,
        fill: tuple[int, int, int],
        interpolation: int,
        mirror: bool,
        recolour: Callable[[Image], Image] = np.asarray,
    ) -> tuple[Image, Boxes]:
        """Return the image at `size`, and its boxes as float32 fractions.

        The pasted image is aligned to output pixels, and the boxes follow that rounding. `recolour`
        applies only to the pasted image, so the background keeps the colour `fill`.
        """
        output_height, output_width = get_height_and_width(size)
        if not self.pixels.size:
            return _create_background(output_height, output_width, fill), np.empty(
                (0, 4), np.float32
            )
        rows, columns = self.pixels.shape[:2]
        x, width = _scale_interval(self.left, columns, self.width, output_width)
        y, height = _scale_interval(self.top, rows, self.height, output_height)
        patch = _resize_pixels(self.pixels, width, height, interpolation)
        boxes = (self.boxes - [self.left, self.top] * 2) * ([width / columns, height / rows] * 2)
        if mirror:
            patch, x = cv2.flip(patch, 1), output_width - x - width
            boxes[:, ::2] = width - boxes[:, 2::-2]
        image = patch = recolour(patch)
        if (width, height) != (output_width, output_height):
            image = _create_background(output_height, output_width, fill)
            image[y : y + height, x : x + width] = patch
        return image, ((boxes + [x, y] * 2) / ([output_width, output_height] * 2)).clip(
            0, 1
        ).astype(np.float32)


def _resize_pixels(pixels: Image, width: int, height: int, interpolation: int) -> np.ndarray:
    if interpolation == cv2.INTER_AREA and (width > pixels.shape[1] or height > pixels.shape[0]):
        interpolation = cv2.INTER_LINEAR  # OpenCV's INTER_AREA is off centre when enlarging
    if interpolation != cv2.INTER_LANCZOS4:
        return cv2.resize(pixels, (width, height), interpolation=interpolation)
    # OpenCV vectorises this filter only for floats, which is faster even with the conversions.
    floats = cv2.resize(pixels.astype(np.float32), (width, height), interpolation=interpolation)
    return cv2.addWeighted(floats, 1, floats, 0, 0, dtype=cv2.CV_8U)


def _scale_interval(start: int, length: int, source_size: int, target_size: int) -> tuple[int, int]:
    """Scale an interval from `source_size` to `target_size`.

    Return its start and a length of 1 or more.
    """
    scaled_start = min(round(start * target_size / source_size), target_size - 1)
    return scaled_start, max(round((start + length) * target_size / source_size) - scaled_start, 1)


def _create_background(height: int, width: int, fill: tuple[int, int, int]) -> Image:
    background = np.empty((height, width, 3), np.uint8)
    background[0] = fill
    background[1:] = background[0]  # copying rows is far faster than broadcasting one pixel
    return background
