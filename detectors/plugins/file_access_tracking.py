"""Tracking of the files that plugins read at run time, which import statements do not show.

Python reports every file that it opens or executes to an audit hook. The hook therefore covers a
changed `sys.path`, `spec_from_file_location`, `runpy`, `exec` and a plugin's own YAML files.
"""

import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

from detectors.base.files import compute_file_digest, get_cache_directory
from detectors.plugins.source_digests import LIBRARIES, Source, is_installed

_SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/etc", "/usr/share", sysconfig.get_path("stdlib"))
_CACHE_VARIABLES = ("HF_HOME", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")

file_digests: dict[Path, str] = {}  # file -> digest, when it was read
_training_reads: list[dict[Path, str]] = []
_plugin_files: set[str] = set()
_thread = threading.local()


def register_plugin_code(file: Path) -> None:
    """From now on, record what the code in `file` reads."""
    _install_hook()
    _plugin_files.add(str(file))


@contextmanager
def collect_training_reads() -> Iterator[dict[Path, str]]:
    """Yield the digests of the data files that plugins read in the block, after they are built."""
    digests: dict[Path, str] = {}
    _training_reads.append(digests)
    try:
        yield digests
    finally:
        _training_reads.pop()


def is_suspended() -> bool:
    """Return whether this thread is inside `suspend_hooks`."""
    return getattr(_thread, "is_suspended", False)


@contextmanager
def suspend_hooks() -> Iterator[None]:
    """Disable tracking in the block, so that an audit hook's own reads are not recorded."""
    _thread.is_suspended = True
    try:
        yield
    finally:
        _thread.is_suspended = False


def is_plugin_code(file: str | None) -> bool:
    """Return whether `file` is registered as plugin code."""
    return bool(file and _plugin_files) and str(_resolve_path(str(file))) in _plugin_files


def compute_content_digest(file: Path) -> str:
    """Return the digest of the syntax tree of a Python `file`, or of the bytes of any other."""
    return Source.read(file).digest if file.suffix == ".py" else compute_file_digest(file)


@contextmanager
def track_data_files(is_tracked: bool = True) -> Iterator[None]:
    """Record data files too, while a plugin is imported or built. Otherwise only code is."""
    previous, _thread.any_file = getattr(_thread, "any_file", False), is_tracked
    try:
        yield
    finally:
        _thread.any_file = previous


@cache
def _install_hook() -> None:
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(arguments[0], int):
        name = os.fsdecode(arguments[0]) if not arguments[2] & os.O_ACCMODE else ""
    elif event == "exec":
        name = getattr(arguments[0], "co_filename", "")
    else:
        return
    is_tracked = name.endswith((".py", ".pyc")) or (name and getattr(_thread, "any_file", False))
    if (is_tracked or (name and _training_reads)) and not is_suspended():
        with suspend_hooks():
            _record_read(
                name, sys._getframe(1), file_digests if is_tracked else _training_reads[-1]
            )


def find_plugin_frame(frame: FrameType | None) -> FrameType | None:
    """Return the innermost frame of a plugin, unless a library accesses a file for itself."""
    while frame and not is_plugin_code(frame.f_code.co_filename):
        if frame.f_globals.get("__name__") == "linecache":
            return None  # a warning or traceback reads a source line, which affects no result
        if frame.f_code.co_name == "<module>" and is_installed(Path(frame.f_code.co_filename)):
            return None  # a library is being imported
        frame = frame.f_back
    return frame


def _record_read(name: str, frame: FrameType | None, digests: dict[Path, str]) -> None:
    if is_installed(Path(name)) or not (frame := find_plugin_frame(frame)):
        return
    file = Path(name).resolve()
    if not file.is_file() or is_machine_file(file, Path(frame.f_code.co_filename)):
        return
    if file.suffix == ".pyc":
        # The bytecode cache misses an edit that keeps the file's size and mtime in seconds.
        with suppress(OSError, ValueError):
            if Path(source_from_cache(name)).exists():
                file.unlink()
        return
    digests[file] = compute_content_digest(file)
    if file.suffix == ".py":
        register_plugin_code(file)


def is_machine_file(file: Path, plugin_file: Path) -> bool:
    """Return whether `file` belongs to the system, a library or a cache."""
    packages = (getattr(sys.modules.get(name), "__path__", ()) for name in LIBRARIES)
    directories = [
        *_SYSTEM_DIRECTORIES,
        str(get_cache_directory()),
        *filter(None, map(os.getenv, _CACHE_VARIABLES)),
    ]
    directories += [directory for package in packages for directory in package]
    if is_installed(file) or any(
        file.is_relative_to(_resolve_path(directory)) for directory in directories
    ):
        return True
    # Such as ~/.cache and ~/.config, where libraries keep downloads and credentials.
    distinct_names = set(file.parts) - set(_resolve_path(str(plugin_file)).parts)
    return file.suffix not in (".py", ".pyc") and any(
        name.startswith(".") for name in distinct_names
    )


@cache
def _resolve_path(name: str) -> Path:
    return Path(name).resolve()
