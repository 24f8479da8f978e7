"""The rows of YOLO's label files: a box, a box with more columns, or a polygon."""

import math
from collections.abc import Sequence

import numpy as np

MAX_CLASSES = 100_000

_MAX_FRACTION = 2.0  # a box may extend past the edge, but a larger value is in pixels
_MIN_AMBIGUOUS_ROWS = 3
_EDGE_TOLERANCE = 0.01
_MIN_OUTSIDE_COUNT = 3

Box = tuple[float, float, float, float]


def parse_row(line: str) -> tuple[int, list[float]]:
    """Return the class id and the remaining columns of `line`.

    Raise ValueError if it is invalid.
    """
    try:
        class_id, *values = map(float, line.split())
    except ValueError:
        raise ValueError(
            f"should be `class x y width height` in numbers, not {line!r:.60}"
        ) from None
    if not (class_id.is_integer() and 0 <= class_id < MAX_CLASSES):
        raise ValueError(f"unknown class {class_id:g}; the limit is 0 to {MAX_CLASSES - 1:,}")
    return int(class_id), values


def extract_box(values: Sequence[float], task: str | None) -> Box:
    """Return x1, y1, x2, y2 of the box that `values` starts with, or of its polygon's bounds."""
    values = values[:4] if task == "pose" or len(values) == 5 else values
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"has {len(values) + 1} numbers, not `class x y width height`")
    if max(values) > _MAX_FRACTION:
        raise ValueError(f"{max(values):g} is not a fraction of the image's size")
    if len(values) == 4:
        x, y, width, height = values
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    if math.isnan(sum(values)):
        raise ValueError("a coordinate is NaN")
    xs, ys = values[::2], values[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def detect_wrong_box_format(rows: Sequence[Sequence[float]]) -> str | None:
    """Return an error message if a split's boxes are corners, or a top left corner and a size.

    Either shows as boxes that leave the image as YOLO boxes, while all fit in the other format.
    """
    table = np.array([row for row in rows if len(row) == 4]).reshape(-1, 4)
    table = table[(np.abs(table) <= _MAX_FRACTION).all(axis=1)]  # the others have their own error
    if not len(table):
        return None
    first, second = table[:, :2], table[:, 2:]
    is_before_start = first - second / 2 < -_EDGE_TOLERANCE
    is_outside = (is_before_start | (first + second / 2 > 1 + _EDGE_TOLERANCE)).any(axis=1)

    def is_valid(far_corners: np.ndarray) -> bool:
        fits = (first >= -_EDGE_TOLERANCE) & (first <= far_corners)
        fits &= far_corners <= 1 + _EDGE_TOLERANCE
        return bool((~fits.all(axis=1)).sum() <= min(len(table) / 100, is_outside.sum() / 20))

    # Unclipped boxes from a fixed camera may cross one edge only, so both must be crossed.
    crosses_both_edges = is_before_start.sum(axis=0).min() >= _MIN_OUTSIDE_COUNT
    # Large unclipped boxes are valid corners too, but none is small or has a third outside.
    is_implausible = ((second < 0.5) | (first < second / 6)).any(axis=1)
    could_be_corners = is_outside.mean() >= 0.2 and is_implausible.mean() >= 0.1
    min_count = min(is_outside.sum(), is_implausible.sum())
    if could_be_corners and min_count >= _MIN_OUTSIDE_COUNT and is_valid(second):
        box_format = "two corners (x1 y1 x2 y2)"
    elif crosses_both_edges and is_outside.mean() >= 0.01 and is_valid(first + second):
        box_format = "a top left corner and a size"
    else:
        return None
    return (
        f"{is_outside.sum():,} of {len(table):,} boxes extend outside their images, but they fit "
        f"as {box_format}; a row should be `class x_center y_center width height`"
    )


def infer_task(long_rows: Sequence[Sequence[float]]) -> str | None:
    """Return `pose` or `segment` for a split's rows of six or more values, or None if ambiguous."""
    if len(set(map(len, long_rows))) != 1:
        return "segment"
    table = np.array(long_rows)
    box, extra_columns = table[:, :4], table[:, 4:]
    visibility = extra_columns[:, 2::3]
    if extra_columns.shape[1] % 3 == 0 and np.isin(visibility, (0, 1, 2)).all():
        points = extra_columns.reshape(len(extra_columns), -1, 3)[..., :2]
        if (
            extra_columns.shape[1] % 2
            or (visibility == 2).any()
            or _has_points_inside_boxes(points, box)
        ):
            return "pose"
    if (
        extra_columns.shape[1] % 2
        or len(table) < _MIN_AMBIGUOUS_ROWS
        or _is_parallelogram_table(table)
    ):
        return "segment"
    return (
        None
        if _has_points_inside_boxes(extra_columns.reshape(len(extra_columns), -1, 2), box)
        else "segment"
    )


def _has_points_inside_boxes(points: np.ndarray, box: np.ndarray) -> bool:
    """Return whether nearly every row is a box in the image, with its labelled points inside."""
    centre, half = box[:, None, :2], box[:, None, 2:] / 2
    in_image = (np.abs(centre - 0.5) + half <= 0.52).all((1, 2))
    in_box = (np.abs(points - centre) <= 1.2 * half).all(2) | (points == 0).all(2)
    return bool((in_image & (in_box.mean(1) >= 0.8)).mean() >= 0.9)


def _is_parallelogram_table(table: np.ndarray) -> bool:
    """Return whether the rows of `table` are parallelograms, as oriented boxes are."""
    if table.shape[1] != 8:
        return False
    first, second, third, fourth = table.reshape(-1, 4, 2).swapaxes(0, 1)
    return bool(np.median(np.abs(first + third - second - fourth)) < 0.005)
