"""Submission files for evaluation servers. They need no local labels."""

import re
from pathlib import Path

from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.protocols import check_protocol
from detectors.evaluation.results import coco_json, per_image, uavdt, voc_devkit

_WRITERS = {
    "voc07": voc_devkit.write_results,
    "voc12": voc_devkit.write_results,
    "coco": coco_json.write_results,
    "uavdt": uavdt.write_results,
    "visdrone": per_image.write_visdrone,
}


def write_submission(
    split: Split, detections: Detections, protocol: str, folder: Path, name: str
) -> Path:
    """Write the archive to upload (for UAVDT, a directory) inside `folder`, and return its path."""
    check_protocol(protocol)
    detections.validate(len(split), len(split.classes))
    safe_name = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:100] or "detections"
    return _WRITERS[protocol](split, detections, folder, safe_name)
