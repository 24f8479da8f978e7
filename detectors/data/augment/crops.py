"""SSD's IoU-constrained random crop, under the rules of three implementations."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from detectors.data.augment.canvas import Boxes, Canvas, is_centred_in

CropRule = Literal["caffe", "lrf", "torchvision"]


@dataclass(frozen=True)
class CropSampler:
    """A random crop, with one sampler per minimum IoU in `ious` and the option of not cropping."""

    rule: CropRule
    ious: tuple[float, ...]
    scale: tuple[float, float]
    aspect: float
    tries: int

    def __call__(self, canvas: Canvas, rng: np.random.Generator) -> Canvas:
        if not len(canvas.boxes):
            return canvas
        for choice in self._draw_sampler_indices(rng):
            if choice == len(self.ious):
                break
            windows = self._sample_windows(canvas, rng)
            accepted = np.flatnonzero(self._check_windows(windows, canvas.boxes, self.ious[choice]))
            if len(accepted):
                return canvas.crop(tuple(windows[accepted[0]].astype(int).tolist()))
        return canvas

    def _draw_sampler_indices(self, rng: np.random.Generator) -> Iterable[int]:
        # Caffe runs every sampler and picks among the successes. The first success in a shuffled
        # order has the same distribution, and leaves most samplers unrun.
        count = len(self.ious) + 1
        if self.rule == "caffe":
            return rng.permutation(count).tolist()
        return (int(rng.integers(count)) for _ in itertools.count())

    def _sample_windows(self, canvas: Canvas, rng: np.random.Generator) -> NDArray[np.float64]:
        """Return the (tries, 4) candidate windows of one sampler, at integer coordinates."""
        draws = rng.random((4, self.tries))
        low, high = self.scale
        sides = low + (high - low) * draws[:2]
        if self.rule != "torchvision":
            scale = sides[0]
            max_aspect = 1 / (scale * scale)
            if self.rule == "lrf":
                max_aspect = np.minimum(max_aspect, self.aspect)
            limit = max_aspect if self.rule == "lrf" else self.aspect
            ratio = 1 / limit + (limit - 1 / limit) * draws[1]
            aspect_factor = np.sqrt(np.minimum(np.maximum(ratio, 1 / max_aspect), max_aspect))
            sides = np.array([scale * aspect_factor, scale / aspect_factor])
        canvas_size = np.array([[canvas.width], [canvas.height]])
        # The epsilon prevents a side that was clamped to fit from rounding down by one pixel.
        sides = np.maximum(np.floor(sides * canvas_size + 1e-6), 1)
        starts = np.floor((canvas_size - sides) * draws[2:])
        return np.concatenate([starts, starts + sides]).T

    def _check_windows(self, windows: NDArray, boxes: Boxes, min_iou: float) -> NDArray[np.bool_]:
        """Return a mask of the `windows` that satisfy `rule` at `min_iou`."""
        meets_iou = _compute_iou(windows, boxes) >= min_iou
        if self.rule == "caffe":
            return np.asarray(meets_iou.any(1))
        is_centred = is_centred_in(boxes, windows)
        if self.rule == "lrf":
            return np.asarray(meets_iou.all(1) & is_centred.any(1))
        aspect_ratios = (windows[:, 2] - windows[:, 0]) / (windows[:, 3] - windows[:, 1])
        return (
            (meets_iou & is_centred).any(1)
            & (1 / self.aspect <= aspect_ratios)
            & (aspect_ratios <= self.aspect)
        )


def _compute_iou(windows: NDArray, boxes: Boxes) -> NDArray[np.float64]:
    """Return the (T, n) IoU. In torch, call overhead would cost several times as much."""
    left, top, right, bottom = windows.T[:, :, None]
    x1, y1, x2, y2 = boxes.T
    overlap_width = np.maximum(np.minimum(right, x2) - np.maximum(left, x1), 0)
    intersection = overlap_width * np.maximum(np.minimum(bottom, y2) - np.maximum(top, y1), 0)
    return intersection / ((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - intersection)
