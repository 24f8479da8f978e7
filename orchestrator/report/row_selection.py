"""Selection of the rows that a figure shows: one test set and protocol, and one row per color."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches

import numpy as np
from numpy.typing import NDArray

from detectors.base.errors import InputError
from detectors.evaluation.protocols import METRICS
from orchestrator.analysis.keys import MetricKey
from orchestrator.analysis.scores import RowResults
from orchestrator.report.plot_style import COLORS, format_label
from orchestrator.store.manifest import RunRef
from orchestrator.store.records import MetricHistory
from orchestrator.tables.table import Table

_MAX_LISTED_ROWS = 20


@dataclass(frozen=True)
class FigureData:
    """What the figures need beyond `StudyResults`. It is loaded only for the rows they show."""

    metric_histories: Mapping[RunRef, MetricHistory] = field(default_factory=dict)
    # By row name: the mean precision at each recall.
    precision_curves: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)
    samples: Mapping[RunRef, bytes] = field(default_factory=dict)  # JPEG


@dataclass(frozen=True)
class RowSelection:
    """The rows and the metric that the figures of one test set and protocol show."""

    table: Table
    metric: MetricKey
    rows: list[RowResults]  # in the table's order
    pair: list[RowResults]  # the one or two rows that are shown side by side
    omitted_count: int
    data: FigureData = field(default_factory=FigureData)

    @property
    def curve_metric(self) -> str:
        """The metric whose precision-recall curve is drawn."""
        names = METRICS[self.rows[0].ref.data.protocol]
        return "AP50" if "AP50" in names else names[0]

    @property
    def axis_label(self) -> str:
        """The axis label of the metric."""
        manual_note = (
            ", entered by the user" if any(row.has_manual_scores for row in self.rows) else ""
        )
        return format_label(f"{self.table.get_display_name(self.metric.name)} (%{manual_note})")

    @property
    def context_description(self) -> str:
        """A phrase that names the test set and the protocol."""
        return self.table.describe_context(self.metric.context)

    def format_row_name(self, row: RowResults | str) -> str:
        """Return the display name of `row`, which is a row or its name."""
        return self.table.format_row_name(row if isinstance(row, str) else row.name)

    def build_caption(self, text: str, *, with_context: bool = True) -> str:
        """Append the test set (if `with_context`) and notes on the rows to `text`."""
        if with_context:
            text += f" On {self.context_description}."
        if self.omitted_count:
            text += f" The first row and the best {len(self.rows) - 1} others."
        imported_names = ", ".join(self.format_row_name(row) for row in self.rows if row.imported)
        if imported_names and self.table.has_native_rows:
            text += f" Trained elsewhere: {imported_names}."
        return text


def build_row_selections(table: Table, variants: tuple[str, str] | None) -> list[RowSelection]:
    """Return a selection for each test set and protocol that has a finished run.

    `variants` names the two rows to show side by side.
    """
    finished = {row.name: row for row in table.rows if row.finished_results}
    for name in variants or ():
        if name not in finished:
            valid_names = "; ".join(f"'{row}'" for row in list(finished)[:_MAX_LISTED_ROWS])
            close_matches = get_close_matches(name, finished, 1)
            hint = (
                f"did you mean '{close_matches[0]}'?"
                if close_matches
                else f"these have finished: {valid_names}"
            )
            raise InputError(f"no finished row '{name}'; {hint}", "--variants")
    compared = {metric.context: metric for metric in table.primary_metrics}
    selections = []
    for context in dict.fromkeys(row.context for row in finished.values()):
        first_row, *other_rows = context_rows = [
            row for row in finished.values() if row.context == context
        ]
        metric = compared.get(
            context, MetricKey.from_name(METRICS[first_row.ref.data.protocol][0], context)
        )
        means = {
            row: row.scores[metric].mean
            if metric in row.scores and not row.unstable_seed_count
            else 0
            for row in other_rows
        }
        best_rows = sorted(other_rows, key=means.__getitem__, reverse=True)[: len(COLORS) - 1]
        requested_rows = [
            finished[name] for name in variants or () if finished[name].context == context
        ]
        rows = [row for row in context_rows if row is first_row or row in best_rows]
        selections.append(
            RowSelection(
                table,
                metric,
                rows,
                requested_rows or [first_row, *best_rows[:1]],
                len(context_rows) - len(rows),
            )
        )
    return selections
