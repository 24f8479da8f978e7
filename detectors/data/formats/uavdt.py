"""UAVDT: one comma-separated file for each video sequence. All vehicles are one class."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from detectors.data.annotations import AnnotationBuilder, Layout
from detectors.data.diagnostics import Problem
from detectors.data.directory_scan import (
    IMAGE_SUFFIXES,
    Directory,
    FileTracker,
    get_path_prefix,
    resolve_case_insensitive,
)

MAX_FRAMES = 1_000_000

_GROUND_TRUTH_SUFFIX = "_gt_whole.txt"
_TOOLKIT_DIRECTORY = "UAV-benchmark-MOTD_v1.0"
_FRAMES_DIRECTORY = "UAV-benchmark-M"
_FRAME_NAME = re.compile(r"(?:.*/)?\D*(\d{1,6})\.\w+")
_SEQUENCES_WITHOUT_REGIONS = (
    "M0209",
    "M0801",
)  # the official toolkit does not read their ignore files

Row = tuple[int, int, tuple[float, float, float, float]]


def find_in_directory(directory: Directory, images: Path | None) -> Layout | None:
    """Return the UAVDT layout of `directory`, or None if it has no ground truth file."""
    label_directory = (directory.find_child(_TOOLKIT_DIRECTORY) or directory).find_child(
        "GT"
    ) or directory
    return (
        _build_layout(
            directory.path,
            label_directory.path,
            label_directory.list_files(_GROUND_TRUTH_SUFFIX),
            images,
        )
        if label_directory.has_files(_GROUND_TRUTH_SUFFIX)
        else None
    )


def find_in_file(path: Path, images: Path | None) -> Layout | None:
    """Return the layout of the single sequence `path`, or None if it is not a ground truth file."""
    return (
        _build_layout(path.parent, path.parent, [path], images)
        if path.name.endswith(_GROUND_TRUTH_SUFFIX)
        else None
    )


def _build_layout(
    root: Path, label_directory: Path, files: list[Path], images: Path | None
) -> Layout:
    ancestors = [label_directory, *label_directory.parents[:2]]
    candidates = (resolve_case_insensitive(ancestor / _FRAMES_DIRECTORY) for ancestor in ancestors)
    frames_directory = images or next(filter(Path.is_dir, candidates), root / _FRAMES_DIRECTORY)
    sequences = [file.name[: -len(_GROUND_TRUTH_SUFFIX)] for file in files]
    splits = {}
    for attributes in [resolve_case_insensitive(ancestor / "M_attr") for ancestor in ancestors]:
        for split in Directory(attributes).split_directories:
            # One official name has a space before the underscore.
            listed_sequences = {
                name.partition("_attr")[0].strip() for name in split.iter_names("_attr.txt")
            }
            if members := [sequence for sequence in sequences if sequence in listed_sequences]:
                splits[split.name] = members
    readers = {
        name: partial(_read_split, root, label_directory, frames_directory, members)
        for name, members in (splits or {"all": sequences}).items()
    }
    return Layout("uavdt", root, readers, auxiliary_pattern=r"_gt\.txt$|/M_attr/|/RES_")


def _read_split(
    root: Path,
    label_directory: Path,
    frames_directory: Path,
    sequences: list[str],
    file_tracker: FileTracker,
) -> AnnotationBuilder:
    builder = AnnotationBuilder("line", categories={"vehicle": (1, "")})
    groups: list[int] = []
    for group, sequence in enumerate(sequences):
        objects = list(
            _iter_rows(label_directory / f"{sequence}{_GROUND_TRUTH_SUFFIX}", builder, file_tracker)
        )
        ignore_file = label_directory / f"{sequence}_gt_ignore.txt"
        has_regions = (
            file_tracker.exists(ignore_file) and sequence not in _SEQUENCES_WITHOUT_REGIONS
        )
        regions = list(_iter_rows(ignore_file, builder, file_tracker)) if has_regions else []
        names = map(
            _FRAME_NAME.fullmatch,
            file_tracker.find_files(frames_directory / sequence, IMAGE_SUFFIXES),
        )
        file_by_frame = {int(name[1]): name[0] for name in names if name}
        last_annotated_frame = max((frame for _, frame, _ in objects), default=0)
        last_frame = max([last_annotated_frame, *file_by_frame])
        if last_frame > last_annotated_frame:
            message = (
                f"has no box after frame {last_annotated_frame} of {last_frame}; the rest count "
                f"as empty"
            )
            builder.problems.append(
                Problem(
                    "ends_early", f"{label_directory / sequence}{_GROUND_TRUTH_SUFFIX}", message
                )
            )
        index_offset = len(builder.files) - 1  # frames count from 1
        prefix, source = (
            get_path_prefix(frames_directory / sequence, root),
            get_path_prefix(label_directory, root) + sequence,
        )
        for frame in range(1, last_frame + 1):
            file = prefix + file_by_frame.get(frame, f"img{frame:06}.jpg")
            builder.add_image(file, f"{sequence}/{frame}", source + _GROUND_TRUTH_SUFFIX)
        groups += [group] * last_frame
        for line, frame, box in objects:
            builder.add_object(line, 0, box, image=index_offset + frame)
        for line, frame, box in regions:
            if frame <= last_frame:
                builder.add_ignore_region(line, box, index_offset + frame, ignore_file)
    builder.groups = groups
    return builder


def _iter_rows(path: Path, builder: AnnotationBuilder, file_tracker: FileTracker) -> Iterator[Row]:
    """Yield the line number, frame and box of each row of `path`."""
    for line_number, line in file_tracker.read_lines(path):
        try:
            values = map(float, line.replace(",", " ").split())
            frame, _, left, top, width, height, _, _, _ = values
        except ValueError:
            builder.add_error(path, f"line {line_number}: should be nine numbers, not {line!r:.60}")
            continue
        if frame.is_integer() and 1 <= frame <= MAX_FRAMES:
            yield line_number, int(frame), (left, top, left + width, top + height)
        else:
            builder.add_error(
                path, f"line {line_number}: frames count from 1 to the limit of {MAX_FRAMES:,}"
            )
