"""Migrating a store of format 1 before a study is run in it."""

from detectors.models.mac_count import MACS_VERSION
from orchestrator.planning.plan import Plan
from orchestrator.planning.preflight import Preflight
from orchestrator.planning.search_plan import SearchPlan
from orchestrator.store import Store
from orchestrator.store.migration import upgrade
from orchestrator.store.migration.index import read_index, read_original_format
from orchestrator.store.migration.plugin_aliases import write_aliases


def migrate_store(plan: Plan, store: Store, preflight: Preflight) -> bool:
    """Convert `store`, and the records in it that need `plan`.

    Returns whether a search's trials changed, which makes an existing `Scheduler` stale.
    """
    if read_original_format(store) > 1:
        return False
    with upgrade.lock_store(store) as locked_store:
        upgrade.upgrade_store(locked_store)
        store.format = locked_store.format
        write_aliases(locked_store, plan.plugin_snapshots)
        run_ids = set(read_index(locked_store).run_ids)
        for run in plan.training_runs:
            if run.id in run_ids:
                upgrade.upgrade_result(
                    locked_store, run.ref, preflight.check_run(run).macs, MACS_VERSION
                )
        searches = plan.row_plans if isinstance(plan, SearchPlan) else []
        changes = [upgrade.upgrade_search(locked_store, row.id, row.objectives) for row in searches]
    return any(changes)
