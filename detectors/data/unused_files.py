"""Reporting of the files under a dataset's path that no split uses, each with a reason."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from textwrap import shorten

from detectors.base.errors import InputError
from detectors.data.annotations import Annotations, Layout
from detectors.data.cache import CacheEntry
from detectors.data.diagnostics import INFORMATIONAL_KIND, Problem
from detectors.data.directory_scan import IMAGE_SUFFIXES, FileTracker, get_or_build_entry
from detectors.data.file_types import (
    CLASS_LIST,
    IMAGE,
    OTHER,
    SPLIT_LIST,
    FileType,
    group_by_file_type,
)
from detectors.data.index import DatasetIndex
from detectors.data.split_names import detect_split_role

_OTHER_TASKS = re.compile(r"/[^/]*(segmentation|mask|panoptic|stuff|caption|keypoints)", re.I)
_LABEL_SUFFIXES = (".txt", ".xml", ".json", ".csv", ".tsv")
_MAX_ILLUSTRATION_COUNT = (
    5  # so few images outside the data directories are assumed to be README figures
)


def find_unused_files(index: DatasetIndex) -> list[Problem]:
    """Return the layout's problems, and a problem for each group of files that no split uses.

    A group's kind is `unread` if it may contain data, and `INFORMATIONAL_KIND` otherwise.
    """
    layout = index.layout
    if layout.format == "plugin":  # the files that a plugin reads are unknown
        return []
    split_annotations, problems = [], list(layout.problems)
    for name in layout.readers:
        try:
            split_annotations.append(index[name])
        except InputError as error:
            problems.append(Problem("split", str(error.source), f"split '{name}' {error.message}"))

    def build_entry(file_tracker: FileTracker) -> CacheEntry:
        return {
            "problems": list(_scan_unused_files(layout, split_annotations, index, file_tracker))
        }

    key = [
        str(layout.input_path),
        layout.format,
        layout.is_format_explicit,
        [annotations.split.digest for annotations in split_annotations],
    ]
    cached_problems = get_or_build_entry("account", key, layout.root, build_entry)["problems"]
    return problems + [Problem(*problem) for problem in cached_problems]


def _scan_unused_files(
    layout: Layout,
    split_annotations: list[Annotations],
    index: DatasetIndex,
    file_tracker: FileTracker,
) -> Iterator[Problem]:
    used_by_directory = _collect_used_files(layout, split_annotations, index)
    if layout.input_path.is_dir():
        directories = file_tracker.walk_directories(layout.input_path)
    else:  # the path is an annotation file, so scan only the directories that it refers to
        used_directories = sorted(used_by_directory.keys() - {str(layout.input_path.parent)})
        directories = (
            listing
            for directory in used_directories
            for listing in file_tracker.walk_directories(Path(directory), False)
        )
    for directory, names in directories:
        used_names = used_by_directory.get(str(directory), set())
        relative_directory = f"/{os.path.relpath(directory, layout.root)}/"
        for file_type, unused_names in group_by_file_type(
            directory, sorted(set(names) - used_names)
        ).items():
            is_among_data = any(name.lower().endswith(IMAGE_SUFFIXES) for name in used_names)
            by_reason = defaultdict(list)
            for name in unused_names:
                by_reason[
                    _explain_unused_file(file_type, relative_directory + name, layout)
                ].append(name)
            for (reason, may_be_data), group in by_reason.items():
                if file_type == IMAGE and not (
                    is_among_data or detect_split_role(relative_directory)
                ):
                    may_be_data &= len(group) > _MAX_ILLUSTRATION_COUNT
                count_text = "1 file" if len(group) == 1 else f"{len(group):,} files"
                message = f"{count_text} of {file_type.name} not used: {reason} (first: {group[0]})"
                message = message.replace(" of other files", "")
                problem = Problem(
                    "unread" if may_be_data else INFORMATIONAL_KIND, str(directory), message
                )
                yield problem._replace(image_count=len(group)) if file_type == IMAGE else problem


def _collect_used_files(
    layout: Layout, split_annotations: list[Annotations], index: DatasetIndex
) -> dict[str, set[str]]:
    """Return, by directory, the files that were read, are in a split, or already have a problem."""
    files = [*map(str, layout.metadata_files)]
    for annotations in split_annotations:
        files += map(os.fsdecode, annotations.split.files.tolist())
        files += (problem.file for problem in annotations.problems)
        tracked_files = map(os.fsdecode, index.tracked_files[annotations.split.name].tolist())
        files += (file for file in tracked_files if file.lower().endswith(_LABEL_SUFFIXES))
    by_prefix = defaultdict(set)
    used: dict[str, set[str]] = defaultdict(set)
    for file in files:
        prefix, _, name = file.rpartition("/")
        by_prefix[prefix].add(name)
    for prefix, names in by_prefix.items():
        used[os.path.normpath(layout.root / prefix)] |= names
    return used


def _explain_unused_file(file_type: FileType, path: str, layout: Layout) -> tuple[str, bool]:
    """Return why the file at `path` is unused, and whether it may be data that the user expects."""
    if (
        layout.auxiliary_pattern and re.search(layout.auxiliary_pattern, path, re.I)
    ) or _OTHER_TASKS.search(path):
        return "for another task", False
    if file_type == IMAGE or file_type.format == layout.format:
        return f"in no split (there are: {shorten(', '.join(layout.readers), 60)})", True
    if file_type.format:
        return (
            f"the dataset is read as {layout.format}; see data.format",
            not layout.is_format_explicit,
        )
    if file_type.has_boxes:
        return f"this format is not read; {file_type.hint}", not layout.is_format_explicit
    if file_type == SPLIT_LIST:
        return "the layout does not name them", len(layout.readers) == 1
    if file_type == CLASS_LIST:
        return (
            "the classes are not taken from them",
            layout.format == "yolo" and not layout.metadata_files,
        )
    return "neither images nor labels" if file_type == OTHER else "not labels", False
