"""`StudyResults`: everything that any output states about a study."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

from orchestrator.analysis.comparisons import Comparison
from orchestrator.analysis.keys import MetricKey, RowKey
from orchestrator.analysis.scores import RowResults, RunOutcome, Score
from orchestrator.results.published import PublishedTable
from orchestrator.store.caveats import Caveat
from orchestrator.store.manifest import Manifest, RunRef
from orchestrator.store.records import Attempt
from orchestrator.study.published_claims import Claim


@dataclass(frozen=True)
class RunSummary:
    """How the finished runs were trained. Runs that record no config are left out."""

    train_configs: tuple[Mapping[str, Any], ...]  # the `train` section, once for each row
    attempts: tuple[Attempt, ...]
    runner_types: Mapping[str, str]  # by the name of each row that has a user's runner


@dataclass(frozen=True)
class ClaimTest:
    """A published claim on one pair of rows. It is outside the table's family of comparisons."""

    claim: Claim
    row: str
    reference: str | dict[str, str]  # a row name, or the labels of a published row
    is_matched_pair: bool
    comparison: Comparison | None


@dataclass(frozen=True, eq=False)
class StudyResults:
    """The loaded results of a study.

    An option of `load_results` sets the field that it omits to None.
    """

    manifest: Manifest
    rows: tuple[RowResults, ...]
    metrics: tuple[MetricKey, ...]  # the table's columns
    compared_metrics: tuple[MetricKey, ...]
    references: Mapping[str, str]  # by row name
    comparisons: tuple[Comparison, ...] | None  # one family
    caveats: tuple[Caveat, ...]
    published_table: PublishedTable | None
    run_summary: RunSummary | None
    trial_outcomes: Mapping[RunRef, RunOutcome] | None

    @cached_property
    def scores(self) -> Mapping[tuple[RowKey, MetricKey], Score]:
        """Every score record, including those of metrics that the table does not show."""
        records = (score for row in self.rows for score in row.scores.values())
        return MappingProxyType({(score.row, score.metric): score for score in records})

    @cached_property
    def differences(self) -> Mapping[tuple[RowKey, MetricKey], Comparison]:
        """The comparisons between two rows. An overall one has no dataset and no context."""
        items = self.comparisons or ()
        return MappingProxyType({(item.row, item.metric): item for item in items if item.row})
