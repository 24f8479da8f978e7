"""Reading an archive: a zip file with the part of a store that a table and report need."""

import atexit
import json
import re
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

from detectors.base.errors import InputError, translate_os_errors
from orchestrator.store import Store
from orchestrator.store.layout import WEIGHTS_FILE_NAME
from orchestrator.store.manifest import Manifest

ARCHIVE_SUFFIX = ".zip"
# Limits on the entries that are extracted for a table, which exclude weights.
MAX_TOTAL_BYTES, MAX_FILE_BYTES, MAX_FILE_COUNT = 4_000_000_000, 500_000_000, 500_000

_SAFE_NAME_PATTERN = re.compile(r"[\w@+-][\w@+.-]*")
_INDEX_FILE_NAME = "contents.json"
_EXTRACTED_PREFIXES = (_INDEX_FILE_NAME, "store.json", "studies/", "runs/")


def is_archive(name: object) -> bool:
    """Return whether `name` has the file suffix of an archive."""
    return str(name).lower().endswith(ARCHIVE_SUFFIX)


def write_index(archive: zipfile.ZipFile, output: Path) -> None:
    """Add the list of entries that `open_archive` requires to `archive`, and check its size."""
    archive.writestr(
        _INDEX_FILE_NAME, json.dumps([entry.filename for entry in _list_extracted_entries(archive)])
    )
    _check_size(_list_extracted_entries(archive), output)


def open_archive(file: Path) -> tuple[Manifest, Store]:
    """Extract `file` to a temporary store, and return its manifest and that store.

    The store is deleted when this process exits. Source files and weights are not extracted.
    """
    temp_directory = Path(tempfile.mkdtemp(prefix="detsweep-pack-"))
    atexit.register(shutil.rmtree, temp_directory, ignore_errors=True)
    try:
        with translate_os_errors("read", file), zipfile.ZipFile(file) as archive:
            _check_size(entries := _list_extracted_entries(archive), file)
            for entry in entries:
                _check_entry(entry, file)
            archive.extractall(temp_directory, entries)
        expected_names = json.loads((temp_directory / _INDEX_FILE_NAME).read_bytes())
        if missing_names := set(expected_names) - {entry.filename for entry in entries}:
            raise InputError(f"is incomplete: it lacks {min(missing_names)}", source=file)
        store = Store(temp_directory)
        manifests = store.list_manifests() if store.exists() else {}
        (manifest,) = manifests.values()
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"is damaged, or is not a zip file: {error}", source=file) from None
    except (ValueError, KeyError, TypeError, FileNotFoundError):
        raise InputError(
            "is not an archive that this version of `detsweep pack` writes", source=file
        ) from None
    names = [name for run in manifest.runs for name in (run.id, run.evaluation)]
    if not all(
        map(_SAFE_NAME_PATTERN.fullmatch, [*names, *(row.data.protocol for row in manifest.rows)])
    ):
        raise InputError(
            "has a run id, evaluation key or protocol that is not a safe file name", source=file
        )
    return manifest, store


def _list_extracted_entries(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    files = (entry for entry in archive.infolist() if not entry.is_dir())
    return [
        e
        for e in files
        if e.filename.startswith(_EXTRACTED_PREFIXES) and not e.filename.endswith(WEIGHTS_FILE_NAME)
    ]


def _check_size(entries: list[zipfile.ZipInfo], file: Path) -> None:
    """Check the declared sizes, which suffices because zipfile extracts no more than that."""
    sizes = [entry.file_size for entry in entries]
    for actual, limit, unit in (
        (len(sizes), MAX_FILE_COUNT, "files"),
        (sum(sizes), MAX_TOTAL_BYTES, "bytes when unpacked"),
        (max(sizes, default=0), MAX_FILE_BYTES, "bytes in one file"),
    ):
        if actual > limit:
            raise InputError(f"has {actual:,} {unit}, over the limit of {limit:,}", source=file)


def _check_entry(entry: zipfile.ZipInfo, file: Path) -> None:
    if ".." in entry.filename.split("/"):
        raise InputError(f"has an entry outside the archive root: {entry.filename!r}", source=file)
    # zipfile decompresses other methods with no limit on memory.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{entry.filename!r} should be compressed with Deflate", source=file)
