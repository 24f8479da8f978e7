"""Score records, and a row's results over its seeds."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from types import MappingProxyType
from typing import Self

from detectors.evaluation.protocols import METRICS
from orchestrator.analysis.keys import MetricKey, RowKey
from orchestrator.store.manifest import DetectionLimits, ImportedRow, RemovedSeed, RowRef, RunRef
from orchestrator.store.records import Result, State

_COLLAPSE_MIN_SEEDS, _COLLAPSE_MAX_RATIO, _COLLAPSE_MIN_DROP = 3, 0.5, 0.1


@dataclass(frozen=True)
class Score:
    """One row's values of one metric. Accuracies are fractions."""

    row: RowKey
    metric: MetricKey
    values: Mapping[RunRef, float]
    percentile_range: tuple[float, float] | None = None  # p10 and p90 of a speed, over single calls
    is_user_supplied: bool = False  # a size or speed from the study file

    @cached_property
    def runs_by_seed(self) -> list[list[RunRef]]:
        """The runs of each seed, one for each fold."""
        return [list(runs) for _, runs in groupby(self.values, lambda run: run.seed)]

    @cached_property
    def by_seed(self) -> list[float]:
        """The value of each seed, averaged over its folds."""
        return [
            statistics.fmean(self.values[run] for run in seed_runs)
            for seed_runs in self.runs_by_seed
        ]

    @property
    def n(self) -> int:
        """The number of seeds that have a value."""
        return len(self.by_seed)

    @property
    def mean(self) -> float:
        """The mean over seeds."""
        return statistics.fmean(self.by_seed)

    @property
    def std(self) -> float | None:
        """The sample standard deviation over seeds, or None for one seed."""
        return statistics.stdev(self.by_seed) if self.n > 1 else None


@dataclass(frozen=True)
class RunOutcome:
    """The state and the result of one run of a row."""

    state: State
    result: Result | None
    label: str  # its seed and fold, or its result file
    weights_id: str | None = None  # the first finished run of the table with the same weights
    submission_path: str | None = None


@dataclass(frozen=True, eq=False)
class RowResults:
    """The outcomes of one row's runs, and its scores over seeds."""

    ref: RowRef
    context: str  # the test set and protocol
    outcomes: Mapping[RunRef, RunOutcome]
    scores: Mapping[MetricKey, Score]
    context_suffix: str = ""  # the end of `context`, if another test set has the same name
    imported: ImportedRow | None = None  # only for labels
    user_device: str | None = None  # the context of its speeds, if the user supplies its costs
    observed_limits: tuple[
        DetectionLimits, ...
    ] = ()  # by seed, where they were inferred from detections
    missed_image_counts: tuple[int, ...] = ()  # by seed: images with objects and no detection
    removed_seeds: tuple[RemovedSeed, ...] = ()

    @property
    def key(self) -> RowKey:
        """The row's method and dataset."""
        return RowKey(self.ref.method, self.ref.dataset)

    @property
    def name(self) -> str:
        """The row's name in the manifest."""
        return self.ref.name

    def limit_seeds(self, seed_count: int) -> Self:
        """Return a copy that has only the runs whose seed is below `seed_count`."""

        def select_runs[Value](by_run: Mapping[RunRef, Value]) -> Mapping[RunRef, Value]:
            return MappingProxyType(
                {run: value for run, value in by_run.items() if run.seed < seed_count}
            )

        scores = {
            metric: replace(score, values=values)
            for metric, score in self.scores.items()
            if (values := select_runs(score.values))
        }
        outcomes = select_runs(self.outcomes)
        ref = self.ref.model_copy(update={"runs": tuple(outcomes)})
        return replace(self, ref=ref, outcomes=outcomes, scores=MappingProxyType(scores))

    @cached_property
    def unstable_seed_count(self) -> int:
        """The number of seeds that diverged or collapsed, including removed ones.

        A collapsed seed scores far below the median. Any such seed makes the row unstable.
        """
        diverged = {run.seed for run, item in self.outcomes.items() if item.state == "diverged"}
        count, removed_scores = len(diverged), []
        for seed in self.removed_seeds:
            if seed.score is None:
                count += 1
            elif seed.former_scores:
                count += seed.score < _compute_collapse_threshold(seed.former_scores)
            else:
                removed_scores.append(seed.score)
        primary_score = self.scores.get(
            MetricKey.from_name(METRICS[self.ref.data.protocol][0], self.context)
        )
        scores = [*primary_score.by_seed, *removed_scores] if primary_score else []
        threshold = _compute_collapse_threshold(scores)
        return count + sum(score < threshold for score in scores)

    @property
    def finished_results(self) -> dict[RunRef, Result]:
        """The result of each run that has one."""
        return {run: item.result for run, item in self.outcomes.items() if item.result}

    @property
    def unfinished_counts(self) -> Counter[str]:
        """The number of runs in each state other than `done`."""
        return Counter(item.state for item in self.outcomes.values() if item.state != "done")

    @property
    def weights_ids(self) -> dict[RunRef, str]:
        """The id of the first run with the same weights, for each finished run."""
        return {run: item.weights_id for run, item in self.outcomes.items() if item.weights_id}

    @property
    def has_manual_scores(self) -> bool:
        """Whether its accuracies are from an evaluation server, recorded by the user."""
        return not self.ref.data.labelled and any(metric.is_accuracy for metric in self.scores)

    @property
    def has_measurable_cost(self) -> bool:
        """Whether its size and speed are measured here, or may be once a run finishes."""
        counts = [result.parameters for result in self.finished_results.values()]
        return self.user_device is None and (not counts or counts[0] is not None)


def _compute_collapse_threshold(scores: Sequence[float]) -> float:
    """Return the score below which a seed among `scores` counts as collapsed."""
    if len(scores) < _COLLAPSE_MIN_SEEDS:
        return -math.inf
    median = statistics.median(scores)
    return min(median * _COLLAPSE_MAX_RATIO, median - _COLLAPSE_MIN_DROP)
