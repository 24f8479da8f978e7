"""Collects the caveats that apply to a study's results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from orchestrator.analysis.identical_rows import find_identical_rows
from orchestrator.analysis.scores import RowResults
from orchestrator.results.detection_limits import find_limit_caveats
from orchestrator.results.published import PublishedTable
from orchestrator.store.caveats import Caveat, abbreviate_list
from orchestrator.store.manifest import Manifest, RemovedSeed


def collect_caveats(
    manifest: Manifest, rows: Sequence[RowResults], published_table: PublishedTable | None
) -> tuple[Caveat, ...]:
    """Return the caveats from planning, and those found in `rows` and `published_table`."""
    caveats = []
    if reductions := " and ".join(manifest.reductions):
        message = f"This is a rehearsal, {reductions}: not a result."
        caveats.append(Caveat(kind="rehearsal", message=message))
    caveats += [*manifest.caveats, *_find_row_caveats(manifest, rows)]
    if published_table and published_table.caveat:
        caveats.append(Caveat(kind="not_as_published", message=published_table.caveat))
    return (*caveats, *find_limit_caveats(rows))


def _find_row_caveats(manifest: Manifest, rows: Sequence[RowResults]) -> Iterator[Caveat]:
    """Yield a caveat for each group of identical rows, and for each row with removed seeds."""
    duplicates = defaultdict(list)
    for name, original in find_identical_rows(rows).items():
        duplicates[original].append(name)
    for original, names in duplicates.items():
        message = (
            "These rows have the same weights, so the settings in which they differ had no effect"
            " on training, and their difference has no verdict."
        )
        yield Caveat(kind="identical_rows", message=message, rows=(original, *names))
    for row in (row for row in rows if row.removed_seeds):
        seeds = abbreviate_list(
            [_describe_seed(seed, manifest.table.decimals) for seed in row.removed_seeds]
        )
        message = f"Seeds that have a result in another run of this study are left out: {seeds}."
        yield Caveat(kind="removed_seeds", message=message, rows=(row.name,))


def _describe_seed(seed: RemovedSeed, decimals: int) -> str:
    outcome = "diverged" if seed.score is None else f"{100 * seed.score:.{decimals}f}"
    is_former = seed.score is not None and seed.former_scores
    return f"{seed.label} ({outcome}{', as it was scored then' if is_former else ''})"
