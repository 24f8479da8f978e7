"""The current seed count of each row, in a study that adds seeds until its tests are conclusive."""

from orchestrator.analysis.comparisons import compare_rows
from orchestrator.analysis.metric_selection import list_compared_metrics, list_metrics
from orchestrator.results.row_loader import load_rows, make_resample_reader
from orchestrator.statistics.seed_allocation import select_rows_to_extend
from orchestrator.store import Store
from orchestrator.store.manifest import Manifest


def compute_seed_counts(manifest: Manifest, store: Store) -> tuple[dict[str, int], bool]:
    """Return each extendable row's seed count, and whether the counts are final.

    `manifest` has every run that may be needed. All rounds are replayed from the first, each on its
    own seeds only, so the counts do not depend on run order, interruptions or extra stored seeds.
    """
    rule = manifest.seed_rule
    assert rule
    all_rows, read_resamples = (
        load_rows(store, manifest, with_speed=False),
        make_resample_reader(store),
    )
    counts = {row.name: rule.first for row in manifest.rows if not manifest.has_fixed_seeds(row)}
    while True:
        rows = [
            row.limit_seeds(counts[row.name]) if row.name in counts else row for row in all_rows
        ]
        if any(row.unfinished_counts.keys() & {"pending", "running", "pruned"} for row in rows):
            return counts, False
        compared = list_compared_metrics(manifest, rows, list_metrics(manifest, rows))
        failed = {row.name for row in rows if "failed" in row.unfinished_counts}
        tested_contrasts = [
            (item.contrast, item.test_result)
            for item in compare_rows(manifest, rows, compared, read_resamples)
            if item.kind == "difference" and item.test_result and failed.isdisjoint(item.contrast)
        ]
        if not (rows_to_extend := select_rows_to_extend(tested_contrasts, counts, rule.most)):
            return counts, not failed
        counts |= {name: counts[name] + 1 for name in rows_to_extend}
