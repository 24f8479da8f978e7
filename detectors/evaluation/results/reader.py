"""Format detection and reading of a detector's results against the ground truth."""

import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from detectors.base.errors import InputError
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.results import (
    coco_json,
    id_mappings,
    per_image,
    predict_json,
    uavdt,
    voc_devkit,
)
from detectors.evaluation.results.common import ReadContext, TextFile
from detectors.evaluation.results.misnumbered_images import find_misnumbered_images
from detectors.evaluation.results.options import ReadOptions
from detectors.evaluation.results.partial_mismatches import find_partial_mismatches
from detectors.evaluation.results.result_warnings import ResultWarning, WarningKind

MAX_BYTES = 2 << 30

_READ_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError, RuntimeError)


def read_detections(
    path: Path, ground_truth: Split, options: ReadOptions | None = None
) -> tuple[Detections, list[ResultWarning]]:
    """Return the detections in the file, directory or archive `path`, and any warnings."""
    context = ReadContext(ground_truth, options or ReadOptions())
    detections = _read_any_format(context, path)
    mismatches = [*find_misnumbered_images(ground_truth, detections)] or find_partial_mismatches(
        ground_truth, detections
    )
    return detections, [
        *context.warnings,
        *_check_plausibility(detections, ground_truth),
        *mismatches,
    ]


def _check_plausibility(detections: Detections, ground_truth: Split) -> Iterator[ResultWarning]:
    """Yield heuristic warnings of a failed export or another box convention."""
    if not len(detections):
        yield ResultWarning(WarningKind.INCOMPLETE, "there are no detections")
        return
    if detections.boxes.max() <= 2:
        message = "no box coordinate exceeds 2; boxes should be in pixels, not fractions"
        yield ResultWarning(WarningKind.BOX_FORMAT, message)
    hashes = (
        detections.boxes @ np.sqrt([2, 3, 5, 7])
        + detections.images * np.pi
        + detections.labels * np.e
    )
    hashes = (hashes + detections.scores)[
        (detections.boxes[:, 2:] > detections.boxes[:, :2]).all(axis=1)
    ]
    if (duplicate_count := (np.diff(np.sort(hashes)) < 1e-10).sum()) > len(detections) / 10:
        message = f"{duplicate_count:,} detections repeat others exactly; were two files joined?"
        yield ResultWarning(WarningKind.DUPLICATE_DETECTIONS, message)
    sizes = ground_truth.sizes[detections.images]
    outside_fraction = ((detections.boxes[:, 2:] > 1.2 * sizes) & (sizes > 0)).any(axis=1).mean()
    if outside_fraction > 0.1:
        yield ResultWarning(
            WarningKind.BOX_FORMAT,
            f"{outside_fraction:.0%} of the boxes end well outside their image; "
            "give each COCO bbox as [x, y, width, height], not as corners, in the pixels of the "
            "original image",
        )


def _read_any_format(context: ReadContext, path: Path) -> Detections:
    texts = _load_text_files(path)
    tables = [text for text in texts if text.path.suffix.lower() == ".txt"]
    if len(directories := sorted({str(text.path.parent) for text in tables})) > 1:
        raise InputError(
            f"contains results in {directories[0]} and {directories[1]}; name one directory",
            source=path,
        )

    if not tables and len(texts) == 1:
        if predict_json.is_predict_output(texts[0]):
            return predict_json.read_results(context, texts[0])
        return coco_json.read_results(context, texts[0])
    if not tables:
        message = (
            "should contain one COCO .json file, or the .txt files of YOLO, VisDrone, VOC or UAVDT"
        )
        raise InputError(message, source=path)

    sequence_index = uavdt.index_sequences(context.ground_truth)
    stems = [text.path.stem for text in tables]
    if any(stem in sequence_index or uavdt.SEQUENCE_NAME.fullmatch(stem) for stem in stems):
        return uavdt.read_results(context, tables)
    image_file_count = (
        id_mappings.match_image_names(context.ground_truth, [text.path.name for text in tables])
        >= 0
    ).sum()
    class_file_count = max(
        voc_devkit.count_class_file_prefixes(context.ground_truth.classes, tables).values(),
        default=0,
    )
    if image_file_count and image_file_count >= class_file_count:
        return per_image.read_results(context, tables)
    return voc_devkit.read_results(context, tables)


def _load_text_files(path: Path) -> list[TextFile]:
    texts, total_bytes = [], 0
    try:
        for source, size, read_bytes in _iterate_members(path):
            is_result_file = source.suffix.lower() in (
                ".txt",
                ".json",
            ) and not source.name.startswith(".")
            if is_result_file or source == path:
                if (total_bytes := total_bytes + size) > MAX_BYTES:
                    raise InputError(f"is over the limit of {MAX_BYTES >> 30} GiB", source=path)
                texts.append(TextFile(source, read_bytes().decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text", source=source) from None
    except _READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or str(error).splitlines()[0].rstrip(":")
        raise InputError(f"cannot be read: {reason}", source=path) from None
    return sorted(texts, key=lambda text: text.path)


def _iterate_members(path: Path) -> Iterator[tuple[Path, int, Callable[[], bytes]]]:
    """Yield the path, size in bytes and reader of each file.

    Archives are read in memory, not extracted.
    """
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                yield path / entry.filename, entry.file_size, partial(archive.read, entry)
    elif path.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        with tarfile.open(path) as tar:
            for member in tar:
                if member.isfile() and (stream := tar.extractfile(member)):
                    yield path / member.name, member.size, stream.read
    elif path.is_dir():
        top_level_files = [
            file for file in path.iterdir() if file.suffix.lower() in (".txt", ".json")
        ]
        for file in top_level_files or path.rglob("*.txt"):
            yield file, file.stat().st_size, file.read_bytes
    else:
        yield path, path.stat().st_size, path.read_bytes
