"""The SQLite files in a store. They are derived data, so a corrupt one is rebuilt."""

import logging
import sqlite3
import time
from contextlib import closing
from pathlib import Path

_log = logging.getLogger(__name__)


def connect_database(file: Path) -> "closing[sqlite3.Connection]":
    """Return a context manager that opens the SQLite database `file` and closes it on exit."""
    return closing(sqlite3.connect(file, timeout=120))


def is_database_intact(file: Path) -> bool:
    """Return whether `file` is a non-empty database that passes SQLite's quick check."""
    if not file.exists() or not file.stat().st_size:
        return False
    try:
        with connect_database(file) as database:
            return database.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
    except sqlite3.OperationalError:  # locked or read-only, which does not imply corruption
        return True
    except sqlite3.DatabaseError:
        return False


def rename_corrupt_database(file: Path) -> None:
    """Rename `file` if it is corrupt.

    It is not deleted, since it may hold a user's notes or models.
    """
    if file.exists() and file.stat().st_size and not is_database_intact(file):
        backup_file = file.with_name(f"{file.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}")
        for suffix in ("-journal", "-wal", "-shm", ""):
            if (component_file := Path(f"{file}{suffix}")).exists():
                component_file.rename(f"{backup_file}{suffix}")
        _log.warning(
            f"{file} is damaged and will be rebuilt; the old file is now {backup_file.name}"
        )
