"""Mappings from the names and ids in a result file to ground-truth images and classes.

The mapping functions return ground-truth indices, with -1 for no match.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from detectors.data.directory_scan import get_basename, strip_suffix
from detectors.data.split import Split
from detectors.evaluation.ranking import rank_images_by_id
from detectors.evaluation.results.common import build_name_index, decode_names, normalize_separators
from detectors.evaluation.results.options import ClassIds, ImageIds

IndexArray = NDArray[np.int32]

# Mapping name -> (lookup table, offset that the file adds, description).
ID_MAPPINGS = {
    "ids": ("ids", 0, "the ground truth's ids"),
    "ids+1": ("ids", 1, "the ground truth's ids plus 1"),
    "ids-1": ("ids", -1, "the ground truth's ids minus 1"),
    "from-0": ("places", 0, "counted from 0, in the order of the ground truth's ids"),
    "from-1": ("places", 1, "counted from 1, in the order of the ground truth's ids"),
    "names-from-0": ("names", 0, "counted from 0, in the order of the file names"),
    "names-from-1": ("names", 1, "counted from 1, in the order of the file names"),
    "file-names": ("files", 0, "the numbers in the file names"),
}

_CANONICAL_NUMBER = re.compile("-?(0|[1-9][0-9]{0,99})")
# Converters turn the VOC name 2007_000027 into the number 2007000027.
_PADDED_NUMBER = re.compile("-?[0-9]{1,50}(_[0-9]{1,50}){0,9}")
_LAST_DIGITS = re.compile("([0-9]{1,100})[^0-9]*$")


def parse_integer_id(key: str | None) -> int | None:
    """Return `key` as an integer if it is canonical, or None: "7" is a number, "007" a name."""
    return int(key) if key and _CANONICAL_NUMBER.fullmatch(key) else None


def look_up_indices(index: Mapping[Any, int], keys: Sequence[Hashable]) -> IndexArray:
    """Return the value in `index` of each of `keys`, or -1 if it is missing."""
    return np.array([index.get(key, -1) for key in keys], np.int32)


def build_image_mappings(
    ground_truth: Split, numbers: Sequence[int | None]
) -> dict[str, IndexArray]:
    """Return the image indices of `numbers` under each image id mapping."""
    stems = [
        strip_suffix(get_basename(path))
        for path in normalize_separators(decode_names(ground_truth.files))
    ]
    trailing_numbers = [
        int(match[1]) if (match := _LAST_DIGITS.search(stem)) else None for stem in stems
    ]
    tables = {
        "ids": _index_by_number(decode_names(ground_truth.image_ids)),
        "places": build_name_index(rank_images_by_id(ground_truth).tolist()),
        "names": dict(enumerate(ground_truth.files.argsort(kind="stable").tolist())),
        "files": build_name_index(trailing_numbers) | _index_by_number(stems),
    }
    return _apply_mappings(tables, numbers, get_args(ImageIds))


def build_class_mappings(
    ground_truth: Split, numbers: Sequence[int | None]
) -> dict[str, IndexArray]:
    """Return the class indices of `numbers` under each class id mapping.

    Classes without numeric ids, such as VOC's, are counted in the order of their names.
    """
    ids = _index_by_number([str(key) for key in ground_truth.class_ids])
    order = [ids[number] for number in sorted(ids)]
    if len(order) < len(ground_truth.classes):
        order = np.argsort(ground_truth.classes).tolist()
    return _apply_mappings(
        {"ids": ids, "places": dict(enumerate(order))}, numbers, get_args(ClassIds)
    )


def _index_by_number(ids: Sequence[str]) -> dict[Any, int]:
    index = build_name_index([int(key) if _PADDED_NUMBER.fullmatch(key) else key for key in ids])
    numbers = {key: position for key, position in index.items() if isinstance(key, int)}
    if len(index) < len(ids):  # if both 7 and 007 exist, the number 7 maps to the id 7
        numbers |= {
            int(key): position
            for key, position in build_name_index(ids).items()
            if parse_integer_id(key) is not None
        }
    return numbers


def _apply_mappings(
    tables: Mapping[str, Mapping[Any, int]],
    numbers: Sequence[int | None],
    mapping_names: Sequence[str],
) -> dict[str, IndexArray]:
    mappings = {}
    for name in mapping_names:
        table, offset = tables[ID_MAPPINGS[name][0]], ID_MAPPINGS[name][1]
        mappings[name] = np.array(
            [-1 if number is None else table.get(number - offset, -1) for number in numbers],
            np.int32,
        )
    return mappings


def match_image_names(ground_truth: Split, names: Sequence[str | None]) -> IndexArray:
    """Return the image index of each name, by the shortest unique path suffix.

    The extension may differ or be absent.
    """
    indices = np.full(len(names), -1, np.int32)
    if not any(names):
        return indices
    true_paths = [
        path.split("/") for path in normalize_separators(decode_names(ground_truth.files))
    ]
    input_paths = [path.split("/") for path in normalize_separators([name or "" for name in names])]
    for depth in range(1, max(map(len, true_paths), default=0) + 1):
        true_suffixes, input_suffixes = (
            ["/".join(path[-depth:]) for path in paths] for paths in (true_paths, input_paths)
        )
        suffix_index, stem_index = (
            build_name_index(true_suffixes),
            build_name_index([strip_suffix(name) for name in true_suffixes]),
        )
        for index, keys in (
            (suffix_index, input_suffixes),
            (stem_index, input_suffixes),
            (stem_index, list(map(strip_suffix, input_suffixes))),
        ):
            indices = np.where(indices < 0, look_up_indices(index, keys), indices)
            if (indices >= 0).all():
                return indices
    return indices


def match_class_names(ground_truth: Split, names: Sequence[str | None]) -> IndexArray:
    """Return the class index of each name.

    Case and separators are ignored if the match is unique.
    """

    def normalize_name(name: str) -> str:
        return re.sub(r"[\s_-]+", " ", name).strip().casefold()

    exact_matches = look_up_indices(build_name_index(ground_truth.classes), names)
    normalized_matches = look_up_indices(
        build_name_index([*map(normalize_name, ground_truth.classes)]),
        [name and normalize_name(name) for name in names],
    )
    return np.where(exact_matches < 0, normalized_matches, exact_matches)
