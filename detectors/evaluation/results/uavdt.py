"""UAVDT results: one file for each sequence, with 1-based frame numbers and no class column."""

import re
from pathlib import Path, PurePosixPath

import numpy as np

from detectors.base.errors import InputError, format_suggestion
from detectors.base.files import replace_atomically
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import convert_to_xywh
from detectors.evaluation.results import common

SEQUENCE_NAME = re.compile(r"M\d{4}")

_FIELD_SEPARATOR = re.compile(r"\s*,\s*|\s+")
_COLUMNS = ("frame", "id", "left", "top", "width", "height", "score")


def index_sequences(split: Split) -> dict[str, dict[int, int]]:
    """Map sequence -> frame number -> image index.

    Empty unless every file is `<sequence>/img<frame>`.
    """
    index: dict[str, dict[int, int]] = {}
    for image, path in enumerate(map(PurePosixPath, common.decode_names(split.files))):
        if not (frame := re.fullmatch(r"img([0-9]+)", path.stem)):
            return {}
        index.setdefault(path.parent.name, {})[int(frame[1])] = image
    return index


def _require_sequences(split: Split) -> dict[str, dict[int, int]]:
    index = index_sequences(split)
    if len(split.classes) != 1 or not index:
        raise InputError("UAVDT results need data of one class, with frames like M0101/img000001")
    return index


def read_results(context: common.ReadContext, texts: list[common.TextFile]) -> Detections:
    """Return the detections in `texts`, which has one file for each sequence."""
    sequence_index = _require_sequences(context.ground_truth)
    context.warn_missing_files(
        "sequences", sorted(sequence_index.keys() - {text.path.stem for text in texts})
    )
    batches = []
    for text in texts:
        name = text.path.stem
        if name not in sequence_index:
            message = (
                f"split '{context.ground_truth.name}' has no such sequence; "
                f"{format_suggestion(name, sequence_index)}"
            )
            raise InputError(message, source=text.path)
        # The toolkit's example results have extra columns, which it does not read.
        frames, numbers, format_location = common.read_table(
            text, lambda line: _FIELD_SEPARATOR.split(line)[:7], _COLUMNS
        )
        index = {str(frame): image for frame, image in sequence_index[name].items()}
        normalized_frames = {
            frame: re.sub(r"^0+|\.0*$", "", frame.strip()) for frame in set(frames)
        }
        images = np.array([index.get(normalized_frames[frame], -1) for frame in frames], np.int32)
        if (images < 0).any():
            row, frame_range = (
                int(images.argmin()),
                f"{min(sequence_index[name])} to {max(sequence_index[name])}",
            )
            message = f"the ground truth has no frame {frames[row]}; it has {frame_range}"
            raise InputError(message, format_location(row), text.path)
        detections = Detections(
            images, common.convert_to_corners(numbers[:, 1:5]), numbers[:, 5], images * 0
        )
        batches.append(common.validate_detections(detections, format_location, text.path))
    return Detections.concatenate(batches)


def write_results(split: Split, detections: Detections, output_directory: Path, name: str) -> Path:
    """Write one file per sequence in `output_directory / name`, and return that directory."""
    for sequence, images in _require_sequences(split).items():
        frames = {image: frame for frame, image in images.items()}
        sequence_detections = detections.take(
            np.flatnonzero(np.isin(detections.images, list(frames)))
        )
        rows = common.format_detection_rows(sequence_detections, convert_to_xywh, ",")
        with replace_atomically(output_directory / name / f"{sequence}.txt") as temp_path:
            temp_path.write_text(
                "".join(f"{frames[image]},-1,{box},{score}\n" for image, _, box, score in rows)
            )
    return output_directory / name
