"""COCO: one JSON file for each split."""

import codecs
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import compress, count, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detectors.base.errors import InputError
from detectors.data.annotations import AnnotationBuilder, Layout, normalize_class_name
from detectors.data.coco_syntax import Box, extract_box_columns, parse_json
from detectors.data.directory_scan import Directory, FileTracker, get_path_prefix, read_file_head
from detectors.data.formats import split_files
from detectors.data.split_names import is_split_name

MAX_JSON_BYTES = 8_000_000_000

_MAX_SAMPLED_FILES = 50
_SAMPLED_BOXES = 5000
_FILE_DESCRIPTION = "a COCO annotation file"
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_")
# Skipped if the split has an `instances_` file.
_WITHOUT_BOXES = re.compile("^(labels|image_info)_")


class _Object(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: Box
    id: int | str | None = None
    area: float | None = None
    iscrowd: int | bool | None = None
    attributes: Any = None


class _LenientObject(_Object, kw_only=True):
    """An object with its mask.

    Masks are slow, so this is used only if a `bbox` is missing or invalid.
    """

    bbox: Any = None
    segmentation: Any = None


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    width: float | None = None
    height: float | None = None
    video_id: int | str | None = None


class _Category(msgspec.Struct):
    id: int | str
    name: str | int | None = None
    supercategory: str | int | None = None


class _File[Object: _Object](msgspec.Struct):
    images: list[_Image]
    categories: list[_Category] = []
    annotations: list[Object] | None = None


def find_in_directory(directory: Directory, images: Path | None) -> Layout | None:
    """Return the COCO layout of `directory`, or None if it has no COCO annotation file."""
    files = split_files.find_annotation_files(directory, _list_annotation_files, "annotations")
    return _build_layout(directory.path, files, images) if files else None


def find_in_file(path: Path, images: Path | None) -> Layout:
    """Return the layout of the single annotation file `path`."""
    return _build_layout(path.parent, [path], images)


def _build_layout(root: Path, files: list[Path], images: Path | None) -> Layout:
    layout = split_files.build_layout("coco", _read_split, root, files, images)
    return replace(layout, auxiliary_pattern=r"/(labels|image_info)_[^/]*\.json$|/unlabeled")


def _list_annotation_files(directory: Directory) -> list[Path]:
    def has_boxes(path: Path) -> bool:
        instances_path = path.with_name(_WITHOUT_BOXES.sub("instances_", path.name))
        return not path.name.startswith(_OTHER_TASKS) and (
            instances_path == path or not instances_path.exists()
        )

    paths = filter(has_boxes, directory.list_files(".json"))
    return [path for path in islice(paths, _MAX_SAMPLED_FILES) if _is_coco_file(path)]


def _is_coco_file(path: Path) -> bool:
    head = read_file_head(path)
    if head.lstrip().startswith(b"["):  # a detector's results
        return False
    # Match by name too, so that a corrupt file is reported instead of skipped.
    has_coco_name = path.name.startswith(("instances_", "_annotations")) or is_split_name(path.stem)
    # Label Studio's YOLO export has a small notes.json with categories alone.
    keys = b"images|annotations" + (b"|categories" if path.stat().st_size > len(head) + 3 else b"")
    return has_coco_name or bool(re.search(b'"(' + keys + b')"', head))


def _parse_file(path: Path, builder: AnnotationBuilder, file_tracker: FileTracker) -> _File:
    text = file_tracker.read_bytes(path, MAX_JSON_BYTES).removeprefix(codecs.BOM_UTF8)
    with suppress(InputError):
        return parse_json(text, _File[_Object], _FILE_DESCRIPTION, path)
    content = parse_json(text, _File[_LenientObject], _FILE_DESCRIPTION, path)
    for index, item in enumerate(content.annotations or ()):
        try:
            item.bbox = msgspec.convert(
                item.bbox or _compute_bounding_box(item.segmentation), Box, strict=False
            )
        except (TypeError, ValueError):
            expected = "x, y, width and height, with no angle, unless the object has a polygon"
            builder.add_error(
                path, f"annotations[{index}].bbox is {item.bbox!r:.60}; it should be {expected}"
            )
            item.bbox = Box(0, 0, 0, 0)
    return content


def _compute_bounding_box(polygons: Any) -> list[float]:
    points = np.hstack(polygons, dtype=np.float64).reshape(-1, 2)
    return [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()]


def _read_split(
    root: Path, path: Path, image_directory: Path | None, file_tracker: FileTracker
) -> AnnotationBuilder:
    builder, split = AnnotationBuilder("annotation"), split_files.infer_split_name(path)
    content = _parse_file(path, builder, file_tracker)
    objects = content.annotations or []
    builder.labelled = bool(objects) or not (content.annotations is None or "test" in split)
    # Sort by file name, so that nothing depends on the file's image ids.
    images = sorted(content.images, key=attrgetter("file_name"))
    names = [image.file_name or f"{image.id}.jpg" for image in images]
    builder.files = split_files.locate_images(
        names, split, path, root, image_directory, file_tracker
    )
    builder.image_ids = [str(image.id) for image in images]
    builder.sources = [get_path_prefix(path.parent, root) + path.name] * len(images)
    builder.sizes = [(image.width or 0, image.height or 0) for image in images]
    if all(image.video_id is not None for image in images):
        videos: dict[object, int] = {}
        builder.groups = [videos.setdefault(image.video_id, len(videos)) for image in images]
    _check_unique_ids(builder, path, "image", builder.image_ids)
    _check_unique_ids(builder, path, "category", [str(item.id) for item in content.categories])

    try:
        builder.source_numbers = np.array([item.id for item in objects], np.int64)
        builder.source_unit = "annotation id"
    except (TypeError, ValueError, OverflowError):
        builder.source_numbers = np.arange(1, len(objects) + 1)
    image_indices = _find_id_indices(
        [image.id for image in images], [item.image_id for item in objects]
    )
    ids = [category.id for category in content.categories]
    categories = _find_id_indices(ids, [item.category_id for item in objects])
    for index in np.flatnonzero((image_indices < 0) | (categories < 0)):
        item = objects[index]
        reference = f"image_id {item.image_id!r}"
        if image_indices[index] >= 0:
            reference = (
                f"category_id {item.category_id!r} (in {builder.files[image_indices[index]]})"
            )
        builder.add_error(
            path, f"{builder.source_unit} {builder.source_numbers[index]}: unknown {reference}"
        )
    categories[image_indices < 0] = -1
    builder.labels = _assign_labels(builder, path, content.categories, categories)
    builder.image_indices = image_indices

    x, y, width, height = extract_box_columns(objects)
    with np.errstate(invalid="ignore", over="ignore"):
        builder.boxes = np.stack([x, y, x + width, y + height], axis=1)
        areas = np.array([math.nan if item.area is None else item.area for item in objects])
        builder.areas = np.where(np.isfinite(areas), areas, width * height)
    builder.boxes[image_indices < 0] = 0
    _check_box_format(builder, path, np.stack([width, height], axis=1))
    for object_index in compress(count(), map(attrgetter("attributes"), objects)):
        with suppress(TypeError, KeyError):
            builder.set_rotation(object_index, objects[object_index].attributes["rotation"])
    builder.crowd = np.array([item.iscrowd for item in objects], bool)
    builder.difficult = np.zeros(len(objects), bool)
    return builder


def _check_box_format(builder: AnnotationBuilder, path: Path, sides: np.ndarray) -> None:
    """Add an error if `bbox` seems to hold two corners.

    Read as a size, the far corner puts many boxes well outside their images.
    """
    sample_indices = np.arange(0, len(sides), len(sides) // _SAMPLED_BOXES + 1)
    sizes = np.array(
        [
            builder.sizes[image_index]
            for image_index in builder.image_indices[sample_indices]
            if builder.sizes
        ]
    )
    if len(sizes) and sizes.all():
        boxes, sides = builder.boxes[sample_indices], sides[sample_indices]
        outside_fraction = (boxes[:, 2:] > 1.1 * sizes).any(axis=1).mean()
        if (
            outside_fraction > 0.2
            and ((boxes[:, :2] <= sides) & (sides <= sizes + 1)).mean() > 0.99
        ):
            message = (
                f"{outside_fraction:.0%} of the boxes end well outside their images, and all fit as"
            )
            builder.add_error(
                path, f"{message} x1, y1, x2, y2; a `bbox` should be x, y, width, height"
            )


def _check_unique_ids(builder: AnnotationBuilder, path: Path, entity: str, ids: list[str]) -> None:
    for repeated in [key for key, occurrences in Counter(ids).items() if occurrences > 1]:
        builder.add_error(path, f"the {entity} id {repeated} is given more than once")


def _find_id_indices(ids: list[int | str], requested_ids: list[int | str]) -> np.ndarray:
    """Return the index in `ids` of each of `requested_ids`, or -1. The ids 7 and "7" are equal."""
    index_by_id = {key: position for position, key in enumerate(ids)}
    positions = np.array([index_by_id.get(key, -1) for key in requested_ids], np.int64)
    if len(unmatched := np.flatnonzero(positions < 0)):
        by_text = {str(key): position for key, position in index_by_id.items()}
        positions[unmatched] = [by_text.get(str(requested_ids[index]), -1) for index in unmatched]
    return positions


def _assign_labels(
    builder: AnnotationBuilder, path: Path, categories: list[_Category], positions: np.ndarray
) -> np.ndarray:
    """Fill in `builder.categories`, and convert `positions` in `categories` to labels."""
    counts = np.bincount(positions[positions >= 0], minlength=len(categories))
    names = [normalize_class_name(item.name, item.id) for item in categories]
    used = Counter(name for name, objects in zip(names, counts, strict=True) if objects)
    labels = np.full(len(categories) + 1, -1)
    for position, (name, item) in enumerate(zip(names, categories, strict=True)):
        # Roboflow lists the project itself as a category, sometimes under a real class's name.
        if not counts[position] and (name in used or name in builder.categories):
            continue
        if name in builder.categories:
            builder.add_error(path, f"two categories with objects are both named '{name}'")
            continue
        labels[position] = len(builder.categories)
        builder.categories[name] = (item.id, str(item.supercategory or ""))
    return labels[positions]
