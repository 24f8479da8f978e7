"""Anchor generators.

Each has `per_cell`, the anchors per cell on each level, and `boxes` (N, 4): cx, cy, w, h as
fractions of the input, ordered by level, row, column and shape.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from pydantic import PositiveFloat

from detectors.base.errors import InputError
from detectors.config.model import Size, get_height_and_width
from detectors.maps import Shape, Shapes, list_levels

AnchorsPerCell = Literal[2, 4, 6]

# Without `sizes`, the first and last levels get these fractions of the input (ISSD320's).
_DEFAULT_MIN_SIZE, _DEFAULT_MAX_SIZE = 25 / 320, 200 / 320


class DefaultBoxes:
    """SSD's default boxes: two squares, then aspect ratios 2, 1/2, 3 and 1/3.

    Options:
    - `sizes`: the anchor size in pixels for each level, and optionally one more, which sets the
      last level's second square. The default spans 7.8% to 62.5% of the input geometrically.
    - `reference`: the input size that `sizes` and `steps` refer to; anchors then scale with
      `model.size`. A non-square input counts as the square of equal area.
    - `per_cell`: the anchors per cell (2, 4 or 6), as one value or one per level.
    - `steps`: the spacing of the centres on each level, in pixels. It applies at the `reference`
      size if it matches the grids. Otherwise centres are spaced evenly.
    - `clamp`: true clamps centres and sizes to [0, 1], as LRF does. `sizes` clamps only the sizes,
      as torchvision does.
    """

    def __init__(
        self,
        shapes: Shapes,
        size: Size,
        *,
        sizes: tuple[PositiveFloat, ...] | None = None,
        reference: PositiveFloat | None = None,
        per_cell: AnchorsPerCell | tuple[AnchorsPerCell, ...] = 6,
        steps: tuple[PositiveFloat, ...] | None = None,
        clamp: bool | Literal["sizes"] = False,
    ) -> None:
        if steps and not reference:
            raise InputError("is required: the input size that `steps` are for", "reference")
        levels = [shapes[name] for name in list_levels(shapes)]
        height, width = get_height_and_width(size)
        mean_side = math.sqrt(height * width)
        axis_scales = mean_side / np.array([width, height])
        self.per_cell = [per_cell] * len(levels) if isinstance(per_cell, int) else list(per_cell)
        if sizes is None:
            sides = np.geomspace(_DEFAULT_MIN_SIZE, _DEFAULT_MAX_SIZE, len(levels)).tolist()
        else:
            sides = [side / (reference or mean_side) for side in sizes]
        if len(sides) - len(levels) not in (0, 1):
            raise _create_length_error("sizes", sides, shapes)
        sides.append(2 * sides[-1])  # for the last level's second square, unless `sizes` has one
        if len(self.per_cell) != len(levels):
            raise _create_length_error("per_cell", self.per_cell, shapes)

        spacings = _compute_spacings(
            levels, mean_side, steps if steps and size == reference else ()
        )
        boxes = np.concatenate(
            [
                _tile_anchors(
                    axis_scales * _compute_anchor_sizes(*sides[index : index + 2])[:count],
                    levels[index],
                    spacings[index],
                )
                for index, count in enumerate(self.per_cell)
            ]
        )
        if clamp:
            clamped = boxes[:, 2:] if clamp == "sizes" else boxes
            clamped.clip(0, 1, out=clamped)
        self.boxes = torch.from_numpy(boxes).float()


class AnchorFree:
    """Anchor-free prediction: each cell regresses its distances to the four sides of a box.

    Options:
    - `side`: the side of the initial square box, in cells. That square is also the cell's anchor
      for assigners that need one.
    """

    def __init__(self, shapes: Shapes, *, side: PositiveFloat = 4.0) -> None:
        levels = [shapes[name] for name in list_levels(shapes)]
        spacings = [(1 / level.width, 1 / level.height) for level in levels]
        level_spacings = zip(levels, spacings, strict=True)
        boxes = [
            _tile_anchors(side * np.array([spacing]), level, spacing)
            for level, spacing in level_spacings
        ]
        self.per_cell = [1] * len(levels)
        self.boxes = torch.from_numpy(np.concatenate(boxes)).float()


def _create_length_error(option: str, values: Sequence[object], shapes: Shapes) -> InputError:
    levels = ", ".join(list_levels(shapes))
    return InputError(f"has {len(values)} values, but the levels are {levels}", option)


def _compute_spacings(
    levels: list[Shape], size: float, steps: Sequence[float]
) -> list[tuple[float, float]]:
    """Return the (x, y) distance between each level's centres, as fractions of the input."""
    if [(math.ceil(size / step),) * 2 for step in steps] == [level.grid for level in levels]:
        return [(step / size, step / size) for step in steps]
    return [(1 / level.width, 1 / level.height) for level in levels]


def _compute_anchor_sizes(side: float, next_side: float) -> np.ndarray:
    """Return the (6, 2) widths and heights of one cell's anchors."""
    mean_side = math.sqrt(side * next_side)
    rectangles = [
        (side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in (2, 1 / 2, 3, 1 / 3)
    ]
    return np.array([(side, side), (mean_side, mean_side), *rectangles])


def _tile_anchors(
    anchor_sizes: np.ndarray, level: Shape, spacing: tuple[float, float]
) -> np.ndarray:
    """Return (N, 4) cx, cy, w, h, with each of `anchor_sizes` centred on every cell of `level`."""
    cells = np.stack(np.meshgrid(np.arange(level.width), np.arange(level.height)), axis=-1)
    centres = (cells.reshape(-1, 1, 2) + 0.5) * spacing
    return np.concatenate(np.broadcast_arrays(centres, anchor_sizes), axis=-1).reshape(-1, 4)


PARTS = {"default_boxes": DefaultBoxes, "anchor_free": AnchorFree}
