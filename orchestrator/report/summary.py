"""The summary at the top of a report: the results in sentences, then a description of the runs."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from detectors.base.text import pluralize
from orchestrator.analysis.comparisons import Comparison
from orchestrator.tables.cells import build_score_column
from orchestrator.tables.conditional_effects import get_dataset_differences
from orchestrator.tables.run_summary import count_missing_results, summarize_runs
from orchestrator.tables.table import Table
from orchestrator.tables.trials import list_best_trials
from orchestrator.tables.verdict_notes import NOISE_LABELS, join_names
from orchestrator.tables.verdicts import (
    format_interval,
    format_magnitude,
    format_signed,
    get_outcome,
)

_MAX_FINDINGS = 30
_MAX_LISTED_LEVELS = 60
_MAX_CHANGE_LENGTH = 400
# This omits what changed, because that may include a local path.
_OUTDATED_NOTE = "This is the study as it was last run. Its file, data or parts have changed since."
_OUTCOME_PHRASES = {
    "better": "is better than",
    "worse": "is worse than",
    "negligible": "differs negligibly from",
    "unclear": "cannot be told from",
    "unstable": "has no verdict against",
    "identical": "is identical to",
    "one seed": "has no verdict against",
    "no interval": "has no verdict against",
}
_VERDICT_REASONS = {
    "unstable": "Some seeds diverged or collapsed, so the rest are no fair sample.",
    "identical": "Both have the same weights, so nothing was tested.",
    "one_seed": "One seed cannot show seed noise.",
    "too_many_seeds": "More than 100 seeds would be needed.",
    "test_set_too_small": "No number of seeds would settle it.",
}


@dataclass(frozen=True)
class ComparisonSentence:
    """One comparison as a sentence. `style` is the CSS class of `verdict`."""

    subject: str
    verdict: str
    style: str
    details: str


@dataclass(frozen=True)
class ReportSummary:
    """The text above a report's table. `changes` describes what each level sets."""

    overview: list[str]
    comparisons: list[ComparisonSentence]
    run_details: dict[str, str]
    changes: list[tuple[str, str]]


def build_report_summary(table: Table) -> ReportSummary:
    """Return the summary of the results and runs of `table`."""
    items = table.list_comparisons("overall", "difference")
    overview = [_OUTDATED_NOTE] if table.manifest.is_outdated else []
    if not any(row.finished_results for row in table.rows) and not table.manifest.trials:
        overview.append("No run has finished.")
    overview += [
        *_describe_best_rows(table),
        *_describe_searches(table),
        *_describe_outcome_counts(table),
    ]
    if len(items) > _MAX_FINDINGS:
        items = sorted(items, key=lambda item: get_outcome(item) not in ("better", "worse"))
        overview.append(f"The first {_MAX_FINDINGS} follow, and the table has them all.")
    run_details = {name.title(): text for name, text in vars(summarize_runs(table)).items() if text}
    sentences = [_describe_comparison(table, item) for item in items[:_MAX_FINDINGS]]
    return ReportSummary(overview, sentences, run_details, _describe_level_changes(table))


def _describe_best_rows(table: Table) -> Iterator[str]:
    for dataset_table in table.by_dataset.values():
        for metric in dataset_table.compared_metrics:
            cells = zip(
                dataset_table.rows, build_score_column(dataset_table, metric).cells, strict=True
            )
            scored_cells = {
                row: cell
                for row, cell in cells
                if metric in row.scores and not row.unstable_seed_count
            }
            if scored_cells:
                best = max(scored_cells, key=lambda row: row.scores[metric].mean)
                metric_text = (
                    f"{table.get_display_name(metric.name)} on "
                    f"{table.describe_context(metric.context)}"
                )
                qualifier = "highest " if len(scored_cells) > 1 else ""
                name = dataset_table.format_row_name(best.name)
                yield f"The {qualifier}mean {metric_text} is {scored_cells[best].text}, for {name}."
    if missing_count := count_missing_results(table):
        yield (
            f"{missing_count:,} of the runs {'has' if missing_count == 1 else 'have'} no result "
            f"yet."
        )


def _describe_searches(table: Table) -> Iterator[str]:
    search = table.manifest.search
    for row in table.manifest.searches:
        if search and (trials := list_best_trials(search, row)):
            trial = trials[0]
            values = (
                f"{name} {value:.3g}" if type(value) is float else f"{name} {value}"
                for name, value in trial.params.items()
            )
            prefix = f"Of {len(row.trials)} trials of {table.display_names.format_row(row.row)}"
            yield f"{prefix}, trial {trial.number} scored best, with {', '.join(values)}."


def _describe_outcome_counts(table: Table) -> Iterator[str]:
    items = table.list_comparisons("difference")
    counts = Counter(map(get_outcome, items))
    if counts.total() > 1:
        untested_count = sum(counts.pop(kind, 0) for kind in ("one seed", "no interval"))
        phrases = [f"{count} {outcome}" for outcome, count in counts.items()]
        if untested_count:
            phrases.append(f"{untested_count} with no verdict")
        yield f"The {len(items)} comparisons came out as {join_names(phrases)}."


def _describe_comparison(table: Table, item: Comparison) -> ComparisonSentence:
    is_overall, outcome, test_result = item.kind == "overall", get_outcome(item), item.test_result
    format_row = table.display_names.format_row if is_overall else table.format_row_name
    name, reference_name = map(format_row, (item.name, item.reference_name))
    bounds = format_interval(table, item)
    amount = f"{format_signed(table, item.estimate)} {table.get_display_name(item.metric.name)}"
    details = [
        f"{reference_name}: {amount}{' (95% interval {} to {})'.format(*bounds) if bounds else ''}."
    ]
    if test_result and test_result.dominant_noise:
        details.append(f"{NOISE_LABELS[test_result.dominant_noise]} dominates.")
    if test_result and test_result.more_seeds:
        details.append(f"About {pluralize(test_result.more_seeds, 'more seed')} may settle it.")
    elif test_result and test_result.verdict in _VERDICT_REASONS:
        details.append(_VERDICT_REASONS[test_result.verdict])
    if test_result and test_result.smallest_difference:
        min_difference = format_magnitude(table, test_result.smallest_difference)
        details.append(f"These test images can show {min_difference} or more.")
    if is_overall:
        datasets_by_outcome = defaultdict(list)
        for dataset, difference in get_dataset_differences(table, item).items():
            datasets_by_outcome[get_outcome(difference)].append(table.get_display_name(dataset))
        per_dataset = "; ".join(
            f"{kind} on {join_names(names)}" for kind, names in datasets_by_outcome.items()
        )
        details.append(f"By dataset: {per_dataset}. This says nothing of other datasets.")
        name = f"On average over the datasets, {name}"
    return ComparisonSentence(
        name, _OUTCOME_PHRASES[outcome], outcome.replace(" ", "-"), " ".join(details)
    )


def _describe_level_changes(table: Table) -> list[tuple[str, str]]:
    outline, format_settings = table.manifest.outline, table.display_names.format_settings
    entries = [
        (
            format_settings(((factor, level),)),
            "; ".join(f"{key}: {_format_config_value(value)}" for key, value in keys.items())
            or "nothing",
        )
        for factor, levels in (outline.changes.items() if outline else ())
        for level, keys in levels.items()
    ]
    if table.manifest.design == "rows":  # these row names do not state their levels
        entries += [
            (table.format_row_name(row.name), format_settings(tuple(row.ref.levels.items())))
            for row in table.rows
            if len(row.ref.levels) > 1
        ]
    truncated = [
        (name, f"{text[:_MAX_CHANGE_LENGTH]}…" if len(text) > _MAX_CHANGE_LENGTH else text)
        for name, text in entries[:_MAX_LISTED_LEVELS]
    ]
    if len(entries) > _MAX_LISTED_LEVELS:
        truncated.append(("…", f"and {len(entries) - _MAX_LISTED_LEVELS:,} more"))
    return truncated


def _format_config_value(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str).replace('"', "")
