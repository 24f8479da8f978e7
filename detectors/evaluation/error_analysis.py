"""COCO's error analysis: precision after each error type is cumulatively ignored."""

from dataclasses import dataclass

import numpy as np

from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import (
    classify_detections,
    find_candidate_pairs,
    get_counted_mask,
)
from detectors.evaluation.precision import compute_precision_curve
from detectors.evaluation.protocol_parameters import COCO_RECALLS, PROTOCOL_PARAMETERS
from detectors.evaluation.protocols import ERROR_KINDS, SIZES, make_metric_name
from detectors.evaluation.ranking import rank_detections

_LOOSE_IOU = 0.1


@dataclass(frozen=True)
class ErrorAnalysis:
    """The AP and the precision-recall curve of each error type, for each object size."""

    metrics: dict[str, float | None]  # by ERROR_METRICS; None for a size that has no object
    curves: dict[str, dict[str, list[float]]]  # size that has objects -> kind -> 101 precisions


def analyze_errors(ground_truth: Split, detections: Detections) -> ErrorAnalysis:
    """Return the error analysis, averaged over all classes.

    As in COCO's reference tool, a class without objects counts as 0.
    """
    ranked = rank_detections(ground_truth, detections, PROTOCOL_PARAMETERS["coco"])
    pairs = find_candidate_pairs(
        ground_truth, ranked, _LOOSE_IOU, match_next_best=True, any_class=True
    )
    predicted_labels, true_labels = (
        ranked.labels[pairs.detection_indices],
        ground_truth.labels[pairs.object_indices],
    )
    supercategories = np.array(ground_truth.supercategories)
    is_related = (predicted_labels == true_labels) | (
        (supercategories[predicted_labels] == supercategories[true_labels])
        & (supercategories[predicted_labels] != "")
    )
    stages = [
        (pairs.take(predicted_labels == true_labels), (0.75, 0.5, _LOOSE_IOU)),  # C75, C50, Loc
        (pairs.take(is_related), (_LOOSE_IOU,)),  # Sim
        (pairs, (_LOOSE_IOU,)),  # Oth
    ]
    offsets = np.searchsorted(ranked.labels, np.arange(len(ground_truth.classes) + 1))

    metrics: dict[str, float | None] = {}
    curves = {}
    for size in SIZES:
        object_counts = np.bincount(ground_truth.labels[get_counted_mask(ground_truth, size)])
        stage_outcomes = [
            classify_detections(ground_truth, ranked, stage_pairs, thresholds, size)
            for stage_pairs, thresholds in stages
        ]
        hits, misses = map(np.concatenate, zip(*stage_outcomes, strict=True))
        precision = np.zeros((len(ERROR_KINDS), len(ground_truth.classes), len(COCO_RECALLS)))
        for label in np.flatnonzero(object_counts).tolist():
            class_slice = slice(offsets[label], offsets[label + 1])
            for stage, (is_hit, is_miss) in enumerate(
                zip(hits[:, class_slice], misses[:, class_slice], strict=True)
            ):
                precision[stage, label] = compute_precision_curve(
                    is_hit[is_hit | is_miss], int(object_counts[label])
                )
        precision[-2] = precision[-3] > 0  # BG
        precision[-1] = 1  # FN
        mean_curves = dict(zip(ERROR_KINDS, precision.mean(axis=1), strict=True))
        for kind, curve in mean_curves.items():
            metrics[make_metric_name(kind, size)] = (
                float(curve.mean()) if object_counts.any() else None
            )
        if object_counts.any():
            curves[size] = {kind: curve.tolist() for kind, curve in mean_curves.items()}
    return ErrorAnalysis(metrics, curves)
