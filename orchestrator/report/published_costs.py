"""The panel of a paper's published values in the figure of accuracy against cost."""

from matplotlib.axes import Axes

from orchestrator.report.plot_style import GRAY, format_label
from orchestrator.report.row_selection import RowSelection
from orchestrator.results.published import PublishedRow

Point = tuple[str, float, float]  # method name, latency in ms, accuracy in percent


def list_published_points(selection: RowSelection) -> list[Point]:
    """Return a point for each published row that has a speed and the selected metric."""
    published_table = selection.table.published_table
    return [
        (_format_method_name(row), latency_ms, float(row.metric_values[selection.metric.name]))
        for row in (published_table.rows if published_table else ())
        if (latency_ms := _get_latency_ms(row)) and selection.metric.name in row.metric_values
    ]


def _format_method_name(row: PublishedRow) -> str:
    return ", ".join(text for key, text in row.labels.items() if text and key != "input_height")


def _get_latency_ms(row: PublishedRow) -> float | None:
    if "fps" in row.metric_values:
        return 1000 / float(row.metric_values["fps"])
    return float(row.metric_values["latency_ms"]) if "latency_ms" in row.metric_values else None


def draw_published_points(axes: Axes, selection: RowSelection, points: list[Point]) -> str:
    """Draw `points` on `axes`, and return the text to append to the caption.

    They need separate axes, because published latencies are not comparable with measured ones.
    """
    assert selection.table.published_table
    names, latencies, scores = zip(*points, strict=True)
    axes.semilogx(latencies, scores, "o", color=GRAY, markerfacecolor="white", markersize=9)
    for number, position in enumerate(zip(latencies, scores, strict=True), 1):
        axes.annotate(str(number), position, ha="center", va="center", fontsize=5.5)
    title = f"Quoted from {selection.table.published_table.source}; on other hardware"
    axes.set(
        xlabel="latency (ms)", ylabel=f"{selection.metric.name} (%)", title=format_label(title)
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:g}"[0] in "25" else "")
    legend_text = "; ".join(f"{number}: {name}" for number, name in enumerate(names, 1))
    return f" The last panel is quoted, and was timed on other hardware. {legend_text}."
