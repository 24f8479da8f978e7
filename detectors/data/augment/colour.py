"""Photometric distortion on 8-bit images. OpenCV's arithmetic rounds and saturates."""

import cv2
import numpy as np

from detectors.data.resizing import Image

_HUE_RANGE = 180  # OpenCV's full circle on 8 bits


def distort_colours(
    image: Image, *, brightness: float, contrast: float, saturation: float, hue: float
) -> Image:
    """Add `brightness`, scale by `contrast` and `saturation`, then rotate by `hue`."""
    result: np.ndarray = image
    if brightness:
        result = cv2.addWeighted(result, 1, result, 0, round(brightness))
    if contrast != 1:
        result = cv2.convertScaleAbs(result, alpha=contrast)
    if (saturation, hue) != (1, 0):
        hues, saturations, values = cv2.split(cv2.cvtColor(result, cv2.COLOR_RGB2HSV))
        if hue:
            hues = cv2.LUT(hues, ((np.arange(256) + round(hue)) % _HUE_RANGE).astype(np.uint8))
        saturations = cv2.convertScaleAbs(saturations, alpha=saturation)
        result = cv2.cvtColor(cv2.merge([hues, saturations, values]), cv2.COLOR_HSV2RGB)
    return result
