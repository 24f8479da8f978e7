"""The `eval` section: post-processing and scoring of a trained detector's output."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from detectors.config.schema import Added, Schema

Protocol = Literal["voc07", "voc12", "coco", "uavdt", "visdrone"]
Fraction = Annotated[float, Field(ge=0, le=1)]


class PostprocessConfig(Schema):
    """Filtering of a detector's raw predictions into detections."""

    score_threshold: Fraction = 0.01
    """Score, from 0 to 1, that a detection must exceed."""
    candidates: PositiveInt = 400
    """Maximum number of boxes per class that enter NMS."""
    nms_iou: Fraction = 0.45
    """IoU with a higher-scoring box of the same class above which NMS removes a box."""
    per_class: PositiveInt | None = None
    """Maximum number of detections per class and image after NMS; null is unlimited."""
    per_image: PositiveInt = 200
    """Maximum number of detections per image."""
    clip: bool | Literal["before_nms"] = True
    """Clip boxes to the image after NMS; `before_nms` clips them to the input first."""


class EvalConfig(PostprocessConfig):
    """Post-processing and scoring of the evaluation split."""

    protocol: Protocol | None = None
    """Scoring protocol; null uses the default of the dataset's format."""
    coco_backend: Literal["hotcoco", "pycocotools"] = "hotcoco"
    """Library that computes the COCO metrics."""
    black_out: Annotated[bool, Added(False)] = False
    """Fill the ignore regions of evaluation images with black, as in training."""
    errors: bool = False
    """Also compute COCO's error analysis."""
    every: NonNegativeInt = 0
    """Steps between evaluations during training; 0 evaluates only at the end."""
