"""Selection of each row's reference: by default, the baseline under the same conditions."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from orchestrator.analysis.keys import Levels
from orchestrator.analysis.scores import RowResults
from orchestrator.store.manifest import Manifest, RowRef

MATCHED_REFERENCE = "auto"  # the only value of `table.reference` that never names a row


class LevelPartition(NamedTuple):
    """A row's levels, partitioned into the method under test and the conditions of the test."""

    method: Levels
    conditions: Levels


def partition_levels(manifest: Manifest, row: RowRef) -> LevelPartition:
    """Partition the levels of `row`. With several searches, being tuned is also a condition."""
    condition_factors = manifest.outline.conditions if manifest.outline else ()
    levels = [(factor, level) for factor, level in row.levels.items() if factor in manifest.factors]
    conditions = [pair for pair in levels if pair[0] in condition_factors]
    method = tuple(pair for pair in levels if pair not in conditions)
    if len(manifest.searches) > 1:
        is_untuned = any(row.name == search.row for search in manifest.searches)
        conditions.append(("settings", "as given" if is_untuned else "tuned"))
    return LevelPartition(method, tuple(conditions))


def get_reference_rule(manifest: Manifest) -> str:
    """Return `first`, `previous`, `MATCHED_REFERENCE` or the name of a row."""
    configured = manifest.table.reference
    if isinstance(configured, str) and configured != "auto":
        return configured
    if manifest.design == "cumulative":
        return "previous"
    conditions = {partition_levels(manifest, row).conditions for row in manifest.rows}
    return MATCHED_REFERENCE if len(conditions) > 1 else "first"


def get_named_reference(manifest: Manifest) -> str | None:
    """Return the row that `table.reference` names. It may be called `first` or `previous`."""
    reference = manifest.table.reference
    if isinstance(reference, dict) or reference == MATCHED_REFERENCE:
        return None
    return reference if any(row.method == reference for row in manifest.rows) else None


def select_references(manifest: Manifest, rows: Sequence[RowResults]) -> dict[str, str]:
    """Map each row name to its reference, which always has the same test set and protocol."""
    by_context: dict[str, list[RowRef]] = defaultdict(list)
    for row in rows:
        by_context[row.context].append(row.ref)
    rule, configured = get_reference_rule(manifest), manifest.table.reference
    is_named = get_named_reference(manifest) is not None
    references: dict[str, str] = {}
    for context_rows in by_context.values():
        names = {row.method: row.name for row in context_rows}
        if is_named or rule == "first":
            selected = dict.fromkeys(names, rule if is_named else context_rows[0].method)
        elif rule == "previous":
            selected = {row.method: previous.method for previous, row in pairwise(context_rows)}
        else:
            selected = _match_references(manifest, context_rows)
        selected |= configured if isinstance(configured, dict) else {}
        references |= {
            names[method]: names[reference_method]
            for method, reference_method in selected.items()
            if {method, reference_method} <= names.keys()
        }
    return {row: reference for row, reference in references.items() if row != reference}


def _match_references(manifest: Manifest, rows: list[RowRef]) -> dict[str, str]:
    """Map each method to the baseline under the same conditions.

    The baseline rows themselves, and rows without such a match, map to the first row.
    """
    partitions = {row.method: partition_levels(manifest, row) for row in rows}
    first_method, baseline = rows[0].method, partitions[rows[0].method].method
    baseline_by_conditions = {
        partition.conditions: name
        for name, partition in reversed(partitions.items())
        if partition.method == baseline
    }
    return {
        name: first_method
        if partition.method == baseline
        else baseline_by_conditions.get(partition.conditions, first_method)
        for name, partition in partitions.items()
    }
