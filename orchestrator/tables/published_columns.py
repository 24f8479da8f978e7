"""A paper's published values, next to the measured ones and in a separate subtable."""

from collections.abc import Iterator

from orchestrator.results.published import PublishedTable
from orchestrator.tables import cells
from orchestrator.tables.layout_model import CHECK_MARK, Cell, Column, Subtable, make_text_column
from orchestrator.tables.table import Table

_MAX_INLINE_METRICS = 3


def _list_published_metrics(table: Table, published_table: PublishedTable) -> list[str]:
    published_names = {name for row in published_table.rows for name in row.metric_values}
    return [name for name in table.manifest.table.metrics if name in published_names]


def list_inline_published_metrics(table: Table) -> list[str]:
    """Return the metrics that get a published column in the main subtable."""
    metrics = _list_published_metrics(table, table.published_table) if table.published_table else []
    if len(metrics) <= _MAX_INLINE_METRICS:
        return metrics
    return [metric.name for metric in table.compared_metrics[:1]]


def _build_label_column(name: str, values: list[str]) -> Column:
    heading = name.replace("_", " ")
    if set(values) <= {"", "0", "1"}:
        return Column(
            heading, [Cell(CHECK_MARK if value == "1" else "") for value in values], "center"
        )
    return make_text_column(heading, values)


def build_published_subtables(table: Table, published_table: PublishedTable) -> Iterator[Subtable]:
    """Yield the paper's table, unless the main subtable already shows all of it.

    It is separate so that no column has both measured and published values.
    """
    published_rows, metrics = published_table.rows, _list_published_metrics(table, published_table)
    are_all_matched = all(row in published_table.by_row_name.values() for row in published_rows)
    if (
        are_all_matched
        and metrics == list_inline_published_metrics(table)
        and not published_rows[0].class_values
    ):
        return
    label_columns = [
        _build_label_column(name, [row.labels[name] for row in published_rows])
        for name in published_rows[0].labels
    ]
    value_columns = [
        cells.build_published_column(cells.format_heading(name), name, published_rows)
        for name in metrics
    ]
    value_columns += [
        Column(name, [cells.make_published_cell(row.class_values[name]) for row in published_rows])
        for name in published_rows[0].class_values
    ]
    yield Subtable(
        f"Quoted from {published_table.source}; not measured here",
        label_columns,
        value_columns,
        kind="quoted",
    )
