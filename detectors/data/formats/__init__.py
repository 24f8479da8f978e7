"""Detection of a dataset's format from its layout. Each format has one module in this package."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from detectors.base.errors import InputError, format_suggestion
from detectors.base.files import expand_user
from detectors.config.components import Component
from detectors.config.data import DataConfig, Format, LayoutFormat
from detectors.config.evaluation import Protocol
from detectors.data.annotations import Layout, LayoutFinder
from detectors.data.cache import CacheEntry, read_stamps
from detectors.data.directory_scan import Directory, FileTracker, get_or_build_entry
from detectors.data.file_types import FileType, group_by_file_type
from detectors.data.formats import coco, csv_table, plugin, uavdt, visdrone, voc, yolo
from detectors.data.index import DatasetIndex

PROTOCOLS: dict[LayoutFormat, Protocol] = {
    "voc": "voc07",
    "coco": "coco",
    "yolo": "coco",
    "uavdt": "uavdt",
    "visdrone": "visdrone",
    "csv": "coco",
    "plugin": "coco",
}

# The most distinctive layouts come first.
_FINDERS: list[tuple[Format, LayoutFinder]] = [
    ("voc", voc.find_devkit),
    ("uavdt", uavdt.find_in_directory),
    ("coco", coco.find_in_directory),
    ("yolo", yolo.find_in_directory),
    ("voc", voc.find_in_directory),
    ("visdrone", visdrone.find_in_directory),
    ("csv", csv_table.find_in_directory),
]
_FILE_FINDERS: dict[str, tuple[Format, LayoutFinder]] = {
    ".json": ("coco", coco.find_in_file),
    ".yaml": ("yolo", yolo.find_in_file),
    ".yml": ("yolo", yolo.find_in_file),
    ".data": ("yolo", yolo.find_in_file),
    ".csv": ("csv", csv_table.find_in_file),
    ".tsv": ("csv", csv_table.find_in_file),
    ".txt": ("uavdt", uavdt.find_in_file),
}
_MIN_IMAGE_COUNT_RATIO = 1.1  # exports of one dataset in two formats may differ by a few images
_MAX_DEPTH = 3
_MAX_DIRECTORIES = 200  # at each depth


def find_layout(
    path: str | Path, format: str | Component | None, images: str | Path | None
) -> Layout:
    """Return the layout of the dataset at `path`, or of the only one up to three levels below it.

    `format` restricts the detection, and `images` overrides the image directory.
    """
    format = DataConfig.parse({"format": format}, "data").format
    try:
        dataset_path = _resolve_existing_path(path, "data.path")
        image_directory = _resolve_existing_path(images, "data.images") if images else None
        if isinstance(format, Component):
            return plugin.build_layout(format, dataset_path, image_directory)
        layout = (_find_in_file if dataset_path.is_file() else _find_in_directory)(
            dataset_path, format, image_directory
        )
        if layout and dataset_path.is_dir() and not format:
            layout = _select_most_complete_layout(layout, dataset_path, image_directory)
        if layout is None:
            expected_formats = format or "VOC, COCO, YOLO, CSV, UAVDT or VisDrone"
            details = "".join(
                _describe_unreadable_type(*pair)
                for pair in _find_annotation_types(dataset_path).items()
            )
            raise InputError(
                f"no {expected_formats} dataset is recognised in {dataset_path}{details}",
                "data.path",
            )
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}", "data.path") from None
    return replace(
        layout, input_path=dataset_path, is_format_explicit=bool(format) or dataset_path.is_file()
    )


def _describe_unreadable_type(file_type: FileType, file: str) -> str:
    if file_type.format:
        return f"\nIt has {file_type.name} ({file}), but not in a supported directory layout."
    return f"\nIt has {file_type.name} ({file}), which are not read: {file_type.hint}."


def _find_annotation_types(dataset_path: Path) -> dict[FileType, str]:
    """Return the file types with boxes at or below `dataset_path`, with an example file of each."""

    def build_entry(file_tracker: FileTracker) -> CacheEntry:
        directories = (
            file_tracker.walk_directories(dataset_path)
            if dataset_path.is_dir()
            else [(dataset_path.parent, [dataset_path.name])]
        )
        examples = (
            (detected_type, directory / typed_names[0])
            for directory, names in directories
            for detected_type, typed_names in group_by_file_type(directory, names).items()
        )
        return {
            "kinds": list(
                {
                    detected_type: str(file)
                    for detected_type, file in examples
                    if detected_type.has_boxes
                }.items()
            )
        }

    entry = (
        get_or_build_entry("kinds", str(dataset_path), dataset_path.parent, build_entry)
        if dataset_path.is_dir()
        else build_entry(FileTracker())
    )
    return {FileType(*file_type): file for file_type, file in entry["kinds"]}


def _select_most_complete_layout(first: Layout, dataset_path: Path, images: Path | None) -> Layout:
    """Return `first`, unless another format at `dataset_path` labels over 10% more images."""
    alternatives: list[Layout] = []
    for format in sorted(
        {file_type.format or "" for file_type in _find_annotation_types(dataset_path)}
        - {"", first.format}
    ):
        with suppress(InputError):  # `find_unused_files` reports these files
            alternatives += filter(None, [_find_in_directory(dataset_path, format, images)])
    if not alternatives:
        return first
    best = max(alternatives, key=_count_labelled_images)
    best_count, first_count = _count_labelled_images(best), _count_labelled_images(first)
    if best_count <= _MIN_IMAGE_COUNT_RATIO * first_count:
        return first
    if best.root != first.root:  # it may be a different dataset
        descriptions = (
            f"{layout.root} ({layout.format}, {count:,} images)"
            for layout, count in ((best, best_count), (first, first_count))
        )
        hint = "specify the directory or the format of one"
        raise InputError(f"{dataset_path} holds {' and '.join(descriptions)}; {hint}", "data.path")
    return best


def _count_labelled_images(layout: Layout) -> int:
    """Return the number of images in `layout` that exist and have objects."""
    index, files = DatasetIndex(layout), set()
    for name in layout.readers:
        with suppress(InputError):
            split = index[name].split
            files.update(split.files[np.diff(split.offsets) > 0].tolist())
    return int((read_stamps(layout.root, files)[:, 0] >= 0).sum())


def _resolve_existing_path(input_path: str | Path, key: str) -> Path:
    path = expand_user(input_path)
    if path.is_dir():
        return path.resolve()
    if path.exists():
        return path.parent.resolve() / path.name  # a symbolic link's siblings apply
    siblings = sorted(other.name for other in path.parent.glob("[!.]*"))
    hint = format_suggestion(path.name, siblings)
    raise InputError(f"{path} does not exist" + (f"; {hint}" if hint.endswith("?") else ""), key)


def _find_in_file(path: Path, format: str | None, images: Path | None) -> Layout | None:
    if path.suffix.lower() not in _FILE_FINDERS:
        return None
    name, find = _FILE_FINDERS[path.suffix.lower()]
    return find(path, images) if format in (None, name) else None


def _find_in_directory(
    dataset_path: Path, format: str | None, images: Path | None
) -> Layout | None:
    finders = [find for name, find in _FINDERS if format in (None, name)]
    level = [Directory(dataset_path)]
    for _ in range(_MAX_DEPTH + 1):
        first_matches = (
            next(filter(None, (find(candidate, images) for find in finders)), None)
            for candidate in level
        )
        layouts = list(filter(None, first_matches))
        if len(layouts) > 1:
            choices = ", ".join(
                f"{item.root.relative_to(dataset_path)} ({item.format})" for item in layouts
            )
            raise InputError(
                f"{dataset_path} holds several datasets; name one: {choices}", "data.path"
            )
        if layouts:
            return layouts[0]
        level = [child for directory in level for child in directory.subdirectories][
            :_MAX_DIRECTORIES
        ]
    return None
