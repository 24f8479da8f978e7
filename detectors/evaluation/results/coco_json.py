"""COCO results: a list of records, or a full COCO dictionary whose annotations have scores."""

import io
import json
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import msgspec
import numpy as np

from detectors.base.errors import InputError
from detectors.base.files import replace_atomically
from detectors.data.coco_syntax import Box, extract_box_columns, extract_column, parse_json
from detectors.data.directory_scan import get_basename, strip_suffix
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import convert_to_xywh
from detectors.evaluation.results import common, id_mappings, join

_EXPECTED_FORMAT = "COCO results, with image_id, category_id, bbox and score"
_ID_KEYS = ("image_id", "category_id")
_format_location = "detection {}".format
_FILE_KEYS = ("file_name", "filename", "image_name", "img_name", "image_path", "img_path")
_CLASS_KEYS = ("category_name", "class_name", "label_name")
# These keys may hold any value, so they are used only if the ground truth has such a name.
_AMBIGUOUS_FILE_KEYS = ("file", "path", "image", "name")
_AMBIGUOUS_CLASS_KEYS = ("name", "category", "class", "label")
_NAME_KEY = re.compile(
    '"({})"'.format(
        "|".join(_FILE_KEYS + _CLASS_KEYS + _AMBIGUOUS_FILE_KEYS + _AMBIGUOUS_CLASS_KEYS)
    )
    + r"\s*:"
)
_KEY_SCAN_LENGTH = 1 << 18  # characters at each end of the records

_Id = int | float | str


class _Image(msgspec.Struct):
    id: _Id
    file_name: str


class _Category(msgspec.Struct):
    id: _Id
    name: _Id


@cache
def _define_schemas(name_keys: tuple[str, ...]) -> tuple[Any, Any]:
    """Return the types of a record list and a COCO dictionary.

    Records get only the optional fields `name_keys`, because an unused field costs memory.
    """
    fields: list[Any] = [
        ("bbox", Box),
        ("score", float),
        *((name, Any, None) for name in name_keys),
    ]
    fields += [(key, _Id | None, None) if name_keys else (key, _Id) for key in _ID_KEYS]
    record_type = msgspec.defstruct("Record", fields, kw_only=True, gc=False)
    list_type = list[record_type]  # type: ignore[valid-type]
    list_fields: list[Any] = [("images", list[_Image], []), ("categories", list[_Category], [])]
    return list_type, msgspec.defstruct("Dictionary", [("annotations", list_type), *list_fields])


def _parse_results(text: common.TextFile) -> Any:
    start = max(0, text.content.find('"annotations"')) if text.is_json_object else 0
    scanned_text = text.content[start : start + _KEY_SCAN_LENGTH] + text.content[-_KEY_SCAN_LENGTH:]
    list_type, dictionary_type = _define_schemas(
        tuple(sorted(set(_NAME_KEY.findall(scanned_text))))
    )
    if text.is_json_object:
        return parse_json(text.content, dictionary_type, _EXPECTED_FORMAT, text.path)
    return dictionary_type(parse_json(text.content, list_type, _EXPECTED_FORMAT, text.path))


def read_results(context: common.ReadContext, text: common.TextFile) -> Detections:
    """Return the detections in the COCO results file `text`."""
    content, ground_truth, source = _parse_results(text), context.ground_truth, text.path
    records = content.annotations
    if content.images:
        image_keys = _collect_dictionary_keys(
            records, "image_id", content.images, "file_name", source
        )
    else:
        match_names = partial(id_mappings.match_image_names, ground_truth)
        image_keys = _collect_record_keys(
            records, "image_id", _FILE_KEYS, _AMBIGUOUS_FILE_KEYS, match_names, source
        )
    if content.categories:
        class_keys = _collect_dictionary_keys(
            records, "category_id", content.categories, "name", source
        )
    else:
        match_names = partial(id_mappings.match_class_names, ground_truth)
        class_keys = _collect_record_keys(
            records, "category_id", _CLASS_KEYS, _AMBIGUOUS_CLASS_KEYS, match_names, source
        )
    boxes = common.convert_to_corners(np.column_stack(extract_box_columns(records)))
    detections = Detections(
        image_keys.key_indices, boxes, extract_column(records, "score"), class_keys.key_indices
    )
    detections = join.resolve_images(
        context, image_keys, common.validate_detections(detections, _format_location, source)
    )
    default_mapping = (
        "ids+1" if _is_from_ultralytics(ground_truth, image_keys, class_keys) else "ids"
    )
    return join.resolve_classes(context, class_keys, detections, default_mapping)


def _is_from_ultralytics(
    ground_truth: Split, image_keys: join.FileKeys, class_keys: join.FileKeys
) -> bool:
    """Detect Ultralytics versions that write file names. These add 1 to the YOLO class indices."""
    if not (all(image_keys.names) and all(image_keys.ids)) or "0" in class_keys.ids:
        return False
    stems = [strip_suffix(get_basename(file)) for file in common.decode_names(ground_truth.files)]
    is_zero_based = ground_truth.class_ids == tuple(range(len(ground_truth.classes)))
    return is_zero_based and stems == common.decode_names(ground_truth.image_ids)


def _format_id(value: _Id | None) -> str | None:
    """Return `value` as text, without the ".0" of an id that was stored in a float array."""
    return value if value is None or isinstance(value, str) else str(value).removesuffix(".0")


def _collect_record_keys(
    records: list[Any],
    id_key: str,
    name_keys: Sequence[str],
    ambiguous_keys: Sequence[str],
    match_names: Callable[[Sequence[str | None]], id_mappings.IndexArray],
    source: Path,
) -> join.FileKeys:
    """Return the records' ids, and their names under the first key that has a ground-truth name."""
    names: list[str | None] = []
    for key in (*name_keys, *ambiguous_keys):
        if records and hasattr(records[0], key):
            record_names = [
                name if type(name) is str else None for name in map(attrgetter(key), records)
            ]
            # A number under an ambiguous key is an id, even if a class has it as its name.
            candidate_names = [
                name
                for name in set(record_names)
                if name and (key in name_keys or not name.isdecimal())
            ]
            if (match_names(candidate_names) >= 0).any():
                names = record_names
                break
            names = record_names if candidate_names and key in name_keys and not names else names
    ids = map(attrgetter(id_key), records)
    keys, first_indices, key_indices = common.factorize_keys(
        zip(ids, names, strict=True) if names else ids
    )
    pairs = keys if names else [(key, None) for key in keys]
    for first_index, (key, name) in zip(first_indices, pairs, strict=True):
        if key is None and not name:
            raise InputError(
                f"has no {id_key}, nor a {name_keys[0]}", _format_location(first_index), source
            )
    id_texts, names = [_format_id(key) for key, _ in pairs], [name for _, name in pairs]
    return join.FileKeys(
        id_texts, names, key_indices, lambda key: _format_location(first_indices[key]), source
    )


def _collect_dictionary_keys(
    records: list[Any], id_key: str, entries: list[Any], name_key: str, source: Path
) -> join.FileKeys:
    """Resolve the records' ids, which are local to the file, to the names in `entries`."""
    ids, first_indices, key_indices = common.factorize_keys(map(attrgetter(id_key), records))
    index = common.build_name_index([_format_id(item.id) for item in entries])
    for first_index, key in zip(first_indices, map(_format_id, ids), strict=True):
        if key not in index:
            message = f"the file should list {id_key.removesuffix('_id')} {key} once"
            raise InputError(message, _format_location(first_index), source)
    names = [_format_id(getattr(entries[index[_format_id(key)]], name_key)) for key in ids]
    return join.FileKeys(
        [None] * len(ids),
        names,
        key_indices,
        lambda key: _format_location(first_indices[key]),
        source,
    )


def write_results(split: Split, detections: Detections, output_directory: Path, name: str) -> Path:
    """Write the zip archive for COCO's evaluation server, and return its path."""
    test_set = re.search(r"(test-dev|test-challenge|val)\d{4}", split.name)
    stem = f"detections_{test_set[0] if test_set else 'test-dev2017'}_{name}_results"
    image_ids = [
        json.dumps(image_id) if id_mappings.parse_integer_id(image_id) is None else image_id
        for image_id in common.decode_names(split.image_ids)
    ]
    class_ids = [json.dumps(class_id) for class_id in split.class_ids]
    path = output_directory / f"{stem}.zip"
    with (
        replace_atomically(path) as temp_path,
        ZipFile(temp_path, "w", ZIP_DEFLATED) as archive,
        io.TextIOWrapper(archive.open(f"{stem}.json", "w"), encoding="utf-8") as file,
    ):
        file.write("[")
        for row, (image, label, box, score) in enumerate(
            common.format_detection_rows(detections, convert_to_xywh, ",")
        ):
            id_fields = f'"image_id":{image_ids[image]},"category_id":{class_ids[label]}'
            file.write(f'{"," if row else ""}\n{{{id_fields},"bbox":[{box}],"score":{score}}}')
        file.write("]\n")
    return path
