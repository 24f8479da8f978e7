"""Tests each of a paper's claims on the rows of a study that reproduces it."""

from functools import cache

from detectors.evaluation.protocols import RESAMPLED_METRICS
from orchestrator.analysis.comparisons import Comparison, compare_rows
from orchestrator.analysis.keys import MetricKey
from orchestrator.results.model import ClaimTest, StudyResults
from orchestrator.results.row_loader import make_resample_reader
from orchestrator.store import Store
from orchestrator.study.published_claims import load_claims


def load_claim_tests(store: Store, results: StudyResults) -> tuple[ClaimTest, ...]:
    """Test the claims that match `table.published`, so a copy of a paper's study has them too."""
    manifest, rows = results.manifest, {row.name: row for row in results.rows}
    if not (published := manifest.table.published):
        return ()
    read_resamples = make_resample_reader(store)

    @cache
    def compare_against(reference: str, metric_name: str) -> dict[str, Comparison]:
        options = {"reference": reference, "differences": True, "effects": False}
        modified = manifest.model_copy(update={"table": manifest.table.model_copy(update=options)})
        can_resample = any(metric_name in names for names in RESAMPLED_METRICS.values())
        metrics = [MetricKey.from_name(metric_name, rows[reference].context)]
        reader = read_resamples if can_resample else lambda *_: None
        return {item.name: item for item in compare_rows(modified, results.rows, metrics, reader)}

    return tuple(
        ClaimTest(
            claim=claim,
            row=row,
            reference=reference,
            is_matched_pair=index > 0,
            comparison=compare_against(reference, claim.metric).get(row)
            if isinstance(reference, str)
            else None,
        )
        for claim in load_claims()
        if claim.published_file == published.file and claim.row_names <= rows.keys()
        for index, (row, reference) in enumerate(filter(None, (claim.pair, claim.like_for_like)))
    )
