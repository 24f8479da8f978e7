"""The reasons why runs from a study's last version are not reused."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from detectors.base.files import compute_json_digest
from detectors.config.components import find_plugin_root
from detectors.config.model import ModelConfig
from detectors.config.run import RunConfig
from detectors.config.train import TrainConfig
from detectors.engine.run_ids import UNHASHED_TRAIN_KEYS
from detectors.plugins import format_key
from orchestrator.planning.plan import Plan
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.store import Store
from orchestrator.store.migration.plugin_aliases import list_rejection_reasons
from orchestrator.store.plugin_inputs import describe_changed_inputs, find_versions_of_runs
from orchestrator.store.settings import format_setting_value, list_weights_digests
from orchestrator.study.settings import PATH_KEYS

_UNHASHED_KEY_PREFIXES = ("data.", "eval.", *(f"train.{key}" for key in UNHASHED_TRAIN_KEYS))
_USER_NAMED_MAPPINGS = ("model.neck", "train.lr_scale")
_STORED_ONLY_IF_SET = {
    name
    for section in (RunConfig, ModelConfig, TrainConfig)
    for name, field in section.model_fields.items()
    if field.exclude_if
}
_MAX_LISTED_ROWS = 3


def find_changes_since_last_run(plan: Plan, store: Store) -> dict[str, list[str]]:
    """Return, by row name, what differs from the row's run in the study's last stored version."""
    manifests = store.list_manifests(plan.study.spec.name)
    versions = list(manifests.values())
    if not versions or plan.lacks_data:
        return {}
    started_ids = set(store.runs.list_names())
    changes = {
        run.row.name: describe_run_differences(run, stored_run.id, store)
        for run, stored_run in plan.pair_with_stored_runs(versions[-1])
        if run.id not in started_ids and stored_run.id in started_ids
    }
    stored_ids = {(row.name, run.seed): run.id for row in versions[-1].rows for run in row.runs}
    for spec, *_ in plan.rows:
        stored_id = stored_ids.get((spec.row.name, spec.seed))
        is_replaced = stored_id in started_ids and spec.id not in started_ids
        if is_replaced and (reasons := spec.describe_changes(str(stored_id), store)):
            changes[spec.row.name] = reasons
    # Any trial may have read an edited file, and not only the one that is compared above.
    for search in versions[-1].searches if plan.key not in manifests else ():
        samples = [
            run for run in plan.sample_runs if run.row.name == search.row and run.setup.inputs
        ]
        seeds = {run.id: run.seed for trial in search.trials for run in trial.runs}
        if samples and (reasons := _describe_input_changes(samples[0], seeds, store)):
            changes[search.row] = list(dict.fromkeys(changes.get(search.row, []) + reasons))
    return changes


def _describe_input_changes(run: TrainingSpec, seeds: dict[str, int], store: Store) -> list[str]:
    """Name the changed inputs of the stored runs in `seeds`, which maps run ids to seeds."""
    directory = find_plugin_root(run.config)[0]
    versions = dict.fromkeys(find_versions_of_runs(store, seeds).values())
    names = (n for version in versions for n in describe_changed_inputs(store, version, directory))
    return [f"{name} differs" for name in dict.fromkeys(names)]


def format_changes(changes: dict[str, list[str]]) -> Iterator[str]:
    """Yield a line for each distinct change in `changes`, with the rows that it affects."""
    rows = defaultdict(list)
    for row, row_changes in changes.items():
        for difference in row_changes:
            rows[difference].append(f"'{row}'")
    for difference, names in rows.items():
        omitted_count = len(names) - _MAX_LISTED_ROWS
        joined_names = ", ".join(names[:_MAX_LISTED_ROWS]) + (
            f" and {omitted_count:,} more" if omitted_count > 0 else ""
        )
        yield f"Not reused from the last run: {difference} ({joined_names})"


def describe_run_differences(run: TrainingSpec, stored_id: str, store: Store) -> list[str]:
    """Return the reasons why `run` cannot reuse the stored run `stored_id`."""
    run_directory = store.get_run_directory(stored_id)
    provenance, config = run_directory.provenance.read(), run_directory.config.read_json()
    if not (provenance and config):
        return []
    planned = run.config.model_dump(mode="json")
    reasons = list(_describe_key_changes(config, planned, ""))
    if run.config.train.keep_best and config["eval"] != planned["eval"]:
        reasons.append("the `eval` settings, by which the best weights are chosen, differ")
    if provenance.data_digest != run.training_data.digest:
        reasons.append("the training images or labels differ")
    stored_setup, planned_setup = provenance.setup, run.setup.content
    if stored_setup:
        files = provenance.files
        reasons += [
            f"{n} differs"
            for n, planned_value in run.setup.files.items()
            if files.get(n, planned_value) != planned_value
        ]
        stored_value, planned_value = (
            list_weights_digests(stored_setup, config),
            list_weights_digests(planned_setup, planned),
        )
        if len(stored_value) == len(planned_value) and stored_value != planned_value:
            is_init = stored_setup["model"].get("init") != planned_setup["model"].get("init")
            reasons.append(f"the {'weights of init' if is_init else 'pretrained weights'} differ")
    if run.setup.inputs and run.id != stored_id:
        reasons += _describe_input_changes(run, {stored_id: config["seed"]}, store)
    is_revised = stored_setup and stored_setup.get("revisions") != planned_setup.get("revisions")
    if provenance.training_version != planned_setup["version"] or is_revised:
        reasons.append("this version of detsweep has a different training procedure")
    if reasons or run.id == stored_id:
        return reasons
    if not planned_setup["plugins"]:
        return ["the pretrained weights, or those of init, differ"]
    version = run.setup.inputs
    if version and provenance.trunk == compute_json_digest([version.base_name, config["seed"]]):
        names = [format_key(key, None) for key in version.planned.digests][:1]
        return [f"the stored run has no checksum of {names[0] if names else 'a plugin input'}"]
    code_change = f"the code of {' or '.join(planned_setup['plugins'])} differs"
    return [", or ".join([code_change, *list_rejection_reasons(provenance)])]


def _describe_key_changes(stored: Any, planned: Any, key: str) -> Iterator[str]:
    if key.startswith(_UNHASHED_KEY_PREFIXES) or stored == planned:
        return
    if (
        isinstance(stored, dict)
        and isinstance(planned, dict)
        and stored.get("type") == planned.get("type")
    ):
        # Any other key that is in only one config comes from another detsweep version.
        names = {*stored} & {*planned} | _STORED_ONLY_IF_SET
        for name in (n for n in stored | planned if n in names or key in _USER_NAMED_MAPPINGS):
            yield from _describe_key_changes(
                stored.get(name), planned.get(name), f"{key}.{name}".lstrip(".")
            )
    elif not (key in PATH_KEYS and stored and planned):  # a run id does not depend on paths
        yield f"{key} was {format_setting_value(stored)}, and is {format_setting_value(planned)}"
