"""The job source of a seed rule: rounds of runs, each followed by an interim analysis."""

from orchestrator.planning.preflight import Preflight
from orchestrator.planning.sequential_plan import SequentialPlan
from orchestrator.scheduling.designs import DesignJobSource
from orchestrator.scheduling.jobs import JobSource
from orchestrator.store import Store
from orchestrator.store.manifest import RunRef


class SeedRoundJobSource(DesignJobSource):
    """One round. `attempted_runs` are those of this command's earlier rounds, even failed ones."""

    def __init__(
        self,
        plan: SequentialPlan,
        preflight: Preflight,
        store: Store,
        attempted_runs: frozenset[RunRef],
    ) -> None:
        self._plan, self._round_plan = plan, plan.get_current_plan(store)[0]
        runs = [run for run in self._round_plan.runs if run.ref not in attempted_runs]
        self._is_last_round, self._attempted_runs = (
            not runs,
            attempted_runs.union(run.ref for run in runs),
        )
        super().__init__(runs, plan.sample_runs, preflight, store)

    def create_next_source(self) -> JobSource:
        """Return the source of the next round, or of latency jobs if this round was empty."""
        if self._is_last_round:
            return super().create_next_source()
        source = SeedRoundJobSource(self._plan, self._preflight, self._store, self._attempted_runs)
        self._store.write_manifest(source._round_plan.manifest, self._plan.key)
        return source
