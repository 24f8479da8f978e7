"""CSV tables with one row per box, as written by TensorFlow's tools, Roboflow and Kaggle."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from detectors.base.errors import InputError
from detectors.data.annotations import AnnotationBuilder, Layout
from detectors.data.diagnostics import INFORMATIONAL_KIND, Problem
from detectors.data.directory_scan import (
    IMAGE_SUFFIXES,
    Directory,
    FileTracker,
    get_path_prefix,
    read_file_head,
    strip_suffix,
)
from detectors.data.formats import split_files
from detectors.data.split_names import detect_split_role

# Headings, reduced to lowercase letters and digits. The first one that is present is used.
_FILE_HEADINGS = (
    "filename",
    "file",
    "imagepath",
    "filepath",
    "path",
    "imagename",
    "image",
    "img",
    "imageid",
)
_CLASS_HEADINGS = (
    "class",
    "classname",
    "label",
    "labelname",
    "category",
    "categoryname",
    "name",
    "classid",
    "categoryid",
    "classes",
    "labels",
)
_BOX_FORMAT_BY_HEADINGS = {
    ("xmin", "ymin", "xmax", "ymax"): "corners",
    ("x1", "y1", "x2", "y2"): "corners",
    ("left", "top", "right", "bottom"): "corners",
    **{
        (*position_headings, *size): box_format
        for box_format, position_choices in {
            "sizes": [("x", "y"), ("xmin", "ymin"), ("left", "top"), ("bboxx", "bboxy")],
            "centre": [("xcenter", "ycenter"), ("cx", "cy")],
        }.items()
        for position_headings in position_choices
        for size in (("w", "h"), ("bboxwidth", "bboxheight"), ("width", "height"))
    },
}
_DEFAULT_HEADINGS = ["filename", "x1", "y1", "x2", "y2", "class"]  # keras-retinanet's
_MAX_TITLE_ROWS = 20
_GROUPED_DIGITS = re.compile(r"\d,\d{3}$")


class _Columns(NamedTuple):
    """The index of each recognised column of a table."""

    file: int
    box: list[int]
    box_format: str
    label: int | None
    split: int | None
    size: list[int]  # the image's width and height, if present
    column_count: int
    unused_headings: list[str]


Rows = Iterator[tuple[int, list[str]]]


def find_in_directory(directory: Directory, images: Path | None) -> Layout | None:
    """Return the CSV layout of `directory`, or None if it has no table of boxes."""
    files = split_files.find_annotation_files(
        directory, _list_annotation_files, "annotations", "labels", "data"
    )
    return _build_layout(directory.path, files, images) if files else None


def find_in_file(path: Path, images: Path | None) -> Layout:
    """Return the layout of the single table `path`."""
    return _build_layout(path.parent, [path], images)


def _list_annotation_files(directory: Directory) -> list[Path]:
    return [path for path in directory.list_files(".csv", ".tsv") if _detect_columns(path)]


def _detect_columns(path: Path) -> _Columns | None:
    with suppress(InputError):
        return _parse_table(read_file_head(path).decode(errors="replace"), path)[0]
    return None


def _build_layout(root: Path, files: list[Path], images: Path | None) -> Layout:
    """Return one split per table, or per value of its split column.

    Splits with the same name are prefixed with their file's path.
    """
    splits_by_file = {file: _list_split_names(file) for file in files}
    single_split_files = [file for file in files if not splits_by_file[file]]
    layout = split_files.build_layout(
        "csv", partial(_read_split, None), root, single_split_files, images
    )
    readers = dict(layout.readers)
    if len(readers) < len(files) and "all" in readers:  # `all` would mislead next to other splits
        readers["rest"] = readers.pop("all")
    counts = Counter([*readers, *(name for names in splits_by_file.values() for name in names)])
    for file, names in splits_by_file.items():
        for name in names:
            prefix = f"{get_path_prefix(file.parent, root)}{file.stem}/" if counts[name] > 1 else ""
            readers[prefix + (name or "unnamed")] = partial(_read_split, name, root, file, images)
    return replace(layout, readers=readers)


def _list_split_names(file: Path) -> list[str]:
    if not (columns := _detect_columns(file)) or (column := columns.split) is None:
        return []
    rows = _parse_table(FileTracker().read_text(file), file)[1]
    return sorted({row[column] if column < len(row) else "" for _, row in rows})


def _parse_table(text: str, path: Path) -> tuple[_Columns, Rows]:
    """Return the columns and data rows of `text`, with the separator that gives known headings."""
    for separator in ",;\t":
        for line_number, row in islice(_iter_rows(text, separator, path), _MAX_TITLE_ROWS):
            is_headerless = len(row) == 6 and row[0].lower().endswith(IMAGE_SUFFIXES)
            if columns := _match_headings(_DEFAULT_HEADINGS if is_headerless else row):
                first_line = line_number if is_headerless else line_number + 1
                return columns, (
                    item for item in _iter_rows(text, separator, path) if item[0] >= first_line
                )
            if any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in row):
                break
    expected = "the headings filename, class, xmin, ymin, xmax and ymax, and no scores"
    raise InputError(f"is not a table of labelled boxes, which has {expected}", source=path)


def _iter_rows(text: str, separator: str, path: Path) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"is not CSV: {error}", f"line {reader.line_num}", path) from None


def _match_headings(headings: list[str]) -> _Columns | None:
    names = [re.sub("[^a-z0-9]", "", heading.lower()) for heading in headings]

    def find_first_column(*candidates: str) -> int | None:
        return next((names.index(name) for name in candidates if name in names), None)

    box = next((box for box in _BOX_FORMAT_BY_HEADINGS if set(box) <= set(names)), None)
    if (file := find_first_column(*_FILE_HEADINGS)) is None or not box or "score" in names:
        return None
    sizes = (("imagewidth", "imageheight"), ("width", "height"))
    size = next((pair for pair in sizes if set(pair) <= set(names) - set(box)), ())
    label, split = find_first_column(*_CLASS_HEADINGS), find_first_column("split", "subset", "set")
    boxes, sides = ([names.index(name) for name in heading_group] for heading_group in (box, size))
    used_columns = {file, label, split, *boxes, *sides}
    unused_headings = [
        heading for column, heading in enumerate(headings) if heading and column not in used_columns
    ]
    return _Columns(
        file, boxes, _BOX_FORMAT_BY_HEADINGS[box], label, split, sides, len(names), unused_headings
    )


def _read_split(
    split: str | None, root: Path, path: Path, images: Path | None, file_tracker: FileTracker
) -> AnnotationBuilder:
    builder, by_image = AnnotationBuilder("line"), defaultdict(list)
    columns, rows = _parse_table(file_tracker.read_text(path), path)
    for line, row in rows:
        is_comment = len(row) == 1 and not row[0].lower().endswith(IMAGE_SUFFIXES)
        row += [""] * (columns.column_count - len(row))  # spreadsheets drop empty cells at the end
        if is_comment or any(row[columns.column_count :]) or not row[columns.file]:
            builder.add_error(
                path, f"line {line}: should have a file name and {columns.column_count} cells"
            )
        elif split is None or row[columns.split or 0] == split:
            by_image[row[columns.file]].append((line, row))
    names, source = sorted(by_image), get_path_prefix(path.parent, root) + path.name
    split_label = split or split_files.infer_split_name(path)
    labels: dict[str, int] = {}
    files = split_files.locate_images(names, split_label, path, root, images, file_tracker)
    for name, file in zip(names, files, strict=True):
        builder.add_image(
            file, strip_suffix(name) if name.lower().endswith(IMAGE_SUFFIXES) else name, source
        )
        for line, row in by_image[name]:
            try:
                _add_object(builder, line, row, columns, labels)
            except ValueError as error:
                builder.add_error(path, f"line {line}: {error}")
    if columns.unused_headings:
        message = f"the columns {', '.join(columns.unused_headings)} are not read"
        if columns.label is None:
            message += "; none is headed `class`, so every box is an `object`"
        builder.problems.append(
            Problem("classes" if columns.label is None else INFORMATIONAL_KIND, str(path), message)
        )
    builder.categories = {name: (name, "") for name in labels}
    builder.labelled = bool(labels) or detect_split_role(split_label) != "test"
    return builder


def _add_object(
    builder: AnnotationBuilder, line: int, row: list[str], columns: _Columns, labels: dict[str, int]
) -> None:
    if columns.size and all(row[column] for column in columns.size):
        builder.sizes[-1] = (
            _parse_number(row[columns.size[0]]),
            _parse_number(row[columns.size[1]]),
        )
    if not any(row[column] for column in columns.box):
        if columns.label is not None and row[columns.label]:
            source = builder.sources[-1]
            builder.problems.append(
                Problem("no_box", source, f"line {line} has a class but no box")
            )
        return  # an image without objects
    x, y, third, fourth = (_parse_number(row[column]) for column in columns.box)
    if columns.box_format == "centre":
        x, y = x - third / 2, y - fourth / 2
    box = (
        (x, y, third, fourth) if columns.box_format == "corners" else (x, y, x + third, y + fourth)
    )
    if not (name := "object" if columns.label is None else row[columns.label]):
        raise ValueError("the box has no class")
    builder.add_object(line, labels.setdefault(name, len(labels)), box)


def _parse_number(cell: str) -> float:
    if _GROUPED_DIGITS.search(cell):
        raise ValueError(f"the comma in {cell} may mark thousands or decimals; save it without")
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        raise ValueError(f"{cell!r:.40} should be a number") from None
