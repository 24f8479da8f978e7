"""The metrics that a table shows, and those that it compares."""

from collections.abc import Sequence

from detectors.evaluation.protocols import METRICS, RESAMPLED_METRICS, list_reported_protocols
from orchestrator.analysis.keys import MetricKey
from orchestrator.analysis.scores import RowResults
from orchestrator.store.manifest import Manifest
from orchestrator.study import table_spec

_DEFAULT_METRIC_COUNT = 3


def list_metrics(manifest: Manifest, rows: Sequence[RowResults]) -> list[MetricKey]:
    """Return the metrics of the table's columns, with the per-class metrics last."""
    data_by_context = {row.context: row.ref.data for row in rows}
    if not data_by_context:
        return []
    available = dict.fromkeys(metric for row in rows for metric in row.scores)
    metrics = []
    for name in manifest.table.metrics:
        if name in table_spec.COST_METRICS:
            cost_metrics = [
                metric for metric in available if metric.name == name and not metric.is_class
            ]
            measurable_rows = [row for row in rows if row.has_measurable_cost]
            # Rows that are not timed yet must not appear in the column of a user-supplied device.
            if (
                name in table_spec.SPEED_METRICS
                and measurable_rows
                and all(
                    metric not in row.scores for row in measurable_rows for metric in cost_metrics
                )
            ):
                cost_metrics.insert(0, MetricKey.from_name(name))
            metrics += cost_metrics or [MetricKey.from_name(name)]
        else:
            metrics += [MetricKey.from_name(name, context) for context in data_by_context]
    protocols = {data.protocol for data in data_by_context.values()}
    # An overall difference needs one metric on all datasets.
    shared_protocols = set.intersection(
        *({*list_reported_protocols(protocol)} for protocol in protocols)
    )
    common_protocol = (
        min(shared_protocols, default=None) if manifest.datasets and len(protocols) > 1 else None
    )
    if not manifest.table.metrics:
        for context, data in data_by_context.items():
            names = METRICS[common_protocol or data.protocol][:_DEFAULT_METRIC_COUNT]
            metrics += [MetricKey.from_name(name, context) for name in names]
    for context, data in data_by_context.items():
        has_class_scores = any(
            metric.is_class and metric.context == context for metric in available
        )
        if manifest.table.per_class and (data.labelled or has_class_scores):
            metrics += [MetricKey.from_class(name, context) for name in data.classes]
    return metrics


def list_compared_metrics(
    manifest: Manifest, rows: Sequence[RowResults], metrics: Sequence[MetricKey]
) -> list[MetricKey]:
    """Return those of `metrics` that `table.compare` names, in its order.

    By default, return the first one that can be resampled in each context.
    """
    protocols = {row.context: row.ref.data.protocol for row in rows}
    candidates = [
        metric
        for metric in metrics
        if metric.is_accuracy and not metric.is_class
        if metric.name in RESAMPLED_METRICS[protocols[metric.context]] + RESAMPLED_METRICS["coco"]
    ]
    if names := manifest.table.compared_names:
        return [metric for name in names for metric in candidates if metric.name == name]
    return list_primary_metrics(candidates)


def list_primary_metrics(metrics: Sequence[MetricKey]) -> list[MetricKey]:
    """Return the first of `metrics` in each context."""
    by_context: dict[str, MetricKey] = {}
    for metric in metrics:
        by_context.setdefault(metric.context, metric)
    return list(by_context.values())
