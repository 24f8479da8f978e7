"""A contact sheet that previews a recipe's augmentation on a dataset."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from detectors.base.errors import InputError
from detectors.data.samples import load_training_sample
from detectors.data.split import Split
from detectors.ops.drawing import build_image_grid, draw_boxes

_ROW_COUNT, _VIEW_COUNT, _TILE_PIXELS, _GAP_PIXELS = 6, 3, 320, 4


def write_contact_sheet(
    split: Split, view: Callable[[int, np.random.Generator], Any], path: Path
) -> None:
    """Write a grid to `path` with one row per sampled image: the original, then augmented views.

    `view(image_index, rng)` returns the pixels, fractional boxes and labels of one view.
    """
    rng = np.random.default_rng(0)
    has_objects = np.diff(split.offsets) > 0
    images = sorted(rng.permutation(len(split)).tolist(), key=lambda i: not has_objects[i])[
        :_ROW_COUNT
    ]
    views = []
    for image in images:
        pixels, boxes, labels = load_training_sample(split, image)
        views.append((pixels, boxes / np.tile(pixels.shape[1::-1], 2), labels))
        views += [view(image, rng) for _ in range(_VIEW_COUNT)]
    tiles = [_draw_tile(split.classes, *view) for view in views]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        build_image_grid(tiles, _VIEW_COUNT + 1, (_TILE_PIXELS + _GAP_PIXELS,) * 2).save(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot be written as an image: {error}", "--sheet", path) from None


def _draw_tile(classes: tuple, pixels: NDArray, fractions: NDArray, labels: NDArray) -> Image.Image:
    tile = ImageOps.contain(Image.fromarray(pixels), (_TILE_PIXELS, _TILE_PIXELS))
    boxes = zip((fractions * np.tile(tile.size, 2)).tolist(), labels.tolist(), strict=True)
    draw_boxes(tile, [(box, label, classes[label]) for box, label in boxes])
    return tile
