"""Selects the stored version of a study, and warns if its inputs have changed since."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from detectors.base.errors import InputError
from detectors.config.data import SYNTHETIC_DATASET_PATH, DataConfig
from detectors.plugins import compute_content_digest
from orchestrator.results.archive_loader import check_stored_metrics
from orchestrator.store import Store
from orchestrator.store.manifest import DataFingerprint, Manifest, PlanOrigin
from orchestrator.store.plugin_inputs import (
    InputLog,
    describe_changed_inputs,
    find_versions_of_runs,
)
from orchestrator.study.loader import Study, is_run_defining_key
from orchestrator.study.results_spec import compute_results_digest, find_result_files
from orchestrator.study.settings import annotate_error_source

if TYPE_CHECKING:
    from detectors.data.split import Split

_log = logging.getLogger(__name__)


def select_manifest(study: Study, store: Store) -> Manifest | None:
    """Return the version that was run with the command line of `study`, or None."""
    versions = [
        (manifest, manifest.origin)
        for manifest in reversed(store.list_manifests(study.spec.name).values())
        if manifest.origin and _has_same_command(study, manifest.origin)
    ]
    if not versions:
        return None
    same_file = [manifest for manifest, origin in versions if origin.file == study.file_digest]
    if same_file:
        manifest, changes = _select_unedited(study, store, same_file)
    else:
        manifest, changes = versions[0][0], ["its file"]
    assert manifest.origin
    if not same_file:
        changes += _find_edited_files(study, store, manifest)
    if changes := [*changes, *_find_edited_data(study, manifest.origin)]:
        return mark_outdated(study, manifest, f"{', '.join(changes)} changed since")
    return apply_table_options(study, manifest)


def _find_edited_files(study: Study, store: Store, manifest: Manifest) -> list[str]:
    """Return the edited plugins, plugin inputs and result files of `manifest`."""
    assert manifest.origin
    names = [
        *_find_edited_plugins(study, manifest.origin),
        *_find_edited_inputs(study, store, manifest),
        *_find_edited_results(study, manifest.origin),
    ]
    return list(dict.fromkeys(names))


def _select_unedited(
    study: Study, store: Store, manifests: list[Manifest]
) -> tuple[Manifest, list[str]]:
    """Return the first manifest with no edited file, or else the first and its edited files."""
    first_edits: list[str] = []
    for manifest in manifests:
        assert manifest.origin
        edited = _find_edited_files(study, store, manifest)
        # An earlier manifest may also have an earlier version of the data.
        if not edited and not (first_edits and any(_find_edited_data(study, manifest.origin))):
            return manifest, []
        first_edits = first_edits or edited
    return manifests[0], first_edits


def _has_same_command(study: Study, origin: PlanOrigin) -> bool:
    # A relative path in the command may lead to other data from another working directory.
    paths = {
        _relocate_path(study, origin, data_record.config["path"] or "")
        for data_record in origin.data
    }
    override_paths = [
        Path(setting.value)
        for setting in study.config_overrides
        if setting.key == "data.path" and setting.value
    ]
    has_other_data = any(path.is_absolute() and path not in paths for path in override_paths)
    return origin.command == study.command_digest and not has_other_data


def mark_outdated(study: Study, manifest: Manifest, reason: str) -> Manifest:
    """Return `manifest` as outdated, with the table options of `study`, and log `reason`."""
    return apply_table_options(study, manifest, reason).model_copy(update={"is_outdated": True})


def apply_table_options(study: Study, manifest: Manifest, warning: str = "") -> Manifest:
    """Return `manifest` with the `table` and `description` of `study`, and log `warning`."""
    if warning:
        _log.warning(f"this is the study as it was last run: {warning}")
    table = study.spec.table.resolve_retrained_rows(row.name for row in manifest.rows)
    with annotate_error_source(study.study_overrides, study.source):
        check_stored_metrics(table, manifest)
    display_keys = [key for key in study.overridden_keys if not is_run_defining_key(key)]
    overridden = (*display_keys, *filter(is_run_defining_key, manifest.overridden))
    updates = {"table": table, "description": study.spec.description, "overridden": overridden}
    return manifest.model_copy(update=updates)


def _relocate_path(study: Study, origin: PlanOrigin, path: str) -> Path:
    """Rebase `path` onto the current study directory if it was inside the original one."""
    if Path(path).is_relative_to(origin.folder):
        return study.directory / Path(path).relative_to(origin.folder)
    return Path(path)


def _find_edited_plugins(study: Study, origin: PlanOrigin) -> Iterator[str]:
    for path, digest in origin.part_files.items():
        file = _relocate_path(study, origin, path)
        try:
            is_edited = file.exists() and compute_content_digest(file) != digest
        except (OSError, SyntaxError, ValueError):
            is_edited = True
        if is_edited:
            yield str(
                file.relative_to(study.directory) if study.directory in file.parents else file.name
            )


def _find_edited_inputs(study: Study, store: Store, manifest: Manifest) -> Iterator[str]:
    """Yield the names of the edited files that plugins read during the manifest's runs."""
    if not ((origin := manifest.origin) and origin.part_files):
        return
    seeds = {run.id: run.seed for run in manifest.runs}
    for version in dict.fromkeys(find_versions_of_runs(store, seeds).values()):
        source = max(
            (record.source for record in InputLog(store, version).read_records()), default=""
        )
        paths = [path for path in origin.part_files if source and path.endswith(f"/{source}")]
        if not paths:  # the plugins are installed
            yield from describe_changed_inputs(store, version, None)
        elif (file := _relocate_path(study, origin, min(paths, key=len))).exists():
            yield from describe_changed_inputs(store, version, file.parents[source.count("/")])


def _find_edited_results(study: Study, origin: PlanOrigin) -> Iterator[str]:
    for result_record in origin.results:
        with suppress(InputError, OSError):  # the store has copies, so the files may be absent
            if (
                compute_results_digest(find_result_files(result_record.patterns, study.directory))
                != result_record.digest
            ):
                yield " and ".join(result_record.patterns)


def _relocate_data(study: Study, origin: PlanOrigin, data_record: DataFingerprint) -> DataConfig:
    paths = {key: data_record.config[key] for key in ("path", "images") if data_record.config[key]}
    return DataConfig.parse(
        data_record.config
        | {key: str(_relocate_path(study, origin, path)) for key, path in paths.items()}
    )


def _find_edited_data(study: Study, origin: PlanOrigin) -> Iterator[str]:
    for data_record in (
        data_record
        for data_record in origin.data
        if data_record.config["path"] not in (None, SYNTHETIC_DATASET_PATH)
    ):
        directory = _relocate_path(study, origin, data_record.config["path"])
        if not directory.exists():
            continue
        from detectors.data.dataset import open_dataset

        try:
            dataset = open_dataset(_relocate_data(study, origin, data_record))
            is_edited = (dataset.train.digest, dataset.eval.digest) != data_record.digests
        except InputError:
            is_edited = True
        if is_edited:
            yield f"the dataset {directory.name}"
            return


def load_test_splits(study: Study, manifest: Manifest) -> "dict[str, Split]":
    """Load the test splits of `manifest` as they currently are, keyed by digest."""
    from detectors.data.dataset import open_dataset

    origin = manifest.origin
    configs = (
        [_relocate_data(study, origin, data_record) for data_record in origin.data]
        if origin
        else []
    )
    return {split.digest: split for split in (open_dataset(config).eval for config in configs)}
