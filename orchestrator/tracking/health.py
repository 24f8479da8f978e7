"""The MLflow check of `doctor`. It leaves no data in MLflow."""

import tempfile

from mlflow import __version__

from detectors.base.errors import InputError
from orchestrator.store import Store
from orchestrator.tracking.sync_loop import sync_store


class HealthCheck:
    """The service of the health check subprocess."""

    def check_mlflow(self, uri: str | None) -> str:
        """Sync an empty store to `uri`, and return a summary.

        Raise InputError if the sync fails.
        """
        with tempfile.TemporaryDirectory() as temp_directory:
            store = Store(temp_directory)
            store.create()
            error_message = sync_store(store, uri)
        if error_message and uri:
            hint = "check --tracking-uri, the credentials, and the server's --allowed-hosts"
            raise InputError(f"{error_message}; {hint}")
        if error_message:
            raise InputError(
                f"{error_message}; reinstall MLflow, or specify a server with --tracking-uri"
            )
        return "the server answers" if uri else f"MLflow {__version__} writes to SQLite"
