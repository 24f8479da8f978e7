"""The notes below a table. Only those that apply to its cells are included."""

from collections.abc import Iterator

from orchestrator.analysis.keys import MetricKey
from orchestrator.study.table_spec import SPEED_METRICS
from orchestrator.tables.cells import (
    DERIVED_MARK,
    IMPORTED_MARK,
    MANUAL_MARK,
    PARTIAL_MARK,
    USER_SUPPLIED_MARK,
)
from orchestrator.tables.layout_model import Subtable
from orchestrator.tables.table import Table
from orchestrator.tables.verdict_notes import build_instability_notes, build_verdict_notes

_FOOTNOTES = {
    PARTIAL_MARK: "Only some of the row's seeds.",
    MANUAL_MARK: "Entered by the user from a scoring server; not measured here.",
    DERIVED_MARK: "Worked out from a gain that the paper prints.",
    IMPORTED_MARK: "Trained elsewhere; its result files were scored here.",
    USER_SUPPLIED_MARK: "Given by the user; not measured here.",
}


def build_notes(table: Table, subtables: list[Subtable]) -> list[str]:
    """Return all notes for `table`, laid out as `subtables`."""
    return [
        *build_context_notes(table),
        *build_verdict_notes(table, table.comparisons),
        *build_row_notes(table, subtables),
        *_build_submission_notes(table),
    ]


def build_row_notes(table: Table, subtables: list[Subtable]) -> list[str]:
    """Return the footnotes of the marks in `subtables`, and the notes on individual rows."""
    used_marks = {
        cell.marks
        for subtable in subtables
        for column in subtable.value_columns
        for cell in column.cells
    }
    footnotes = [
        f"{mark} {text}"
        for mark, text in _FOOTNOTES.items()
        if any(mark in cell_marks for cell_marks in used_marks)
    ]
    return [
        *footnotes,
        *build_instability_notes(table),
        *table.limit_notes,
        *_build_published_notes(table),
    ]


def build_context_notes(table: Table, seed_count: int | None = None) -> Iterator[str]:
    """Yield notes on how the metrics were measured. `seed_count` is given if all rows share it."""
    if contexts := dict.fromkeys(metric.context for metric in table.metrics if metric.is_accuracy):
        has_several_seeds = any(score.n > 1 for score in table.results.scores.values())
        note = f"Accuracy in percent on {' and '.join(map(table.describe_context, contexts))}"
        if has_several_seeds:
            note += f"; mean ± sample standard deviation over {seed_count or 'n'} seeds"
        if seed_count == 1:
            note += ", from one seed"
        yield f"{note}."
    if any(row.ref.fold_count for row in table.rows):
        kinds = {caveat.kind for caveat in table.caveats}
        is_held_out = kinds.isdisjoint({"test_overlap", "unknown_init"})
        held_out = ", each on images that it did not train on" if is_held_out else ""
        yield f"A seed's score is the mean over its folds{held_out}."
    speeds = [
        metric for metric in table.metrics if not metric.is_class and metric.name in SPEED_METRICS
    ]
    user_devices = {row.user_device for row in table.rows}
    if devices := dict.fromkeys(
        metric.context for metric in speeds if metric.context and metric.context not in user_devices
    ):
        yield f"Speed at batch 1, with NMS, on {' and '.join(devices)}."
    if any(
        row.scores[metric].percentile_range
        for row in table.rows
        for metric in speeds
        if metric in row.scores
    ):
        yield (
            "Each network is timed once: the median call, and in square brackets the 10th and "
            "90th percentile. Speeds are unranked where these overlap."
        )
    if MetricKey("flops") in table.metrics:
        yield "FLOPs count two for each multiply-add of a convolution or matrix product."


def _build_published_notes(table: Table) -> Iterator[str]:
    if published_table := table.published_table:
        yield (
            f"Figures in round brackets are quoted from {published_table.source}, not measured "
            f"here."
        )
        yield from filter(None, [published_table.note])
        if any(name in SPEED_METRICS for row in published_table.rows for name in row.metric_values):
            yield "Published speeds are from the papers' own GPUs and code."


def _build_submission_notes(table: Table) -> Iterator[str]:
    unscored_submissions = []
    for row in table.rows:
        scored_runs = {
            run
            for metric, score in row.scores.items()
            if metric.is_accuracy
            for run in score.values
        }
        unscored_submissions += [
            f"{row.name}, {run.label}: {outcome.submission_path}"
            for run, outcome in row.outcomes.items()
            if outcome.submission_path and run not in scored_runs
        ]
    if unscored_submissions:
        yield (
            "The split has no labels. Upload each submission file to its server, then enter the"
            " score with: detsweep record RUN_ID METRIC=PERCENT"
        )
        yield from unscored_submissions
