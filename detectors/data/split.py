"""One split of a dataset, as flat arrays."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detectors.base.errors import InputError
from detectors.data.cache import CacheEntry, read_entry


@dataclass(frozen=True, eq=False)
class Split:
    """N images and their M objects as annotated, with no box dropped or clipped.

    Boxes are x1, y1, x2, y2 in 0-based continuous pixels, so width is x2 - x1. The objects of image
    i are `offsets[i]:offsets[i + 1]`, and `ignore_offsets` indexes its ignore regions likewise. The
    field names are hashed into `digest`.
    """

    name: str
    digest: str
    root: Path
    labelled: bool

    classes: tuple[str, ...]
    class_ids: tuple[int | str, ...]  # the ids in the annotation file
    supercategories: tuple[str, ...]

    files: NDArray[np.bytes_]  # (N,) UTF-8, relative to root
    image_ids: NDArray[np.bytes_]  # (N,) UTF-8, the image's id in a detections file
    sizes: NDArray[np.int32]  # (N, 2) width, height; 0 if unknown
    groups: NDArray[np.int32]  # (N,) from 0; the frames of one video share a group

    offsets: NDArray[np.int64]  # (N + 1,)
    boxes: NDArray[np.float64]  # (M, 4)
    labels: NDArray[np.int32]  # (M,) index into classes
    areas: NDArray[np.float64]  # (M,)
    difficult: NDArray[np.bool_]  # (M,)
    crowd: NDArray[np.bool_]  # (M,)

    ignore_offsets: NDArray[np.int64]  # (N + 1,)
    ignore_boxes: NDArray[np.float64]  # (R, 4)

    point_side: float = 0.0  # the side of a box whose corners coincide: 1 in VOC's inclusive pixels
    # Set once the images have been scanned:
    orientations: NDArray[np.uint8] | None = None  # (N,) the EXIF orientation to apply
    contents: NDArray[np.bytes_] | None = None  # (N,) digest of each image's bytes

    mapped_from: Path | None = field(default=None, init=False)

    def __len__(self) -> int:
        return len(self.files)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Loader workers map the same file instead of each receiving a copy of the arrays.
        if self.mapped_from:
            return _load_cached_split, (self.mapped_from,)
        return super().__reduce_ex__(protocol)

    def path(self, image: int) -> Path:
        """Return the file of the image with index `image`."""
        return self.root / os.fsdecode(self.files[image])

    def owners(self) -> NDArray[np.int64]:
        """Return the (M,) image index of each object."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def to_entry(self) -> dict[str, Any]:
        """Return the fields as a cache entry."""
        field_values = {item.name: getattr(self, item.name) for item in fields(self) if item.init}
        return {**field_values, "root": str(self.root)}

    @classmethod
    def from_entry(cls, entry: CacheEntry, path: Path | None = None) -> "Split":
        """Restore a split from `entry`. Pass its file as `path` only if that file never changes."""
        field_values = {item.name: entry[item.name] for item in fields(cls) if item.init}
        tuples = {
            name: tuple(value) for name, value in field_values.items() if isinstance(value, list)
        }
        split = cls(**{**field_values, **tuples, "root": Path(field_values["root"])})
        object.__setattr__(split, "mapped_from", path)
        return split


def _load_cached_split(path: Path) -> Split:
    if (entry := read_entry(path)) is None:
        raise InputError("the dataset's index is not in this machine's cache", source=path)
    return Split.from_entry(entry, path)
