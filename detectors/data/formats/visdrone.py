"""VisDrone-DET: `images`, and a sibling `annotations` with one comma-separated file per image."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from detectors.base.errors import InputError
from detectors.data.annotations import AnnotationBuilder, Layout
from detectors.data.diagnostics import INFORMATIONAL_KIND, Problem, make_unreadable_problem
from detectors.data.directory_scan import (
    IMAGE_SUFFIXES,
    Directory,
    FileTracker,
    ImageLookup,
    get_path_prefix,
    strip_suffix,
)
from detectors.data.file_types import group_by_file_type
from detectors.data.split_names import detect_split_role

CLASSES = (
    *("pedestrian", "people", "bicycle", "car", "van"),
    *("truck", "tricycle", "awning-tricycle", "bus", "motor"),
)

_IGNORE_REGION_ID, _UNSCORED_CLASS_ID = 0, len(CLASSES) + 1
_PREFIX = re.compile(r"VisDrone\d*-DET-", re.I)
_SEQUENCE = re.compile(r"\d{7}(?=_\d{5}_d_)")


def find_in_directory(directory: Directory, images: Path | None) -> Layout | None:
    """Return the VisDrone layout of `directory`, or None if it has no VisDrone labels."""
    splits = {
        _PREFIX.sub("", child.name): child
        for child in directory.subdirectories
        if detect_split_role(child.name)
    }
    if not any(map(_find_label_directory, splits.values())):
        splits = {"all": directory} if _find_label_directory(directory) else {}
    readers = {}
    for name, split in splits.items():
        images_child, labels = split.find_child("images"), _find_label_directory(split)
        if labels or (images_child and detect_split_role(name) == "test"):
            image_directory = images or (
                images_child.path if images_child else split.path / "images"
            )
            readers[name] = partial(_read_split, directory.path, labels, image_directory)
    return Layout("visdrone", directory.path, readers) if readers else None


def _find_label_directory(directory: Directory) -> Path | None:
    labels = directory.find_child("annotations")
    file_types = group_by_file_type(labels.path, list(labels.iter_names(".txt"))) if labels else {}
    return (
        labels.path
        if labels and any(file_type.format == "visdrone" for file_type in file_types)
        else None
    )


def _read_split(
    root: Path, labels: Path | None, images: Path, file_tracker: FileTracker
) -> AnnotationBuilder:
    builder = AnnotationBuilder("line", labelled=labels is not None)
    builder.categories = {name: (class_id, "") for class_id, name in enumerate(CLASSES, 1)}
    image_lookup, prefix = (
        ImageLookup(file_tracker.find_files(images, IMAGE_SUFFIXES)),
        get_path_prefix(images, root),
    )
    unscored: list[bool] = []
    unscored_class_count = 0
    for name in file_tracker.find_files(labels, (".txt",)) if labels else image_lookup.names:
        file = prefix + (image_lookup.find_images(stem := strip_suffix(name)) or [f"{stem}.jpg"])[0]
        builder.add_image(file, stem, get_path_prefix(labels, root) + name if labels else file)
        for line, box, is_scored, class_id in (
            _read_rows(labels / name, builder, file_tracker) if labels else ()
        ):
            if class_id == _IGNORE_REGION_ID:
                builder.add_ignore_region(
                    line, box, len(builder.files) - 1, root / builder.sources[-1]
                )
            elif class_id == _UNSCORED_CLASS_ID:
                unscored_class_count += 1
            else:
                builder.add_object(line, class_id - 1, box)
                unscored.append(not is_scored)
    if unscored_class_count:
        message = (
            f"{unscored_class_count:,} boxes of the class `others` not used: the toolkit scores "
            f"none"
        )
        builder.problems.append(Problem(INFORMATIONAL_KIND, str(labels), message))
    builder.crowd = np.array(unscored, bool)
    videos = [
        match[0] if (match := _SEQUENCE.match(image_id)) else image_id
        for image_id in builder.image_ids
    ]
    builder.groups = np.unique(videos, return_inverse=True)[1]
    return builder


def _read_rows(
    path: Path, builder: AnnotationBuilder, file_tracker: FileTracker
) -> list[tuple[int, tuple, bool, int]]:
    """Return the line number, box, scored flag and class id of each row of `path`."""
    try:
        lines, rows = file_tracker.read_lines(path), []
    except InputError as error:
        builder.problems.append(make_unreadable_problem(error))
        return []
    for line, text in lines:
        try:
            x, y, width, height, scored, class_id, _, _ = map(float, text.replace(",", " ").split())
        except ValueError:
            builder.add_error(path, f"line {line}: should be eight numbers, not {text!r:.60}")
            continue
        if scored in (0, 1) and class_id in range(_UNSCORED_CLASS_ID + 1):
            rows.append((line, (x, y, x + width, y + height), bool(scored), int(class_id)))
        else:
            builder.add_error(
                path, f"line {line}: should have a flag of 0 or 1, and a class up to 11"
            )
    return rows
