"""The only package that imports MLflow.

It does so in a subprocess, never in the caller's process.
"""

import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import quote

from detectors.base.errors import InputError
from detectors.base.storage import Location
from orchestrator.managed_subprocess import (
    FINAL_SYNC_TIMEOUT_SECONDS,
    ManagedSubprocess,
    PendingCall,
    SubprocessError,
)
from orchestrator.store import Store

if TYPE_CHECKING:
    from orchestrator.tracking.embedded import UiServer
    from orchestrator.tracking.health import HealthCheck
    from orchestrator.tracking.model_export import ModelExporter
    from orchestrator.tracking.sync_loop import SyncService

_MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# The user's own values take precedence. The sync loop retries by itself, from the store.
_REQUEST_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", _TIMEOUT_VARIABLE: "20"}
_GRACE_PERIOD_TIMEOUT_COUNT = 3
DEFAULT_PORT = 5000  # of `detsweep ui`
_log = logging.getLogger(__name__)


class Tracker:
    """Copies a running study to MLflow at `uri`, or with None to the store's own database.

    Its subprocess starts at once, so that it imports MLflow while the caller plans.
    """

    def __init__(self, uri: str | None) -> None:
        self._uri, self._process = uri, start_sync_service()
        self._sync_call: PendingCall[str | None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.__exit__(*exception)

    def start_sync(self, store: Store, manifest_file: Location, log: Path) -> None:
        """Keep copying the runs that `manifest_file` lists, until `finish_sync`."""
        self._sync_call = self._process.submit(
            lambda service: service.sync_until_closed(store, self._uri, manifest_file), log
        )

    def finish_sync(self) -> None:
        """Wait for a last pass over the store, and warn if it failed."""
        self._process.close()
        try:
            error_message = self._sync_call.result() if self._sync_call else None
        except (SubprocessError, OSError) as error:
            error_message = str(error)
        if error_message:
            _log.warning(f"MLflow is behind the store; run `detsweep sync`. {error_message}")


def start_sync_service() -> "ManagedSubprocess[SyncService]":
    """Start the subprocess that copies the store to MLflow."""
    environment = _build_environment()
    grace = max(
        FINAL_SYNC_TIMEOUT_SECONDS,
        _GRACE_PERIOD_TIMEOUT_COUNT * int(environment[_TIMEOUT_VARIABLE]),
    )
    return ManagedSubprocess(
        f"{__name__}.sync_loop:SyncService", grace_seconds=grace, env=environment
    )


def start_ui_server() -> "ManagedSubprocess[UiServer]":
    """Start the subprocess that serves MLflow's UI for a store."""
    return ManagedSubprocess(f"{__name__}.embedded:UiServer", env=_build_environment())


def start_health_check() -> "ManagedSubprocess[HealthCheck]":
    """Start the subprocess that checks the connection to MLflow."""
    return ManagedSubprocess(f"{__name__}.health:HealthCheck", env=_build_environment())


def start_model_exporter() -> "ManagedSubprocess[ModelExporter]":
    """Start the subprocess that saves and registers MLflow models."""
    return ManagedSubprocess(f"{__name__}.model_export:ModelExporter", env=_build_environment())


def _build_environment() -> dict[str, str]:
    requests = {name: os.environ.get(name) or value for name, value in _REQUEST_DEFAULTS.items()}
    for name, value in requests.items():
        if not value.strip().isdecimal():  # MLflow parses both as integers
            raise InputError(f"should be a non-negative integer, not '{value}'", name)
    return _MLFLOW_ENVIRONMENT | requests


def find_uri_secrets(uri: str) -> list[str]:
    """Return the passwords and tokens in `uri`, without percent-decoding them."""
    return re.findall(r"://[^:/@]*:(.+)@", uri) + re.findall(
        r"(?i)[?&](?:password|token)=([^&]+)", uri
    )


def is_server_uri(uri: str | None) -> bool:
    """Return whether `uri` is that of an HTTP tracking server."""
    return (uri or "").startswith(("http://", "https://"))


def get_embedded_uri(store: Store) -> str:
    """Return the tracking URI of the MLflow database in `store`."""
    return f"sqlite:///{quote(str(store.mlflow_database))}"
