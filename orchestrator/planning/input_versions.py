"""Selecting the version of a training config that matches its plugins' inputs as they are now."""

from functools import cached_property
from pathlib import Path

from detectors.base.files import compute_json_digest
from detectors.config.components import find_plugin_components, find_plugin_root, load_plugins
from detectors.config.run import RunConfig
from detectors.plugins import Accesses, compute_input_digest, find_literal_inputs, split_key
from orchestrator.planning.dry_runs import DryRunRecord
from orchestrator.store import Store
from orchestrator.store.plugin_inputs import (
    InputLog,
    InputRecord,
    InputVersion,
    find_changed_inputs,
    list_versions,
)


class VersionSelector:
    """Selects the input version of a training config from those in `store`."""

    def __init__(self, store: Store | None) -> None:
        self._store = store

    def select_version(
        self, base_name: str, config: RunConfig, dry_run: DryRunRecord
    ) -> InputVersion:
        """Return a stored version whose inputs are unchanged, or else a new one."""
        directory, source = find_plugin_root(config)
        observed = dry_run.early_inputs | dry_run.late_inputs

        def build_record(digests: dict[str, str]) -> InputRecord:
            inputs = {key: {digest} for key, digest in digests.items()}
            return InputRecord.from_accesses(Accesses(inputs), directory, source)

        stored_names: set[str] = set()
        changed: dict[str, str] = {}
        if self._store:
            for version in list_versions(self._store, base_name):
                accesses = InputLog(self._store, version).read_accesses(directory)
                if not (differences := find_changed_inputs(accesses)):
                    return InputVersion(base_name, version.name, build_record(observed))
                changed |= differences
                stored_names.add(version.name)
        expected = _predict_inputs(config, dry_run) | observed | changed
        if not expected:
            return InputVersion(base_name, base_name, build_record({}))
        if not (changed or dry_run.late_inputs) and self._has_valid_runs(
            base_name, config, expected
        ):
            return InputVersion(base_name, base_name, build_record(expected))
        name = compute_json_digest([base_name, _remove_locations(build_record(expected))])
        while name in stored_names:
            name = compute_json_digest(name)
        return InputVersion(base_name, name, build_record(observed | changed))

    def _has_valid_runs(self, base_name: str, config: RunConfig, inputs: dict[str, str]) -> bool:
        """Return whether runs without input records exist, and no input is known to be newer."""
        start_times = [
            started
            for base_id, seed, started in self._plugin_runs
            if base_id == compute_json_digest([base_name, seed])
        ]
        if not start_times:
            return False
        sources = [
            s.file for plugin in load_plugins(config).values() for s in plugin.sources.values()
        ]
        files = [path for path, pattern in map(split_key, inputs) if not pattern]
        # If the sources are newer too, a copy or a checkout has reset all modification times.
        return not _get_last_mtime(sources) <= min(start_times) < _get_last_mtime(files)

    @cached_property
    def _plugin_runs(self) -> list[tuple[str, int, float]]:
        """The base id, seed and start time of each stored run that may use a plugin."""
        if not (store := self._store):
            return []

        def read_run(run_id: str) -> tuple[str, int, float] | None:
            provenance = store.get_run_directory(run_id).provenance.read()
            if not provenance or (provenance.setup and not provenance.setup["plugins"]):
                return None
            config = store.get_run_directory(run_id).config.read_json() or {}
            return provenance.trunk, config.get("seed", 0), provenance.started

        return [run for run in store.map_requests(read_run, store.runs.list_names()) if run]


def _predict_inputs(config: RunConfig, dry_run: DryRunRecord) -> dict[str, str]:
    """Return the digests of the files that the plugins' sources name, and the dry run did not."""
    files, plugins = set[Path](), load_plugins(config)
    for key, component in find_plugin_components(config).items():
        for source in plugins[component.type].sources.values() if key != "data.format" else ():
            files |= find_literal_inputs(source, component.options)
    tracked_files = {*dry_run.read, *dry_run.outputs}
    tracked_files |= {str(s.file) for plugin in plugins.values() for s in plugin.sources.values()}
    keys = [
        str(file) for file in files if tracked_files.isdisjoint((str(file), str(file.resolve())))
    ]
    return {key: compute_input_digest(key) for key in keys}


def _remove_locations(record: InputRecord) -> list[tuple[str, list[str]]]:
    """Return the digests by file name, so that a run id does not depend on a directory's path."""
    return sorted(
        (Path(key).name if Path(key).is_absolute() else key, digests)
        for key, digests in record.digests.items()
    )


def _get_last_mtime(files: list[Path]) -> float:
    return max((file.stat().st_mtime for file in files if file.exists()), default=0.0)
