"""The named feature maps that components pass to each other.

Every feature map is a level, on which boxes are predicted, except `image` and those whose names
start with an underscore. Levels keep the order of the mapping, finest first.
"""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from detectors.base.errors import InputError, format_suggestion

IMAGE = "image"  # the normalised input
STEM = "_stem"  # a backbone's earliest features


class Shape(NamedTuple):
    """The shape of a feature map, without the batch dimension."""

    channels: int
    height: int
    width: int

    @property
    def grid(self) -> tuple[int, int]:
        """The height and width, in cells."""
        return self.height, self.width


Maps = dict[str, Tensor]  # each (batch, channels, height, width)
Shapes = dict[str, Shape]


def get_shapes(feature_maps: Maps) -> Shapes:
    """Return the shape of each of `feature_maps`."""
    return {name: Shape(*features.shape[1:]) for name, features in feature_maps.items()}


def list_levels(feature_maps: Mapping[str, object]) -> list[str]:
    """Return the names of the feature maps on which boxes are predicted, finest first."""
    return [name for name in feature_maps if name != IMAGE and not name.startswith("_")]


def list_finest_levels(shapes: Shapes, skip: int) -> list[str]:
    """Return all levels but the `skip` coarsest. Raise InputError if fewer than two remain."""
    levels = list_levels(shapes)
    if len(levels) - skip < 2:
        raise InputError(f"needs two levels to fuse, but has {len(levels)} and skips {skip}")
    return levels[: len(levels) - skip]


def channels_of(shapes: Shapes, name: str) -> int:
    """Return the channel count of the feature map `name`. Raise InputError if it does not exist."""
    if name not in shapes:
        raise InputError(
            f"the input has no feature map '{name}'; {format_suggestion(name, list_levels(shapes))}"
        )
    return shapes[name].channels
