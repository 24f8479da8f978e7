"""Files and directories on a local or shared disk, or at a `pyarrow.fs` URI."""

import errno
import json
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Self

from pyarrow import fs

from detectors.base.errors import InputError
from detectors.base.files import expand_user, replace_atomically

_RETRY_TIMEOUT_SECONDS = 120
_MAX_READ_ATTEMPTS = 100
_CONNECTION_ERROR = "NETWORK_CONNECTION"
# A response to HEAD has no body with an error code, so the HTTP status is matched too.
_TRANSIENT_ERROR = re.compile(
    r"AWS Error (SLOW_DOWN|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|THROTTLING|REQUEST_TIMEOUT)"
    r"|HTTP status (408|429|50[0234])"
)
# File system types that have responded to this process. Until one has, a connection error indicates
# a wrong address and is not retried.
_reached_filesystem_types: set[str] = set()


class StorageWriteError(OSError):
    """A write failure that would affect every run, and therefore aborts the command."""

    @classmethod
    def find_in_chain(cls, error: BaseException | None) -> Self | None:
        """Return the first instance of this class in the exception chain of `error`, or None."""
        if error is None or isinstance(error, cls):
            return error
        return cls.find_in_chain(error.__cause__ or error.__context__)


class DiskFullError(StorageWriteError):
    """The disk is full or its quota is exceeded."""

    pass


def reject_uri_credentials(uri: str) -> None:
    """Raise InputError if `uri` has credentials, since it is logged and sent to every node."""
    if "://" in uri and re.search(r"(?i)@|[?&][^=]*(secret|password|token|sig)", uri):
        raise InputError("give credentials in the environment, not in the URI", "--store")


@dataclass(frozen=True)
class Location:
    """A path on a `pyarrow.fs` file system."""

    filesystem: fs.FileSystem
    path: str
    # Called before each write or removal at or below `path`. It raises to forbid the operation.
    guard: Callable[[], None] | None = field(default=None, compare=False)

    @classmethod
    def from_uri(cls, uri: str | Path) -> Self:
        """Return the location of `uri`, which may also be a local path."""
        if "://" not in str(uri):
            return cls(fs.LocalFileSystem(), str(expand_user(uri).resolve()))
        reject_uri_credentials(str(uri))
        try:
            filesystem, path = fs.FileSystem.from_uri(uri)
        except (ValueError, OSError) as error:
            raise InputError(str(error), "--store") from None
        return cls(filesystem, path.rstrip("/"))

    def __truediv__(self, name: str) -> Self:
        return self.with_path(f"{self.path}/{name}")

    def with_path(self, path: str) -> Self:
        """Return the location of `path` on the same file system, with the same guard."""
        return type(self)(self.filesystem, path, self.guard)

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.filesystem.type_name}://{self.path}"

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def exists(self) -> bool:
        """Return whether a file or directory exists at this location."""
        return (
            self._call_with_retries(self.filesystem.get_file_info, self.path).type
            != fs.FileType.NotFound
        )

    def invalidate_lookup_cache(self) -> None:
        """Open each parent directory, since NFS caches failed lookups for up to a minute."""
        if not self.is_local:
            return
        for directory in reversed(Path(self.path).parents):
            with suppress(OSError):
                os.scandir(directory).close()

    def list_entries(self, *, recursive: bool = False) -> list[fs.FileInfo]:
        """Return this directory's entries, except hidden ones such as files being written."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        entries = self._call_with_retries(self.filesystem.get_file_info, selector)
        return [info for info in entries if not info.base_name.startswith(".")]

    def list_names(self) -> list[str]:
        """Return the sorted names of this directory's entries."""
        return sorted(info.base_name for info in self.list_entries())

    def list_files(self) -> list[str]:
        """Return the sorted relative paths of all files below this directory."""
        paths = (info.path for info in self.list_entries(recursive=True) if info.is_file)
        return sorted(path.removeprefix(f"{self.path}/") for path in paths)

    def read_prefix(self, byte_count: int) -> tuple[bytes, int]:
        """Return up to `byte_count` bytes from the start of the file, and the file's size."""

        def read() -> tuple[bytes, int]:
            with self.filesystem.open_input_file(self.path) as file:
                return file.read(min(byte_count, file.size())), file.size()

        return self._call_with_retries(read)

    def read_bytes(self) -> bytes:
        """Return the file's content."""
        return self._call_with_retries(self._read_content)

    def _read_content(self) -> bytes:
        """Read the file, and repeat the read if a remote object's size has changed.

        pyarrow requests the size and then that many bytes, and the object may be replaced in
        between.
        """
        for _ in range(_MAX_READ_ATTEMPTS):
            with self.filesystem.open_input_file(self.path) as file:
                content = file.read()
            if self.is_local or self.filesystem.get_file_info(self.path).size == len(content):
                return content
        raise OSError(f"{self} was modified during every attempt to read it")

    def write_bytes(self, content: bytes) -> None:
        """Write `content` atomically: readers see either the old content or the new."""
        if not self.is_local:
            self._call_with_retries(self._upload_content, content)
            return
        self._call_guard()
        try:
            with replace_atomically(Path(self.path)) as temp_path:
                temp_path.write_bytes(content)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise DiskFullError(
                f"the disk is full, so {self} was not written. Earlier results are intact: "
                "free some space, and run the same command again"
            ) from None

    def _upload_content(self, content: bytes) -> None:
        self._call_guard()
        # An object appears only when its upload is complete.
        with self.filesystem.open_output_stream(self.path, compression=None) as stream:
            stream.write(content)

    def _call_with_retries[T](self, request: Callable[..., T], *arguments: object) -> T:
        """Return `request(*arguments)`, retrying transient object store errors for two minutes."""
        filesystem_type = self.filesystem.type_name
        deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
        delays = chain((1, 2, 4), repeat(8))
        while True:
            try:
                result = request(*arguments)
            except OSError as error:
                is_connection_error = (
                    filesystem_type in _reached_filesystem_types and _CONNECTION_ERROR in str(error)
                )
                is_transient = is_connection_error or _TRANSIENT_ERROR.search(str(error))
                if self.is_local or not is_transient or time.monotonic() > deadline:
                    raise
                time.sleep(next(delays))
            else:
                _reached_filesystem_types.add(filesystem_type)
                return result

    def read_json(self) -> Any:
        """Return the parsed JSON, or None if the file does not exist."""
        try:
            return json.loads(self.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise InputError(
                f"is damaged ({error}); delete it to regenerate it", source=self
            ) from None

    def write_json(self, value: object) -> None:
        """Write `value` as JSON, atomically."""
        self.write_bytes(json.dumps(value, allow_nan=False).encode())

    def copy_to(self, destination: Self, names: Iterable[str]) -> None:
        """Copy the files `names` from this directory to `destination`."""
        for name in names:
            (destination / name).write_bytes((self / name).read_bytes())

    def remove(self) -> None:
        """Delete the file, if it exists."""
        self._call_with_retries(self._delete_file)

    def _delete_file(self) -> None:
        self._call_guard()
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(self.path)

    def _call_guard(self) -> None:
        """Call `guard`. Every attempt does so, since a lock may expire during an outage."""
        if self.guard:
            self.guard()
