"""Neck stages: modules that take and return named feature maps."""

from detectors.models.necks.context import Context
from detectors.models.necks.extras import Extras
from detectors.models.necks.fusion import Fusion
from detectors.models.necks.norms import BatchNorm, L2Norm
from detectors.models.necks.top_down import ConcatTopDown, TopDown

PARTS = {
    "batch_norm": BatchNorm,
    "concat_top_down": ConcatTopDown,
    "context": Context,
    "extras": Extras,
    "fusion": Fusion,
    "l2_norm": L2Norm,
    "top_down": TopDown,
}
