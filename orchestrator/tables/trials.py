"""The best trials of a search.

Their scores have selection bias, so they are never shown as results.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from orchestrator.analysis.keys import MetricKey
from orchestrator.store.manifest import RowSearch, SearchRef, TrialRef
from orchestrator.store.trials import rank_trials
from orchestrator.tables.cells import get_heading_and_scale
from orchestrator.tables.layout_model import Cell, Column, Subtable

SELECTION_NOTE = "selection scores, which are optimistic: not results"
_MAX_LISTED_TRIALS = 10


def list_best_trials(search: SearchRef, row: RowSearch) -> list[TrialRef]:
    """Return the finished trials: the best one or the Pareto front, then by the first objective."""
    return sorted(
        rank_trials(row.trials, search.objectives), key=lambda trial: trial.number not in row.best
    )


def build_trial_subtables(search: SearchRef, decimals: int) -> Iterator[Subtable]:
    """Yield a subtable of the best trials for each searched row."""
    for row in search.rows:
        trials = list_best_trials(search, row)[: max(_MAX_LISTED_TRIALS, len(row.best))]
        if not trials:
            continue
        value_columns = [
            Column(
                name,
                [Cell(_format_parameter(trial.params.get(name, ""))) for trial in trials],
                "left",
            )
            for name in dict.fromkeys(name for trial in trials for name in trial.params)
        ]
        for index, objective in enumerate(search.objectives):
            values = [trial.values[index] for trial in trials if trial.values]
            metric = MetricKey.from_name(objective.metric)
            heading, scale = get_heading_and_scale(metric, values)
            cells = [
                Cell(f"{value * scale:.{decimals}f}", run_ids=tuple(run.id for run in trial.runs))
                for trial, value in zip(trials, values, strict=True)
            ]
            value_columns.append(
                Column(f"Selection {heading}" if metric.is_accuracy else heading, cells)
            )
        value_columns.append(
            Column("n", [Cell(str(len(trial.runs))) for trial in trials], "center")
        )
        selection_label = "best" if len(search.objectives) == 1 else "Pareto front"
        value_columns.append(
            Column(
                "Chosen",
                [Cell(selection_label if trial.number in row.best else "") for trial in trials],
                "left",
            )
        )
        row_qualifier = f" of {row.row}" if len(search.rows) > 1 else ""
        scope = row.row if len(search.rows) > 1 else ""
        label_columns = [Column("Trial", [Cell(str(trial.number)) for trial in trials], "left")]
        yield Subtable(
            f"Best trials{row_qualifier}; {SELECTION_NOTE}",
            label_columns,
            value_columns,
            kind="trials",
            scope=scope,
        )


def _format_parameter(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def build_trial_notes(search: SearchRef) -> Iterator[str]:
    """Yield a note for each searched row, with its data and its trial counts by state."""
    for row in search.rows:
        counts = Counter(trial.state for trial in row.trials)
        states = ", ".join(f"{count} {state}" for state, count in counts.items()) or "none yet"
        row_qualifier = f" of {row.row}" if len(search.rows) > 1 else ""
        status_note = "" if row.finished else " The search has not finished."
        data = f"{row.data.name} {row.data.split}, {row.data.protocol}"
        yield (
            f"Trials{row_qualifier}, scored on {data}: {states}. Distinct done ones are "
            f"listed.{status_note}"
        )


def describe_trial_runs(search: SearchRef) -> dict[str, list[str]]:
    """Return the run ids and seeds of each listed trial, keyed by row name and trial number."""
    return {
        f"{row.row}, trial {trial.number}": [f"{run.id} (seed {run.seed})" for run in trial.runs]
        for row in search.rows
        for trial in list_best_trials(search, row)[: max(_MAX_LISTED_TRIALS, len(row.best))]
    }


def build_trial_records(search: SearchRef, *, percent: bool) -> list[dict[str, Any]]:
    """Return a record for every finished trial, best first. `percent` scales accuracies by 100."""
    scales = [
        100 if percent and MetricKey.from_name(objective.metric).is_accuracy else 1
        for objective in search.objectives
    ]
    return [
        {"row": row.row, "trial": trial.number}
        | {f"param.{name}": value for name, value in trial.params.items()}
        | {
            f"selection_{objective.metric}": value * scale
            for objective, value, scale in zip(
                search.objectives, trial.values or (), scales, strict=True
            )
        }
        | {"chosen": trial.number in row.best, "source": SELECTION_NOTE}
        | {"run_ids": " ".join(run.id for run in trial.runs)}
        for row in search.rows
        for trial in list_best_trials(search, row)
    ]
