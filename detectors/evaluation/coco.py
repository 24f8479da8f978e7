"""The COCO protocol, computed by hotcoco or pycocotools.

Both receive 1-based ids, because pycocotools treats a match to annotation 0 as no match.
"""

import contextlib
import io
from typing import Any

import numpy as np

from detectors.base.errors import InputError, format_suggestion
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.matches import compute_nanmean
from detectors.evaluation.matching import convert_to_xywh, get_unscored_mask
from detectors.evaluation.protocol_parameters import PROTOCOL_PARAMETERS, Floats, get_metric_indices
from detectors.evaluation.protocols import METRICS
from detectors.evaluation.ranking import rank_images_by_id, select_scorable_detections

Columns = dict[str, Any]  # annotation field -> array
Records = list[dict[str, Any]]


def compute_coco_class_metrics(
    ground_truth: Split, detections: Detections, backend: str
) -> dict[str, Floats]:
    """Return each COCO metric by class, shape (K,); NaN for a class without such objects."""
    if backend not in _BACKENDS:
        raise InputError(
            f"unknown scorer; {format_suggestion(backend, _BACKENDS)}", "eval.coco_backend"
        )
    scorable_detections = select_scorable_detections(ground_truth, detections)
    image_ids = rank_images_by_id(ground_truth) + 1
    images = [{"id": i + 1, "width": 1, "height": 1} for i in range(len(ground_truth))]
    categories = [{"id": i + 1, "name": str(i)} for i in range(len(ground_truth.classes))]
    objects = {
        "image_id": image_ids[ground_truth.owners()],
        "category_id": ground_truth.labels.astype(np.int64) + 1,
        "bbox": convert_to_xywh(ground_truth.boxes),
        "area": ground_truth.areas,
        "iscrowd": get_unscored_mask(ground_truth).astype(np.int64),
    }
    results = {
        "image_id": image_ids[scorable_detections.images],
        "bbox": convert_to_xywh(scorable_detections.boxes),
        "score": scorable_detections.scores,
        "category_id": scorable_detections.labels + 1,
    }
    accumulated = _BACKENDS[backend](images, categories, objects, results)
    # Both have axes (threshold, class, size, detection limit), and are -1 without objects.
    precision, recall = accumulated["precision"].mean(axis=1), accumulated["recall"]

    metrics = {}
    for name in METRICS["coco"]:
        size_index, threshold_indices = get_metric_indices(name, PROTOCOL_PARAMETERS["coco"])
        limit_index = {"AR1": 0, "AR10": 1}.get(name, 2)
        values = (precision if name.startswith("AP") else recall)[
            threshold_indices, :, size_index, limit_index
        ]
        metrics[name] = compute_nanmean(np.where(values < 0, np.nan, values).T)
    return metrics


def _run_evaluator(evaluator: Any) -> dict[str, Floats]:
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval


def _evaluate_with_hotcoco(
    images: Records, categories: Records, objects: Columns, results: Columns
) -> dict[str, Floats]:
    from hotcoco import COCO, COCOeval

    ground_truth = COCO.from_arrays(
        images,
        categories,
        objects["image_id"],
        objects["category_id"],
        objects["bbox"],
        area=objects["area"],
        iscrowd=objects["iscrowd"],
    )
    detections = ground_truth.load_res(np.column_stack(list(results.values())))
    return _run_evaluator(COCOeval(ground_truth, detections, "bbox"))


def _evaluate_with_pycocotools(
    images: Records, categories: Records, objects: Columns, results: Columns
) -> dict[str, Floats]:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def build_coco_index(columns: Columns) -> COCO:
        rows = enumerate(zip(*(column.tolist() for column in columns.values()), strict=True), 1)
        annotations = [
            dict(zip(columns, row, strict=True), id=annotation_id) for annotation_id, row in rows
        ]
        coco: Any = COCO()
        coco.dataset = {"images": images, "categories": categories, "annotations": annotations}
        coco.createIndex()
        return coco

    # pycocotools' loadRes, which would add the areas, fails on an empty list.
    results = {**results, "area": results["bbox"][:, 2:].prod(axis=1)}
    with contextlib.redirect_stdout(io.StringIO()):
        return _run_evaluator(
            COCOeval(build_coco_index(objects), build_coco_index(results), "bbox")
        )


_BACKENDS = {"hotcoco": _evaluate_with_hotcoco, "pycocotools": _evaluate_with_pycocotools}
