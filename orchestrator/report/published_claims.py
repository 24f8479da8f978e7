"""A paper's claims, compared with the results of the study that reproduces it."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.analysis.comparisons import Comparison
from orchestrator.results.model import ClaimTest
from orchestrator.tables.layout_model import Cell, Column, Subtable, TableLayout, make_text_column
from orchestrator.tables.table import Table
from orchestrator.tables.verdicts import format_interval, get_outcome, make_estimate_cell

_NOTE = (
    "A claim agrees if our 95% interval holds the published gain and is above zero. Each interval "
    "is for that pair alone, and the papers give none for their own figures."
)


def add_claims_subtable(
    layout: TableLayout, table: Table, tests: Sequence[ClaimTest]
) -> TableLayout:
    """Return `layout` with a subtable and a note for `tests`, if there are any."""
    if not tests:
        return layout
    names, pairs, published_cells, measured_cells, agreements = [], [], [], [], []
    for test in tests:
        claim, claim_reference, item = test.claim, test.reference, test.comparison
        remark = f" Also differs in {claim.across}." if claim.across else ""
        remark = " Like for like." if test.is_matched_pair else remark
        reference = (
            table.format_row_name(claim_reference)
            if isinstance(claim_reference, str)
            else " ".join(claim_reference.values())
        )
        names.append(f"{claim.claim} ({claim.metric})")
        pairs.append(f"{table.format_row_name(test.row)} against {reference}.{remark}")
        published_cells.append(Cell(f"({claim.gain:+})", "quoted"))
        measured_cells.append(_make_interval_cell(table, item) if item else Cell())
        agreements.append(
            _describe_agreement(table, item, claim.gain)
            if isinstance(claim_reference, str)
            else "not trained here"
        )
    subtable = Subtable(
        "The paper's claims",
        [make_text_column("Claim", names), make_text_column("Rows", pairs)],
        [
            Column("Published gain", published_cells),
            Column("Ours [95% interval]", measured_cells, keep_with_previous=True),
            replace(make_text_column("Agreement", agreements), keep_with_previous=True),
        ],
        kind="claims",
    )
    return replace(layout, subtables=[*layout.subtables, subtable], notes=[*layout.notes, _NOTE])


def _make_interval_cell(table: Table, item: Comparison) -> Cell:
    cell, bounds = make_estimate_cell(table, item), format_interval(table, item)
    return replace(cell, suffix=cell.suffix + (" [{}, {}]".format(*bounds) if bounds else ""))


def _describe_agreement(table: Table, item: Comparison | None, published_gain: float) -> str:
    if not item:
        return "not scored yet"
    if table.published_table and table.published_table.caveat:
        return "not comparable"
    if not item.test_result or get_outcome(item) in ("unstable", "identical", "one seed"):
        return f"not judged: {get_outcome(item)}"
    low, high = 100 * item.test_result.low, 100 * item.test_result.high
    if low <= published_gain <= high:
        return "agrees" if low > 0 else "too noisy to tell"
    if high < 0:
        return "disagrees: a loss"
    return f"disagrees: ours is {'larger' if low > published_gain else 'smaller'}"
