"""Recording in the store what a job's plugins read, before any result that depends on it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from detectors.base.errors import InputError
from detectors.config.components import find_plugin_root
from detectors.ops import distributed
from detectors.plugins import (
    Accesses,
    AccessTracker,
    exclude_outputs,
    format_key,
    split_key,
    track_accesses,
)
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.store import Store
from orchestrator.store.plugin_inputs import InputLog, InputRecord


@contextmanager
def record_inputs(run: TrainingSpec, store: Store) -> Iterator[Callable[[], None]]:
    """Yield a function that stores the accesses so far. Every rank must call it."""
    if run.setup.inputs is None:
        yield lambda: None
        return
    with track_accesses() as tracker:
        yield _InputRecorder(run, InputLog(store, run.setup.inputs), tracker).commit_accesses


class _InputRecorder:
    def __init__(self, run: TrainingSpec, log: InputLog, tracker: AccessTracker) -> None:
        self._run, self._log, self._tracker = run, log, tracker
        self._directory = find_plugin_root(run.config)[0]
        self._files_in_id = {(Path(name).name, digest) for name, digest in run.setup.files.items()}
        self._is_first_commit = True

    def commit_accesses(self) -> None:
        """Raise InputError on every rank if an input differs from the version's records."""
        local = self._exclude_files_in_id(self._tracker.collect_accesses())
        # Gathered as records, since each node may have the plugins in a different directory.
        records = distributed.all_gather(InputRecord.from_accesses(local, self._directory, ""))
        changed: list[str] = []
        if distributed.get_rank() == 0:
            accesses = Accesses()
            for record in records:
                accesses.update(record.to_accesses(self._directory))
            if accesses.inputs or accesses.outputs or self._is_first_commit:
                changed = self._find_conflicts(accesses)
                if not changed:
                    self._log.append(accesses, self._directory)
        self._is_first_commit = False
        if changed := distributed.broadcast_from_rank_zero(changed):
            raise InputError(
                f"{format_key(changed[0], self._directory)}, which a plugin reads, changed during "
                "the study or differs on this node; run the study again"
            )

    def _find_conflicts(self, accesses: Accesses) -> list[str]:
        recorded = self._log.read_accesses(self._directory)
        inputs = exclude_outputs(accesses.inputs, accesses.outputs | recorded.outputs)
        return [key for key in inputs if len(inputs[key] | recorded.inputs.get(key, set())) > 1]

    def _exclude_files_in_id(self, accesses: Accesses) -> Accesses:
        """Omit the files that the run id covers: the sources, and those that the dry run read."""
        inputs = {}
        for key, digests in accesses.inputs.items():
            path, pattern = split_key(key)
            file = path.resolve()
            name = os.path.relpath(file, self._directory) if self._directory else file.name
            if not pattern and (digest := self._run.setup.files.get(name)):
                if digests != {digest}:
                    inputs[key] = digests | {digest}
            elif (self._directory and file.is_relative_to(self._directory)) or any(
                (file.name, digest) not in self._files_in_id for digest in digests
            ):
                inputs[key] = digests
        return Accesses(inputs, accesses.outputs)
