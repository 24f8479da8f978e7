"""The parent and child runs that MLflow should have for a study's rows and searches."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from detectors.base.files import compute_json_digest
from orchestrator.analysis.keys import MetricKey
from orchestrator.analysis.scores import RowResults, RunOutcome
from orchestrator.results.model import StudyResults
from orchestrator.store.caveats import Caveat
from orchestrator.store.manifest import DataRef, Manifest, RowSearch, RunRef, TrialRef
from orchestrator.study.table_spec import SPEED_METRICS
from orchestrator.tracking.run_records import (
    EXTERNAL_RUN_TAGS,
    MAX_NAME_LENGTH,
    NAME_TAG,
    NOTE_TAG,
    PERCENT_TAG_SUFFIX,
    REDUCED_RUN_SUFFIX,
    RunRecord,
    build_factor_params,
    escape_key,
    format_run_name,
)

_MANUAL_SCORE_TAGS = {
    "detsweep.entered_by_user": "metrics under entered/ were typed in, not measured here"
}
_MAX_LISTED_RUNS = 200
# MLflow has these in the table and report of the summary run, and in no row's tag.
_TABLE_ONLY_CAVEATS = ("rehearsal", "not_as_published", "detection_limits")


@dataclass(frozen=True)
class ChildRun:
    """The two records that can represent a run under a parent."""

    run: RunRef
    is_done: bool
    nested: RunRecord | None  # for the training run itself; None if an earlier trial is its parent
    link: RunRecord  # for a run that links to the training run, if that has another parent


@dataclass(frozen=True)
class RunGroup:
    """The parent run of a row or a search, and its children."""

    parent: RunRecord
    children: list[ChildRun]


def build_run_groups(results: StudyResults, *, is_final: bool) -> list[RunGroup]:
    """Return a group for each search, and each row that has runs.

    `is_final` means that the command is ending, so unfinished runs are no longer scheduled.
    """
    manifest, outcomes = results.manifest, results.trial_outcomes
    assert outcomes is not None, "load_results needs with_trial_outcomes"
    caveats = [caveat for caveat in results.caveats if caveat.kind not in _TABLE_ONLY_CAVEATS]
    rows = [row for row in results.rows if row.ref.runs]
    return [
        *(
            _build_search_group(manifest, search, outcomes, is_final)
            for search in manifest.searches
        ),
        *(_build_row_group(manifest, row, results.metrics, caveats, is_final) for row in rows),
    ]


def build_summary_record(
    manifest: Manifest, groups: list[RunGroup], *, is_final: bool
) -> RunRecord:
    """Return the record of the summary run.

    Its tags change exactly when the table or report would.
    """
    parent_values = [(group.parent.metrics, group.parent.tags) for group in groups]
    content = compute_json_digest([manifest.content, parent_values])
    tags = {"detsweep.kind": "summary", "detsweep.content": content}
    tags[NOTE_TAG] = "Under Artifacts: the report, and the table with accuracies in percent."
    statuses = [group.parent.status for group in groups]
    if manifest.search and manifest.search.retrain_seeds and not any(r.runs for r in manifest.rows):
        statuses.append(_aggregate_status(["pending"], is_final))
    status = next((s for s in ("SCHEDULED", "FAILED", "KILLED") if s in statuses), "FINISHED")
    name = _format_parent_name("table and report", manifest)
    return RunRecord(compute_json_digest(["summary", manifest.reductions]), name, status, tags=tags)


def _build_row_group(
    manifest: Manifest,
    row: RowResults,
    table_metrics: Sequence[MetricKey],
    caveats: list[Caveat],
    is_final: bool,
) -> RunGroup:
    # The first seed identifies the settings, so that adding seeds does not change the parent.
    first_run = min(row.outcomes, key=lambda run: run.seed)
    key = compute_json_digest([row.name, row.ref.levels, first_run.id, first_run.evaluation])
    devices = {m.context for m in row.scores if not m.is_accuracy} - {""}
    names = _build_metric_names(row, has_one_timing_device=len(devices) < 2)
    metrics: dict[str, float] = {}
    tags = _build_parent_tags("row", row.name, row.ref.data, manifest) | (
        _MANUAL_SCORE_TAGS if row.has_manual_scores else {}
    )
    done_seeds = {*row.ref.seeds} - {run.seed for run, s in row.outcomes.items() if not s.result}
    user_supplied = [metric for metric in names if row.scores[metric].is_user_supplied]
    # Only the table's columns, and in its order: MLflow plots the first and hides a long list.
    for metric in (
        m
        for m in (*table_metrics, *(names if row.has_manual_scores else user_supplied))
        if m in names
    ):
        name, score = names[metric], row.scores[metric]
        metrics[f"{name}_mean"] = score.mean
        if score.std is not None:
            metrics[f"{name}_std"] = score.std
        if score.percentile_range:
            metrics[f"{name}_p10"], metrics[f"{name}_p90"] = score.percentile_range
        if metric.is_accuracy and not metric.is_class:
            values = (f for f in (score.mean, score.std) if f is not None)
            decimals = manifest.table.decimals
            tags[name + PERCENT_TAG_SUFFIX] = " ± ".join(f"{100 * f:.{decimals}f}" for f in values)
        if score.n != len(done_seeds) and metric.is_accuracy:
            metrics[f"{name}_n"] = score.n
    metrics["n"] = len(done_seeds)
    by_run: dict[RunRef, dict[str, float]] = {run: {} for run in row.outcomes}
    for metric, name in names.items():
        for run, value in row.scores[metric].values.items():
            by_run[run][name] = value

    states = [status.state for status in row.outcomes.values()]
    tags["seeds"] = f"{len(done_seeds)} of {len(row.ref.seeds)}"
    tags["detsweep.scored"] = first_run.evaluation
    messages = [caveat.message for caveat in caveats if not caveat.rows or row.name in caveat.rows]
    tags["detsweep.caveats"] = " ".join(messages)
    tags |= EXTERNAL_RUN_TAGS if row.imported else {}
    tags["detsweep.runs"] = " ".join(run.id for run in row.ref.runs[:_MAX_LISTED_RUNS])
    tags["detsweep.states"] = " ".join(states[:_MAX_LISTED_RUNS])
    tags |= {"detsweep.timed_on": ", ".join(sorted(devices))} if devices else {}
    params, name = build_factor_params(row.ref.levels), _format_parent_name(row.name, manifest)
    parent_status = _aggregate_status(states, is_final)
    # MLflow would plot interim means as a range, so they are only tags until the row is finished.
    final_metrics = metrics if parent_status != "SCHEDULED" and row.finished_results else {}
    parent = RunRecord(key, name, parent_status, row.ref.data, params, final_metrics, tags)
    children = [
        _build_child(
            parent, format_run_name(name, run.label), run, status, params, by_run[run], is_final
        )
        for run, status in row.outcomes.items()
    ]
    return RunGroup(parent, children)


def _build_metric_names(row: RowResults, *, has_one_timing_device: bool) -> dict[MetricKey, str]:
    names = {}
    for metric in row.scores:
        name = f"class/{escape_key(metric.name)}" if metric.is_class else metric.name
        if row.has_manual_scores and metric.is_accuracy:
            names[metric] = f"entered/{name}"
        elif row.scores[metric].is_user_supplied:
            names[metric] = f"given/{name}"
        elif not metric.is_class and (has_one_timing_device or metric.name not in SPEED_METRICS):
            names[metric] = name
    return names


def _build_search_group(
    manifest: Manifest, search: RowSearch, outcomes: Mapping[RunRef, RunOutcome], is_final: bool
) -> RunGroup:
    metrics: dict[str, float] = {}
    params: dict[str, str] = {}
    tags = _build_parent_tags("search", search.row, search.data, manifest)
    best_trials = [search.trials[number] for number in search.best]
    if best_trials and search.finished:
        best_trial = best_trials[0]
        values = zip(manifest.objectives, best_trial.values or (), strict=False)
        metrics = {f"selected/{objective.metric}": value for objective, value in values}
        params = _build_trial_params(best_trial)
    metrics |= {"trials": len(search.trials)} if search.finished else {}
    winner_prefix = "" if search.finished else "so far, "
    tags["winner"] = winner_prefix + (" | ".join(map(_describe_trial, best_trials)) or "none")
    states = Counter(trial.state if trial.runs else "refused" for trial in search.trials)
    tags["trials"] = ", ".join(f"{count} {state}" for state, count in states.items())
    parent = RunRecord(
        key=compute_json_digest(["search", search.optuna_study]),
        name=_format_parent_name(f"search for {search.row}", manifest),
        status="FINISHED" if search.finished else _aggregate_status(["pending"], is_final),
        data=search.data,
        params=params,
        metrics=metrics,
        tags=tags,
    )
    children, first_trial_by_run = [], dict[RunRef, int]()
    for trial in search.trials:
        for run in trial.runs:
            first_number = first_trial_by_run.setdefault(run, trial.number)
            winner_suffix = " (winner)" if search.finished and trial.number in search.best else ""
            duplicate_suffix = f" (as trial {first_number})" if first_number != trial.number else ""
            name = (
                f"trial {trial.number}{winner_suffix}{duplicate_suffix}, "
                f"{format_run_name(search.row, run.label)}"
            )
            stored = result.metrics if (result := outcomes[run].result) else {}
            scores = {k: v for k, v in stored.items() if v is not None}
            child = _build_child(
                parent, name, run, outcomes[run], _build_trial_params(trial), scores, is_final
            )
            if duplicate_suffix:
                link = replace(
                    child.link, key=compute_json_digest([child.link.key, trial.number]), name=name
                )
                child = replace(child, nested=None, link=link)
            children.append(child)
    return RunGroup(parent, children)


def _build_trial_params(trial: TrialRef) -> dict[str, str]:
    return {
        ".".join(["search", *map(escape_key, name.split("."))]): str(value)
        for name, value in trial.params.items()
    }


def _describe_trial(trial: TrialRef) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in trial.params.items())
    return f"trial {trial.number}: {settings}"


def _build_child(
    parent: RunRecord,
    name: str,
    run: RunRef,
    status: RunOutcome,
    params: dict[str, str],
    metrics: dict[str, float],
    is_final: bool,
) -> ChildRun:
    manual_scores = {key: value for key, value in metrics.items() if key.startswith("entered/")}
    tags = _MANUAL_SCORE_TAGS if manual_scores else {}
    tags = tags | {key: parent.tags[key] for key in EXTERNAL_RUN_TAGS if key in parent.tags}
    tags |= {
        key + PERCENT_TAG_SUFFIX: f"{100 * value:.2f}"
        for key, value in metrics.items()
        if key + PERCENT_TAG_SUFFIX in parent.tags
    }
    nested = RunRecord(
        data=parent.data, params=params, metrics=manual_scores, tags=tags | {NAME_TAG: name}
    )
    link = RunRecord(
        key=compute_json_digest([parent.key, run.id]),
        name=f"{name}, shared",
        status=_aggregate_status([status.state], is_final),
        data=parent.data,
        params=params | {"seed": str(run.seed)},
        metrics=metrics,
        tags=tags | {"detsweep.kind": "shared", "detsweep.shared_run": run.id},
    )
    return ChildRun(run, status.state == "done", nested, link)


def _format_parent_name(name: str, manifest: Manifest) -> str:
    return name[:MAX_NAME_LENGTH] + (REDUCED_RUN_SUFFIX if manifest.reductions else "")


def _build_parent_tags(kind: str, row: str, data: DataRef, manifest: Manifest) -> dict[str, str]:
    return {
        "detsweep.kind": kind,
        "detsweep.row": row[:MAX_NAME_LENGTH],
        "detsweep.dataset": f"{data.name} {data.split}, {data.protocol}",
        "detsweep.scale": f"{manifest.scale:g}",
    }


def _aggregate_status(states: Iterable[str], is_final: bool) -> str:
    """Return the MLflow status for `states`. It is never RUNNING, which only a training run is."""
    unfinished_states = set(states) - {"done"}
    if unfinished_states & {"pending", "running"} and not is_final:
        return "SCHEDULED"
    if unfinished_states & {"failed", "diverged"}:
        return "FAILED"
    return "KILLED" if unfinished_states else "FINISHED"
