"""Rows that have the same weights and the same scoring, so that comparing them tests nothing."""

from collections import defaultdict
from collections.abc import Sequence

from orchestrator.analysis.scores import RowResults
from orchestrator.statistics.contrasts import Contrast


def find_identical_rows(rows: Sequence[RowResults]) -> dict[str, str]:
    """Map each row to the first earlier row whose runs are the same in every common seed."""
    candidates: dict[tuple, list[RowResults]] = defaultdict(list)
    originals = {}
    for row in (row for row in rows if row.weights_ids):
        run, weights_id = next(iter(row.weights_ids.items()))
        earlier_rows = candidates[row.context, run.evaluation, weights_id]
        if original := next((other for other in earlier_rows if _has_same_runs(row, other)), None):
            originals[row.name] = original.name
        else:
            earlier_rows.append(row)
    return originals


def is_vacuous(contrast: Contrast, originals: dict[str, str]) -> bool:
    """Return whether `contrast` only compares identical rows, so that its weights cancel out.

    `originals` is the result of `find_identical_rows`.
    """
    weights: dict[str, float] = defaultdict(float)
    for name, weight in contrast.items():
        weights[originals.get(name, name)] += weight
    return all(abs(weight) < 1e-9 for weight in weights.values())


def _has_same_runs(row: RowResults, other: RowResults) -> bool:
    other_weights_ids = {
        (run.seed, run.fold): weights_id for run, weights_id in other.weights_ids.items()
    }
    return all(
        other_weights_ids.get((run.seed, run.fold), weights_id) == weights_id
        for run, weights_id in row.weights_ids.items()
    )
