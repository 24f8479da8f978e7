"""Formatting of scores as table cells and columns."""

from collections.abc import Iterable

from orchestrator.analysis.keys import MetricKey
from orchestrator.analysis.scores import RowResults, Score
from orchestrator.results.published import PublishedRow
from orchestrator.study.table_spec import ALL_METRICS, SIZE_METRICS, SPEED_METRICS
from orchestrator.tables.layout_model import Cell, Column, Style
from orchestrator.tables.table import Table

PARTIAL_MARK, MANUAL_MARK, DERIVED_MARK, IMPORTED_MARK, USER_SUPPLIED_MARK = "†", "‡", "§", "¶", "‖"

_COST_HEADINGS = {
    "parameters": "Params",
    "macs": "MACs",
    "flops": "FLOPs",
    "latency_ms": "Time",
    "fps": "FPS",
}
_UNITS = {"latency_ms": "ms"}
_RESERVED_HEADINGS = {
    *ALL_METRICS,
    *_COST_HEADINGS.values(),
    *("Method", "#", "n", "s.d.", "Δ", "95% interval", "Verdict", "Against"),
}
_SI_PREFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))


def build_score_column(
    table: Table, metric: MetricKey, *, with_std: bool = True, decimals: int = 6
) -> Column:
    """Return the ranked column of `metric`, with at most `decimals` decimal places."""
    scores = [row.scores.get(metric) for row in table.rows]
    means = [score.mean for score in scores if score]
    heading, scale = get_heading_and_scale(metric, means)
    decimals = min(decimals, table.manifest.table.decimals)
    ranked_values = [
        round(score.mean * scale, decimals)
        if score and not (metric.is_accuracy and row.unstable_seed_count)
        else None
        for row, score in zip(table.rows, scores, strict=True)
    ]
    styles = rank_values(ranked_values, lower_is_better=metric.lower_is_better)
    if not metric.is_accuracy and metric.name in SPEED_METRICS:
        styles = _clear_overlapping_ranks(styles, scores)
    cells = []
    for row, score, style in zip(table.rows, scores, styles, strict=True):
        if score is None:
            cells.append(Cell(_describe_missing_score(row, metric), "absent"))
            continue
        std = _format_std(score, scale, decimals)
        suffix = f" ± {std}" if with_std and std else ""
        if score.percentile_range:
            suffix = (
                f" [{score.percentile_range[0]:.{decimals}f}, "
                f"{score.percentile_range[1]:.{decimals}f}]"
            )
        run_ids = tuple(run.id for run in score.values)
        text, marks = (
            f"{score.mean * scale:.{decimals}f}",
            _format_footnote_marks(table, row, metric, score),
        )
        cells.append(Cell(text, style, suffix + marks, run_ids, marks))
    if metric.is_class:
        heading = _format_class_heading(table, metric.name)
    elif metric.name in table.manifest.table.names:
        heading = _append_unit(table.get_display_name(metric.name), _choose_unit(metric, means)[0])
    return Column(table.append_context(heading, metric), cells)


def _format_class_heading(table: Table, class_name: str) -> str:
    """Prefix a class name that could be read as another column's heading."""
    heading = table.display_names.format_literal(class_name)
    is_reserved = class_name.partition(" (")[0] in _RESERVED_HEADINGS
    return f"class {heading}" if is_reserved or class_name.startswith(("class ", "Δ ")) else heading


def _format_std(score: Score, scale: float, decimals: int) -> str:
    if score.std is None or score.percentile_range or score.metric.metric in SIZE_METRICS:
        return ""
    return f"{score.std * scale:.{decimals}f}"


def format_stds(table: Table, metric: MetricKey) -> list[str]:
    """Return each row's standard deviation as `build_score_column` prints it, or "" without one."""
    scores = [row.scores.get(metric) for row in table.rows]
    scale = _choose_unit(metric, [score.mean for score in scores if score])[1]
    decimals = table.manifest.table.decimals
    return [_format_std(score, scale, decimals) if score else "" for score in scores]


def build_std_columns(table: Table, metric: MetricKey) -> list[Column]:
    """Return the standard deviation column of `metric` in a list, if any row has one."""
    texts = format_stds(table, metric)
    return [Column("s.d.", list(map(Cell, texts)), keep_with_previous=True)] if any(texts) else []


def get_heading_and_scale(metric: MetricKey, means: list[float]) -> tuple[str, float]:
    """Return the heading of `metric` with its unit, and the factor that converts to that unit."""
    unit, scale = _choose_unit(metric, means)
    return _append_unit(
        metric.name if metric.is_accuracy else _COST_HEADINGS[metric.name], unit
    ), scale


def _choose_unit(metric: MetricKey, means: list[float]) -> tuple[str, float]:
    if metric.is_accuracy:
        return "", 100
    if metric.name in SIZE_METRICS:
        for size, prefix in _SI_PREFIXES:
            if min(means, default=0) >= size:
                return prefix, 1 / size
    return _UNITS.get(metric.name, ""), 1


def _append_unit(name: str, unit: str) -> str:
    return f"{name} ({unit})" if unit else name


def format_heading(metric_name: str) -> str:
    """Return the column heading of `metric_name`, with its unit if that is fixed."""
    return _append_unit(_COST_HEADINGS.get(metric_name, metric_name), _UNITS.get(metric_name, ""))


def rank_values(values: list[float | None], *, lower_is_better: bool) -> list[Style]:
    """Return the style of each value. Equal values tie, and the worst is never marked."""
    distinct = sorted({value for value in values if value is not None}, reverse=not lower_is_better)
    rank_styles: tuple[Style, ...] = ("best", "second")
    styles = dict(zip(distinct[:-1], rank_styles, strict=False))
    return ["" if value is None else styles.get(value, "") for value in values]


def _clear_overlapping_ranks(styles: list[Style], scores: list[Score | None]) -> list[Style]:
    """Keep the rank style of a speed only if its percentile range overlaps no other."""
    ranges = {
        (score.mean, score.percentile_range or (score.mean, score.mean))
        for score in scores
        if score
    }

    def is_disjoint(score: Score) -> bool:
        low, high = score.percentile_range or (score.mean, score.mean)
        return sum(low <= other[1] and other[0] <= high for _, other in ranges) == 1

    retained: list[Style] = [
        style if style and score and is_disjoint(score) else ""
        for style, score in zip(styles, scores, strict=True)
    ]
    return retained if "best" in retained else [""] * len(retained)


def _format_footnote_marks(table: Table, row: RowResults, metric: MetricKey, score: Score) -> str:
    if score.is_user_supplied:
        return USER_SUPPLIED_MARK
    marks = ""
    if metric.is_accuracy and score.n < len(row.ref.seeds):
        marks += PARTIAL_MARK
    if row.has_manual_scores and metric.is_accuracy:
        marks += MANUAL_MARK
    if row.imported is not None and table.has_native_rows:
        marks += IMPORTED_MARK
    return marks


def _describe_missing_score(row: RowResults, metric: MetricKey) -> str:
    if metric.is_accuracy and metric.context != row.context:
        return ""
    if not row.finished_results:
        return ", ".join(row.unfinished_counts) or "pending"
    if metric.is_accuracy and row.ref.fold_count and row.unfinished_counts:
        return ", ".join(row.unfinished_counts)
    if metric.is_accuracy:
        return "n/a" if row.ref.data.labelled else "unscored"
    if any(other.name == metric.name and not other.is_class for other in row.scores):
        return ""  # it was timed on another device
    if row.user_device:
        return "not given"
    return "not timed" if row.has_measurable_cost else "n/a"


def build_seed_count_column(table: Table) -> Column:
    """Return the column of each row's finished and planned seed counts."""
    cells = []
    for row in table.rows:
        counts = [score.n for metric, score in row.scores.items() if metric.is_accuracy]
        seed_count, planned_count = max(counts, default=0), len(row.ref.seeds)
        unit = " of its runs" if row.ref.fold_count else ""  # the cell itself counts seeds
        state_counts = ", ".join(
            f"{count}{unit} {state}" for state, count in row.unfinished_counts.items()
        )
        suffix = f" ({state_counts})" if state_counts and row.finished_results else ""
        cells.append(
            Cell(
                str(seed_count) if seed_count == planned_count else f"{seed_count}/{planned_count}",
                suffix=suffix,
            )
        )
    return Column("n", cells, "center")


def make_published_cell(value: str | None, *, is_derived: bool = False) -> Cell:
    """Return the cell of a published `value`. Its parentheses survive copying as plain text."""
    marks = DERIVED_MARK if is_derived else ""
    return Cell(f"({value})", "quoted", marks, marks=marks) if value else Cell()


def build_published_column(
    heading: str, metric_name: str, published_rows: Iterable[PublishedRow | None]
) -> Column:
    """Return the column of the published values of `metric_name`.

    A row of None gives an empty cell.
    """
    cells = [
        make_published_cell(
            row.metric_values.get(metric_name), is_derived=metric_name in row.derived_metrics
        )
        if row
        else Cell()
        for row in published_rows
    ]
    return Column(heading, cells)
