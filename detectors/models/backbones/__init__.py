"""Backbones: modules that map a normalised image to named feature maps.

A backbone may define `input_mean` and `input_std` (RGB, for values in [0, 1]). The default is
ImageNet's statistics.
"""

from detectors.models.backbones.timm_features import TimmFeatures
from detectors.models.backbones.tiny import Tiny
from detectors.models.backbones.vgg import Vgg16

PARTS = {"timm": TimmFeatures, "tiny": Tiny, "vgg16": Vgg16}
