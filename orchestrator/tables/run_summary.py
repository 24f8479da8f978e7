"""A description of the runs from the store's records, for the report and the methods paragraph."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from orchestrator.tables.table import Table
from orchestrator.tables.verdict_notes import join_names

_LIBRARIES = ("detsweep", "torch", "torchvision", "transformers", "ray", "python")


@dataclass(frozen=True)
class RunDescription:
    """Phrases that describe the runs, each empty if unknown.

    The field names are report headings.
    """

    recipe: str
    training: str
    runners: str
    data: str
    seeds: str
    devices: str
    versions: str
    dates: str


def summarize_runs(table: Table) -> RunDescription:
    """Describe the recipe, training, data, seeds and environment of the runs of `table`."""
    manifest, summary = table.manifest, table.results.run_summary
    assert summary, "load_results needs with_run_summary"
    results = [result for row in table.rows for result in row.finished_results.values()]
    attempts = summary.attempts
    versions = [
        f"{name} {_join_alternatives(library_versions)}"
        for name in _LIBRARIES
        if (
            library_versions := [
                attempt.versions[name] for attempt in attempts if name in attempt.versions
            ]
        )
    ]
    days = sorted(f"{datetime.fromtimestamp(result.time, UTC):%Y-%m-%d}" for result in results)
    return RunDescription(
        recipe=manifest.outline.recipe if manifest.outline and summary.train_configs else "",
        training=_describe_training(summary.train_configs),
        runners=_describe_runners(table, summary.runner_types),
        data=_describe_data(table),
        seeds=_describe_seeds(table),
        devices=_join_alternatives(attempt.device for attempt in attempts),
        versions=join_names(versions) if versions else "",
        dates=" to ".join(dict.fromkeys(days[:1] + days[-1:])),
    )


def count_missing_results(table: Table) -> int:
    """Return the number of runs that have no result.

    Diverged runs are complete, and do not count.
    """
    return sum(
        row.unfinished_counts.total() - row.unfinished_counts["diverged"] for row in table.rows
    )


def _join_alternatives(values: Iterable[object]) -> str:
    return " or ".join(dict.fromkeys(map(str, values)))


def _format_values(values: Iterable[float], format_spec: str = ",.12g") -> str:
    distinct = sorted(set(values))
    if len(distinct) > 2:
        return f"{distinct[0]:{format_spec}} to {distinct[-1]:{format_spec}}"
    return _join_alternatives(format(value, format_spec) for value in distinct)


def _describe_runners(table: Table, runner_types: Mapping[str, str]) -> str:
    if not runner_types:
        return ""
    methods = (
        table.rows_by_name[name].ref.method for name in runner_types if name in table.rows_by_name
    )
    names = dict.fromkeys(map(table.display_names.format_row, methods))
    return (
        f"{join_names(names)} came from the runner {_join_alternatives(runner_types.values())}"
        if names
        else ""
    )


def _describe_training(configs: Sequence[Mapping[str, Any]]) -> str:
    train_configs = [config for config in configs if config["steps"]]
    if not train_configs:
        return ""
    steps, batch = (
        _format_values(train[key] for train in train_configs) for key in ("steps", "batch")
    )
    optimizer, schedule = (
        _join_alternatives(train[key]["type"] for train in train_configs)
        for key in ("optimizer", "schedule")
    )
    learning_rate, precision = (
        _format_values((train["lr"] for train in train_configs), ".3g"),
        _join_alternatives(train["precision"] for train in train_configs),
    )
    warmup = _format_values(train["warmup"] for train in train_configs)
    warmup = f" with {warmup} steps of warm-up" if warmup != "0" else ""
    optimizer = optimizer.replace("sgd", "SGD").replace("adamw", "AdamW")
    keeps_best = [bool(train.get("keep_best")) for train in train_configs]
    qualifier = "" if all(keeps_best) else "in some rows "
    best_clause = (
        f", {qualifier}keeping the weights that scored best on validation images"
        if any(keeps_best)
        else ""
    )
    return (
        f"{steps} steps of {batch} images in {precision}, by {optimizer} from a base rate of "
        f"{learning_rate}"
        f" on a {schedule} schedule{warmup}{best_clause}"
    )


def _describe_data(table: Table) -> str:
    phrases = []
    for context in dict.fromkeys(row.context for row in table.rows if row.finished_results):
        rows = [row for row in table.rows if row.context == context]
        results = [result for row in rows for result in row.finished_results.values()]
        train_counts = _format_values(
            filter(
                None,
                (
                    result.train_images
                    for row in rows
                    for run, result in row.finished_results.items()
                    if run.steps
                ),
            )
        )
        test_counts = _format_values(result.data.images for result in results)
        counts = f"{test_counts} test images"
        if train_counts:
            counts = f"{train_counts} training images and {counts}"
        if rows[0].ref.fold_count:
            counts += " in each fold"
        phrases.append(f"{table.describe_context(context)}, with {counts}")
    return "; ".join(phrases)


def _describe_seeds(table: Table) -> str:
    counts = [len(row.ref.seeds) for row in table.rows if row.ref.runs]
    if not counts:
        return ""
    phrase = f"{_format_values(counts)} {'seeds' if max(counts) > 1 else 'seed'} for each row"
    if missing_count := count_missing_results(table):
        phrase += (
            f" (planned; {missing_count:,} of the runs {'has' if missing_count == 1 else 'have'} "
            f"no result)"
        )
    if rule := table.manifest.seed_rule:
        phrase += (
            f", added one at a time from {rule.first} up to {rule.most} while it was unsettled"
        )
    return phrase
