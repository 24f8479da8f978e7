"""A small mosaic of a run's detections. The choice of images depends only on the split."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from detectors.data.samples import load_image
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.ops.drawing import build_image_grid, draw_boxes

MIN_SAMPLE_SCORE = 0.3
_COLUMN_COUNT, _TILE_SIZE, _MAX_BOXES = 2, (400, 300), 30


def draw_samples(split: Split, detections: Detections) -> bytes:
    """Return a JPEG with ground truth as white boxes, and `detections` in class colours."""
    with_objects = np.flatnonzero(np.diff(split.offsets))
    candidate_indices = with_objects if len(with_objects) else np.arange(len(split))
    image_indices = np.unique(
        candidate_indices[np.linspace(0, len(candidate_indices) - 1, _COLUMN_COUNT**2).astype(int)]
    )
    tiles, buffer = (
        [_draw_tile(split, int(image_index), detections) for image_index in image_indices],
        io.BytesIO(),
    )
    build_image_grid(tiles, _COLUMN_COUNT, _TILE_SIZE).save(buffer, "JPEG", quality=82)
    return buffer.getvalue()


def _draw_tile(split: Split, image_index: int, detections: Detections) -> Image.Image:
    full_image = Image.fromarray(load_image(split, image_index))
    tile = ImageOps.contain(
        full_image, (_TILE_SIZE[0] - 4, _TILE_SIZE[1] - 4), Image.Resampling.BILINEAR
    )
    scale = np.array([tile.width / full_image.width, tile.height / full_image.height] * 2)

    def scale_box(box: np.ndarray) -> list[float]:
        clipped = (box * scale).clip(0, tile.size * 2)
        return np.sort(clipped.reshape(2, 2), axis=0).ravel().tolist()

    for box in split.boxes[split.offsets[image_index] : split.offsets[image_index + 1]]:
        ImageDraw.Draw(tile).rectangle(scale_box(box), outline="white")
    indices = np.flatnonzero(
        (detections.images == image_index) & (detections.scores >= MIN_SAMPLE_SCORE)
    )
    ascending_indices = indices[np.argsort(detections.scores[indices], kind="stable")][-_MAX_BOXES:]
    top_detections = detections.take(ascending_indices)
    rows = zip(top_detections.boxes, top_detections.labels, top_detections.scores, strict=True)
    draw_boxes(tile, [(scale_box(b), n, f"{split.classes[n][:20]} {s:.2f}") for b, n, s in rows])
    return tile
