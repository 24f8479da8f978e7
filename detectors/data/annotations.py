"""The results of a format's reader: the dataset's layout, and the annotations of each split."""

import math
import os
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detectors.config.data import LayoutFormat
from detectors.data.cache import CacheEntry
from detectors.data.diagnostics import Problem
from detectors.data.split import Split

ROUNDING_TOLERANCE = 1e-6  # pixels
MAX_COORDINATE = 10_000_000
_MAX_SUBPIXEL_BOXES = 10  # per file, the plausible number of boxes within 2 pixels of the origin

Category = tuple[int | str, str]  # the class id in the annotation file, and its supercategory


@dataclass(frozen=True, eq=False)
class Annotations:
    """A split as read from its label files, with the source location of each object.

    The field names are keys of cache entries.
    """

    split: Split
    sources: NDArray[np.bytes_]  # (N,) the label file of each image, relative to the root
    places: NDArray[np.int64]  # (M,) the line number, ordinal or id of each object in that file
    noun: str  # what `places` refers to in messages, such as "line"
    problems: list[Problem]

    def make_object_problem(self, kind: str, object_index: int, message: str) -> Problem:
        """Return a problem that names the source location of the object `object_index`."""
        file = os.fsdecode(self.split.files[self._get_image_index(object_index)])
        location = f"{self.noun} {self.places[object_index]} in {file}"
        return Problem(kind, self.get_source_file(object_index), f"{location}: {message}")

    def get_source_file(self, object_index: int) -> str:
        """Return the label file of the object `object_index`."""
        return str(self.split.root / os.fsdecode(self.sources[self._get_image_index(object_index)]))

    def _get_image_index(self, object_index: int) -> int:
        return int(np.searchsorted(self.split.offsets, object_index, side="right")) - 1

    def to_entry(self) -> dict[str, Any]:
        """Return the fields, including those of `split`, as a cache entry."""
        field_values = {
            item.name: getattr(self, item.name) for item in fields(self) if item.name != "split"
        }
        return {**self.split.to_entry(), **field_values}

    @classmethod
    def from_entry(cls, entry: CacheEntry) -> "Annotations":
        """Restore the annotations from the result of `to_entry`."""
        problems = [Problem(*problem) for problem in entry["problems"]]
        split = Split.from_entry(entry)
        return cls(split, entry["sources"], entry["places"], entry["noun"], problems)


@dataclass(frozen=True)
class Layout:
    """The splits of a dataset, located but not yet read.

    Each reader takes a FileTracker and returns an AnnotationBuilder. Its bound arguments are part
    of the cache key.
    """

    format: LayoutFormat
    root: Path
    readers: dict[str, "partial[AnnotationBuilder]"]
    aliases: dict[str, str] = field(default_factory=dict)  # a name -> a split expression
    metadata_files: tuple[Path, ...] = ()  # the files that define the splits and classes
    problems: tuple[Problem, ...] = ()  # problems in the metadata files
    auxiliary_pattern: str = ""  # regex for the paths that this format uses for other tasks
    input_path: Path = Path()  # the path that the user specified
    is_format_explicit: bool = False  # whether the user specified the format, or a file


LayoutFinder = Callable[..., Layout | None]


@dataclass
class AnnotationBuilder:
    """Accumulates the annotations of one split. Objects may be added in any image order."""

    source_unit: str
    point_side: float = 0.0
    labelled: bool = True
    in_pixels: bool = True  # if false, boxes are fractions of the image size
    problems: list[Problem] = field(default_factory=list)
    categories: dict[str, Category] = field(default_factory=dict)  # by name, in label order

    files: list[str] = field(default_factory=list)
    image_ids: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    sizes: list[tuple[float, float]] = field(default_factory=list)
    groups: ArrayLike | None = None

    # Flat buffers that are appended to per object. A reader may assign complete arrays instead.
    image_indices: Any = field(default_factory=partial(array, "q"))
    source_numbers: Any = field(default_factory=partial(array, "q"))
    labels: Any = field(default_factory=partial(array, "q"))  # -1: unknown, already reported
    boxes: Any = field(default_factory=partial(array, "d"))
    difficult: Any = field(default_factory=partial(array, "b"))
    crowd: NDArray[np.bool_] | None = None
    areas: NDArray[np.float64] | None = None  # NaN: use the area of the box
    rotations: dict[int, float] = field(default_factory=dict)  # object index -> degrees

    ignore_image_indices: Any = field(default_factory=partial(array, "q"))
    ignore_boxes: Any = field(default_factory=partial(array, "d"))

    def add_image(
        self, file: str, image_id: str, source: str, size: tuple[float, float] = (0, 0)
    ) -> None:
        """Add the image `file`, whose label file is `source`.

        `size` is (width, height), or zeros.
        """
        self.files.append(file)
        self.image_ids.append(image_id)
        self.sources.append(source)
        self.sizes.append(size)

    def add_object(
        self,
        source_number: int,
        label: int,
        box: Iterable[float],
        difficult: bool = False,
        image: int = -1,
    ) -> None:
        """Add an object to the image with index `image`, by default the last one added.

        `source_number` is the object's line number or ordinal in its label file.
        """
        self.image_indices.append(len(self.files) - 1 if image < 0 else image)
        self.source_numbers.append(source_number)
        self.labels.append(label)
        self.boxes.extend(box)
        self.difficult.append(difficult)

    def add_ignore_region(
        self, line_number: int, box: Sequence[float], image: int, file: Path
    ) -> None:
        """Add an ignore region to the image with index `image`, or an error if `box` is invalid."""
        if math.isfinite(sum(box)) and box[0] <= box[2] and box[1] <= box[3]:
            self.ignore_image_indices.append(image)
            self.ignore_boxes.extend(box)
        else:
            self.add_error(file, f"line {line_number}: the region has NaN or a negative size")

    def set_rotation(self, object_index: int, degrees: Any) -> None:
        """Record a rotation by `degrees` about the centre of the object `object_index`.

        CVAT writes a rotated box as an upright box and a `rotation` attribute. A value that is not
        a finite number is a user-defined attribute, and is ignored.
        """
        with suppress(TypeError, ValueError):
            if math.isfinite(angle := float(degrees)) and angle:
                self.rotations[object_index] = angle

    def add_error(self, file: object, message: str) -> None:
        """Record a fatal annotation problem in `file`."""
        self.problems.append(Problem("annotation", str(file), message))

    def build_annotations(self, name: str, root: Path) -> Annotations:
        """Return the split `name` with objects sorted by image. Invalid boxes become errors."""
        image_indices, labels = (
            np.asarray(self.image_indices, np.int64),
            np.asarray(self.labels, np.int32),
        )
        boxes = np.asarray(self.boxes, np.float64).reshape(-1, 4)
        is_out_of_range = ~(np.abs(boxes) <= MAX_COORDINATE).all(axis=1)
        boxes[is_out_of_range] = 0
        sides = boxes[:, 2:] - boxes[:, :2]
        is_swapped = ~is_out_of_range & (
            np.minimum(*sides.T) < self.point_side - ROUNDING_TOLERANCE
        )
        for is_invalid, message in (
            (
                self._detect_normalized_boxes(boxes, image_indices),
                "the box is in fractions of the image, not pixels",
            ),
            (
                is_out_of_range,
                f"a coordinate is NaN, infinite or over the limit of {MAX_COORDINATE:,}",
            ),
            (is_swapped, "the corners are swapped: the box's width or height is negative"),
        ):
            for object_index in np.flatnonzero(is_invalid).tolist():
                image = image_indices[object_index]
                location = (
                    f"{self.source_unit} {self.source_numbers[object_index]} in {self.files[image]}"
                )
                self.add_error(root / self.sources[image], f"{location}: {message}")

        for object_index, degrees in self.rotations.items():
            cos, sin = (abs(round(f(math.radians(degrees)), 12)) for f in (math.cos, math.sin))
            centre, half_size = (
                boxes[object_index, :2] + sides[object_index] / 2,
                sides[object_index] / 2,
            )
            half_size = half_size * cos + half_size[::-1] * sin
            boxes[object_index] = [*(centre - half_size), *(centre + half_size)]

        valid_indices = np.flatnonzero(~is_out_of_range & ~is_swapped & (labels >= 0))
        valid_indices = valid_indices[np.argsort(image_indices[valid_indices], kind="stable")]
        areas = sides[:, 0] * sides[:, 1]
        if self.areas is not None:
            areas = np.where(np.isfinite(self.areas), self.areas, areas)
        ignore_image_indices = np.asarray(self.ignore_image_indices, np.int64)
        regions = np.asarray(self.ignore_boxes, np.float64).reshape(-1, 4)
        sizes = np.array(self.sizes, np.float64).reshape(-1, 2)
        image_count = len(self.files)
        split = Split(
            name=name,
            digest="",
            root=root,
            labelled=self.labelled,
            **build_class_fields(self.categories),
            files=encode_names(self.files),
            image_ids=encode_names(self.image_ids),
            sizes=np.where((sizes > 0) & (sizes < MAX_COORDINATE), sizes, 0).astype(np.int32),
            groups=np.asarray(
                np.arange(image_count) if self.groups is None else self.groups, np.int32
            ),
            offsets=compute_offsets(
                np.bincount(image_indices[valid_indices], minlength=image_count)
            ),
            boxes=boxes.take(valid_indices, axis=0),
            labels=labels[valid_indices],
            areas=areas[valid_indices],
            difficult=np.asarray(self.difficult, bool)[valid_indices],
            crowd=np.zeros(len(valid_indices), bool)
            if self.crowd is None
            else self.crowd[valid_indices],
            ignore_offsets=compute_offsets(
                np.bincount(ignore_image_indices, minlength=image_count)
            ),
            ignore_boxes=regions[np.argsort(ignore_image_indices, kind="stable")],
            point_side=self.point_side,
        )
        source_numbers = np.asarray(self.source_numbers, np.int64)[valid_indices]
        return Annotations(
            split, encode_names(self.sources), source_numbers, self.source_unit, self.problems
        )

    def _detect_normalized_boxes(
        self, boxes: NDArray[np.float64], image_indices: NDArray[np.int64]
    ) -> NDArray:
        """Return a mask of the first suspect box in each label file that seems to use fractions.

        In such a file, all boxes or more than `_MAX_SUBPIXEL_BOXES` end within 2 pixels of the
        origin.
        """
        is_near_origin = (np.maximum(boxes[:, 2], boxes[:, 3]) < 2) & self.in_pixels
        if not is_near_origin.any():
            return is_near_origin
        file_indices = np.unique(self.sources, return_inverse=True)[1][image_indices]
        is_fractional = is_near_origin & (boxes % 1).any(axis=1)
        exceeds_limit = np.bincount(file_indices, is_fractional)[file_indices] > _MAX_SUBPIXEL_BOXES
        suspects = np.flatnonzero(
            is_fractional & (exceeds_limit | ~np.isin(file_indices, file_indices[~is_near_origin]))
        )
        first_indices = suspects[np.unique(file_indices[suspects], return_index=True)[1]]
        return np.isin(np.arange(len(boxes)), first_indices)


def normalize_class_name(raw_name: object, class_id: int | str) -> str:
    """Return `raw_name` stripped, or `class_id` as a string if the name is blank."""
    return str("" if raw_name is None else raw_name).strip() or str(class_id)


def build_class_fields(categories: Mapping[str, Category]) -> dict[str, Any]:
    """Return the `classes`, `class_ids` and `supercategories` fields of a Split."""
    return {
        "classes": tuple(categories),
        "class_ids": tuple(category[0] for category in categories.values()),
        "supercategories": tuple(category[1] for category in categories.values()),
    }


def encode_names(names: Sequence[str]) -> NDArray[np.bytes_]:
    """Return `names` as an array of bytes in the file system encoding."""
    return np.array([os.fsencode(name) for name in names], np.bytes_)


def compute_offsets(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the (N + 1,) cumulative offsets of N `counts`, starting at 0."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
