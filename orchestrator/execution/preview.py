"""The manifest that a read command shows: a stored version, or else a planned preview."""

from detectors.base.errors import InputError
from orchestrator.planning.study_summary import summarize_study
from orchestrator.results.manifest_lookup import (
    apply_table_options,
    mark_outdated,
    select_manifest,
)
from orchestrator.store import Store
from orchestrator.store.manifest import Manifest
from orchestrator.study.loader import (
    Study,
    check_run_count,
    is_run_defining_key,
    make_missing_dataset_error,
)


def select_or_preview_manifest(study: Study, store: Store) -> Manifest:
    """Return the stored version that was run with the command line of `study`, or else plan one."""
    manifest = select_manifest(study, store) or _preview_study(study, store)
    if not manifest.outline and manifest.factors.keys() <= study.levels.keys():
        return manifest.model_copy(update={"outline": summarize_study(study)})
    return manifest


def _preview_study(study: Study, store: Store) -> Manifest:
    check_run_count(study)
    versions = list(store.list_manifests(study.spec.name).values())
    # Without `origin`, a manifest records the keys of `--set` but not their values.
    candidates = [m for m in versions if not m.origin and _has_same_keys(study, m)]
    try:
        planned, reasons = _plan_manifest(study, store)
    except InputError as error:
        # Otherwise the error may be in the command line, such as a misspelt key.
        if not (
            candidates or (versions and error.message == make_missing_dataset_error(study).message)
        ):
            error.message += _describe_stored_options(store, versions)
            raise
        warning = f"it cannot be planned here ({error})"
        return apply_table_options(study, (candidates or versions)[-1], warning)
    if not candidates or candidates[-1].runs == planned.runs:
        return planned
    states = {status.state for status in store.get_statuses(planned.runs).values()}
    is_requested = any(
        text.startswith(f"{key} ") for key in study.overridden_keys for text in reasons
    )
    if is_requested or (states and states <= {"done", "diverged", "pruned"}):
        return planned
    return mark_outdated(study, candidates[-1], "; ".join(reasons) or "its file changed since")


def _has_same_keys(study: Study, manifest: Manifest) -> bool:
    actual, expected = (
        {*filter(is_run_defining_key, keys)}
        for keys in (study.overridden_keys, manifest.overridden)
    )
    return (actual, study.scale) == (expected, manifest.scale)


def _plan_manifest(study: Study, store: Store) -> tuple[Manifest, list[str]]:
    """Return the planned manifest, and its differences from the last version that was run."""
    # These import torch.
    from orchestrator.planning.config_diff import find_changes_since_last_run
    from orchestrator.planning.planner import plan_with_stored_precision

    plan = plan_with_stored_precision(study, store)
    if plan.lacks_data:
        raise make_missing_dataset_error(study)
    changes = find_changes_since_last_run(plan, store).values()
    return plan.load_manifest(store), list(dict.fromkeys(text for row in changes for text in row))


def _describe_stored_options(store: Store, versions: list[Manifest]) -> str:
    """Return a hint to append to the error of a command line that was never run."""
    if not versions:
        return "" if store.exists() else f". There is no store at {store.root}"
    last = versions[-1]
    options = [f"--set {key}=..." for key in last.overridden if is_run_defining_key(key)]
    options += [f"--scale {last.scale:g}"] if last.scale != 1 else []
    text = " ".join(options) or "no --set or --scale"
    return f". To read this study from the store, give what its last run had: {text}"
