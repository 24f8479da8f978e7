"""The comparisons of a table, and their statistical tests."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np

from detectors.config.data import MAX_FOLDS
from orchestrator.analysis.identical_rows import find_identical_rows, is_vacuous
from orchestrator.analysis.keys import Levels, MetricKey, RowKey
from orchestrator.analysis.references import select_references
from orchestrator.analysis.scores import RowResults
from orchestrator.statistics.alpha_spending import (
    FIXED_SEEDS_PLAN,
    SpendingPlan,
    make_sequential_plan,
)
from orchestrator.statistics.contrasts import (
    Contrast,
    build_interactions,
    build_main_effects,
    difference,
)
from orchestrator.statistics.inference import ContrastResult, compare
from orchestrator.statistics.noise import Floats, Run
from orchestrator.store.manifest import Manifest, RunRef


class Resamples(Protocol):
    """One run's metric under each bootstrap resample of its test set."""

    @property
    def groups(self) -> int:
        """The number of resampled images or sequences."""

    @property
    def values(self) -> Floats:
        """The (B,) metric values, as fractions."""


ResampleReader = Callable[[RunRef, str, str], Resamples | None]  # by run, protocol and metric


@dataclass(frozen=True, eq=False)
class Comparison:
    """One contrast in one metric. An effect has `settings`; the other kinds have two rows."""

    kind: Literal["difference", "overall", "main effect", "interaction"]
    metric: MetricKey  # without a context, if it is over all datasets
    contrast: Contrast  # by row name
    estimate: float
    row: RowKey | None = None  # without a dataset, if it is over all datasets
    reference: RowKey | None = None
    settings: Levels = ()
    baseline_level: str = ""  # of a main effect
    test_result: ContrastResult | None = None  # None: the runs cannot be resampled

    @property
    def name(self) -> str:
        """The name of the row, or of the effect's settings."""
        return self.row.name if self.row else " × ".join(map("=".join, self.settings))

    @property
    def reference_name(self) -> str:
        """The name of the reference row, or of the baseline level of a main effect."""
        return self.reference.name if self.reference else self.baseline_level


def get_spending_plan(manifest: Manifest) -> SpendingPlan:
    """Return the alpha spending plan for the seed rule of `manifest`."""
    rule = manifest.seed_rule
    return make_sequential_plan(rule.first, rule.most) if rule else FIXED_SEEDS_PLAN


def compare_rows(
    manifest: Manifest,
    rows: Sequence[RowResults],
    metrics: Sequence[MetricKey],
    read_resamples: ResampleReader,
) -> tuple[Comparison, ...]:
    """Test all comparisons, in all `metrics`, as one family with one error rate."""
    references = select_references(manifest, rows) if manifest.table.differences else {}
    comparisons: list[Comparison] = []
    for metric in metrics:
        scored = {row.name: row for row in rows if metric in row.scores}
        comparisons += _list_differences(scored, references, metric)
        comparisons += _list_effects(manifest, scored, metric)
    comparisons += _list_overall_differences(manifest, comparisons)

    # Each row is a separate sample for each metric. Variances are pooled within one metric.
    rows_by_name = {row.name: row for row in rows}
    digests = list(dict.fromkeys(row.ref.data.digest for row in rows))
    runs, group_counts, unstable = {}, {}, set()
    for name, metric_name in {
        (row_name, item.metric.name) for item in comparisons for row_name in item.contrast
    }:
        row, sample_name = rows_by_name[name], _make_sample_name(metric_name, name)
        offset = digests.index(row.ref.data.digest) * MAX_FOLDS
        metric = MetricKey.from_name(metric_name, row.context)
        if resampled := _build_runs(row, metric, read_resamples, offset):
            runs[sample_name], group_counts[_make_sample_name(metric_name, row.context)] = resampled
        if row.unstable_seed_count:
            unstable.add(sample_name)
    contrasts = {
        item: {
            _make_sample_name(item.metric.name, name): weight
            for name, weight in item.contrast.items()
        }
        for item in comparisons
    }
    margin, originals = manifest.table.margin, find_identical_rows(rows)
    test_results = compare(
        runs,
        {item: contrast for item, contrast in contrasts.items() if contrast.keys() <= runs.keys()},
        group_counts,
        margin=margin and margin / 100,
        looks=get_spending_plan(manifest),
        unstable=unstable,
        identical={item for item in comparisons if is_vacuous(item.contrast, originals)},
    )
    return tuple(replace(item, test_result=test_results.get(item)) for item in comparisons)


def _make_sample_name(metric_name: str, name: str) -> str:
    return f"{metric_name}/{name}"


def _list_differences(
    rows: dict[str, RowResults], references: dict[str, str], metric: MetricKey
) -> Iterator[Comparison]:
    for name, reference in references.items():
        if name in rows and reference in rows:
            contrast = difference(name, reference)
            estimate = _estimate_contrast(contrast, rows, metric)
            keys = rows[name].key, rows[reference].key
            yield Comparison("difference", metric, contrast, estimate, *keys)


def _list_overall_differences(
    manifest: Manifest, comparisons: list[Comparison]
) -> list[Comparison]:
    """Return the mean difference of each method and metric that has one on every dataset."""
    by_method, dataset_count = defaultdict(list), len(manifest.datasets)
    for item in comparisons:
        if item.row and item.reference and dataset_count > 1:
            by_method[item.row.method, item.reference.method, item.metric.name].append(item)
    return [
        Comparison(
            "overall",
            MetricKey.from_name(metric_name),
            {
                row: weight / dataset_count
                for item in items
                for row, weight in item.contrast.items()
            },
            sum(item.estimate for item in items) / dataset_count,
            RowKey(method),
            RowKey(reference),
        )
        for (method, reference, metric_name), items in by_method.items()
        if len(items) == dataset_count
    ]


def _list_effects(
    manifest: Manifest, rows: dict[str, RowResults], metric: MetricKey
) -> Iterator[Comparison]:
    factors = {name: levels for name, levels in manifest.factors.items() if len(levels) > 1}
    is_enabled = manifest.table.effects
    if is_enabled is None:  # With one factor, its effects are the differences.
        is_enabled = manifest.design == "grid" and len(factors) > 1 and manifest.table.differences
    if not is_enabled:
        return
    row_levels = {name: row.ref.levels for name, row in rows.items()}
    baseline = {factor: levels[0] for factor, levels in factors.items()}
    effects, order = build_main_effects(row_levels, baseline), list(factors)
    for setting in sorted(effects, key=lambda setting: order.index(setting[0])):
        contrast, level = effects[setting], baseline[setting[0]]
        estimate = _estimate_contrast(contrast, rows, metric)
        yield Comparison(
            "main effect", metric, contrast, estimate, settings=(setting,), baseline_level=level
        )
    for settings, contrast in build_interactions(row_levels, baseline).items():
        estimate = _estimate_contrast(contrast, rows, metric)
        yield Comparison("interaction", metric, contrast, estimate, settings=settings)


def _estimate_contrast(contrast: Contrast, rows: dict[str, RowResults], metric: MetricKey) -> float:
    return sum(weight * rows[name].scores[metric].mean for name, weight in contrast.items())


def _build_runs(
    row: RowResults, metric: MetricKey, read_resamples: ResampleReader, offset: int
) -> tuple[list[Run], int] | None:
    """Return the run of each seed and the group count, or None if a run cannot be resampled.

    All test sets use the same bootstrap weights, so each is rotated by `offset` to be independent.
    """
    runs, group_count, score = [], 0, row.scores[metric]
    for seed_runs in score.runs_by_seed:
        folds, group_count = [], 0
        for run in seed_runs:
            resampled = read_resamples(run, row.ref.data.protocol, metric.name)
            if resampled is None or np.isfinite(resampled.values).sum() < 2:
                return None
            folds.append(Run(run.id, score.values[run], np.roll(resampled.values, offset)))
            group_count += resampled.groups
        runs.append(Run.from_folds(folds, _make_sample_name(metric.name, row.context)))
    return runs, group_count
