"""Memory-mapped cache entries, and the file stamps that detect stale entries."""

import hashlib
import json
import os
import time
from array import array
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from detectors.base.errors import InputError
from detectors.base.files import compute_json_digest, get_cache_directory, replace_atomically

CacheEntry = dict[str, Any]  # arrays and JSON values

_VERSION = 7  # increment when a reader's output changes for the same files
_CLOCK_TICK_NS = 20_000_000
_MISSING_STAMP = (-1, 0, 0, 0)


def get_entry_path(kind: str, key: object) -> Path:
    """Return the cache file of the entry with this `kind` and JSON-serializable `key`."""
    return get_cache_directory() / "datasets" / f"{kind}-{compute_json_digest([_VERSION, key])}"


def write_entry(path: Path, entry: Mapping[str, Any]) -> None:
    """Write `entry` as Arrow byte tensors: a JSON header, then the arrays.

    The write is atomic, so concurrent writers are safe.
    """
    arrays = {name: value for name, value in entry.items() if isinstance(value, np.ndarray)}
    json_values = {name: value for name, value in entry.items() if name not in arrays}
    array_specs = [(name, value.dtype.str, value.shape) for name, value in arrays.items()]
    header = np.frombuffer(json.dumps([json_values, array_specs]).encode(), np.uint8)
    try:
        with replace_atomically(path) as temp_path, pa.OSFile(str(temp_path), "wb") as file:
            for content in map(_view_as_bytes, (header, *arrays.values())):
                pa.ipc.write_tensor(pa.Tensor.from_numpy(content), file)
    except OSError as error:
        message = f"cannot write the cache: {error}; set DETSWEEP_CACHE to another directory"
        raise InputError(message, source=path.parent) from None


def read_entry(path: Path) -> CacheEntry | None:
    """Return the entry at `path`, or None if it is missing or corrupt.

    Its arrays are read-only, and shared between processes.
    """
    try:
        with pa.memory_map(str(path)) as file:
            entry, array_specs = json.loads(bytes(pa.ipc.read_tensor(file).to_numpy()))
            for name, dtype, shape in array_specs:
                entry[name] = np.ndarray(shape, dtype, pa.ipc.read_tensor(file).to_numpy())
    except (OSError, ValueError, TypeError):
        return None
    return entry


def compute_entry_digest(entry: Mapping[str, Any]) -> str:
    """Return a digest of the arrays and JSON values of `entry`."""

    def summarize_value(value: Any) -> Any:
        return (
            hashlib.sha256(_view_as_bytes(value).data).hexdigest()
            if isinstance(value, np.ndarray)
            else value
        )

    return compute_json_digest({name: summarize_value(value) for name, value in entry.items()})


def _view_as_bytes(value: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8)


def read_stamp(
    path: str | bytes | Path, directory_fd: int | None = None
) -> tuple[int, int, int, int]:
    """Return the size, inode, mtime and ctime of `path`. The size is -1 if it does not exist.

    The stamp changes whenever the file does, since no program can set ctime back.
    """
    try:
        status = os.stat(path, dir_fd=directory_fd)
    except (OSError, ValueError):
        return _MISSING_STAMP
    return status.st_size, status.st_ino >> 1, status.st_mtime_ns, status.st_ctime_ns


def read_stamps(root: Path, files: Iterable[bytes]) -> NDArray[np.int64]:
    """Return the (N, 4) stamps of `files`, which are relative to `root`."""
    values = array("q")
    directory_fd = os.open(root, os.O_RDONLY)  # avoids resolving `root` again for each file
    try:
        for file in files:
            values.extend(read_stamp(file, directory_fd))
    finally:
        os.close(directory_fd)
    return np.array(values, np.int64).reshape(-1, 4)


def invalidate_recent_stamps(file_stamps: NDArray[np.int64], started_ns: int) -> NDArray[np.int64]:
    """Return `file_stamps` with zeros for files changed since one clock tick before `started_ns`.

    Another edit within the same tick would leave such a stamp unchanged.
    """
    change_times = file_stamps[:, 3:]
    is_recent = (change_times > started_ns - _CLOCK_TICK_NS) & (
        change_times < time.time_ns() + _CLOCK_TICK_NS
    )
    return np.where(is_recent, 0, file_stamps)
