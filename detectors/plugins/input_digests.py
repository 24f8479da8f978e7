"""Digests of a plugin's inputs: files, and directory listings.

An input's key is a file's path, or `DIRECTORY//PATTERN` for the entries that match a glob pattern.
"""

import os
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from detectors.base.files import compute_json_digest
from detectors.plugins.file_access_tracking import compute_content_digest

MISSING = "missing"
_SEPARATOR = "//"  # a normalized path never contains it
_STORE_MARKER = "store.json"


def join_key(path: str | Path, pattern: str) -> str:
    """Return the input key of the file `path`, or of its entries that match `pattern`."""
    return f"{path}{_SEPARATOR}{pattern}" if pattern else str(path)


def split_key(key: str) -> tuple[Path, str]:
    """Return the path and the glob pattern, which is empty for a file."""
    path, _, pattern = key.partition(_SEPARATOR)
    return Path(path or "/"), pattern.lstrip("/")


def make_key_relative(key: str, directory: Path | None) -> str:
    """Return `key` relative to `directory` if it is inside it, and unchanged otherwise."""
    path, pattern = split_key(key)
    is_inside = directory and path.is_relative_to(directory)
    return join_key(os.path.relpath(path, directory), pattern) if is_inside else key


def format_key(key: str, directory: Path | None) -> str:
    """Return the name of the input for a message."""
    path, pattern = split_key(make_key_relative(key, directory))
    return f"the listing of {path / pattern}" if pattern else str(path)


def compute_input_digest(key: str) -> str:
    """Return the current digest of the input, or `MISSING` if it cannot be read."""
    path, pattern = split_key(key)
    try:
        if pattern:
            entries = (entry for entry in path.glob(pattern) if not is_generated(entry, path))
            return compute_json_digest(sorted(str(entry.relative_to(path)) for entry in entries))
        stat = path.stat()
        return _compute_file_digest(path, stat.st_ino, stat.st_size, stat.st_ctime_ns)
    except (OSError, SyntaxError, ValueError):
        return MISSING


@lru_cache(maxsize=2**17)
def _compute_file_digest(path: Path, *_version: int) -> str:
    return compute_content_digest(path)


def is_generated(entry: Path, root: Path) -> bool:
    """Return whether, below `root`, `entry` is hidden, a bytecode cache or part of a store."""
    names = entry.relative_to(root).parts
    if any(name.startswith(".") or name == "__pycache__" for name in names):
        return True
    return any(root.joinpath(*names[: n + 1], _STORE_MARKER).exists() for n in range(len(names)))


def exclude_outputs[Value](
    inputs: Mapping[str, Value], outputs: Collection[str]
) -> dict[str, Value]:
    """Return `inputs` without the files in `outputs`, and the listings that contain one."""

    def is_output(key: str) -> bool:
        directory, pattern = split_key(key)
        if not pattern:
            return key in outputs
        parent_pattern, _, name_pattern = pattern.rpartition("/")
        return any(
            (file.is_relative_to(directory) if parent_pattern else file.parent == directory)
            and fnmatchcase(file.name, name_pattern)
            for file in map(Path, outputs)
        )

    return {key: value for key, value in inputs.items() if not is_output(key)}
