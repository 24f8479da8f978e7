"""Augmentations that combine samples. `draw()` returns another augmented sample."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from detectors.config.evaluation import Fraction
from detectors.data.augment.canvas import Boxes, Labels
from detectors.data.resizing import Image

Sample = tuple[Image, Boxes, Labels]  # at the input's size, with boxes as fractions

_BETA_CONCENTRATION = 32  # of the distribution of the blend weight, as in YOLOv5


@dataclass(frozen=True, kw_only=True)
class Mixup:
    """Blend two samples with about equal weights, and keep the objects of both.

    Options:
    - `probability`: probability that a sample is blended.
    """

    probability: Fraction = 0.5

    def __call__(
        self, sample: Sample, draw: Callable[[], Sample], rng: np.random.Generator
    ) -> Sample:
        if rng.random() >= self.probability:
            return sample
        weight, other = rng.beta(_BETA_CONCENTRATION, _BETA_CONCENTRATION), draw()
        image = np.asarray(cv2.addWeighted(sample[0], weight, other[0], 1 - weight, 0), np.uint8)
        return image, np.concatenate([sample[1], other[1]]), np.concatenate([sample[2], other[2]])


@dataclass(frozen=True, kw_only=True)
class Mosaic:
    """Tile windows from four samples around a random point. Objects keep their size.

    Options:
    - `probability`: probability that a sample becomes a mosaic.
    - `min_visible`: fraction of an object's area that must be visible for it to be kept.
    - `mixup`: probability of blending the result with a second mosaic.
    """

    probability: Fraction = 1.0
    min_visible: Fraction = 0.25
    mixup: Fraction = 0.0

    def __call__(
        self, sample: Sample, draw: Callable[[], Sample], rng: np.random.Generator
    ) -> Sample:
        def maybe_tile(first: Sample) -> Sample:
            should_tile = rng.random() < self.probability
            return (
                self._tile_samples([first, draw(), draw(), draw()], rng) if should_tile else first
            )

        return Mixup(probability=self.mixup)(maybe_tile(sample), lambda: maybe_tile(draw()), rng)

    def _tile_samples(self, samples: list[Sample], rng: np.random.Generator) -> Sample:
        image = np.empty_like(samples[0][0])
        width, height = image_size = np.array(image.shape[1::-1])
        x, y = (image_size * rng.uniform(0.25, 0.75, 2)).astype(int)
        tiles = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        boxes, labels = [], []
        for tile_index, (pixels, sample_boxes, sample_labels) in zip(
            rng.permutation(4), samples, strict=True
        ):
            left, top, right, bottom = tiles[tile_index]
            dx, dy = rng.integers([-left, -top], [width - right, height - bottom], endpoint=True)
            image[top:bottom, left:right] = pixels[top + dy : bottom + dy, left + dx : right + dx]
            shifted = sample_boxes * np.tile(image_size, 2) - [dx, dy] * 2
            clipped = shifted.clip([left, top] * 2, [right, bottom] * 2)
            is_visible = (_compute_areas(clipped) >= self.min_visible * _compute_areas(shifted)) & (
                _compute_areas(clipped) >= 1
            )
            boxes.append(clipped[is_visible] / np.tile(image_size, 2))
            labels.append(sample_labels[is_visible])
        return image, np.concatenate(boxes).astype(np.float32), np.concatenate(labels)


def _compute_areas(boxes: Boxes) -> np.ndarray:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(1))


PARTS = {"mosaic": Mosaic, "mixup": Mixup}
