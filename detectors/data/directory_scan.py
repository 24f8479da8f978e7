"""Scanning of dataset directories for layouts and images, with change detection."""

import codecs
import os
import time
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from detectors.base.errors import InputError
from detectors.data import cache
from detectors.data.split_names import select_split_names

_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
IMAGE_SUFFIXES = (*_JPEG_SUFFIXES, ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MAX_TEXT_BYTES = 256_000_000

_NON_DATASET_MARKERS = {
    "store.json",
    "pyvenv.cfg",
    "conda-meta",
}  # marks a store or a Python environment
_TOOL_DIRECTORIES = ("node_modules", "__pycache__")


def strip_suffix(name: str) -> str:
    """Return `name` without its last suffix, keeping any directories."""
    return name.rpartition(".")[0] or name


def get_basename(name: str) -> str:
    """Return the part of `name` after its last slash."""
    return name.rpartition("/")[2]


def read_file_head(path: Path) -> bytes:
    """Return the first 64 KiB of `path` without a UTF-8 BOM, for file type detection."""
    with path.open("rb") as file:
        return file.read(65_536).removeprefix(codecs.BOM_UTF8)


def _list_directory(path: str | Path) -> tuple[list[str], list[str]]:
    """Return the file names and subdirectory names in `path`, except hidden ones and `__MACOSX`."""
    names: tuple[list[str], list[str]] = ([], [])
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                if entry.name[0] != "." and entry.name != "__MACOSX":
                    names[entry.is_dir()].append(entry.name)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise InputError(f"cannot be listed: {error.strerror}", source=path) from None
    return names


class Directory:
    """A directory whose listing is cached, so that all format detectors share one scan."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name

    @cached_property
    def _listing(self) -> tuple[list[str], list[str]]:
        return _list_directory(self.path) if os.access(self.path, os.R_OK) else ([], [])

    @cached_property
    def subdirectories(self) -> list["Directory"]:
        return [Directory(self.path / name) for name in sorted(self._listing[1])]

    @property
    def split_directories(self) -> list["Directory"]:
        """The subdirectories whose names are split names."""
        names = select_split_names(self._listing[1])
        return [directory for directory in self.subdirectories if directory.name in names]

    @property
    def split_lists(self) -> dict[str, Path]:
        """The text files whose stems are split names, by stem."""
        lists = {strip_suffix(name): name for name in self.iter_names(".txt")}
        return {stem: self.path / lists[stem] for stem in sorted(select_split_names(lists))}

    def find_child(self, *names: str) -> "Directory | None":
        """Return the first of the subdirectories `names` that exists, ignoring case."""
        children_by_name = {
            directory.name.lower(): directory for directory in reversed(self.subdirectories)
        }
        return next(
            (children_by_name[name.lower()] for name in names if name.lower() in children_by_name),
            None,
        )

    def iter_names(self, *suffixes: str) -> Iterator[str]:
        """Return an iterator over the file names that end with one of the lowercase `suffixes`."""
        return (name for name in self._listing[0] if name.lower().endswith(suffixes))

    def list_files(self, *suffixes: str) -> list[Path]:
        """Return the sorted paths of the files that end with one of the lowercase `suffixes`."""
        return [self.path / name for name in sorted(self.iter_names(*suffixes))]

    def has_files(self, *suffixes: str) -> bool:
        """Return whether a file name ends with one of the lowercase `suffixes`."""
        return any(self.iter_names(*suffixes))


class FileTracker:
    """Reads files for a dataset reader and records their stamps, to detect later changes."""

    def __init__(self) -> None:
        self.stamps: dict[str, tuple[int, int, int, int]] = {}

    def get_size(self, path: str | Path) -> int:
        """Track `path`, and return its size in bytes, or -1 if it does not exist."""
        return self.stamps.setdefault(str(path), cache.read_stamp(path))[0]

    def exists(self, path: str | Path) -> bool:
        """Track `path`, and return whether it exists."""
        return self.get_size(path) >= 0

    def track_paths(self, *paths: Path) -> None:
        """Record the stamps of `paths`."""
        for path in paths:
            self.get_size(path)

    def read_bytes(self, path: str | Path, max_bytes: int) -> bytes:
        """Return the content of `path`.

        Raise InputError if it is unreadable or exceeds `max_bytes`.
        """
        if self.get_size(path) > max_bytes:
            raise InputError(f"is over the limit of {max_bytes:,} bytes", source=path)
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than this)
                return file.read()
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}", source=path) from None

    def read_text(self, path: str | Path) -> str:
        """Return the content of `path`, decoded as UTF-8 with an optional BOM."""
        try:
            return self.read_bytes(path, MAX_TEXT_BYTES).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError("is not UTF-8 text; save it as UTF-8", source=path) from None

    def read_lines(self, path: str | Path) -> list[tuple[int, str]]:
        """Return (line number, stripped line) for each non-blank line of `path`."""
        lines = map(str.strip, self.read_text(path).splitlines())
        return [(line_number, line) for line_number, line in enumerate(lines, 1) if line]

    def read_list_entries(self, path: Path, is_name: Callable[[str], bool]) -> list[str]:
        """Return the entries of the list file `path`, with forward slashes.

        A line that starts with `#` is a comment, unless `is_name` accepts it.
        """
        lines = (line.replace("\\", "/") for _, line in self.read_lines(path))
        return [line for line in lines if not line.startswith("#") or is_name(line)]

    def walk_directories(
        self, top: Path, recursive: bool = True
    ) -> Iterator[tuple[Path, list[str]]]:
        """Yield `top` and, if `recursive`, each directory below it, with its file names."""
        pending, visited = [top], set()
        while pending:
            directory = pending.pop()
            if self.exists(directory) and (real_path := directory.resolve()) not in visited:
                visited.add(real_path)  # symbolic links may form a cycle
                files, subdirectories = (
                    _list_directory(real_path)
                    if directory == top or os.access(real_path, os.R_OK)
                    else ([], [])
                )
                if directory == top or _NON_DATASET_MARKERS.isdisjoint(files + subdirectories):
                    yield directory, files
                    included = (
                        name
                        for name in subdirectories
                        if recursive and name not in _TOOL_DIRECTORIES
                    )
                    pending += [directory / name for name in sorted(included, reverse=True)]

    def find_files(self, top: Path, suffixes: tuple[str, ...]) -> list[str]:
        """Return the sorted paths, relative to `top`, of its files with one of `suffixes`."""
        paths: list[str] = []
        for directory, files in self.walk_directories(top):
            prefix = get_path_prefix(directory, top)
            paths += [prefix + name for name in files if name.lower().endswith(suffixes)]
        return sorted(paths)


def get_or_build_entry(
    kind: str, key: object, root: Path, build_entry: Callable[[FileTracker], cache.CacheEntry]
) -> cache.CacheEntry:
    """Return the cached result of `build_entry`, rebuilding it if a tracked file has changed.

    The entry lists the tracked files under the key `watched`.
    """
    path = cache.get_entry_path(kind, key)
    entry = cache.read_entry(path)
    if entry and np.array_equal(
        entry["cache.stamps"], cache.read_stamps(root, entry["watched"].tolist())
    ):
        return entry
    file_tracker, started_ns, prefix = FileTracker(), time.time_ns(), f"{root}/"
    entry = build_entry(file_tracker)
    file_stamps = np.array(list(file_tracker.stamps.values()), np.int64).reshape(-1, 4)
    tracked_files = [os.fsencode(file.removeprefix(prefix)) for file in file_tracker.stamps]
    entry |= {
        "watched": np.array(tracked_files, np.bytes_),
        "cache.stamps": cache.invalidate_recent_stamps(file_stamps, started_ns),
    }
    cache.write_entry(path, entry)
    return entry


def resolve_case_insensitive(path: Path) -> Path:
    """Return `path` if it exists, or else an existing path that differs only in case, if any."""
    if path.exists() or path == path.parent:
        return path
    parent = Directory(resolve_case_insensitive(path.parent))
    names = [
        *(directory.name for directory in parent.subdirectories),
        *parent.iter_names(path.name.lower()),
    ]
    return parent.path / next((n for n in names if n.lower() == path.name.lower()), path.name)


def get_path_prefix(directory: Path, root: Path) -> str:
    """Return the prefix that makes a name in `directory` a path that can be joined to `root`."""
    if directory == root:
        return ""
    return f"{directory.relative_to(root) if directory.is_relative_to(root) else directory}/"


class ImageLookup:
    """The images of one directory, indexed by the stem of their label file."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._by_stem = _group_by_key((strip_suffix(name), name) for name in names)

    @cached_property
    def _by_normalized_stem(self) -> dict[str, list[str]]:
        return _group_by_key((_normalize_stem(strip_suffix(name)), name) for name in self.names)

    def find_images(self, stem: str) -> list[str]:
        """Return the images that match `stem`.

        Without an exact match, the subdirectory, case and Unicode form may differ.
        """
        if exact_matches := self._by_stem.get(stem):
            return exact_matches
        approximate_matches = self._by_normalized_stem.get(_normalize_stem(stem), [])
        directory = stem.rpartition("/")[0]
        # Sequences reuse frame names, so a file in a sibling directory is a different image.
        return [
            name
            for name in approximate_matches
            if not directory or name.rpartition("/")[0] in ("", directory)
        ]


def _normalize_stem(stem: str) -> str:
    return unicodedata.normalize("NFC", get_basename(stem)).casefold()


def _group_by_key(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key, name in pairs:
        groups[key].append(name)
    return groups
