"""Loading of one image and its boxes for training and evaluation."""

import numpy as np
from numpy.typing import NDArray

from detectors.base.errors import InputError, translate_os_errors
from detectors.data.annotations import ROUNDING_TOLERANCE
from detectors.data.diagnostics import Problem
from detectors.data.images import compute_image_digest, decode_image
from detectors.data.split import Split

_EDGE_TOLERANCE = 0.01  # pixels; YOLO's six decimals can round to just outside the image


def load_image(split: Split, image: int) -> NDArray[np.uint8]:
    """Return the (H, W, 3) RGB image with index `image`, oriented as it was annotated."""
    path = split.path(image)
    orientation = 1 if split.orientations is None else int(split.orientations[image])
    with translate_os_errors("read", path):
        content = path.read_bytes()
    # Checked on every read, since results are stored under the digest that the images had at
    # planning.
    if split.contents is not None and compute_image_digest(content) != split.contents[image]:
        message = "has changed since the study was planned; run the study again"
        raise InputError(message, source=path)
    if (pixels := decode_image(content, orientation)) is None:
        raise InputError("is no longer a readable image", source=path)
    return pixels


def _get_ignore_regions(split: Split, image: int) -> NDArray[np.float64]:
    return split.ignore_boxes[split.ignore_offsets[image] : split.ignore_offsets[image + 1]]


def load_masked_image(split: Split, image: int) -> NDArray[np.uint8]:
    """Return the image with index `image`, with its ignore regions filled with black."""
    pixels = load_image(split, image)
    for region in _get_ignore_regions(split, image):
        left, top, right, bottom = (max(round(value), 0) for value in region.tolist())
        pixels[top:bottom, left:right] = 0
    return pixels


def load_training_sample(
    split: Split, image: int
) -> tuple[NDArray[np.uint8], NDArray[np.float32], NDArray[np.int64]]:
    """Return the masked image, its usable boxes (n, 4) in pixels, and their labels (n,)."""
    pixels, regions = load_masked_image(split, image), _get_ignore_regions(split, image)
    object_slice = slice(split.offsets[image], split.offsets[image + 1])
    height, width = pixels.shape[:2]
    boxes, has_area = _clip_boxes(
        split.boxes[object_slice], np.array([width, height] * 2), split.point_side
    )
    usable = has_area & ~split.crowd[object_slice]
    for region in regions:  # a fully masked object would be a black positive example
        usable &= ~((boxes[:, :2] >= region[:2]) & (boxes[:, 2:] <= region[2:])).all(axis=1)
    return (
        pixels,
        boxes[usable].astype(np.float32),
        split.labels[object_slice][usable].astype(np.int64),
    )


def _clip_boxes(
    boxes: NDArray[np.float64], limits: NDArray[np.floating], point_side: float
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return `boxes` clipped to `limits` (w, h, w, h), and a mask of those with area."""
    clipped = np.minimum(np.maximum(boxes, 0), limits)
    has_annotated_extent = boxes[:, 2:] - boxes[:, :2] > point_side + ROUNDING_TOLERANCE
    rounded = clipped.astype(np.float32)  # the precision used in training
    has_area = has_annotated_extent & (rounded[:, 2:] > rounded[:, :2])
    return clipped, has_area[:, 0] & has_area[:, 1]


def clip_split_boxes(split: Split) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return all (M, 4) boxes clipped to their images, and an (M,) mask of those with area."""
    limits = np.tile(np.where(split.sizes > 0, split.sizes, np.inf), 2)
    return _clip_boxes(split.boxes, limits[split.owners()], split.point_side)


def find_box_problems(split: Split) -> list[Problem]:
    """Return a problem for each box that training drops or clips."""
    clipped, has_area = clip_split_boxes(split)
    # Many tools write zero-based VOC corners, which fall one pixel outside the image.
    tolerance = np.array([split.point_side, split.point_side, 0, 0]) + _EDGE_TOLERANCE
    outside = (np.abs(clipped - split.boxes) > tolerance).any(axis=1)
    image_indices, problems = split.owners(), []
    for object_index in np.flatnonzero(~has_area | outside):
        image = image_indices[object_index]
        kind, consequence = "zero_size", "has no area inside the image and is not trained on"
        if has_area[object_index]:
            kind, consequence = "past_edge", "runs past the edge and is clipped for training"
        description = (
            f"object {object_index - split.offsets[image] + 1} "
            f"({split.classes[split.labels[object_index]]})"
        )
        problems.append(Problem(kind, str(split.path(image)), f"{description} {consequence}"))
    return problems
