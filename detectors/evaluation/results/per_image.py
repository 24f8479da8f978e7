"""Formats with one text file for each image: YOLO predictions and VisDrone results."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
from numpy.typing import ArrayLike

from detectors.base.errors import InputError
from detectors.base.files import replace_atomically
from detectors.data.directory_scan import get_basename, strip_suffix
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import convert_to_xywh
from detectors.evaluation.protocol_parameters import Floats
from detectors.evaluation.results import common, join, mismatch_checks

CLASS_LIST_FILE = "classes.txt"

_YOLO_COLUMNS = ("class", "x", "y", "width", "height", "score")
_VISDRONE_COLUMNS = ("class", "left", "top", "width", "height", "score")
_VISDRONE_UNSCORED_IDS = ("0", "11")  # ignored regions, and `others`
_MAX_NORMALIZED_COORDINATE = 2


def read_results(context: common.ReadContext, texts: list[common.TextFile]) -> Detections:
    """Return the detections in `texts`: one file for each image, and an optional classes.txt."""
    class_lists = [text for text in texts if text.path.name.lower() == CLASS_LIST_FILE]
    directory, texts = texts[0].path.parent, [text for text in texts if text not in class_lists]
    names, no_indices = [text.path.name for text in texts], np.zeros(0, np.int32)
    keys = join.FileKeys([None] * len(names), names, no_indices, lambda _: "", directory)
    images = join.resolve_image_names(context, keys)
    if len(set(images.tolist())) < len(images):
        duplicate_names = [
            names[index] for index in np.flatnonzero(images == np.bincount(images).argmax())
        ]
        raise InputError(
            f"{duplicate_names[0]} and {duplicate_names[1]} are for the same image",
            source=directory,
        )

    first_line = next(
        (line for text in texts for line in text.content.splitlines() if line.strip()), ""
    )
    is_visdrone = _is_visdrone_line(first_line)
    sizes = None if is_visdrone else _get_image_sizes(context.ground_truth, images, directory)
    batches, class_ids, location_formatters = [], [], []
    for file_index, text in enumerate(texts):
        ids, boxes, scores, format_location = (
            _parse_visdrone(text) if sizes is None else _parse_yolo(text, sizes[file_index])
        )
        image_indices = np.full(len(ids), images[file_index], np.int32)
        batches.append(
            common.validate_detections(
                Detections(image_indices, boxes, scores, image_indices), format_location, text.path
            )
        )
        class_ids += ids
        location_formatters.append(format_location)
    detections = Detections.concatenate(batches)
    if sizes is not None and len(detections):
        _reject_other_layouts(
            context.ground_truth, detections, sizes.repeat([*map(len, batches)], 0), directory
        )
    starts = np.cumsum([0, *map(len, batches)])
    ids, first_indices, key_indices = common.factorize_keys(class_ids)
    ids = [key.removesuffix(".0") for key in ids]

    def format_first_use(key_index: int) -> str:
        index = int(np.searchsorted(starts, first_indices[key_index], "right")) - 1
        return (
            f"{names[index]}, "
            f"{location_formatters[index](first_indices[key_index] - starts[index])}"
        )

    keys = join.FileKeys(ids, [None] * len(ids), key_indices, format_first_use, directory)
    if class_lists and not is_visdrone:
        keys = _apply_class_list(class_lists[0], keys)
    unscored_ids = _VISDRONE_UNSCORED_IDS if is_visdrone else ()
    return join.resolve_classes(context, keys, detections, unscored_ids=unscored_ids)


def _split_fields(line: str) -> list[str]:
    return line.replace(",", " ").split()


def _is_visdrone_line(line: str) -> bool:
    """Detect VisDrone's format.

    Its toolkit reads six of the eight columns, so both counts occur.
    """
    comma_count = line.strip().rstrip(",").count(",")
    try:
        values = [float(field) for field in _split_fields(line)]
    except ValueError:
        return comma_count == 7
    is_in_pixels = max(values[1:4], default=0) > _MAX_NORMALIZED_COORDINATE
    return values[6:] == [-1, -1] or (is_in_pixels and (len(values) == 8 or comma_count == 5))


def _parse_visdrone(
    text: common.TextFile,
) -> tuple[list[str], Floats, Floats, common.LocationFormatter]:
    def split_class_first(line: str) -> list[str]:
        fields = _split_fields(line)
        return [fields[5], *fields[:5]] if len(fields) in (6, 8) else [""]

    layout = "left, top, width, height, score, class, truncation, occlusion"
    ids, numbers, format_location = common.read_table(
        text, split_class_first, _VISDRONE_COLUMNS, layout
    )
    return ids, common.convert_to_corners(numbers[:, :4]), numbers[:, 4], format_location


def _parse_yolo(
    text: common.TextFile, image_size: Sequence[int]
) -> tuple[list[str], Floats, Floats, common.LocationFormatter]:
    def split_without_track_id(line: str) -> list[str]:
        if len(fields := line.split()) == len(_YOLO_COLUMNS) - 1:
            message = "has no scores, which AP needs: are these labels? Ultralytics writes "
            raise InputError(f"{message}scores with save_conf=True", source=text.path)
        return fields[:6] if len(fields) == 7 and fields[6].isdecimal() else fields

    ids, numbers, format_location = common.read_table(text, split_without_track_id, _YOLO_COLUMNS)
    for is_invalid, message in (
        (
            (numbers[:, :4] > _MAX_NORMALIZED_COORDINATE).any(axis=1),
            "expected class, x, y, width, height, score, with the box in fractions of the image",
        ),
        (numbers[:, 4] > 1, "the score is over 1; if that is a track's id, add save_conf=True"),
    ):
        if is_invalid.any():
            raise InputError(message, format_location(int(is_invalid.argmax())), text.path)
    return ids, _convert_yolo_boxes(numbers[:, :4], image_size), numbers[:, 4], format_location


def _convert_yolo_boxes(fractions: Floats, sizes: ArrayLike) -> Floats:
    """Convert (n, 4) normalized center and size to corners in pixels. `sizes` is width, height."""
    centers, half_sizes = fractions[:, :2], fractions[:, 2:] / 2
    with np.errstate(invalid="ignore"):  # `validate_detections` reports the row
        return np.hstack([centers - half_sizes, centers + half_sizes]) * np.tile(sizes, 2)


def _reject_other_layouts(
    ground_truth: Split, detections: Detections, sizes: np.ndarray, directory: Path
) -> None:
    """Raise InputError if another column layout fits the objects much better.

    All five columns are fractions, so their values alone do not identify the layout.
    """
    scales = np.tile(sizes, 2)
    low, high = np.hsplit(detections.boxes / scales, 2)
    columns = np.column_stack([(low + high) / 2, high - low, detections.scores])
    first, second = columns[:, :2], columns[:, 2:4]
    layouts = {
        "if the score is the second column": replace(
            detections, boxes=_convert_yolo_boxes(columns[:, 1:], sizes), scores=columns[:, 0]
        ),
        "as two corners (x1 y1 x2 y2)": replace(
            detections, boxes=np.hstack([first, np.maximum(first, second)]) * scales
        ),
        "as a top left corner and a size": replace(
            detections, boxes=np.hstack([first, first + second]) * scales
        ),
    }
    for description, alternative in layouts.items():
        if mismatch_checks.has_better_fit(ground_truth, detections, alternative):
            hint = "a line should be `class x_center y_center width height score`"
            raise InputError(f"the boxes fit far better {description}; {hint}", source=directory)


def _get_image_sizes(ground_truth: Split, images: np.ndarray, directory: Path) -> np.ndarray:
    sizes = (
        ground_truth if ground_truth.sizes[images].all() else common.fill_image_sizes(ground_truth)
    ).sizes[images]
    if not (has_size := sizes.all(axis=1)).all():
        image_path = ground_truth.path(images[has_size.argmin()])
        message = (
            f"YOLO's boxes are fractions of their images' sizes, but {image_path} cannot be read"
        )
        raise InputError(f"{message}; give the image directory with --images", source=directory)
    return sizes


def _apply_class_list(class_list: common.TextFile, keys: join.FileKeys) -> join.FileKeys:
    names = {
        str(index): line.strip()
        for index, line in enumerate(class_list.content.strip().splitlines())
    }
    for key, class_id in enumerate(keys.ids):
        if class_id not in names:
            raise keys.make_error(key, f"{class_list.path.name} has no class {class_id}")
    key_names = [names[str(class_id)] for class_id in keys.ids]
    return join.FileKeys(
        [None] * len(key_names), key_names, keys.key_indices, keys.format_location, keys.source
    )


def write_visdrone(split: Split, detections: Detections, output_directory: Path, name: str) -> Path:
    """Write a zip archive with a file for every image, and return its path.

    The order of `detections` is kept, because the toolkit's limits depend on it.
    """
    stems = [strip_suffix(get_basename(file)) for file in common.decode_names(split.files)]
    if len(set(stems)) < len(stems) or not all(isinstance(key, int) for key in split.class_ids):
        raise InputError("VisDrone results need numbered classes, and images of distinct names")
    lines: list[list[str]] = [[] for _ in stems]
    for image, label, box, score in common.format_detection_rows(detections, convert_to_xywh, ","):
        lines[image].append(f"{box},{score},{split.class_ids[label]},-1,-1\n")
    path = output_directory / f"{name}.zip"
    with replace_atomically(path) as temp_path, ZipFile(temp_path, "w", ZIP_DEFLATED) as archive:
        for stem, image_lines in zip(stems, lines, strict=True):
            archive.writestr(f"{stem}.txt", "".join(image_lines))
    return path
