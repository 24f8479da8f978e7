"""Arrangement of a table's values into subtables, in the style of a paper."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from orchestrator.analysis.comparisons import Comparison
from orchestrator.analysis.keys import MetricKey
from orchestrator.tables import cells
from orchestrator.tables.conditional_effects import (
    build_conditional_subtables,
    get_dataset_differences,
    summarize_consistency,
)
from orchestrator.tables.labels import (
    build_label_columns,
    build_name_column,
    has_reference_column,
    is_number_column,
)
from orchestrator.tables.layout_model import Cell, Column, Subtable, TableLayout, make_text_column
from orchestrator.tables.notes import build_notes
from orchestrator.tables.published_columns import (
    build_published_subtables,
    list_inline_published_metrics,
)
from orchestrator.tables.table import Table
from orchestrator.tables.trials import build_trial_notes, build_trial_subtables, describe_trial_runs
from orchestrator.tables.verdicts import build_compact_column, build_comparison_columns

_MAX_INLINE_CLASSES = 4
_MAX_CLASS_COLUMNS = 20
_MAX_COLUMNS_WITH_DIFFERENCES = 6


def build_layout(table: Table, *, compact: bool = False) -> TableLayout:
    """Return the layout of `table`.

    `compact` puts verdict marks next to the scores, and the intervals in a separate subtable.
    """
    subtables: list[Subtable] = []
    if table.rows:
        subtables += _build_compact_subtables(table) if compact else _build_full_subtables(table)
        subtables += [
            *_build_class_subtables(table),
            *build_conditional_subtables(table),
            *_build_effect_subtables(table),
        ]
    if table.published_table:
        subtables += build_published_subtables(table, table.published_table)
    runs = {
        row.name: [f"{run.id} ({item.label}, {item.state})" for run, item in row.outcomes.items()]
        for row in table.rows
    }
    manifest = table.manifest
    notes = build_notes(table, subtables)
    if search := manifest.search:
        subtables += build_trial_subtables(search, manifest.table.decimals)
        notes += build_trial_notes(search)
        runs |= describe_trial_runs(search)
    return TableLayout(manifest.name, manifest.description, table.warnings, subtables, notes, runs)


def _build_full_subtables(table: Table) -> Iterator[Subtable]:
    labels = build_label_columns(_get_first_dataset_table(table))
    value_columns = _build_columns_per_dataset(
        table,
        lambda dataset_table: [
            *_build_value_columns(dataset_table),
            cells.build_seed_count_column(dataset_table),
        ],
    )
    differences = _build_reference_columns(table, labels) + _build_all_difference_columns(table)
    is_wide = len(value_columns) > _MAX_COLUMNS_WITH_DIFFERENCES or len(table.by_dataset) > 1
    if differences and is_wide and not table.manifest.table.transpose:
        yield _build_main_subtable(table, labels, value_columns)
        yield Subtable("Differences", labels, differences, kind="intervals")
    else:
        yield _build_main_subtable(table, labels, value_columns + differences)


def _build_compact_subtables(table: Table) -> Iterator[Subtable]:
    labels = build_label_columns(_get_first_dataset_table(table), with_numbers=True)
    has_common_seed_count = get_common_seed_count(table) is not None
    value_columns = _build_columns_per_dataset(
        table,
        lambda dataset_table: (
            _build_value_columns(dataset_table, compact=True)
            + ([] if has_common_seed_count else [cells.build_seed_count_column(dataset_table)])
        ),
    )
    for name, overall in _group_overall_differences(table).items():
        heading = table.append_metric_name("Overall Δ", name)
        value_columns.append(
            replace(build_compact_column(table, overall, heading), keep_with_previous=False)
        )
        value_columns.append(_build_consistency_column(table, overall))
    reference_columns = _build_reference_columns(table, labels)
    yield _build_main_subtable(table, labels, value_columns + reference_columns)
    if differences := _build_all_difference_columns(table):
        number_columns = [column for column in labels[:1] if is_number_column(column)]
        name_columns = [
            *number_columns,
            build_name_column(_get_first_dataset_table(table)),
            *reference_columns,
        ]
        yield Subtable("Differences", name_columns, differences, kind="intervals")


def get_common_seed_count(table: Table) -> int | None:
    """Return the seed count if it is equal for all rows and all runs are done, else None."""
    counts = {len(row.ref.seeds) for row in table.rows}
    is_complete = not any(row.unfinished_counts for row in table.rows)
    return counts.pop() if is_complete and len(counts) == 1 else None


def _build_main_subtable(
    table: Table, labels: list[Column], value_columns: list[Column]
) -> Subtable:
    subtable = Subtable(
        "Retrained after the search" if table.manifest.search else "", labels, value_columns
    )
    return subtable.transpose() if table.manifest.table.transpose else subtable


def _get_first_dataset_table(table: Table) -> Table:
    return next(iter(table.by_dataset.values()))


def _build_columns_per_dataset(
    table: Table, build_columns: Callable[[Table], list[Column]]
) -> list[Column]:
    dataset_tables = table.by_dataset.items()
    return [
        replace(column, group=table.get_display_name(name))
        for name, dataset_table in dataset_tables
        for column in build_columns(dataset_table)
    ]


def _list_separate_class_metrics(table: Table) -> list[MetricKey]:
    classes = [metric for metric in table.metrics if metric.is_class]
    return classes if len(classes) > _MAX_INLINE_CLASSES else []


def _build_value_columns(table: Table, *, compact: bool = False) -> list[Column]:
    value_columns, inline_metrics = [], list_inline_published_metrics(table)
    for metric in table.metrics[: len(table.metrics) - len(_list_separate_class_metrics(table))]:
        is_compared = metric in table.compared_metrics
        with_std = not compact or is_compared or not table.compared_metrics
        # In a transposed table, a separate row is narrower than a suffix.
        has_separate_std = compact and with_std and table.manifest.table.transpose
        value_columns.append(
            cells.build_score_column(table, metric, with_std=with_std and not has_separate_std)
        )
        value_columns += cells.build_std_columns(table, metric) if has_separate_std else []
        if compact and is_compared and any(items := _list_row_differences(table, metric)):
            value_columns.append(build_compact_column(table, items, "Δ"))
        if table.published_table and not metric.is_class and metric.name in inline_metrics:
            published_rows = [table.published_table.by_row_name.get(row.name) for row in table.rows]
            heading = f"Published {cells.format_heading(metric.name)}"
            value_columns.append(cells.build_published_column(heading, metric.name, published_rows))
            inline_metrics.remove(metric.name)
    return value_columns


def _build_class_subtables(table: Table) -> Iterator[Subtable]:
    for name, dataset_table in table.by_dataset.items():
        if class_metrics := _list_separate_class_metrics(dataset_table):
            metrics = (*dataset_table.compared_metrics, *class_metrics)
            columns = [
                cells.build_score_column(dataset_table, metric, with_std=False, decimals=1)
                for metric in metrics
            ]
            title = (
                f"AP of each class{name and f' on {table.get_display_name(name)}'}, mean over seeds"
            )
            subtable = Subtable(
                title, [build_name_column(dataset_table)], columns, kind="classes", scope=name
            )
            yield subtable.transpose() if len(class_metrics) > _MAX_CLASS_COLUMNS else subtable


def _list_row_differences(table: Table, metric: MetricKey) -> list[Comparison | None]:
    return [table.results.differences.get((row.key, metric)) for row in table.rows]


def _group_overall_differences(table: Table) -> dict[str, list[Comparison | None]]:
    """Map each metric name to the overall difference of each row."""
    names = dict.fromkeys(item.metric.name for item in table.list_comparisons("overall"))
    rows = _get_first_dataset_table(table).rows
    return {name: [table.get_overall_difference(row, name) for row in rows] for name in names}


def _build_all_difference_columns(table: Table) -> list[Column]:
    columns = _build_columns_per_dataset(table, _build_difference_columns)
    for name, overall in _group_overall_differences(table).items():
        heading = table.append_metric_name("Mean Δ", name)
        overall_columns = [
            *build_comparison_columns(table, overall, heading),
            _build_consistency_column(table, overall),
        ]
        is_dataset_name = "Overall" in map(table.get_display_name, table.by_dataset)
        group = "Overall (all datasets)" if is_dataset_name else "Overall"
        columns += [replace(column, group=group) for column in overall_columns]
    return columns


def _build_consistency_column(table: Table, overall: list[Comparison | None]) -> Column:
    per_row = [get_dataset_differences(table, item).values() if item else () for item in overall]
    column = make_text_column(
        "Datasets",
        (summarize_consistency([*differences]) if differences else "" for differences in per_row),
    )
    return replace(column, keep_with_previous=True)


def _build_difference_columns(table: Table) -> list[Column]:
    columns = []
    for metric in table.compared_metrics:
        if any(items := _list_row_differences(table, metric)):
            heading = table.append_context(f"Δ {table.get_display_name(metric.name)}", metric)
            columns += build_comparison_columns(table, items, heading)
            for row_index, row in enumerate(table.rows):
                if row.context == metric.context and row.name not in table.references:
                    columns[-1].cells[row_index] = Cell("reference", "absent")
    return columns


def _build_reference_columns(table: Table, labels: list[Column]) -> list[Column]:
    if not (table.differences and has_reference_column(table)):
        return []
    rows = _get_first_dataset_table(table).rows
    label_by_row = {row.name: cell.text for row, cell in zip(rows, labels[0].cells, strict=True)}
    return [
        make_text_column(
            "Against", (label_by_row.get(table.references.get(row.name, ""), "") for row in rows)
        )
    ]


def format_effect_name(table: Table, item: Comparison) -> str:
    """Return the display name of `item`, followed by its reference if it has one."""
    name = table.format_comparison(item)
    format_name = (
        table.display_names.format_row if item.kind == "overall" else table.get_display_name
    )
    return f"{name} against {format_name(item.reference_name)}" if item.reference_name else name


def get_scope(table: Table, metric: MetricKey) -> str:
    """Return the name that identifies the test set of `metric`, or "" if there is only one."""
    datasets = {row.context: row.ref.dataset for row in table.rows}
    dataset = datasets[metric.context]
    return dataset if [*datasets.values()].count(dataset) == 1 else metric.context


def _build_effect_subtables(table: Table) -> Iterator[Subtable]:
    for metric in table.compared_metrics:
        if items := [item for item in table.effects if item.metric == metric]:
            title_suffix = (
                f" on {table.describe_context(metric.context)}"
                if table.has_several_contexts(metric)
                else ""
            )
            scope = [get_scope(table, metric), "" if table.is_primary(metric) else metric.name]
            yield Subtable(
                table.append_metric_name("Main effects and interactions", metric.name)
                + title_suffix,
                [make_text_column("Effect", (format_effect_name(table, item) for item in items))],
                build_comparison_columns(
                    table, [*items], f"Δ {table.get_display_name(metric.name)}"
                ),
                rule_after=sum(item.kind == "main effect" for item in items),
                kind="effects",
                scope=" ".join(filter(None, scope)),
            )
