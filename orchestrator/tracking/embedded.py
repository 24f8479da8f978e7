"""The store's embedded MLflow database, which records artifact directories as absolute paths."""

import re
import sqlite3
import subprocess
import sys
from contextlib import suppress

from orchestrator.store import Store
from orchestrator.store.databases import connect_database, rename_corrupt_database
from orchestrator.tracking import get_embedded_uri

_ARTIFACT_LOCATION_PATTERN = re.compile(r"(file://.*)/(mlflow-artifacts|models)")
_PATH_COLUMNS = (
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
    ("experiments", "artifact_location"),
)


def prepare_database(store: Store) -> None:
    """Rename the database if it is corrupt, or update its paths if `store` has moved.

    Call it before MLflow opens the database.
    """
    rename_corrupt_database(store.mlflow_database)
    if not store.mlflow_database.exists():
        return
    store_uri = store.local_directory.as_uri()
    # MLflow may have been killed before it had created every table.
    with (
        suppress(sqlite3.OperationalError),
        connect_database(store.mlflow_database) as database,
        database,
    ):
        locations = database.execute("SELECT artifact_location FROM experiments").fetchall()
        for match in filter(
            None,
            (_ARTIFACT_LOCATION_PATTERN.fullmatch(location or "") for (location,) in locations),
        ):
            if match[1] != store_uri:
                for table, column in _PATH_COLUMNS:
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                        {"old": match[0], "new": f"{store_uri}/{match[2]}"},
                    )


class UiServer:
    """The service of the UI subprocess."""

    def serve(self, store: Store, port: int) -> None:
        """Serve MLflow's UI for `store` on the loopback `port`, until it is stopped."""
        artifact_uri = store.mlflow_artifacts.as_uri()
        command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1"]
        command += ["--host", "127.0.0.1", "--port", str(port), "--no-serve-artifacts"]
        command += [
            "--backend-store-uri",
            get_embedded_uri(store),
            "--default-artifact-root",
            artifact_uri,
        ]
        subprocess.run(command, check=True)
