"""Whether a difference is consistent across schedules, datasets and tuning."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from orchestrator.analysis.comparisons import Comparison
from orchestrator.analysis.keys import Levels
from orchestrator.analysis.references import partition_levels
from orchestrator.tables.layout_model import Cell, Column, Subtable, make_text_column
from orchestrator.tables.table import Table
from orchestrator.tables.verdicts import get_outcome, make_estimate_cell, make_verdict_cell

_MAX_CONDITIONS = 12


def summarize_consistency(items: Sequence[Comparison | None]) -> str:
    """Summarize the outcomes of `items`, which has a comparison or None for each condition."""
    outcomes = [get_outcome(item) if item else None for item in items]
    if {"better", "worse"} <= set(outcomes):
        return "reverses"
    for outcome in ("better", "worse", "negligible"):
        if count := outcomes.count(outcome):
            return f"{outcome} in {'all' if count == len(items) else f'{count} of {len(items)}'}"
    return "shown in none"


def build_conditional_subtables(table: Table) -> Iterator[Subtable]:
    """Yield a subtable of the differences under each condition, for each compared metric."""
    yield from _build_conditional_subtable(table, list(table.differences.values()), "")
    for name in table.secondary_names:
        items = [item for item in table.list_comparisons("difference") if item.metric.name == name]
        yield from _build_conditional_subtable(table, items, name)


def _build_conditional_subtable(
    table: Table, differences: list[Comparison], scope: str
) -> Iterator[Subtable]:
    """Yield a subtable of methods by conditions, if there are several conditions."""
    differences_by_method: dict[tuple[str, Levels], dict[Levels, Comparison]] = defaultdict(dict)
    for item in differences:
        ref = table.rows_by_name[item.name].ref
        row_levels, reference_levels = (
            partition_levels(table.manifest, row_ref)
            for row_ref in (ref, table.rows_by_name[item.reference_name].ref)
        )
        if row_levels.conditions and row_levels.conditions == reference_levels.conditions:
            method = tuple(
                setting for setting in row_levels.method if setting not in reference_levels.method
            )
            differences_by_method[ref.dataset, method].setdefault(row_levels.conditions, item)
    conditions = list(
        dict.fromkeys(
            levels for by_condition in differences_by_method.values() for levels in by_condition
        )
    )
    if not 1 < len(conditions) <= _MAX_CONDITIONS:
        return
    comparison_rows = [
        [by_condition.get(levels) for levels in conditions]
        for by_condition in differences_by_method.values()
    ]
    value_columns = []
    for levels, items in zip(conditions, zip(*comparison_rows, strict=True), strict=True):
        group = table.display_names.format_settings(levels)
        estimates = [make_estimate_cell(table, item) if item else Cell() for item in items]
        verdicts = [make_verdict_cell(item) if item else Cell() for item in items]
        value_columns.append(Column("Δ", estimates, group=group))
        value_columns.append(
            Column("Verdict", verdicts, "left", keep_with_previous=True, group=group)
        )
    value_columns.append(make_text_column("The gain", map(summarize_consistency, comparison_rows)))
    names = (
        ": ".join(
            filter(
                None, (table.get_display_name(dataset), table.display_names.format_settings(method))
            )
        )
        for dataset, method in differences_by_method
    )
    title = (
        f"{table.append_metric_name('The gain', differences[0].metric.name)} under each condition"
    )
    yield Subtable(
        title, [make_text_column("Change", names)], value_columns, kind="gains", scope=scope
    )


def get_dataset_differences(table: Table, overall: Comparison) -> dict[str, Comparison]:
    """Return the differences that `overall` averages, keyed by dataset."""
    rows = (row for row in table.rows if row.ref.method == overall.name)
    items = {row.ref.dataset: table.get_difference(row, overall.metric.name) for row in rows}
    return {dataset: item for dataset, item in items.items() if item}
