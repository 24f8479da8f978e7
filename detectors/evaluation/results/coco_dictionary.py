"""Export of a split or its detections as a full COCO dictionary that gives identical scores."""

from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from detectors.base.files import replace_atomically
from detectors.data.split import Split
from detectors.evaluation import visdrone
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import convert_to_xywh, get_unscored_mask
from detectors.evaluation.ranking import select_scorable_detections
from detectors.evaluation.results.common import decode_names


def write_ground_truth(split: Split, path: Path, protocol: str = "coco") -> None:
    """Write the objects of `split` to `path`.

    Difficult objects become crowds. Images of one resampling group share a `video_id`.
    """
    if protocol == "visdrone":
        split = visdrone.drop_ignored_objects(split)
    extra_columns = {"area": split.areas, "iscrowd": get_unscored_mask(split).astype(int)}
    _write_dictionary(split, split.owners(), split.labels, split.boxes, extra_columns, path)


def write_detections(
    split: Split, detections: Detections, path: Path, protocol: str = "coco"
) -> None:
    """Write `detections` to `path`, except those in ignore regions, which COCO lacks."""
    drop_ignored = (
        visdrone.drop_ignored_detections if protocol == "visdrone" else select_scorable_detections
    )
    detections = drop_ignored(split, detections)
    _write_dictionary(
        split,
        detections.images,
        detections.labels,
        detections.boxes,
        {"score": detections.scores},
        path,
    )


def _write_dictionary(
    split: Split, images: NDArray, labels: NDArray, boxes: NDArray, extra_columns: dict, path: Path
) -> None:
    def build_records(**columns: NDArray) -> list[dict]:
        count = len(next(iter(columns.values())))
        rows = zip(
            range(1, count + 1), *(column.tolist() for column in columns.values()), strict=True
        )
        return [dict(zip(["id", *columns], row, strict=True)) for row in rows]

    width, height = split.sizes.T
    file_names = np.array(decode_names(split.files))
    content = {
        "info": {},
        "images": build_records(
            file_name=file_names, width=width, height=height, video_id=split.groups
        ),
        "categories": build_records(
            name=np.array(split.classes), supercategory=np.array(split.supercategories)
        ),
        "annotations": build_records(
            image_id=images + 1,
            category_id=labels + 1,
            bbox=convert_to_xywh(boxes),
            **extra_columns,
        ),
    }
    with replace_atomically(path) as temp_path:
        temp_path.write_bytes(msgspec.json.encode(content))
