"""Notes that explain a table's verdicts and their limitations."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from orchestrator.analysis.comparisons import Comparison
from orchestrator.analysis.references import (
    MATCHED_REFERENCE,
    get_named_reference,
    get_reference_rule,
    partition_levels,
)
from orchestrator.statistics.inference import compute_max_collapse_rate
from orchestrator.tables.table import Table

NOISE_LABELS = {"seeds": "Seed noise", "test_set": "Test-set noise"}
_KIND_LABELS = {"overall": "overall Δ"}
_MAX_LISTED_NAMES, _MAX_LISTED_INCONCLUSIVE = 6, 9
_COLLAPSE_NOTE_SEED_LIMIT = 20
_VERDICT_NOTES = {
    ("clear",): "Better, worse: beyond the noise, allowing for other comparisons and added seeds.",
    ("negligible",): "Negligible: within ±{margin:g}, allowing for adding seeds.",
    ("more_seeds", "too_many_seeds", "test_set_too_small"): "Unclear: cannot be told from noise.",
    ("more_seeds",): "+k seeds: about that many more for each row may settle it.",
    ("test_set_too_small",): "Test set: too small to settle it with any number of seeds.",
    ("identical",): "Identical: the same weights on both sides, so nothing was tested.",
    ("one_seed",): "One seed: seed noise is not covered, so nothing is concluded.",
    (None,): "No interval: these scores cannot be resampled.",
}


def join_names(names: Iterable[str], max_count: int = _MAX_LISTED_NAMES) -> str:
    """Join the non-empty `names` as "a, b and c". Above `max_count`, end with "and N more"."""
    *leading_names, last = all_names = list(names)
    if len(all_names) > max_count:
        leading_names, last = all_names[: max_count - 1], f"{len(all_names) - max_count + 1:,} more"
    return f"{', '.join(leading_names)} and {last}" if leading_names else last


def _join_row_names(table: Table, rows: Iterable[str]) -> str:
    return join_names(f"'{table.format_row_name(row)}'" for row in rows)


def build_verdict_notes(table: Table, items: Sequence[Comparison]) -> Iterator[str]:
    """Yield the notes that explain the comparisons `items`."""
    if any(item.kind == "difference" for item in items):
        yield from build_reference_notes(table)
    if any(item.kind == "interaction" for item in items):
        yield "An interaction (×) of 0 means that the two gains add up."
    test_results = [item.test_result for item in items]
    verdicts = {test_result.verdict if test_result else None for test_result in test_results}
    if verdicts - {None, "one_seed", "unstable", "identical"}:
        has_folds = any(row.ref.fold_count for row in table.rows)
        fold_clause = ", and allow for the training images that folds share" if has_folds else ""
        yield f"Intervals cover seed noise and test-set noise{fold_clause}."
    elif "one_seed" in verdicts:
        yield "Intervals cover test-set noise only."
    if any(test_result and not test_result.test_noise_covered for test_result in test_results):
        yield "The test set is one image or sequence, so its noise is not covered after all."
    margin = table.manifest.table.margin or 0
    yield from (
        text.format(margin=margin) for kinds, text in _VERDICT_NOTES.items() if verdicts & {*kinds}
    )
    yield from _build_noise_notes(table, items)
    yield from build_collapse_risk_notes(table)
    search = table.manifest.search
    if search and len(search.rows) > 1 and len(table.rows) == len(search.rows):
        yield "These gains are after tuning; search.retrain.base: true adds those from before it."


def build_reference_notes(table: Table) -> Iterator[str]:
    """Yield the notes that say which reference each difference is measured from."""
    if not table.differences:
        return
    manifest, rule = table.manifest, get_reference_rule(table.manifest)
    if isinstance(manifest.table.reference, dict):
        reference_text = "its reference"
    elif (row_name := get_named_reference(manifest)) is not None:
        reference_text = f"'{table.display_names.format_row(row_name)}'"
    elif rule == MATCHED_REFERENCE:
        reference_text = "the baseline under the same conditions, where there is one"
    else:
        reference_text = f"the {rule} {'column' if manifest.table.transpose else 'row'}"
    is_per_context = (
        len(table.primary_metrics) > 1 and not manifest.datasets and rule != MATCHED_REFERENCE
    )
    qualifier = " scored alike" if is_per_context else ""
    yield f"Δ is the difference from {reference_text}{qualifier}."
    partitions = {row.name: partition_levels(manifest, row.ref) for row in table.rows}
    if confounded_rows := [
        name
        for name, item in table.differences.items()
        if all(
            row_levels != reference_levels
            for row_levels, reference_levels in zip(
                partitions[name], partitions[item.reference_name], strict=True
            )
        )
    ]:
        yield (
            f"For {_join_row_names(table, confounded_rows)}, Δ mixes a change of method with one "
            f"of schedule or data."
        )
    if table.overall_differences:
        yield (
            "Overall is the mean of the datasets' differences. Its verdict holds for other seeds"
            " and test images of these datasets, and says nothing of other datasets."
        )
    elif len(manifest.datasets) > 1 and len({metric.name for metric in table.primary_metrics}) > 1:
        yield "There is no overall difference, since the datasets share no metric."


def _build_noise_notes(table: Table, items: Sequence[Comparison]) -> Iterator[str]:
    """Yield the dominant noise and minimum detectable difference of inconclusive `items`."""
    names_by_noise, decimals = defaultdict(list), table.manifest.table.decimals
    for item in items:
        if (test_result := item.test_result) and test_result.dominant_noise:
            is_row = item.kind == "difference"
            name = table.format_comparison(item)
            name = (
                f"'{name}'"
                if is_row
                else f"the {_KIND_LABELS.get(item.kind, item.kind)} of '{name}'"
            )
            name = table.append_metric_name(name, item.metric.name)
            min_difference = 100 * (test_result.smallest_difference or 0)
            names_by_noise[test_result.dominant_noise].append(
                f"{name} (limit {min_difference:.{decimals}f})" if min_difference else name
            )
    for noise, names in names_by_noise.items():
        yield f"{NOISE_LABELS[noise]} dominates for {join_names(names, _MAX_LISTED_INCONCLUSIVE)}."
    if any(item.test_result and item.test_result.smallest_difference for item in items):
        yield "A limit is the smallest Δ that these test images can show, with any number of seeds."


def build_instability_notes(table: Table) -> Iterator[str]:
    """Yield a note that lists the rows with diverged or collapsed seeds, if there are any."""
    descriptions = [
        f"{row.unstable_seed_count} of {len(row.ref.seeds) + len(row.removed_seeds)}"
        f" of '{table.format_row_name(row.name)}'"
        for row in table.rows
        if row.unstable_seed_count and any(metric.is_accuracy for metric in row.scores)
    ]
    if descriptions:
        yield (
            f"Unstable, so with no rank or verdict: seeds diverged or collapsed "
            f"({join_names(descriptions)})."
        )


def build_collapse_risk_notes(table: Table) -> Iterator[str]:
    """Yield a note on the collapse rate that a small seed count cannot exclude."""
    counts = [
        table.rows_by_name[name].scores[item.metric].n
        for item in table.differences.values()
        if item.test_result
        and item.test_result.verdict not in ("one_seed", "unstable", "identical")
        for name in item.contrast
    ]
    if (seed_count := min(counts, default=_COLLAPSE_NOTE_SEED_LIMIT)) < _COLLAPSE_NOTE_SEED_LIMIT:
        rate = compute_max_collapse_rate(seed_count)
        yield (
            f"{seed_count} seeds could miss a collapse that strikes up to {rate:.0%} of a row's "
            f"runs."
        )
