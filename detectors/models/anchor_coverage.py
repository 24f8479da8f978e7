"""The fraction of a dataset's objects that a detector's anchors cover, by size and shape."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detectors.config.model import ModelConfig
from detectors.data.resizing import Letterbox
from detectors.data.samples import clip_split_boxes
from detectors.data.split import Split
from detectors.models.detector import Detector, get_letterbox
from detectors.models.ssd.single_shot import SingleShotDetector
from detectors.ops.boxes import compute_area, compute_pairwise_iou, convert_to_corners

_MAX_OBJECTS = 20_000  # a sample this large has a standard error under 0.004
_OBJECT_CHUNK_SIZE = 64


@dataclass(frozen=True, eq=False)
class AnchorCoverage:
    """The geometry that determines which objects a detector can be trained on.

    SSD's matching needs an anchor that overlaps the object. An assigner needs an object of at least
    one cell's area.
    """

    anchors: Tensor  # (N, 4) cx, cy, w, h as fractions of the input
    finest_cell_count: int | None  # None unless an assigner replaces SSD's matching
    letterbox: Letterbox | None

    @classmethod
    def from_detector(cls, config: ModelConfig, detector: Detector) -> Self | None:
        """Return None for a `model.detector`, and for anchors on the meta device."""
        if config.detector or (anchors := detector.get_buffer("anchors")).is_meta:
            return None
        if not (config.assigner and isinstance(detector, SingleShotDetector)):
            return cls(anchors, None, get_letterbox(detector))
        finest_grid = detector.predictor.grids[0]
        return cls(anchors, finest_grid.rows * finest_grid.columns, get_letterbox(detector))

    def compute_covered_fraction(
        self, split: Split, min_iou: float, max_objects: int = _MAX_OBJECTS
    ) -> float | None:
        """Return the covered fraction of at most `max_objects` unaugmented objects of `split`.

        Return None if it has no usable objects. `min_iou` applies only to SSD's matching.
        """
        if not len(
            boxes := torch.from_numpy(
                sample_input_boxes(split, self.letterbox, max_objects)[0]
            ).float()
        ):
            return None
        if self.finest_cell_count:
            return (
                (compute_area(boxes[:, 2:] - boxes[:, :2]) * self.finest_cell_count >= 1)
                .double()
                .mean()
                .item()
            )
        anchor_boxes = convert_to_corners(self.anchors).T.contiguous().T
        max_ious = [
            compute_pairwise_iou(chunk, anchor_boxes).amax(1)
            for chunk in boxes.split(_OBJECT_CHUNK_SIZE)
        ]
        return (torch.cat(max_ious) >= min_iou).double().mean().item()


def sample_input_boxes(
    split: Split, letterbox: Letterbox | None, max_objects: int = _MAX_OBJECTS
) -> tuple[NDArray, NDArray]:
    """Return at most `max_objects` usable boxes (n, 4), as fractions of the input, and labels."""
    boxes, has_area = clip_split_boxes(split)
    sizes = split.sizes[split.owners()].astype(np.int64)
    indices = np.flatnonzero(has_area & ~split.crowd & sizes.all(axis=1))
    indices = np.random.default_rng(0).permutation(indices)[:max_objects]
    padded_sizes = (
        np.stack(letterbox.compute_input_extent(*sizes[indices].T), 1)
        if letterbox
        else sizes[indices]
    )
    return boxes[indices] / np.tile(padded_sizes, 2), split.labels[indices]
