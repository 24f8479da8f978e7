"""The label columns, which identify each row."""

from orchestrator.analysis.references import MATCHED_REFERENCE, get_reference_rule
from orchestrator.store.manifest import Manifest
from orchestrator.tables.layout_model import CHECK_MARK, Cell, Column, make_text_column
from orchestrator.tables.table import Table

_ENABLED_LEVELS = ("on", "true", "yes")


def _select_layout(manifest: Manifest) -> str:
    if manifest.table.layout != "auto":
        return manifest.table.layout
    if manifest.design == "rows":
        return "names"
    are_binary = all(len(levels) <= 2 for levels in manifest.factors.values())
    return (
        "checks" if are_binary and manifest.design in ("cumulative", "leave_one_out") else "levels"
    )


def has_reference_column(table: Table) -> bool:
    """Return True if no single rule describes the references, so each row must name its own."""
    configured = table.manifest.table.reference
    return isinstance(configured, dict) or get_reference_rule(table.manifest) == MATCHED_REFERENCE


def build_label_columns(table: Table, *, with_numbers: bool = False) -> list[Column]:
    """Return the label columns, of which the first identifies a row.

    `with_numbers` numbers even named rows, if the table has a reference column.
    """
    manifest, layout = table.manifest, _select_layout(table.manifest)
    columns = []
    for factor, levels in manifest.factors.items():
        row_levels = [row.ref.levels.get(factor, "") for row in table.rows]
        if layout == "levels":
            columns.append(
                make_text_column(
                    table.get_display_name(factor), map(table.get_display_name, row_levels)
                )
            )
        elif layout == "checks":
            columns += [
                Column(
                    _format_check_heading(table, factor, level),
                    [Cell(CHECK_MARK if row_level == level else "") for row_level in row_levels],
                    "center",
                )
                for level in _select_checked_levels(levels)
                if level in row_levels
            ]
    if len({row.ref.dataset for row in table.rows}) > 1:
        columns = []
    needs_numbers = has_reference_column(table) and (with_numbers or columns)
    is_numbered = bool(needs_numbers or (columns and manifest.table.transpose))
    number_columns = [_make_number_column(len(table.rows))] if is_numbered else []
    return number_columns + (columns or [build_name_column(table)])


def _make_number_column(row_count: int) -> Column:
    return make_text_column("#", map(str, range(1, row_count + 1)))


def is_number_column(column: Column) -> bool:
    """Return True if `column` is the "#" column of row numbers."""
    return column == _make_number_column(len(column.cells))


def _format_check_heading(table: Table, factor: str, level: str) -> str:
    """Return the factor alone if `level` is its only level that means "on"."""
    if [name for name in table.manifest.factors[factor] if name in _ENABLED_LEVELS] == [level]:
        return table.get_display_name(factor)
    return table.display_names.format_settings(((factor, level),))


def _select_checked_levels(levels: tuple[str, ...]) -> tuple[str, ...]:
    """Return the levels that get a column. A check mark means enabled, even in the baseline."""
    return levels[:1] if len(levels) == 2 and levels[0] in _ENABLED_LEVELS else levels[1:]


def build_name_column(table: Table) -> Column:
    """Return the "Method" column of row display names."""
    return make_text_column("Method", (table.format_row_name(row.name) for row in table.rows))
