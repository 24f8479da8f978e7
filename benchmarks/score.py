"""COCO and VOC scoring time. Each side starts from in-memory data in its own format."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.cases import Case, measure_interleaved
from benchmarks.detector_output import generate_detections, generate_split
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import convert_to_xywh
from detectors.evaluation.scoring import score

Peer = Callable[[], float]

SIZES = ((500, 20_000), (5_000, 200_000))  # images, detections


def build_pycocotools_scorer(ground_truth: Split, detections: Detections) -> Peer:
    """Return a function that computes COCO AP with pycocotools."""

    def build_records(**columns: np.ndarray) -> list[dict[str, Any]]:
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    dataset = {
        "info": {},
        "images": build_records(id=np.arange(len(ground_truth))),
        "categories": build_records(id=np.arange(len(ground_truth.classes))),
        "annotations": build_records(
            id=np.arange(len(ground_truth.boxes)) + 1,
            image_id=ground_truth.owners(),
            category_id=ground_truth.labels,
            bbox=convert_to_xywh(ground_truth.boxes),
            area=ground_truth.areas,
            iscrowd=ground_truth.difficult,
        ),
    }
    results: Any = build_records(
        image_id=detections.images,
        category_id=detections.labels,
        bbox=convert_to_xywh(detections.boxes),
        score=detections.scores,
    )

    def compute_ap() -> float:
        with contextlib.redirect_stdout(io.StringIO()):
            coco: Any = COCO()
            coco.dataset = dataset
            coco.createIndex()
            evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return float(evaluation.stats[0])

    return compute_ap


def build_devkit_scorer(ground_truth: Split, detections: Detections) -> Peer:
    """Return a function that computes VOC07 mAP as the devkit's Python ports do.

    It loops over each class's detections, and uses NumPy for the overlaps.
    """
    rows = defaultdict(list)
    for row, key in enumerate(
        zip(ground_truth.labels, ground_truth.owners().tolist(), strict=True)
    ):
        rows[int(key[0]), key[1]].append(row)
    objects = {
        key: (ground_truth.boxes[selected], ground_truth.areas[selected], selected)
        for key, selected in rows.items()
    }

    def compute_class_ap(label: int) -> float:
        selected = detections.take(np.flatnonzero(detections.labels == label))
        selected = selected.take(np.argsort(-selected.scores, kind="stable"))
        true_positives, false_positives, matched_objects = (
            np.zeros(len(selected)),
            np.zeros(len(selected)),
            set(),
        )
        for index, (image, box) in enumerate(
            zip(selected.images, selected.boxes.astype(float), strict=True)
        ):
            best_iou = 0
            if (label, image) in objects:
                boxes, areas, object_indices = objects[label, image]
                width = np.minimum(boxes[:, 2], box[2]) - np.maximum(boxes[:, 0], box[0])
                height = np.minimum(boxes[:, 3], box[3]) - np.maximum(boxes[:, 1], box[1])
                intersection = np.maximum(width, 0) * np.maximum(height, 0)
                ious = intersection / ((box[2] - box[0]) * (box[3] - box[1]) + areas - intersection)
                best_iou, best_object = np.max(ious), object_indices[np.argmax(ious)]
            if best_iou < 0.5:
                false_positives[index] = 1
            elif not ground_truth.difficult[best_object]:
                (false_positives if best_object in matched_objects else true_positives)[index] = 1
                matched_objects.add(best_object)
        recall = (
            true_positives.cumsum()
            / ((ground_truth.labels == label) & ~ground_truth.difficult).sum()
        )
        precision = true_positives.cumsum() / np.maximum(
            true_positives.cumsum() + false_positives.cumsum(), 1
        )
        return np.mean(
            [precision[recall >= threshold].max(initial=0) for threshold in np.arange(0, 1.1, 0.1)]
        )

    return lambda: float(
        np.mean([compute_class_ap(label) for label in range(len(ground_truth.classes))])
    )


def measure_scoring(
    protocol: str, ground_truth: Split, detections: Detections, peer: Peer, repeats: int = 3
) -> Case:
    """Time both scorers, and raise AssertionError if their results differ."""
    results = []

    def run_detsweep() -> None:
        results.append(next(iter(score(ground_truth, detections, protocol).metrics.values())))

    times, peer_times, warm_up_note = measure_interleaved(
        run_detsweep, lambda: results.append(peer()), repeats
    )
    if np.ptp(np.array(results, float)) > 1e-9:
        raise AssertionError(f"{protocol}: the two sides disagree: {results}")
    name = f"{protocol}, {len(detections):,} detections"
    return Case(name, times, peer_times, "s", 20, f"both give {results[0]:.6f}; {warm_up_note}")


def measure_cases() -> Iterator[Case]:
    """Yield a case for each protocol and each of `SIZES`."""
    protocols = (
        ("coco", 80, 7.3, build_pycocotools_scorer),
        ("voc07", 20, 3.0, build_devkit_scorer),
    )
    for protocol, class_count, objects_per_image, build_peer in protocols:
        for image_count, detection_count in SIZES:
            ground_truth = generate_split(image_count, class_count, objects_per_image)
            detections = generate_detections(ground_truth, detection_count)
            yield measure_scoring(
                protocol, ground_truth, detections, build_peer(ground_truth, detections)
            )
