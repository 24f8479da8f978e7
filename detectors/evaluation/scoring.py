"""Computation of a protocol's metrics from detections and ground truth."""

from dataclasses import dataclass

import numpy as np

from detectors.config.evaluation import EvalConfig
from detectors.data.split import Split
from detectors.evaluation.coco import compute_coco_class_metrics
from detectors.evaluation.detections import Detections
from detectors.evaluation.error_analysis import analyze_errors
from detectors.evaluation.matches import compute_nanmean, match_records
from detectors.evaluation.protocols import (
    METRICS,
    RESAMPLED_METRICS,
    check_protocol,
    list_reported_protocols,
)

SCORING_VERSION = 1  # increment when a code change alters the computed scores


@dataclass(frozen=True)
class Scores:
    """Metric values as fractions. None means undefined, because there is no ground-truth object."""

    metrics: dict[str, float | None]
    per_class: dict[str, float | None]  # the primary metric
    error_curves: dict[str, dict[str, list[float]]] | None = None


def score(
    truth: Split, detections: Detections, protocol: str, *, coco_backend: str = "hotcoco"
) -> Scores:
    """Return the metrics of `detections` against the ground truth `truth` under `protocol`."""
    check_protocol(protocol)
    primary_metric = METRICS[protocol][0]
    if protocol == "coco":
        class_values = compute_coco_class_metrics(truth, detections, coco_backend)
        means = {name: compute_nanmean(values) for name, values in class_values.items()}
    else:
        records, class_values = match_records(truth, detections, protocol), {}
        for name in METRICS[protocol]:
            if name in RESAMPLED_METRICS[protocol]:
                class_values[name] = records.compute_class_ap(metric=name)[0]
            else:
                limit = int(name.removeprefix("AR"))
                limited_records = match_records(truth, detections, protocol, per_image=limit)
                class_values[name] = limited_records.compute_class_recall()[0]
        means = {
            name: records.average_classes(values[None])[0] for name, values in class_values.items()
        }
    return Scores(
        {name: _normalize_score(float(mean)) for name, mean in means.items()},
        dict(
            zip(
                truth.classes,
                map(_normalize_score, class_values[primary_metric].tolist()),
                strict=True,
            )
        ),
    )


def score_run(
    ground_truth: Split, detections: Detections, config: EvalConfig, *, is_final: bool
) -> Scores:
    """Return all scores that are reported for a run. The error analysis runs only if `is_final`."""
    protocols = list_reported_protocols(str(config.protocol))
    protocol_scores = [
        score(ground_truth, detections, name, coco_backend=config.coco_backend)
        for name in protocols
    ]
    metrics = {name: value for scores in protocol_scores for name, value in scores.metrics.items()}
    if is_final and config.errors:
        analysis = analyze_errors(ground_truth, detections)
        return Scores(metrics | analysis.metrics, protocol_scores[0].per_class, analysis.curves)
    return Scores(metrics, protocol_scores[0].per_class)


def _normalize_score(value: float) -> float | None:
    return None if np.isnan(value) else min(value, 1.0)  # rounding errors can exceed 1
