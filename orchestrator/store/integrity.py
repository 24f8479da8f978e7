"""Verifying a run's weights file without torch, and caching the result by file version."""

import hashlib
import json
import zlib
from contextlib import suppress
from pathlib import Path

import safetensors

from detectors.base.files import compute_json_digest, get_cache_directory, write_json
from detectors.base.storage import Location
from orchestrator.store.records import FileVersion, Provenance

RESTORE_HINT = "run its study again to restore them"
_HEADER_LENGTH_BYTES = 8
_WEIGHTS_FIELDS = {"weights_checksum", "weights_sha256", "weights_version"}


def get_file_version(file: Location) -> FileVersion | None:
    """Return the size and timestamps of `file`, or None if it does not exist."""
    # `exists` retries during an object store's outage.
    if not (file.exists() and (info := file.filesystem.get_file_info(file.path)).is_file):
        return None
    # Unlike mtime, ctime cannot be set by a program that restores timestamps.
    ctime_ns = Path(file.path).stat().st_ctime_ns if file.is_local else 0
    return info.size, info.mtime_ns, ctime_ns


def verify_weights(file: Location, provenance: Provenance | None, *, use_cache: bool) -> bool:
    """Return whether `file` exists and matches its checksums.

    With `use_cache`, a file version that was already written or verified is not read again.
    """
    try:
        if (version := get_file_version(file)) is None:
            return False
        expected = provenance and provenance.model_dump(include=_WEIGHTS_FIELDS)
        key = compute_json_digest([version, expected])
        cache_file = (
            get_cache_directory() / "verified-weights" / f"{compute_json_digest(str(file))}.json"
        )
        if use_cache:
            with suppress(OSError, ValueError, KeyError):
                return json.loads(cache_file.read_bytes())[key]
            if provenance and provenance.weights_version == version:
                return True
        is_intact = _has_valid_checksums(file.read_bytes(), provenance)
    except FileNotFoundError:
        return False
    with suppress(OSError):  # a read-only cache only makes the next check slower
        write_json(cache_file, {key: is_intact})
    return is_intact


def _has_valid_checksums(content: bytes, provenance: Provenance | None) -> bool:
    if provenance and provenance.weights_sha256:
        return hashlib.sha256(content).hexdigest() == provenance.weights_sha256
    # Without `weights_sha256`, the header must parse and the tensors must match their CRC-32.
    try:
        tensors = dict(safetensors.deserialize(content))
        header_end = _HEADER_LENGTH_BYTES + int.from_bytes(content[:_HEADER_LENGTH_BYTES], "little")
        header = json.loads(content[_HEADER_LENGTH_BYTES:header_end])
        metadata = json.loads(header["__metadata__"]["detsweep"])
    except (ValueError, LookupError, TypeError, safetensors.SafetensorError):
        return False
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name]["data"], checksum)
    expected = provenance.weights_checksum if provenance else None
    return metadata.get("checksum") == checksum == expected or (
        expected is None and metadata.get("checksum", checksum) == checksum
    )
