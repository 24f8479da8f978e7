"""Tracking the files that plugins read, list and write, in this process and in its forks."""

import fcntl
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from detectors.plugins import file_access_tracking
from detectors.plugins.input_digests import compute_input_digest, is_generated, join_key
from detectors.plugins.native_io import READ_EVENT, WRITE_EVENT, install_audit_wrappers

_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_GLOB_EVENTS = ("glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob")
_LISTING_EVENTS = ("os.listdir", "os.scandir")
_TEMP_EVENTS = ("tempfile.mkdtemp", "tempfile.mkstemp")
_FILE_EVENTS = ("open", "os.rename", "sqlite3.connect", READ_EVENT, WRITE_EVENT)
_EVENTS = frozenset((*_GLOB_EVENTS, *_LISTING_EVENTS, *_TEMP_EVENTS, *_FILE_EVENTS))
# Datasets have their own digest, and what a compiler reads does not change a result.
_IGNORED_CALLEES = ("detectors.engine.batches", "torch._dynamo", "torch._inductor", "triton")
_DATASET_READERS = "detectors.data.formats"
_PREFIXES = ("/", "/usr", "/usr/local", "/usr/local/cuda", sys.prefix, sys.base_prefix)
_SOFTWARE_DIRECTORIES = tuple(
    f"{Path(prefix, name)}/" for prefix in _PREFIXES for name in ("bin", "include", "lib", "lib64")
)
_ALL_ENTRIES = ("*", "*.*", "**/*", "**/*.*")

_trackers: list["AccessTracker"] = []


@dataclass
class Accesses:
    """The inputs and outputs of plugins, by absolute key.

    An input has several digests if it changed between two reads.
    """

    inputs: dict[str, set[str]] = field(default_factory=dict)
    outputs: set[str] = field(default_factory=set)

    def update(self, other: "Accesses") -> None:
        """Add the inputs and outputs of `other`."""
        for key, digests in other.inputs.items():
            self.inputs.setdefault(key, set()).update(digests)
        self.outputs |= other.outputs


class AccessTracker:
    """Recorder of plugin file accesses, which it logs to the file `descriptor`.

    Forks inherit the descriptor and append to the file, so data loaders need no other channel.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._offset = descriptor, 0
        # Plugin frames that are already on the stack did not cause the accesses that follow.
        self._outer_frames = set(_walk_stack(sys._getframe()))
        self._logged: set[tuple[str, str | None]] = set()
        self._temp_paths: set[Path] = set()
        self._listing_times: dict[str, int] = {}
        self._project_listings: dict[Path, str] = {}  # directory -> "" or "**/"

    def collect_accesses(self) -> Accesses:
        """Return the accesses since the previous call."""
        size = os.fstat(self._descriptor).st_size - self._offset
        *lines, _incomplete = os.pread(self._descriptor, size, self._offset).split(b"\n")
        self._offset += sum(len(line) + 1 for line in lines)
        accesses = Accesses()
        for key, digest in map(json.loads, lines):
            if digest is None:
                accesses.outputs.add(key)
            else:
                accesses.inputs.setdefault(key, set()).add(digest)
        return accesses

    def handle_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        """Log the access that the audit `event` reports, if a plugin caused it."""
        name = arguments[1 if event == "os.rename" else 0]
        plugin_frame = file_access_tracking.find_plugin_frame(frame)
        if isinstance(name, int) or not plugin_frame or plugin_frame in self._outer_frames:
            return
        stack = list(_walk_stack(frame))
        callees = stack[: stack.index(plugin_frame)]
        if _has_module(stack, _DATASET_READERS) or _has_module(callees, _IGNORED_CALLEES):
            return
        path, pattern = _parse_path(event, os.fsdecode(name or "."), arguments)
        plugin_file = Path(plugin_frame.f_code.co_filename)
        if event in _TEMP_EVENTS:
            self._temp_paths.add(path)
        elif self._is_ignored(path, plugin_file):
            return
        elif event in ("os.rename", WRITE_EVENT) or (
            event == "open" and arguments[2] & _WRITE_FLAGS
        ):
            self._log_access(str(path), None)
        elif not pattern:
            self._log_read(path)
        elif event in _GLOB_EVENTS or not _is_implicit_listing(callees):
            self._log_listing(path, pattern, plugin_file)

    def _is_ignored(self, path: Path, plugin_file: Path) -> bool:
        return (
            "__pycache__" in path.parts
            or not self._temp_paths.isdisjoint((path, *path.parents))
            or f"{path}/".startswith(_SOFTWARE_DIRECTORIES)
            or file_access_tracking.is_machine_file(path.resolve(), plugin_file)
        )

    def _log_read(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            return
        self._log_access(str(path), compute_input_digest(str(path)))
        for directory, prefix in list(self._project_listings.items()):
            if path.suffix and (directory in path.parents if prefix else directory == path.parent):
                self._log_pattern(directory, f"{prefix}*{path.suffix}")

    def _log_listing(self, directory: Path, pattern: str, plugin_file: Path) -> None:
        if pattern in _ALL_ENTRIES and directory in (Path.cwd(), *plugin_file.parents):
            # Logs and tables are written there too, so only the suffixes that are read count.
            self._project_listings[directory] = pattern[: pattern.rfind("/") + 1]
        elif not any(
            root in directory.parents and is_generated(directory, root)
            for root in self._project_listings
        ):
            self._log_pattern(directory, pattern)

    def _log_pattern(self, directory: Path, pattern: str) -> None:
        key = join_key(directory, pattern)
        change_time = directory.stat().st_ctime_ns if directory.exists() else 0
        if self._listing_times.get(key) != change_time:
            self._listing_times[key] = change_time
            self._log_access(key, compute_input_digest(key))

    def _log_access(self, key: str, digest: str | None) -> None:
        """`digest` is None for an output."""
        if (key, digest) not in self._logged:
            self._logged.add((key, digest))
            os.write(self._descriptor, json.dumps([key, digest]).encode() + b"\n")


@contextmanager
def track_accesses() -> Iterator[AccessTracker]:
    """Yield a tracker that records the file accesses of plugins in the block."""
    _install_hooks()
    with tempfile.TemporaryFile() as log:
        fcntl.fcntl(log, fcntl.F_SETFL, fcntl.fcntl(log, fcntl.F_GETFL) | os.O_APPEND)
        _trackers.append(tracker := AccessTracker(log.fileno()))
        try:
            yield tracker
        finally:
            _trackers.remove(tracker)


@cache
def _install_hooks() -> None:
    install_audit_wrappers()
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and _trackers and not file_access_tracking.is_suspended():
        # An inaccessible path must fail in the plugin's own call, and not in this hook.
        with file_access_tracking.suspend_hooks(), suppress(PermissionError):
            _trackers[-1].handle_event(event, arguments, sys._getframe(1))


def _parse_path(event: str, name: str, arguments: tuple[Any, ...]) -> tuple[Path, str]:
    """Return the absolute path, with symbolic links kept, and the glob pattern if there is one."""
    pattern = "*" if event in _LISTING_EVENTS else ""
    if event == "glob.glob/2":
        components = Path(os.fsdecode(arguments[2] or "."), name).parts
        wildcards = (n for n, text in enumerate(components) if re.search(r"[*?[]", text))
        first = next(wildcards, len(components) - 1)
        name, pattern = str(Path(*components[:first])), "/".join(components[first:])
    elif event in _GLOB_EVENTS:
        pattern = f"**/{arguments[1]}" if event.endswith("rglob") else str(arguments[1])
    # Before 3.13, pathlib matches only directories with a final `**`.
    pattern = f"{pattern}/*" if pattern.endswith("**") else pattern
    path = Path(name).absolute()
    return path.parent.resolve() / path.name if ".." in path.parts else path, pattern


def _walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _has_module(frames: list[FrameType], prefixes: str | tuple[str, ...]) -> bool:
    return any(str(frame.f_globals.get("__name__")).startswith(prefixes) for frame in frames)


def _is_implicit_listing(callees: list[FrameType]) -> bool:
    """Return whether an import lists the directory, or a glob that has its own event."""
    is_glob = any(frame.f_code.co_name in ("glob", "rglob") for frame in callees)
    return is_glob or _has_module(callees, ("glob", "importlib", "_frozen_importlib"))
