"""The matching and averaging parameters of each protocol."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detectors.evaluation.protocols import SIZES

Floats = NDArray[np.float64]

# In square pixels. Both bounds are inclusive, as in pycocotools.
AREA_RANGES = dict(zip(SIZES, [(0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)], strict=True))

# Three of these are one ULP above their decimal value (0.30000000000000004), so a recall of
# exactly 0.3 does not reach them. The Python ports of the devkit use the same values.
VOC07_RECALLS = np.arange(11, dtype=np.float64) * 0.1
COCO_RECALLS = np.linspace(0, 1, 101)
_COCO_IOU_THRESHOLDS = tuple(np.linspace(0.5, 0.95, 10).tolist())


@dataclass(frozen=True, eq=False)
class ProtocolParameters:
    """How one protocol matches detections and averages precision."""

    iou_thresholds: tuple[float, ...]
    recall_points: Floats | None  # evenly spaced; None integrates the entire curve
    match_next_best: (
        bool  # False: a detection can match only its best object, even if that is matched
    )
    sizes: tuple[str, ...] = ("all",)
    max_detections: int | None = None  # per image and class
    break_ties_by_image: bool = False  # False: equal scores keep their input order
    weight_classes_by_images: bool = False  # by the number of images that contain the class


PROTOCOL_PARAMETERS = {
    "voc07": ProtocolParameters((0.5,), VOC07_RECALLS, match_next_best=False),
    "voc12": ProtocolParameters((0.5,), None, match_next_best=False),
    "uavdt": ProtocolParameters((0.7,), None, match_next_best=True),
    "visdrone": ProtocolParameters(
        _COCO_IOU_THRESHOLDS,
        None,
        match_next_best=True,
        break_ties_by_image=True,
        weight_classes_by_images=True,
    ),
    "coco": ProtocolParameters(
        _COCO_IOU_THRESHOLDS,
        COCO_RECALLS,
        match_next_best=True,
        sizes=SIZES,
        max_detections=100,
        break_ties_by_image=True,
    ),
}


def get_metric_indices(metric: str, parameters: ProtocolParameters) -> tuple[int, list[int]]:
    """Return the size index and the IoU threshold indices that `metric` averages over."""
    name, _, size = metric.partition("_")
    iou = {"AP50": 0.5, "AP75": 0.75}.get(name)
    threshold_indices = (
        [parameters.iou_thresholds.index(iou)]
        if iou
        else list(range(len(parameters.iou_thresholds)))
    )
    return parameters.sizes.index(size or "all"), threshold_indices
