"""Resizing of images to a network's input, and mapping of boxes back to the image."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from detectors.config.model import Size, get_height_and_width

Image = NDArray[np.uint8]  # (H, W, 3) RGB

PADDING_VALUE = 114
# A letterbox is rendered at twice its size and then halved, which reduces aliasing.
OVERSAMPLING = 2


def stretch_image(image: Image, size: Size) -> Image:
    """Resize `image` bilinearly to `size`, without preserving its aspect ratio."""
    height, width = get_height_and_width(size)
    return np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR))


@dataclass(frozen=True)
class Letterbox:
    """A resize that preserves the aspect ratio, with grey padding at the right and bottom."""

    height: int
    width: int

    def compute_content_size(self, widths: Any, heights: Any) -> tuple[Any, Any]:
        """Return the integer width and height, in input pixels, that images of these sizes occupy.

        `widths` and `heights` are integer NumPy arrays or torch tensors.
        """
        content_width = (widths * self.height + heights // 2) // heights
        content_height = (heights * self.width + widths // 2) // widths
        return content_width.clip(1, self.width), content_height.clip(1, self.height)

    def compute_input_extent(self, widths: Any, heights: Any) -> tuple[Any, Any]:
        """Return the input's width and height in each image's pixels, to invert the letterbox."""
        content_width, content_height = self.compute_content_size(widths, heights)
        return widths * self.width / content_width, heights * self.height / content_height

    def __call__(self, image: Image) -> Image:
        return stretch_image(self.render_oversampled(image), (self.height, self.width))

    def render_oversampled(self, image: Image) -> Image:
        """Return the letterboxed `image` at `OVERSAMPLING` times the input size."""
        content_width, content_height = (
            int(OVERSAMPLING * side)
            for side in self.compute_content_size(*_get_width_and_height(image))
        )
        padding = (
            OVERSAMPLING * self.height - content_height,
            OVERSAMPLING * self.width - content_width,
        )
        content, border = stretch_image(image, (content_height, content_width)), cv2.BORDER_CONSTANT
        return np.asarray(
            cv2.copyMakeBorder(
                content, 0, padding[0], 0, padding[1], border, value=[PADDING_VALUE] * 3
            )
        )

    def render_for_training(
        self, image: Image, boxes: NDArray
    ) -> tuple[Image, NDArray[np.float32]]:
        """Return the oversampled letterbox and `boxes` on it, in pixels.

        Augmentation downscales it.
        """
        canvas = self.render_oversampled(image)
        fractions = boxes / np.tile(self.compute_input_extent(*_get_width_and_height(image)), 2)
        return canvas, (fractions * np.tile(_get_width_and_height(canvas), 2)).astype(np.float32)


def _get_width_and_height(image: Image) -> NDArray[np.int64]:
    return np.array(image.shape[1::-1])
