"""Planning of a study as a design or a search, and selection of its precision."""

from detectors.base.errors import InputError
from detectors.config.train import Precision
from orchestrator.planning.dry_runs import share_dry_run_process
from orchestrator.planning.external_rows import plan_external_rows
from orchestrator.planning.plan import Plan
from orchestrator.planning.resolver import Resolver
from orchestrator.planning.search_plan import make_search_plan
from orchestrator.planning.sequential_plan import SequentialPlan
from orchestrator.store import Store
from orchestrator.store.weights import resolve_init_weights
from orchestrator.study.designs import build_rows
from orchestrator.study.factors import RUNNER_KEYS
from orchestrator.study.loader import Study, disable_garbage_collection
from orchestrator.study.resources import Hardware, ResourceRequest
from orchestrator.study.settings import annotate_error_source


@disable_garbage_collection()
@share_dry_run_process()
def make_plan(study: Study, precision: Precision, store: Store | None = None) -> Plan:
    """Resolve `study` into runs, with `precision` as the value of `train.precision: auto`.

    `store` supplies the stored versions of plugins and the history of initial weights.
    """
    if study.spec.search:
        level_settings = (
            s for levels in study.levels.values() for settings in levels.values() for s in settings
        )
        for setting in (*study.common_settings, *level_settings):
            if (key := setting.key.partition(".")[0]) in RUNNER_KEYS:
                raise InputError("cannot be a row of a search", key, setting.source)
        search_plan = make_search_plan(study, study.spec.search, precision, store)
        search_plan.check_overlap()
        return search_plan
    with annotate_error_source([], study.source):
        rows = build_rows(study.spec)
        study.spec.table.check_references([row.method for row in rows])
    resolver = Resolver(study, precision, store)
    external = plan_external_rows(resolver, rows)
    runs = [
        external.get(row.name) or resolver.resolve_runs(row, study.spec.all_seeds) for row in rows
    ]
    plan = (SequentialPlan if study.spec.seed_rule else Plan)(resolver, runs)
    plan.check_overlap()
    if study.spec.table.names and not plan.lacks_data:
        valid_names = [
            n for row in plan.manifest.rows for n in (row.method, row.dataset or row.data.name)
        ]
        with annotate_error_source(study.study_overrides, study.source):
            study.spec.table.check_names(valid_names, study.spec.factors)
    return plan


def plan_for_local_hardware(study: Study, store: Store) -> Plan:
    """Plan `study` as `run` would here. If it needs a cluster, use its last stored precision."""
    hardware = Hardware.detect_local()
    precision = hardware.resolve_precision(study.resources)
    try:
        ResourceRequest.from_resources(study.resources, hardware)
    except InputError:
        for manifest in store.list_manifests(study.spec.name).values():
            precision = manifest.precision
    return make_plan(resolve_init_weights(study, store), precision, store)


def plan_with_stored_precision(study: Study, store: Store) -> Plan:
    """Plan `study` with the precision of its matching stored version, or else of its latest."""
    manifests, resolved_study = (
        store.list_manifests(study.spec.name),
        resolve_init_weights(study, store),
    )
    precisions = dict.fromkeys(manifest.precision for manifest in reversed(manifests.values()))
    candidates = precisions or [Hardware.detect_local().resolve_precision(study.resources)]
    latest, *other_plans = (make_plan(resolved_study, precision, store) for precision in candidates)
    if not other_plans:
        return latest  # computing the key of a large plan is slow
    return next((plan for plan in (latest, *other_plans) if plan.key in manifests), latest)
