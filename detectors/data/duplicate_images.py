"""Grouping of dependent images: the frames of a video, and copies of one photograph."""

from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from detectors.data.images import list_pixel_keys
from detectors.data.split import Split

_ROBOFLOW_MARKER = b".rf."  # Roboflow names augmented copies SOURCE.rf.HASH.jpg


def compute_related_groups(split: Split, *, by_pixels: bool = True) -> NDArray[np.int32]:
    """Return (N,) group indices: `split.groups`, merged where they share a photograph.

    Copies are detected by Roboflow's file names and, if `by_pixels`, by pixel digest.
    """
    parents = list(range(int(split.groups.max(initial=-1)) + 1))

    def find_root(group: int) -> int:
        while parents[group] != group:
            parents[group] = parents[parents[group]]
            group = parents[group]
        return group

    first_group_by_key: dict[Hashable, int] = {}
    files = split.files.tolist()
    pixel_keys = list_pixel_keys(split) if by_pixels else files
    for group, file, pixel_key in zip(split.groups.tolist(), files, pixel_keys, strict=True):
        source, is_copy, _ = file.rpartition(b"/")[2].partition(_ROBOFLOW_MARKER)
        for key in (pixel_key, (source,)) if is_copy else (pixel_key,):
            low, high = sorted(
                (find_root(group), find_root(first_group_by_key.setdefault(key, group)))
            )
            parents[high] = low
    roots = np.array([find_root(group) for group in range(len(parents))], np.int32)
    return np.unique(roots[split.groups], return_inverse=True)[1].astype(np.int32)


def compute_groups_by_name(split: Split) -> NDArray[np.integer]:
    """Return (N,) group indices from file names and annotations, without reading the images."""
    if (np.strings.find(split.files, _ROBOFLOW_MARKER) >= 0).all():
        return np.unique(
            np.strings.partition(split.files, _ROBOFLOW_MARKER)[0], return_inverse=True
        )[1]
    return split.groups
