"""Detection of a file's type from its name and first bytes, including unsupported formats."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from detectors.config.data import Format
from detectors.data.directory_scan import IMAGE_SUFFIXES, read_file_head
from detectors.data.split_names import detect_split_role

_MAX_SAMPLED_FILES = 24  # per suffix and directory


class FileType(NamedTuple):
    """A type of file. `format` is set if it is a supported annotation format."""

    name: str
    has_boxes: bool = False
    format: Format | None = None
    hint: str = ""  # how to convert an unsupported annotation format


def _make_unsupported_type(name: str, hint: str) -> FileType:
    return FileType(name, True, None, hint)


IMAGE, OTHER = FileType("images"), FileType("other files")
SPLIT_LIST, CLASS_LIST = FileType("split lists"), FileType("class lists")
_ORIENTED = _make_unsupported_type(
    "oriented boxes", "export them as YOLOv8 OBB, whose outer boxes are read"
)
_CONVERSION_HINT = "convert them to COCO"

_NUMBER = rb"[-+]?[\d.]+(?:e[-+]?\d+)?"
_VISDRONE_ROW = rb"(^|\n)(%b, ?){4}[01](\.0*)?(, ?%b){3},?\s" % (_NUMBER, _NUMBER)
# Suffixes, a regex for the first bytes, and the file type. The first match wins.
_SIGNATURES: list[tuple[tuple[str, ...], bytes, FileType]] = [
    (
        (".tfrecord", ".tfrecords", ".record"),
        b"",
        _make_unsupported_type("TFRecord files", "export as COCO"),
    ),
    (
        (".xml",),
        b"<annotations>",
        _make_unsupported_type("CVAT XML", "export the task as COCO 1.0"),
    ),
    ((".xml",), b"<robndbox", _ORIENTED),
    ((".xml",), rb"<annotation[\s>]", FileType("VOC XML", True, "voc")),
    (
        (".json",),
        b'"shapes"',
        _make_unsupported_type("LabelMe JSON", f"{_CONVERSION_HINT}, as with labelme2coco"),
    ),
    (
        (".json",),
        b'"rectanglelabels"',
        _make_unsupported_type("Label Studio JSON", "export as COCO"),
    ),
    ((".json",), b'"shape_attributes"', _make_unsupported_type("VIA JSON", "export as COCO")),
    ((".json",), b'"classTitle"', _make_unsupported_type("Supervisely JSON", "export as COCO")),
    (
        (".json",),
        rb'"coordinates"\s*:\s*{',
        _make_unsupported_type("CreateML JSON", "export as COCO"),
    ),
    ((".json",), rb'^\s*\[.*"score"|"detections"', FileType("detections")),
    ((".json",), b'"(images|annotations)"', FileType("COCO JSON", True, "coco")),
    (
        (".json", ".jsonl", ".odgt"),
        b'(box|boxes|box2d|xmin)"',
        _make_unsupported_type("boxes in JSON", _CONVERSION_HINT),
    ),
    (
        (".csv", ".tsv"),
        rb"x.?min|\bx1\b|bbox|\bleft\b|\bx\b|x.?cent|\.(jpe?g|png)(,[\d.]+){4},",
        FileType("CSV tables of boxes", True, "csv"),
    ),
    ((".txt",), rb"(^|\n)(%b ){8}[a-z]" % _NUMBER, _ORIENTED),
    ((".txt",), rb"^\s*\d+(\.0*)?([ \t]+%b){4}" % _NUMBER, FileType("YOLO labels", True, "yolo")),
    ((".txt",), _VISDRONE_ROW, FileType("VisDrone labels", True, "visdrone")),
    (
        (".txt",),
        rb"^\s*(%b, ?){5}" % _NUMBER,
        _make_unsupported_type("MOT-style labels", _CONVERSION_HINT),
    ),
    (
        (".txt",),
        rb"^\s*\S+( %b){4}" % _NUMBER,
        _make_unsupported_type("KITTI-style labels", _CONVERSION_HINT),
    ),
    (
        (".txt",),
        rb"\.(jpe?g|png) (\d+,){4}",
        _make_unsupported_type("Keras YOLO lists", "export as COCO"),
    ),
    ((".yaml", ".yml"), rb"(^|\n)(names|nc)\s*:", CLASS_LIST),
    ((".names", ".labels"), b"", CLASS_LIST),
]
_SUFFIXES = {suffix for suffixes, _, _ in _SIGNATURES for suffix in suffixes}


def group_by_file_type(directory: Path, names: list[str]) -> dict[FileType, list[str]]:
    """Group the files `names` in `directory` by type.

    If many files share a suffix, all get the dominant type of a sample of them.
    """
    by_suffix = defaultdict(list)
    names_by_type: dict[FileType, list[str]] = defaultdict(list)
    for name in names:
        by_suffix[name[name.rfind(".") :].lower()].append(name)
    for suffix, suffix_names in by_suffix.items():
        if suffix not in _SUFFIXES:
            names_by_type[IMAGE if suffix in IMAGE_SUFFIXES else OTHER] += suffix_names
            continue
        sample = sorted(suffix_names)[:: len(suffix_names) // _MAX_SAMPLED_FILES + 1]
        file_types = {name: _detect_file_type(directory / name) for name in sample}
        dominant_type = max(
            file_types.values(),
            key=lambda candidate: (candidate.has_boxes, list(file_types.values()).count(candidate)),
        )
        for name in suffix_names:
            names_by_type[
                file_types[name] if len(sample) == len(suffix_names) else dominant_type
            ].append(name)
    return names_by_type


def _detect_file_type(path: Path) -> FileType:
    head = b""
    with suppress(OSError):
        head = read_file_head(path) if path.is_file() else b""
    for suffixes, signature, file_type in _SIGNATURES:
        if path.suffix.lower() in suffixes and re.search(signature, head + b"\n", re.I | re.S):
            return file_type
    if path.name.lower() == "classes.txt":
        return CLASS_LIST
    return (
        SPLIT_LIST
        if path.suffix.lower() == ".txt" and detect_split_role(path.stem) and head
        else OTHER
    )
