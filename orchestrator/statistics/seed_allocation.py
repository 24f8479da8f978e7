"""Selection of the rows that get another seed, in a study with sequential testing."""

from collections.abc import Iterable, Mapping

from orchestrator.statistics.contrasts import Contrast
from orchestrator.statistics.inference import ContrastResult


def select_rows_to_extend(
    tested_contrasts: Iterable[tuple[Contrast, ContrastResult]],
    seed_counts: Mapping[str, int],
    max_seeds: int,
) -> set[str]:
    """Return the rows with the fewest seeds in each contrast that more seeds may make conclusive.

    `seed_counts` has only the rows that can be extended. Rows at `max_seeds` are excluded.
    """
    selected_rows: set[str] = set()
    for contrast, test_result in tested_contrasts:
        if test_result.verdict in ("more_seeds", "too_many_seeds"):
            counts = {
                row: seed_counts[row]
                for row in contrast
                if seed_counts.get(row, max_seeds) < max_seeds
            }
            selected_rows |= {row for row, count in counts.items() if count == min(counts.values())}
    return selected_rows
