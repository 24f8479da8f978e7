"""The figures of an ablation study. Each function yields no plot if it has no data."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes

from detectors.evaluation.protocols import ERROR_KINDS, make_metric_name
from orchestrator.analysis.comparisons import Comparison
from orchestrator.analysis.keys import MetricKey
from orchestrator.report.plot_style import (
    COLORS,
    GRAY,
    MARKERS,
    Plot,
    add_legend,
    create_panels,
    force_left_to_right,
    format_label,
)
from orchestrator.report.published_costs import draw_published_points, list_published_points
from orchestrator.report.row_selection import RowSelection
from orchestrator.tables.cells import get_heading_and_scale
from orchestrator.tables.layouts import format_effect_name
from orchestrator.tables.verdicts import format_verdict, get_outcome

_MAX_DIFFERENCES = 40
_OUTCOME_COLORS = {"better": COLORS[3], "worse": COLORS[2]}
_LABEL_BACKGROUND = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0}
_RECALLS = np.linspace(0, 1, 101)
_ERROR_COLORS = ("#ffffff", "#e8e8e8", "#4f81bd", "#c0504d", "#9bbb59", "#8064a2", "#ff9933")


def plot_differences(selection: RowSelection) -> Iterator[Plot]:
    """Yield a forest plot of the comparisons for each compared metric on the selected test set."""
    for metric in selection.table.compared_metrics:
        if metric.context == selection.metric.context:
            yield from _draw_forest(replace(selection, metric=metric))


def _draw_forest(selection: RowSelection) -> Iterator[Plot]:
    all_items = [item for item in selection.table.comparisons if item.metric == selection.metric]
    if not (items := all_items[:_MAX_DIFFERENCES]):
        return
    names = [
        force_left_to_right(format_label(_format_comparison_label(selection, item)))
        for item in items
    ]
    # Each name is above its interval, so that long names do not reduce the plot's width.
    y_positions = np.cumsum([name.count("\n") + 2.2 for name in names])
    figure, (axes,) = create_panels(0.7 + 0.16 * y_positions[-1])
    axes.axvline(0, color=GRAY, linewidth=0.8)
    if margin := selection.table.manifest.table.margin:
        axes.axvspan(-margin, margin, color=GRAY, alpha=0.2, linewidth=0)
    for y, name, item in zip(y_positions, names, items, strict=True):
        test_result, outcome = item.test_result, get_outcome(item)
        color = _OUTCOME_COLORS.get(outcome, COLORS[0])
        if test_result and outcome not in ("unstable", "identical"):
            line_style = "-" if test_result.seed_noise_covered else ":"
            axes.plot(
                [100 * test_result.low, 100 * test_result.high], [y, y], line_style, color=color
            )
        face_color = color if outcome in _OUTCOME_COLORS else "white"
        axes.plot(100 * item.estimate, y, "o", color=color, markerfacecolor=face_color)
        text_options: dict = {
            "transform": axes.get_yaxis_transform(),
            "color": color,
            "fontsize": 8,
        }
        axes.text(0, y - 0.5, name, va="bottom", bbox=_LABEL_BACKGROUND, **text_options)
    axes.set(ylim=(y_positions[-1] + 0.7, 0), yticks=[], xlabel=f"Δ {selection.axis_label}")
    axes.spines["left"].set_visible(False)
    caption = "Each difference with its 95% interval. A filled point is beyond the noise."
    if margin:
        caption += " The band is the margin."
    if any(get_outcome(item) == "one seed" for item in items):
        caption += " A dotted line is from one seed, and does not cover seed noise."
    truncation_note = (
        f" The first {len(items)} of {len(all_items)}." if len(all_items) > len(items) else ""
    )
    suffix = "" if selection.table.is_primary(selection.metric) else f"-{selection.metric.name}"
    title = selection.table.append_metric_name("Differences", selection.metric.name)
    yield Plot(
        f"differences{suffix}",
        title,
        f"{caption} On {selection.context_description}.{truncation_note}",
        figure,
    )


def _format_comparison_label(selection: RowSelection, item: Comparison) -> str:
    if item.kind == "difference":
        return (
            f"{selection.format_row_name(item.name)} against "
            f"{selection.format_row_name(item.reference_name)}: {format_verdict(item)}"
        )
    return f"{item.kind}, {format_effect_name(selection.table, item)}: {format_verdict(item)}"


def plot_training_curves(selection: RowSelection) -> Iterator[Plot]:
    """Yield a plot of the training loss, and of the score if there are interim evaluations."""
    losses, scores = [], []
    for row in selection.rows:
        loss: dict[int, list[float]] = defaultdict(list)
        score: dict[int, list[float]] = defaultdict(list)
        for run, result in row.finished_results.items():
            history = selection.data.metric_histories[run]
            curve = history.curve
            for logged_step, mean in zip(curve["step"], curve.get("loss", ()), strict=True):
                loss[int(logged_step)].append(mean)
            interim_scores = history.scores.get(run.evaluation, {})
            for step, metrics in (interim_scores | {run.steps: result.metrics}).items():
                if (value := metrics.get(selection.metric.name)) is not None:
                    score[step].append(100 * value)
        losses.append(loss)
        scores.append(score)
    if not any(losses):
        return
    has_interim_scores = any(len(score) > 1 for score in scores)
    figure, axes = create_panels(panel_count=2 if has_interim_scores else 1)
    add_legend(figure, _draw_seed_bands(axes[0], selection, losses, "training loss"))
    # The losses of the first 10% of steps would compress the rest of the y axis.
    later_losses = [
        value for loss in losses for step in loss if step >= max(loss) / 10 for value in loss[step]
    ]
    axes[0].set_ylim(0.95 * min(later_losses), 1.1 * max(later_losses) + 1e-6)
    if has_interim_scores:
        _draw_seed_bands(axes[1], selection, scores, selection.axis_label)
    caption = "The mean over seeds, in a band from the lowest seed to the highest."
    caption += " The loss is on the training images."
    if has_interim_scores:
        caption += f" The score is on {selection.context_description}."
    yield Plot(
        "training", "Training curves", selection.build_caption(caption, with_context=False), figure
    )


def _draw_seed_bands(
    axes: Axes, selection: RowSelection, curves: list[dict[int, list[float]]], y_label: str
) -> dict:
    legend_handles = {}
    for row, curve, color in zip(selection.rows, curves, COLORS, strict=False):
        steps = sorted(curve)
        low, mean, high = (
            np.array([aggregate(curve[step]) for step in steps])
            for aggregate in (min, np.mean, max)
        )
        axes.fill_between(steps, low, high, color=color, alpha=0.18, linewidth=0)
        (legend_handles[selection.format_row_name(row)],) = axes.plot(
            steps, mean, color=color, linewidth=1.2
        )
    axes.set(xlabel="step", ylabel=y_label)
    return legend_handles


def plot_costs(selection: RowSelection) -> Iterator[Plot]:
    """Yield a plot of accuracy against latency or multiply-adds, and of published values."""
    rows = [row for row in selection.rows if selection.metric in row.scores]
    if not rows:
        return
    latency_metrics = [
        metric
        for row in rows
        for metric in row.scores
        if metric.name == "latency_ms" and not metric.is_class
    ]
    cost_metrics, macs = list(dict.fromkeys(latency_metrics)), MetricKey("macs")
    if any(macs in row.scores and row.scores.keys().isdisjoint(latency_metrics) for row in rows):
        cost_metrics.append(macs)
    if not cost_metrics:
        return
    published_points = list_published_points(selection)
    figure, all_axes = create_panels(panel_count=len(cost_metrics) + (1 if published_points else 0))
    legend_handles = {}
    for axes, cost in zip(all_axes, cost_metrics, strict=False):
        heading, scale = get_heading_and_scale(
            cost, [row.scores[cost].mean for row in rows if cost in row.scores]
        )
        for row, color, marker in zip(selection.rows, COLORS, MARKERS, strict=False):
            if row in rows and cost in row.scores:
                x, y = row.scores[cost].mean * scale, row.scores[selection.metric]
                std = None if y.std is None else 100 * y.std
                bars = axes.errorbar(x, 100 * y.mean, std, marker=marker, color=color, ls="")
                legend_handles[selection.format_row_name(row)] = bars.lines[0]
        axes.set(xlabel=heading, ylabel=selection.axis_label, title=format_label(cost.context))
    add_legend(figure, legend_handles)
    title, caption = "Accuracy against latency", "Bars are one standard deviation over seeds."
    if any(row.imported and selection.format_row_name(row) in legend_handles for row in rows):
        caption += " The costs of rows trained elsewhere were given by the user."
    if macs in cost_metrics:
        title = "Accuracy against cost" if latency_metrics else "Accuracy against multiply-adds"
    if untimed_names := [
        selection.format_row_name(row)
        for row in rows
        if latency_metrics and row.scores.keys().isdisjoint(latency_metrics)
    ]:
        caption += f" Not timed, and so not in the plot of latency: {'; '.join(untimed_names)}."
    caption = selection.build_caption(caption) + (
        draw_published_points(all_axes[-1], selection, published_points) if published_points else ""
    )
    yield Plot("cost", title, caption, figure)


def plot_class_differences(selection: RowSelection) -> Iterator[Plot]:
    """Yield a plot of each row's per-class AP minus that of its reference."""
    rows = {row.name: row for row in selection.table.rows}
    classes = [metric for metric in selection.rows[0].scores if metric.is_class]
    differences = {}
    for row_index, row in enumerate(selection.rows):
        if (
            reference := rows.get(selection.table.references.get(row.name, ""))
        ) and reference.finished_results:
            common_classes = [
                metric for metric in classes if metric in row.scores and metric in reference.scores
            ]
            differences[row_index] = {
                metric: row.scores[metric].mean - reference.scores[metric].mean
                for metric in common_classes
            }
    if not any(differences.values()):
        return
    figure, (axes,) = create_panels(max(2.2, 0.9 + 0.2 * len(classes)))
    axes.axvline(0, color=GRAY, linewidth=0.8)
    legend_handles = {}
    for row_index, row_differences in differences.items():
        x, y = (
            [100 * value for value in row_differences.values()],
            [classes.index(metric) for metric in row_differences],
        )
        (legend_handles[selection.format_row_name(selection.rows[row_index])],) = axes.plot(
            x, y, MARKERS[row_index], color=COLORS[row_index], markersize=4.5
        )
    axes.set_yticks(range(len(classes)), [format_label(metric.name, 24) for metric in classes])
    axes.set(ylim=(len(classes) - 0.5, -0.5), xlabel="Δ AP (%)")
    axes.grid(axis="y", linewidth=0.3)
    add_legend(figure, legend_handles)
    caption = "Each row's mean AP less its reference's. One class is far noisier than the mean."
    yield Plot("classes", "Differences by class", selection.build_caption(caption), figure)


def plot_precision_recall(selection: RowSelection) -> Iterator[Plot]:
    """Yield a plot of each row's mean precision-recall curve."""
    metric, by_row = selection.curve_metric, selection.data.precision_curves
    curves = {
        index: by_row[row.name] for index, row in enumerate(selection.rows) if row.name in by_row
    }
    if not curves:
        return
    figure, (axes,) = create_panels()
    legend_handles = {
        selection.format_row_name(selection.rows[row_index]): axes.plot(
            _RECALLS, curve, color=COLORS[row_index], lw=1.2
        )[0]
        for row_index, curve in curves.items()
    }
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    add_legend(figure, legend_handles)
    caption = f"The curve behind {metric}, averaged over classes and up to three seeds."
    yield Plot("precision-recall", "Precision and recall", selection.build_caption(caption), figure)


def plot_error_analysis(selection: RowSelection) -> Iterator[Plot]:
    """Yield COCO's error analysis of the selected pair of rows, for each object size."""
    curves_by_row = {
        row: [result.error_curves or {} for result in row.finished_results.values()]
        for row in selection.pair
        if all(result.error_curves for result in row.finished_results.values())
    }
    if not curves_by_row:
        return
    sizes = list(next(iter(curves_by_row.values()))[0])
    figure, all_axes = create_panels(1.7, len(curves_by_row) * len(sizes))
    panel_keys = [(size, row) for size in sizes for row in curves_by_row]
    for axes, (size, row) in zip(all_axes, panel_keys, strict=True):
        previous_curve, areas, names = np.zeros(len(_RECALLS)), [], []
        for kind, color in zip(ERROR_KINDS, _ERROR_COLORS, strict=True):
            curve = np.mean([curves[size][kind] for curves in curves_by_row[row]], axis=0)
            areas.append(
                axes.fill_between(_RECALLS, previous_curve, curve, fc=color, ec="k", lw=0.3)
            )
            area = row.scores[MetricKey.from_name(make_metric_name(kind, size), row.context)].mean
            names.append(f"{100 * area:.1f} {kind}")
            previous_curve = curve
        axes.legend(areas, names, loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)
        axes.set(
            xlim=(0, 1),
            ylim=(0, 1),
            title=format_label(f"{selection.format_row_name(row)}: {size} objects", 40),
        )
    figure.supxlabel("recall", fontsize=9)
    figure.supylabel("precision", fontsize=9)
    caption = (
        "AP at IoU 0.75 and 0.5, then as each kind of mistake is forgiven: poor localisation, a"
        f" similar class, another class, background, and misses. On "
        f"{selection.context_description}."
    )
    yield Plot("errors", "Error analysis", caption, figure)


PLOT_FUNCTIONS = (
    plot_differences,
    plot_training_curves,
    plot_costs,
    plot_class_differences,
    plot_precision_recall,
    plot_error_analysis,
)
