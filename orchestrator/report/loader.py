"""All the I/O behind a report. No other module of `report` reads the store."""

from dataclasses import replace

import numpy as np

from orchestrator.report.html_report import MAX_GROUP_COUNT, Report, make_report
from orchestrator.report.row_selection import FigureData, RowSelection, build_row_selections
from orchestrator.results.loader import load_results
from orchestrator.results.published_claims import load_claim_tests
from orchestrator.store import Store
from orchestrator.store.manifest import Manifest, RunRef
from orchestrator.store.matches import read_matches
from orchestrator.store.records import MetricHistory
from orchestrator.tables.table import build_table

_SEEDS_PER_CURVE = 3


def load_report(
    manifest: Manifest, store: Store, variants: tuple[str, str] | None = None
) -> Report:
    """Load the results of `manifest` and build its report.

    `variants` are the rows shown side by side; by default, the first and the best of the others.
    """
    table = build_table(load_results(store, manifest, with_speed=True))
    selections = build_row_selections(table, variants)
    for index, selection in enumerate(selections[:MAX_GROUP_COUNT]):
        selections[index] = replace(selection, data=_load_figure_data(store, selection))
    return make_report(table, selections, load_claim_tests(store, table.results))


def _load_figure_data(store: Store, selection: RowSelection) -> FigureData:
    metric_histories: dict[RunRef, MetricHistory] = {}
    precision_curves, metric = {}, selection.curve_metric
    for row in selection.rows:
        runs = list(row.finished_results)
        metric_histories |= {
            run: store.get_run_directory(run.id).metric_history.read() or MetricHistory()
            for run in runs
        }
        curves = [
            curve
            for run in runs[: _SEEDS_PER_CURVE * (row.ref.fold_count or 1)]
            if (
                records := read_matches(
                    store.get_evaluation_directory(run), row.ref.data.protocol, metric
                )
            )
            for curve in records.curves(metric)
            if curve[0] >= 0
        ]
        if curves:
            precision_curves[row.name] = np.mean(curves, axis=0)
    samples = {
        run: file.read_bytes()
        for run in (next(iter(row.finished_results)) for row in selection.pair)
        if (file := store.get_evaluation_directory(run).samples).exists()
    }
    return FigureData(metric_histories, precision_curves, samples)
