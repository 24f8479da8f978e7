"""Parsing, validation and formatting helpers shared by the result file formats."""

import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detectors.base.errors import InputError
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.protocol_parameters import Floats
from detectors.evaluation.results.options import ReadOptions
from detectors.evaluation.results.result_warnings import ResultWarning, WarningKind

LocationFormatter = Callable[
    [int], str
]  # detection index -> its location in the file, such as "line 3"

_ROWS_PER_CHUNK = 100_000


@dataclass(frozen=True)
class TextFile:
    """The path and decoded content of one result file."""

    path: Path
    content: str

    @property
    def is_json_object(self) -> bool:
        """Whether the content starts with "{"."""
        return bool(re.match(r"\s*{", self.content))


@dataclass
class ReadContext:
    """The ground truth and options for reading one result source, and the warnings collected."""

    ground_truth: Split
    options: ReadOptions
    warnings: list[ResultWarning] = field(default_factory=list)

    def add_warning(self, kind: WarningKind, message: str) -> None:
        """Record a warning to show with the score."""
        self.warnings.append(ResultWarning(kind, message))

    def warn_missing_files(self, kind: str, names: Sequence[str]) -> None:
        """Warn that `names` have no result file, if there are any. `kind` is their plural noun."""
        if names:
            joined_names = ", ".join(names)
            message = (
                f"no file for these {kind}, so their objects count as false negatives: "
                f"{joined_names}"
            )
            self.add_warning(WarningKind.INCOMPLETE, message)


def decode_names(names: NDArray[np.bytes_]) -> list[str]:
    """Decode the byte strings `names` with the file system encoding."""
    return [os.fsdecode(name) for name in names.tolist()]


def normalize_separators(paths: Iterable[str]) -> list[str]:
    """Replace backslashes in `paths` with forward slashes."""
    return [path.replace("\\", "/") for path in paths]


def build_name_index(names: Sequence[Hashable]) -> dict[Any, int]:
    """Map each name to its index. Duplicate names are omitted, because they are ambiguous."""
    if len(index := dict(zip(names, count()))) == len(names):
        return index
    counts = Counter(names)
    return {name: position for position, name in enumerate(names) if counts[name] == 1}


def factorize_keys(keys: Iterable[Hashable]) -> tuple[list[Any], list[int], NDArray[np.int32]]:
    """Return the distinct keys, the first index of each, and each key's code.

    A code is an index into the distinct keys.
    """
    first_by_key: dict[Hashable, int] = {}
    first_indices = np.fromiter(map(first_by_key.setdefault, keys, count()), np.intp)
    codes = np.empty(len(first_indices), np.int32)
    codes[list(first_by_key.values())] = np.arange(len(first_by_key))
    return list(first_by_key), list(first_by_key.values()), codes[first_indices]


def fill_image_sizes(ground_truth: Split) -> Split:
    """Return `ground_truth` with missing image sizes read from the image files that exist."""
    from detectors.data.images import apply_image_metadata, scan_images  # loads OpenCV

    return replace(
        ground_truth,
        sizes=apply_image_metadata(ground_truth, scan_images(ground_truth), fractions=False)[
            0
        ].sizes,
    )


def read_table(
    text: TextFile, split_line: Callable[[str], list[str]], columns: Sequence[str], layout: str = ""
) -> tuple[list[str], Floats, LocationFormatter]:
    """Parse the lines of `text`, skipping blank ones.

    Return the first column as text, the other columns as floats, and a formatter of row locations.
    `layout` describes the expected columns in error messages.
    """
    names, rows, line_numbers = [], [], []
    for line_number, line in enumerate(text.content.splitlines(), 1):
        if not line.strip():
            continue
        name, *values = split_line(line.strip())
        try:
            row = list(map(float, values))
        except ValueError:
            row = []
        if len(row) != len(columns) - 1:
            message = f"expected {layout or ', '.join(columns)}, but found {line!r:.80}"
            raise InputError(message, f"line {line_number}", text.path)
        names.append(name)
        rows.append(row)
        line_numbers.append(line_number)
    return (
        names,
        np.array(rows).reshape(-1, len(columns) - 1),
        lambda row: f"line {line_numbers[row]}",
    )


def convert_to_corners(xywh: Floats) -> Floats:
    """Convert (n, 4) boxes from left, top, width, height to corners."""
    with np.errstate(invalid="ignore", over="ignore"):  # `validate_detections` reports the row
        return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])


def validate_detections(
    detections: Detections, format_location: LocationFormatter, source: Path
) -> Detections:
    """Return `detections`, or raise InputError with the location in `source` of an invalid one."""
    if invalid := detections.find_first_invalid():
        raise InputError(invalid[1], format_location(invalid[0]), source)
    return detections


def format_detection_rows(
    detections: Detections, convert_boxes: Callable[[NDArray], Floats], separator: str
) -> Iterator[tuple[int, int, str, str]]:
    """Yield the image, label, box text (to 0.001 pixel) and score text (lossless for float32)."""
    box_format = separator.join(["{:.3f}"] * 4)
    for start in range(0, len(detections), _ROWS_PER_CHUNK):
        chunk = detections.take(np.arange(start, min(start + _ROWS_PER_CHUNK, len(detections))))
        boxes = (box_format.format(*box) for box in convert_boxes(chunk.boxes).tolist())
        scores = (f"{score:.9g}" for score in chunk.scores.tolist())
        yield from zip(chunk.images.tolist(), chunk.labels.tolist(), boxes, scores, strict=True)
