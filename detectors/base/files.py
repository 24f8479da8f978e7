"""Atomic writes, content digests and the cache directory."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

# Matches the file that `replace_atomically` leaves behind if its process is killed.
TEMP_FILE_PATTERN = re.compile(r"\.[0-9a-f]{32}\.partial")


def get_cache_directory() -> Path:
    """Return the directory for files that can be regenerated."""
    return Path(os.environ.get("DETSWEEP_CACHE") or platformdirs.user_cache_dir("detsweep"))


def expand_user(path: str | Path) -> Path:
    """Expand `~` in `path`. Unlike `Path.expanduser`, do not raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def make_absolute(path: Path) -> Path:
    """Resolve `path`, but do not follow a final symbolic link to a file.

    The link's own name and sibling files determine how the file is read.
    """
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temp_path
        with temp_path.open("rb") as file:
            os.fsync(file.fileno())
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` as JSON, atomically."""
    with replace_atomically(path) as temp_path:
        temp_path.write_text(json.dumps(value, allow_nan=False), encoding="utf-8")


def compute_json_digest(value: object) -> str:
    """Return 16 hex digits of the SHA-256 of `value` as JSON, independent of key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
