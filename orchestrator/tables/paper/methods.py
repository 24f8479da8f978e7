"""The methods paragraph of a paper, generated from the run records."""

from collections.abc import Iterator

from orchestrator.analysis.comparisons import get_spending_plan
from orchestrator.tables.run_summary import count_missing_results, summarize_runs
from orchestrator.tables.table import Table
from orchestrator.tables.verdict_notes import (
    build_collapse_risk_notes,
    build_instability_notes,
    join_names,
)


def build_methods_sentences(table: Table) -> Iterator[str]:
    """Yield the sentences of the methods paragraph, as plain text."""
    summary, manifest = summarize_runs(table), table.manifest
    yield from table.warnings
    if count_missing_results(table):
        yield "This study is not finished."
    if summary.runners:
        yield f"The detections of {summary.runners}."
    if summary.training:
        recipe = f" from the recipe {summary.recipe}" if summary.recipe else ""
        subject = "The other detectors" if summary.runners else "Detectors"
        yield f"{subject} were trained{recipe} for {summary.training}."
    format_row = table.display_names.format_row
    if imported := dict.fromkeys(
        format_row(table.rows_by_name[name].ref.method) for name in manifest.imported
    ):
        row_qualifier = f" of {join_names(imported)}" if table.has_native_rows else ""
        yield (
            f"The detections{row_qualifier} were read from result files, and all rows were scored "
            f"alike."
        )
    for search in manifest.searches:
        split_name = f"{search.data.name} {search.data.split}"
        name, trial_count = format_row(search.row), len(search.trials)
        yield f"The settings of {name} were chosen among {trial_count} trials on {split_name}."
    if summary.data:
        yield f"We report results on {summary.data}."
        yield f"We used {summary.seeds}."
    if any(item.test_result and item.test_result.seed_noise_covered for item in table.comparisons):
        yield from _describe_statistics(table)
    yield from build_instability_notes(table)
    yield from build_collapse_risk_notes(table)
    if summary.devices:
        yield f"Training ran on {summary.devices}, with {summary.versions}."


def _describe_statistics(table: Table) -> Iterator[str]:
    yield (
        "The 95% interval of a difference combines its variance over seeds with that over test"
        " sets, from 1,000 paired bootstrap resamples of the images, and counts once what the two"
        " share. It has Satterthwaite's degrees of freedom, and is never narrower than Welch's"
        " interval on the seeds."
    )
    if any(row.ref.fold_count for row in table.rows):
        yield "It allows for the folds' shared training images by Nadeau and Bengio's correction."
    if get_spending_plan(table.manifest).pools_variance:
        yield "Variances over seeds are moderated across the rows where Bartlett's test allows."
    comparison_count = len(
        {(item.metric.name, frozenset(item.contrast.items())) for item in table.comparisons}
    )
    holm_clause = (
        f", and Holm's correction for {comparison_count} comparisons"
        if comparison_count > 1
        else ""
    )
    yield (
        "A difference is called better or worse at an error rate of 5%, with Lan-DeMets alpha"
        f" spending over the numbers of seeds{holm_clause}."
    )
    if margin := table.manifest.table.margin:
        yield f"It is called negligible if two one-sided tests put it within ±{margin:g}."
