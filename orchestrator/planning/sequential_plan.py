"""The plan of a design whose seeds are added until its comparisons are conclusive."""

from dataclasses import dataclass
from math import inf

from orchestrator.planning.plan import Plan
from orchestrator.results.seed_rounds import compute_seed_counts
from orchestrator.store import Store
from orchestrator.store.manifest import Manifest


@dataclass(frozen=True)
class SequentialPlan(Plan):
    """A plan with a seed rule. `rows` has every possible run, and stored results select some."""

    def get_current_plan(self, store: Store) -> tuple[Plan, bool]:
        """Return the plan up to the current round, and whether no further round can follow."""
        seed_counts, has_ended = compute_seed_counts(self.manifest, store)
        rows = [
            [r for r in runs if r.seed < seed_counts.get(r.row.name, inf)] for runs in self.rows
        ]
        return Plan(self.resolver, rows), has_ended

    def load_manifest(self, store: Store) -> Manifest:
        """Return the manifest of the runs up to the current round."""
        return self.get_current_plan(store)[0].manifest
