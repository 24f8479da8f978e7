"""Format-independent checks for labels that parse correctly but are implausible."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detectors.config.data import LayoutFormat
from detectors.data.annotations import Annotations, compute_offsets
from detectors.data.diagnostics import Problem
from detectors.data.split import Split
from detectors.data.subsets import OBJECT_FIELDS, find_used_classes

# The official scorers of the other formats count a duplicate box twice, and scores must match them.
_DEDUPLICATED_FORMATS = ("yolo", "csv")
_MAX_IMPLAUSIBLE_AREA_FRACTION = 0.1


def find_object_warnings(annotations: Annotations, format: LayoutFormat) -> Iterator[Problem]:
    """Yield problems for duplicate boxes, images listed twice, and implausible `area` values."""
    split = annotations.split
    consequence = "is scored once" if format in _DEDUPLICATED_FORMATS else "counts as two objects"
    for object_index in _find_duplicate_boxes(split).tolist():
        yield annotations.make_object_problem(
            "repeated", object_index, f"repeats another box exactly, and {consequence}"
        )
    order = np.argsort(split.files, kind="stable")
    for position in np.flatnonzero(split.files[order[1:]] == split.files[order[:-1]]).tolist():
        first, second = (
            os.fsdecode(annotations.sources[image]) for image in order[position : position + 2]
        )
        sources = first if first == second else f"{first} and {second}"
        yield Problem(
            "listed_twice", str(split.path(order[position])), f"is described twice, in {sources}"
        )
    if not _has_plausible_areas(split):
        message = "its `area` values do not fit its boxes, so the size metrics use the box areas"
        yield Problem("areas", annotations.get_source_file(0), message)


def prepare_for_scoring(ground_truth: Split, format: LayoutFormat) -> Split:
    """Correct the implausible areas and duplicate boxes that `find_object_warnings` reports.

    Duplicates are removed only for `_DEDUPLICATED_FORMATS`. Training uses the labels unchanged.
    """
    if not _has_plausible_areas(ground_truth):
        ground_truth = replace(ground_truth, areas=_compute_box_areas(ground_truth))
    if format in _DEDUPLICATED_FORMATS and len(duplicates := _find_duplicate_boxes(ground_truth)):
        counts = np.diff(ground_truth.offsets) - np.bincount(
            ground_truth.owners()[duplicates], minlength=len(ground_truth)
        )
        columns = {
            name: np.delete(getattr(ground_truth, name), duplicates, axis=0)
            for name in OBJECT_FIELDS
        }
        ground_truth = replace(ground_truth, offsets=compute_offsets(counts), **columns)
    return ground_truth


def _find_duplicate_boxes(split: Split) -> NDArray[np.intp]:
    """Return the indices of objects with the same image, class and box as an earlier one."""
    image_indices = split.owners()
    # Sorting one hash per object finds the few candidates that need a full comparison.
    hashes = split.boxes @ np.sqrt([2, 3, 5, 7]) + image_indices * np.pi + split.labels * np.e
    sorted_hashes = np.sort(hashes.round(6))
    candidates = np.flatnonzero(
        np.isin(hashes.round(6), sorted_hashes[1:][np.diff(sorted_hashes) == 0])
    )
    rows = np.column_stack(
        [image_indices[candidates], split.labels[candidates], split.boxes[candidates]]
    )
    return np.delete(candidates, np.unique(rows, axis=0, return_index=True)[1])


def _compute_box_areas(split: Split) -> NDArray[np.float64]:
    return (split.boxes[:, 2] - split.boxes[:, 0]) * (split.boxes[:, 3] - split.boxes[:, 1])


def _has_plausible_areas(split: Split) -> bool:
    """Return whether `split.areas` are plausible mask areas: about 2% to 100% of the box area."""
    box_areas = _compute_box_areas(split)
    is_implausible = (split.areas > 1.5 * box_areas + 4) | (split.areas < box_areas / 50)
    return int(is_implausible.sum()) <= _MAX_IMPLAUSIBLE_AREA_FRACTION * len(is_implausible)


def find_class_warnings(split_annotations: Sequence[Annotations]) -> Iterator[Problem]:
    """Yield problems for class ids that differ between splits, and for near-identical names."""
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    name_by_id: dict[object, tuple[str, str]] = {}
    for annotations in split_annotations:
        split, used, conflicts = annotations.split, find_used_classes(annotations.split), []
        for label, (name, class_id) in enumerate(zip(split.classes, split.class_ids, strict=True)):
            if name in used:
                first_index = int((split.labels == label).argmax())
                spellings[_normalize_spelling(name)].setdefault(
                    name, annotations.get_source_file(first_index)
                )
                other_name, other_split = name_by_id.setdefault(class_id, (name, split.name))
                if other_name != name:
                    conflict = (
                        f"class {class_id} is '{name}' in '{split.name}' but '{other_name}' in "
                        f"'{other_split}'"
                    )
                    conflicts.append((annotations.get_source_file(first_index), conflict))
        if conflicts:
            file, conflict = conflicts[0]
            yield Problem("classes", file, f"{conflict}; classes are joined by name")
    for names in spellings.values():
        if len(names) > 1:
            joined_names = " and ".join(map(repr, names))
            message = (
                f"the classes {joined_names} differ only in spacing or case, and count as "
                "separate classes"
            )
            yield Problem("classes", list(names.values())[-1], message)


def _normalize_spelling(name: str) -> str:
    """Remove separators and fold case. A single letter keeps its case, for character datasets."""
    joined = re.sub(r"[\s_\u200b\ufeff-]", "", unicodedata.normalize("NFKC", name))
    return joined.casefold() if len(joined) > 1 else name
