"""Formatting of differences and their verdicts."""

from dataclasses import replace
from typing import Literal

from orchestrator.analysis.comparisons import Comparison
from orchestrator.statistics.inference import INCONCLUSIVE_VERDICTS
from orchestrator.tables.cells import MANUAL_MARK, PARTIAL_MARK
from orchestrator.tables.layout_model import Cell, Column, Style
from orchestrator.tables.table import Table

Outcome = Literal[
    "better", "worse", "negligible", "unclear", "unstable", "identical", "one seed", "no interval"
]

OUTCOME_MARKS: dict[Outcome, str] = {
    "better": "↑",
    "worse": "↓",
    "negligible": "≈",
    "unclear": "?",
    "unstable": "!",
    "identical": "=",
    "one seed": "?",
    "no interval": "",
}
_INTERACTION_LABELS = {"better": "more than the sum", "worse": "less than the sum"}
_INCONCLUSIVE_LABELS = {"too_many_seeds": ">100 seeds", "test_set_too_small": "test set"}


def get_outcome(item: Comparison) -> Outcome:
    """Return the outcome of `item`, from its verdict and the sign of its estimate."""
    match item.test_result and item.test_result.verdict:
        case "clear":
            return "better" if item.estimate > 0 else "worse"
        case "negligible":
            return "negligible"
        case "unstable":
            return "unstable"
        case "identical":
            return "identical"
        case "one_seed":
            return "one seed"
        case verdict:
            return "unclear" if verdict in INCONCLUSIVE_VERDICTS else "no interval"


def format_verdict(item: Comparison) -> str:
    """Return the text of the verdict cell of `item`."""
    outcome, test_result = get_outcome(item), item.test_result
    if test_result and outcome == "unclear":
        seeds_label = (
            f"+{test_result.more_seeds} {'seed' if test_result.more_seeds == 1 else 'seeds'}"
        )
        return f"unclear: {_INCONCLUSIVE_LABELS.get(test_result.verdict, seeds_label)}"
    if item.kind == "overall" and outcome in ("better", "worse", "negligible"):
        return f"{outcome} on average"
    return _INTERACTION_LABELS.get(outcome, outcome) if item.kind == "interaction" else outcome


def make_verdict_cell(item: Comparison) -> Cell:
    """Return the verdict of `item` as a cell, styled by its outcome."""
    styles: dict[str, Style] = {"better": "better", "worse": "worse", "no interval": "absent"}
    return Cell(
        format_verdict(item),
        "" if item.kind == "interaction" else styles.get(get_outcome(item), ""),
    )


def format_signed(table: Table, fraction: float) -> str:
    """Return `fraction` in percentage points, with a sign."""
    return f"{100 * fraction:+z.{table.manifest.table.decimals}f}"


def format_magnitude(table: Table, fraction: float) -> str:
    """Return the absolute value of `fraction` in percentage points."""
    return f"{abs(100 * fraction):.{table.manifest.table.decimals}f}"


def format_interval(table: Table, item: Comparison) -> tuple[str, str] | None:
    """Return the bounds of the 95% interval of `item` in percentage points, or None without a test.

    Also return None for identical rows, and for an unstable row, whose remaining seeds are biased.
    """
    if not item.test_result or item.test_result.verdict in ("unstable", "identical"):
        return None
    return format_signed(table, item.test_result.low), format_signed(table, item.test_result.high)


def make_estimate_cell(table: Table, item: Comparison) -> Cell:
    """Return the estimate of `item` as a cell, with its footnote marks and run ids."""
    rows = [table.rows_by_name[name] for name in item.contrast]
    scores = [row.scores[item.metric._replace(context=row.context)] for row in rows]
    is_partial = any(score.n < len(row.ref.seeds) for row, score in zip(rows, scores, strict=True))
    marks = PARTIAL_MARK if is_partial else ""
    if any(row.has_manual_scores for row in rows):
        marks += MANUAL_MARK
    run_ids = tuple(run.id for score in scores for run in score.values)
    return Cell(format_signed(table, item.estimate), suffix=marks, run_ids=run_ids, marks=marks)


def build_comparison_columns(
    table: Table, items: list[Comparison | None], heading: str
) -> list[Column]:
    """Return the estimate, interval and verdict columns of `items`, without any that is empty."""
    intervals = [format_interval(table, item) if item else None for item in items]
    interval_cells = [Cell("[{}, {}]".format(*bounds) if bounds else "") for bounds in intervals]
    columns = [
        Column(heading, [make_estimate_cell(table, item) if item else Cell() for item in items]),
        Column("95% interval", interval_cells, keep_with_previous=True),
        Column(
            "Verdict",
            [make_verdict_cell(item) if item else Cell() for item in items],
            "left",
            keep_with_previous=True,
        ),
    ]
    return [column for column in columns if any(cell.text for cell in column.cells)]


def build_compact_column(table: Table, items: list[Comparison | None], heading: str) -> Column:
    """Return one column that has each estimate of `items`, followed by a mark for its verdict."""

    def make_marked_cell(item: Comparison) -> Cell:
        cell, mark = make_estimate_cell(table, item), OUTCOME_MARKS[get_outcome(item)]
        return replace(cell, suffix=f"{cell.suffix} {mark}") if mark else cell

    return Column(
        heading,
        [make_marked_cell(item) if item else Cell() for item in items],
        keep_with_previous=True,
    )
