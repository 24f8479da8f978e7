"""Dry runs that validate plugins before run ids are computed. Their results are cached."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from detectors.base.errors import InputError
from detectors.base.files import compute_json_digest, get_cache_directory, write_json
from detectors.config.components import find_plugin_components, load_plugins
from detectors.config.run import RunConfig
from detectors.plugins import compute_content_digest, compute_input_digest
from orchestrator.managed_subprocess import (
    FIXED_HASH_SEED_ENV,
    ManagedSubprocess,
    SubprocessError,
    reset_cached_log,
)

if TYPE_CHECKING:
    from detectors.engine.dry_run import DryRun

_log = logging.getLogger(__name__)
_scopes: list[ExitStack] = []
_subprocesses: "list[ManagedSubprocess[DryRun]]" = []


class DryRunRecord(NamedTuple):
    """What a successful dry run observed."""

    read: dict[str, str]  # the files that the plugins read, with their digests
    # For these, see detectors.engine.dry_run.
    has_changed_buffers: bool
    has_changed_attributes: bool
    has_group_rates: bool
    early_inputs: dict[str, str]
    late_inputs: dict[str, str]
    outputs: list[str]


@contextmanager
def share_dry_run_process() -> Iterator[None]:
    """Make the dry runs in the block share one subprocess, so libraries are imported once."""
    with ExitStack() as scope:
        _scopes.append(scope)
        scope.callback(_scopes.pop)
        yield


def validate_plugins_by_dry_run(config: RunConfig) -> DryRunRecord:
    """Train the plugins of `config` for a few steps, unless a cached result is still valid.

    Raise InputError unless a repeated run and a resumed run give the same result as the first.
    """
    file = get_cache_directory() / "dry-runs" / f"{_compute_cache_key(config)}.json"
    with suppress(OSError, ValueError, SyntaxError):
        fields, sibling_modules = json.loads(file.read_bytes())
        record = DryRunRecord(*fields)
        inputs = (record.early_inputs | record.late_inputs).items()
        is_current = all(compute_input_digest(key) == digest for key, digest in inputs)
        if is_current and _snapshot_files(list(record.read)) == [record.read, sibling_modules]:
            return record
    names = ", ".join(load_plugins(config))
    _log.info(f"Trying {names} for a few steps")
    with share_dry_run_process(), tempfile.TemporaryDirectory() as temp_name:
        log, temp_directory = reset_cached_log("dry-run"), Path(temp_name)
        try:
            dry_run = _get_subprocess().call(log)
            dry_run.validate_config(config)
            first_run = dry_run.run_alone(config, temp_directory)
            dry_run.run_again(config, temp_directory, first_run)
            dry_run.run_resumed(config, temp_directory, first_run)
        except SubprocessError as error:
            raise InputError(f"in a dry run with {names}: {error}") from None
    record = DryRunRecord(
        first_run.files_read,
        first_run.has_changed_buffers,
        first_run.has_changed_attributes,
        first_run.has_group_rates,
        first_run.early_inputs,
        first_run.late_inputs,
        first_run.outputs_written,
    )
    write_json(file, [record, _snapshot_files(list(first_run.files_read))[1]])
    return record


def _compute_cache_key(config: RunConfig) -> str:
    # A schedule has no state and reads no file, and a search may sample hundreds of its options.
    components = {
        k: p.model_dump()
        for k, p in find_plugin_components(config).items()
        if k != "train.schedule"
    }
    code = {
        name: [plugin.digest, str(plugin.directory)]
        for name, plugin in load_plugins(config).items()
    }
    settings = [config.model.size, bool(config.train.ema), bool(config.init), config.train.lr_scale]
    return compute_json_digest(
        [components, code, settings, DryRunRecord._fields, version("detsweep"), version("torch")]
    )


def _snapshot_files(files: list[str]) -> list:
    """Return the digests of `files`, and their sibling modules, which a plugin may also load."""
    sibling_modules = {str(sibling) for file in files for sibling in Path(file).parent.glob("*.py")}
    return [{file: compute_content_digest(Path(file)) for file in files}, sorted(sibling_modules)]


def _get_subprocess() -> "ManagedSubprocess[DryRun]":
    if not _subprocesses:
        started = ManagedSubprocess["DryRun"](
            "detectors.engine.dry_run:DryRun", env=FIXED_HASH_SEED_ENV, forking=True
        )
        _subprocesses.append(_scopes[0].enter_context(started))
        _scopes[0].callback(_subprocesses.clear)
    return _subprocesses[0]
