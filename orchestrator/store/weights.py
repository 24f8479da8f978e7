"""Finding a finished run's weights, to use them or to start another run from them."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detectors.base.errors import InputError, format_suggestion
from detectors.base.storage import Location
from detectors.config.components import find_plugin_components, find_plugin_root
from detectors.config.evaluation import PostprocessConfig
from detectors.config.run import RunConfig
from orchestrator.store import Store
from orchestrator.store.integrity import RESTORE_HINT
from orchestrator.store.layout import RunDirectory
from orchestrator.store.manifest import EVALUATION_SEPARATOR
from orchestrator.store.migration.plugin_aliases import list_digest_aliases
from orchestrator.store.plugin_inputs import describe_changed_inputs, find_versions_of_runs
from orchestrator.study.loader import Study
from orchestrator.study.settings import Setting

if TYPE_CHECKING:
    import torch

    from detectors.engine.model_artifact import ModelArtifact

_POSTPROCESS_KEYS = PostprocessConfig.model_fields.keys()
_log = logging.getLogger(__name__)


def locate_weights(run: str, store: Store) -> str:
    """Return the path or URI of verified weights. `run` is a file, a run id or its prefix."""
    if not (run_id := _resolve_run_id(run, store)):
        file = Location.from_uri(run)
        # A file in any store's run directory has its checksum beside it.
        directory = RunDirectory(file.with_path(file.path.rpartition("/")[0]))
        is_stored = directory.weights.path == file.path and directory.provenance.exists()
        if is_stored and not directory.has_intact_weights():
            raise InputError(f"is damaged: its checksum is wrong; {RESTORE_HINT}", source=file)
        return file.path if file.is_local else run
    directory = store.get_run_directory(run_id)
    reject_imported_run(run_id, store, "has no weights here")
    if not directory.has_intact_weights():
        is_damaged = directory.weights.exists()
        if not is_damaged and (state := directory.read_state().state) != "done":
            raise InputError(f"run {run_id} has no weights: it is {state}")
        problem = "they are damaged (wrong checksum)" if is_damaged else "they are removed"
        hint = f"{RESTORE_HINT}, or use `detsweep redo {run_id}`"
        raise InputError(f"run {run_id} has no weights: {problem}; {hint}")
    return store.get_uri(directory.weights)


def reject_imported_run(run_id: str, store: Store, consequence: str) -> None:
    """Raise InputError with `consequence` if `run_id` is from a result file or a runner."""
    if record := store.get_run_directory(run_id).imported.read():
        origin = "comes from a runner" if record.runner else "was trained elsewhere"
        raise InputError(f"run {run_id} ({record.file}) {origin}, so {consequence}")


def _resolve_run_id(run: str, store: Store) -> str | None:
    """Return the run id that `run` refers to, or None if it is the path of a file."""
    file = Location.from_uri(run)
    if file.filesystem.get_file_info(file.path).is_file:
        return None
    if Path(run).suffix:
        raise InputError(f"weights file '{run}' does not exist")
    return store.find_run_id(run.partition(EVALUATION_SEPARATOR)[0])


def read_postprocess_settings(run: str, store: Store) -> dict[str, Any]:
    """Return the settings, such as NMS, that `run` was scored with. Empty for a weights file."""
    if not (run_id := _resolve_run_id(run, store)):
        return {}
    key_prefix, results = (
        run.partition(EVALUATION_SEPARATOR)[2],
        store.get_run_directory(run_id).read_results(),
    )
    settings_by_key = {
        key: {name: result.settings[name] for name in result.settings.keys() & _POSTPROCESS_KEYS}
        for key, result in results.items()
        if key.startswith(key_prefix)
    }
    if key_prefix and not settings_by_key:
        raise InputError(
            f"run {run_id} has no evaluation '{key_prefix}'; "
            f"{format_suggestion(key_prefix, results)}"
        )
    first: dict[str, Any] = next(iter(settings_by_key.values()), {})
    if differing := sorted(
        {
            n
            for settings in settings_by_key.values()
            for n in settings
            if settings[n] != first.get(n)
        }
    ):
        choices = [
            f"{run_id}{EVALUATION_SEPARATOR}{key[:8]} for "
            + ", ".join(f"{name} {settings.get(name)}" for name in differing)
            for key, settings in settings_by_key.items()
        ]
        hint = "specify one, as in the `detector` column of its study's runs"
        raise InputError(
            f"run {run_id} has evaluations with different settings; {hint}: {'; '.join(choices)}"
        )
    return first


def load_model_artifact(file: Location, store: Store, device: "torch.device") -> "ModelArtifact":
    """Load the weights `file` onto `device`, and warn if the inputs of its plugins have changed."""
    from detectors.engine.model_artifact import ModelArtifact

    artifact = ModelArtifact.load(file, device, list_digest_aliases(store))
    if find_plugin_components(artifact.config.model) and file.path.startswith(
        f"{store.runs.path}/"
    ):
        _warn_of_changed_inputs(Path(file.path).parent.name, artifact.config, store)
    return artifact


def _warn_of_changed_inputs(run_id: str, config: RunConfig, store: Store) -> None:
    """Warn of each changed plugin input. Not an error: the file may matter only in training."""
    directory = find_plugin_root(config.model)[0]
    for version in find_versions_of_runs(store, {run_id: config.seed}).values():
        for name in describe_changed_inputs(store, version, directory):
            _log.warning(f"{name} changed since a plugin of run {run_id} read it")


def resolve_init_weights(study: Study, store: Store) -> Study:
    """Return `study` with each `init` resolved to a weights file that workers can read."""

    def resolve_setting(setting: Setting) -> Setting:
        if setting.key != "init" or setting.value is None:
            return setting
        if not isinstance(setting.value, str):
            raise InputError("put the run's id in quotes", "init", setting.source)
        try:
            return setting._replace(value=locate_weights(setting.value, store))
        except InputError as error:
            raise InputError(error.message, "init", setting.source) from None

    levels = {
        factor: {
            level: list(map(resolve_setting, settings)) for level, settings in factor_levels.items()
        }
        for factor, factor_levels in study.levels.items()
    }
    overridden = [setting for setting in study.common_settings if setting.key == "init"][:-1]
    common = [
        resolve_setting(s)
        for s in study.common_settings
        if not any(s is shadowed for shadowed in overridden)
    ]
    return replace(study, common_settings=common, levels=levels)
