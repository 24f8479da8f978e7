"""Heads: the last stage on every level, before the predictor. Levels share no weights."""

from detectors.models.heads.convs import Convs
from detectors.models.heads.residual import IdentityHead, MultiPath, SinglePath

PARTS = {"convs": Convs, "multi_path": MultiPath, "plain": IdentityHead, "single_path": SinglePath}
