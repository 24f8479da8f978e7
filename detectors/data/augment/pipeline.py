"""The augmentation components. Each is a pure function of its sample and random generator."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated, Literal

import cv2
import numpy as np
from pydantic import AfterValidator, Field, NonNegativeFloat

from detectors.config.evaluation import Fraction
from detectors.config.model import Size
from detectors.config.schema import Added, make_validation_error
from detectors.data.augment.canvas import Boxes, Canvas, Labels
from detectors.data.augment.colour import distort_colours
from detectors.data.augment.crops import CropRule, CropSampler
from detectors.data.resizing import Image

Interpolation = Literal["linear", "area", "nearest", "cubic", "lanczos"]
_INTERPOLATIONS: dict[Interpolation, int] = {
    "linear": cv2.INTER_LINEAR,
    "area": cv2.INTER_AREA,
    "nearest": cv2.INTER_NEAREST_EXACT,  # plain INTER_NEAREST shifts the image off its boxes
    "cubic": cv2.INTER_CUBIC,
    "lanczos": cv2.INTER_LANCZOS4,
}


def _validate_ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise make_validation_error("", f"should be [lowest, highest], not {list(bounds)}")
    return bounds


SideFraction = Annotated[float, Field(gt=0, le=1)]
Ratio = Annotated[float, Field(ge=1, le=100)]
FactorRange = Annotated[
    tuple[NonNegativeFloat, NonNegativeFloat], AfterValidator(_validate_ascending)
]


@dataclass(frozen=True)
class Flip:
    """Resize bilinearly and flip horizontally at random.

    Options:
    - `mirror_probability`: probability of a horizontal flip.
    """

    size: Size
    mean_colour: tuple[int, int, int]
    _: KW_ONLY
    mirror_probability: Fraction = 0.5

    def __call__(
        self, image: Image, boxes: Boxes, labels: Labels, rng: np.random.Generator
    ) -> tuple[Image, Boxes, Labels]:
        """Return `image` at `size`, pixel `boxes` as float32 fractions, and `labels`."""
        mirror = rng.random() < self.mirror_probability
        canvas = Canvas.from_image(image, boxes, labels)
        return *canvas.render(self.size, self.mean_colour, cv2.INTER_LINEAR, mirror), labels


@dataclass(frozen=True, kw_only=True)
class SsdAugment(Flip):
    """Distort colours, expand, crop, resize and flip, as in the original SSD.

    Options:
    - `colour_probability`: probability of each of the four colour distortions.
    - `brightness`: maximum absolute shift of the pixel values, out of 255.
    - `contrast`, `saturation`: [minimum, maximum] of the random factor.
    - `hue`: maximum absolute hue rotation, where 180 is a full circle.
    - `expand_probability`: probability of pasting the image on a larger canvas of the backbone's
      mean colour.
    - `expand_scale`: maximum ratio of the canvas's side to the image's.
    - `expand_aspect`: maximum factor by which expansion changes the aspect ratio.
    - `crop_first`: crop before expanding.
    - `crop_rule`: acceptance rule for a crop. With `caffe`, some object must reach the IoU. With
      `lrf`, every object must, and one must be centred inside. With `torchvision`, some object that
      is centred inside must.
    - `crop_ious`: minimum IoU of each crop sampler; an empty list disables cropping.
    - `crop_scale`: [minimum, maximum] side of the crop, as a fraction of the canvas's.
    - `crop_aspect`: maximum aspect ratio of the crop, in either direction.
    - `crop_tries`: number of candidate crops per sampler.
    - `min_side`: boxes with a side of at most this fraction of the output are dropped.
    - `fall_back`: if no box remains, use the resized original image with all its boxes.
    - `interpolations`: resize filters, of which one is drawn for each image.
    - `mirror_probability`: probability of a horizontal flip.
    """

    colour_probability: Fraction = 0.5
    brightness: Annotated[float, Field(ge=0, le=255)] = 32
    contrast: FactorRange = (0.5, 1.5)
    saturation: FactorRange = (0.5, 1.5)
    hue: Annotated[float, Field(ge=0, le=90)] = 18
    expand_probability: Fraction = 0.5
    expand_scale: Ratio = 4
    expand_aspect: Ratio = 1
    crop_first: bool = False
    crop_rule: CropRule = "caffe"
    crop_ious: tuple[Fraction, ...] = (0, 0.1, 0.3, 0.5, 0.7, 0.9)
    crop_scale: Annotated[
        tuple[SideFraction, SideFraction], AfterValidator(_validate_ascending)
    ] = (0.3, 1)
    crop_aspect: Ratio = 2
    crop_tries: Annotated[int, Field(gt=0, le=10_000)] = 50
    min_side: Annotated[float, Field(ge=0, lt=1)] = 0
    fall_back: Annotated[bool, Added(False)] = False
    interpolations: Annotated[tuple[Interpolation, ...], Field(min_length=1)] = tuple(
        _INTERPOLATIONS
    )

    def __call__(
        self, image: Image, boxes: Boxes, labels: Labels, rng: np.random.Generator
    ) -> tuple[Image, Boxes, Labels]:
        crop = CropSampler(
            self.crop_rule, self.crop_ious, self.crop_scale, self.crop_aspect, self.crop_tries
        )
        canvas = original = Canvas.from_image(image, boxes, labels)
        for step in (crop, self._expand_canvas) if self.crop_first else (self._expand_canvas, crop):
            canvas = step(canvas, rng)
        interpolation = self.interpolations[rng.integers(len(self.interpolations))]
        image, boxes = canvas.render(
            self.size,
            self.mean_colour,
            _INTERPOLATIONS[interpolation],
            mirror=rng.random() < self.mirror_probability,
            recolour=self._sample_colour_distortion(rng),
        )
        is_large_enough = (boxes[:, 2:] - boxes[:, :2] > self.min_side).all(1)
        if self.fall_back and len(labels) and not is_large_enough.any():
            rendered = original.render(
                self.size, self.mean_colour, _INTERPOLATIONS[interpolation], False
            )
            return *rendered, labels
        return image, boxes[is_large_enough], canvas.labels[is_large_enough]

    def _expand_canvas(self, canvas: Canvas, rng: np.random.Generator) -> Canvas:
        if rng.random() >= self.expand_probability:
            return canvas
        scale = rng.uniform(1, self.expand_scale)
        max_aspect = min(self.expand_aspect, scale * scale)
        aspect_factor = math.sqrt(rng.uniform(1 / max_aspect, max_aspect))
        padding_x = max(int(canvas.width * scale * aspect_factor) - canvas.width, 0)
        padding_y = max(int(canvas.height * scale / aspect_factor) - canvas.height, 0)
        left, top = int(padding_x * rng.random()), int(padding_y * rng.random())
        return canvas.expand(canvas.width + padding_x, canvas.height + padding_y, left, top)

    def _sample_colour_distortion(self, rng: np.random.Generator) -> partial[Image]:
        def sample_parameter(low: float, high: float, identity: float) -> float:
            return rng.uniform(low, high) if rng.random() < self.colour_probability else identity

        return partial(
            distort_colours,
            brightness=sample_parameter(-self.brightness, self.brightness, 0),
            contrast=sample_parameter(*self.contrast, 1),
            saturation=sample_parameter(*self.saturation, 1),
            hue=sample_parameter(-self.hue, self.hue, 0),
        )


@dataclass(frozen=True, kw_only=True)
class LrfAugment(SsdAugment):
    """Crop, distort colours, expand, resize and flip, as in LRF-Net's released code.

    It has the options of `ssd`, with other defaults for these:
    - `expand_probability`: probability of pasting the image on a larger canvas.
    - `expand_aspect`: maximum factor by which expansion changes the aspect ratio.
    - `crop_first`: crop before expanding.
    - `crop_rule`: acceptance rule for a crop. With `lrf`, every object must reach the IoU, and one
      must be centred inside.
    - `min_side`: boxes with a side of at most this fraction of the output are dropped.
    """

    expand_probability: Fraction = 0.6
    expand_aspect: Ratio = 2
    crop_first: bool = True
    crop_rule: CropRule = "lrf"
    min_side: Annotated[float, Field(ge=0, lt=1)] = 0.01
