"""Syncing the store to MLflow, with one writer at a time. An MLflow outage only delays the sync."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from detectors.base.errors import InputError
from detectors.base.storage import Location
from orchestrator.managed_subprocess import caller_disconnected
from orchestrator.store import Store, read_manifest
from orchestrator.tracking import DEFAULT_PORT, find_uri_secrets, is_server_uri
from orchestrator.tracking.registry import ModelRegistry
from orchestrator.tracking.run_sync import sync_run
from orchestrator.tracking.studies import StudySynchronizer
from orchestrator.tracking.ui_views import build_experiment_url
from orchestrator.tracking.upserter import RunUpserter

_MIN_SYNC_INTERVAL_SECONDS = 2.0
_MAX_SYNC_TIME_FRACTION = 0.25
_LOCK_TIMEOUT_SECONDS = 30.0
# After `kill -9` of the command, its workers take a moment to exit too.
_MAX_EXTRA_FINAL_PASSES = 5
# One lock for all servers, since two commands may use different URIs for the same server.
_LOCK_NAME = "mirror"
_log = logging.getLogger(__name__)


class _Synchronizer:
    def __init__(self, store: Store, uri: str | None) -> None:
        self._store, self._secrets = store, find_uri_secrets(uri or "")
        self._uri = _move_login_to_environment(uri) if uri else None
        self._upserter: RunUpserter | None = None
        self._writer_timestamp: float | None = None
        self._synced_evaluations: set[tuple[str, str]] = set()
        self.has_running_runs = False
        self.experiments: dict[str, str] = {}  # ids by study name, most recently run first

    def sync_study(self, manifest_file: Location, *, is_final: bool) -> str | None:
        """Sync the study in `manifest_file` once. Return an error message, or None on success."""

        def update_study(upserter: RunUpserter) -> None:
            manifest = read_manifest(manifest_file)
            if is_final:
                # A run whose weights were restored may have new scores
                self._synced_evaluations.clear()
            self.experiments = {manifest.name: upserter.get_experiment_id(manifest.name)}
            self._update_runs(upserter, [(run.id, run.evaluation) for run in manifest.runs])
            self._study_synchronizer.update_study(manifest, is_final=is_final)

        return self._run_pass(update_study)

    def sync_all(self) -> str | None:
        """Sync every run, study and registered model once. Return an error message, or None."""

        def update_all(upserter: RunUpserter) -> None:
            manifests = list(self._store.list_manifests().values())
            self.experiments = {
                m.name: upserter.get_experiment_id(m.name) for m in reversed(manifests)
            }
            self._update_runs(upserter, [(run_id, "") for run_id in self._store.runs.list_names()])
            self._study_synchronizer.rebuild_studies(manifests)
            ModelRegistry(self._store, self._uri).restore_models()

        return self._run_pass(update_all)

    def _run_pass(self, update: Callable[[RunUpserter], None]) -> str | None:
        try:
            self._acquire_lock()
            try:
                update(self._get_upserter())
            finally:
                self._store.locks.release(_LOCK_NAME)
        except Exception as error:
            self._upserter, self.has_running_runs = None, False
            error_message = f"{type(error).__name__}: {error}"
            for secret in self._secrets:
                error_message = error_message.replace(secret, "***").replace(unquote(secret), "***")
            error_message = error_message.splitlines()[0][:300]
            if "Invalid Host header" in str(error):
                host = urlsplit(self._uri or "").netloc
                error_message = (
                    f"the server rejects the host name {host}; add it to its --allowed-hosts"
                )
            elif timeout := re.search(r"read timeout=(\d+)", str(error)):
                hint = "set MLFLOW_HTTP_REQUEST_TIMEOUT to wait longer"
                error_message = f"the server did not answer within {timeout[1]} s; {hint}"
            with suppress(OSError):
                print(f"MLflow is behind: {error_message}", file=sys.stderr)
            return error_message
        return None

    def _acquire_lock(self) -> None:
        locks, deadline = self._store.locks, time.monotonic() + _LOCK_TIMEOUT_SECONDS
        locks.close()  # in case the last pass failed to release its lock, or its lease expired
        while not locks.try_acquire(_LOCK_NAME):
            if time.monotonic() > deadline:
                raise TimeoutError("another command is writing to MLflow")
            time.sleep(0.1)

    def _get_upserter(self) -> RunUpserter:
        # The cached state of MLflow is valid only if no other process has written since.
        last_writer = None
        with suppress(InputError):
            last_writer = self._store.last_sync_file.read_json()
        if self._upserter is None or last_writer != self._writer_timestamp:
            self._upserter, self._writer_timestamp = (
                RunUpserter(self._store, self._uri),
                time.time(),
            )
            self._store.last_sync_file.write_json(self._writer_timestamp)
            self._study_synchronizer = StudySynchronizer(self._upserter, self._store)
        return self._upserter

    def _update_runs(self, upserter: RunUpserter, evaluations: list[tuple[str, str]]) -> None:
        """Sync `evaluations`, which are pairs of run id and evaluation key, and any run still
        running.
        """
        started_ids = set(self._store.runs.list_names())
        unsynced = [
            pair
            for pair in evaluations
            if pair[0] in started_ids and pair not in self._synced_evaluations
        ]
        get_run_directory = self._store.get_run_directory
        scored = [
            p
            for p in unsynced
            if p[1] and get_run_directory(p[0]).get_evaluation_directory(p[1]).result.exists()
        ]
        running_ids = [
            run_id
            for run_id, mlflow_run in upserter.training_runs.items()
            if run_id in started_ids
            and mlflow_run.tags.get("detsweep.state", "running") == "running"
        ]
        locked_names = self._store.locks.list_locked_names()
        states = []
        for run_id in dict.fromkeys([*(run_id for run_id, _ in unsynced), *running_ids]):
            self._store.locks.check_lease()
            states.append(sync_run(upserter, self._store, run_id, is_locked=run_id in locked_names))
        self._synced_evaluations.update(scored)
        self.has_running_runs = "running" in states

    def build_links(self, port: int) -> dict[str, str]:
        """Return the URL of each study's rows: on the server, or else under `detsweep ui` at
        `port`.
        """
        server_uri = self._uri or f"http://127.0.0.1:{port}"
        experiments = self.experiments.items() if is_server_uri(server_uri) else ()
        return {
            study: build_experiment_url(server_uri, experiment_id)
            for study, experiment_id in experiments
        }

    def close(self) -> None:
        with suppress(OSError):  # locks expire with their process in any case
            self._store.locks.close()


def sync_study_until_closed(store: Store, uri: str | None, manifest_file: Location) -> str | None:
    """Sync a study until the caller closes its pipe.

    Return the last pass's error message, or None.
    """
    synchronizer = _Synchronizer(store, uri)
    while not caller_disconnected.is_set():
        start_time = time.monotonic()
        synchronizer.sync_study(manifest_file, is_final=False)
        interval = (time.monotonic() - start_time) / _MAX_SYNC_TIME_FRACTION
        caller_disconnected.wait(
            min(max(interval, _MIN_SYNC_INTERVAL_SECONDS), 10 * _MIN_SYNC_INTERVAL_SECONDS)
        )
    error_message = synchronizer.sync_study(manifest_file, is_final=True)
    for _ in range(_MAX_EXTRA_FINAL_PASSES):
        if synchronizer.has_running_runs:
            time.sleep(0.5)
            error_message = synchronizer.sync_study(manifest_file, is_final=True)
    synchronizer.close()
    if not error_message:
        for link in synchronizer.build_links(DEFAULT_PORT).values():
            _log.info(f"The rows in MLflow{'' if uri else ', while `detsweep ui` runs'}: {link}")
    return error_message


def sync_store(store: Store, uri: str | None) -> str | None:
    """Sync all of `store` to MLflow at `uri` once. Return an error message, or None on success."""
    return sync_and_link(store, uri, DEFAULT_PORT)[0]


def sync_and_link(store: Store, uri: str | None, port: int) -> tuple[str | None, dict[str, str]]:
    """Like `sync_store`, but also return each study's URL. `port` is that of `detsweep ui`."""
    synchronizer = _Synchronizer(store, uri)
    error_message = synchronizer.sync_all()
    synchronizer.close()
    return error_message, synchronizer.build_links(port)


class SyncService:
    """The class that the MLflow subprocess serves."""

    sync_until_closed = staticmethod(sync_study_until_closed)
    sync_and_link = staticmethod(sync_and_link)


def _move_login_to_environment(uri: str) -> str:
    """Return `uri` without its login, which is put in MLflow's environment variables.

    MLflow includes a server's URI in its messages, but not the values of these variables.
    """
    login = re.fullmatch(r"(https?://)([^:/@]*):(.*)@(.*)", uri)
    if login is None:
        return uri
    scheme, user, password, address = login.groups()
    os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(user)
    os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(password)
    return scheme + address
