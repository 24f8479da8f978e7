"""Named locks, so that two commands on one store never do the same work at once.

Object stores have no atomic lock operation. A process therefore writes a lock file, checks for a
competing owner's, and deletes its own if there is one. A lock is valid while its owner is alive,
which other machines determine from its heartbeat.

An owner that was only suspended may resume after another process has acquired its locks. That
process deletes the owner's lease file, which the owner checks before every write.
"""

import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from detectors.base.errors import InputError
from detectors.base.storage import Location, StorageWriteError
from orchestrator.store.layout import StoreLayout

_HEARTBEAT_INTERVAL_SECONDS = 10
_HEARTBEAT_TIMEOUT_SECONDS = 90


class LeaseExpiredError(StorageWriteError):
    """Another process has acquired this process's locks, so this one must not write."""


def check_lease(lease: Location) -> None:
    """Raise LeaseExpiredError if the file `lease` has been deleted."""
    if not lease.exists():
        raise LeaseExpiredError(
            f"this command's lease expired after {_HEARTBEAT_TIMEOUT_SECONDS} s without a "
            f"heartbeat, "
            "and another process acquired its locks. It has stopped writing; run it again to resume"
        )


class LockManager:
    """The locks and the lease of one owner in a store."""

    def __init__(self, layout: StoreLayout) -> None:
        self._root, self._lock_files, self._owner_files = (
            layout.root,
            layout.lock_files,
            layout.lock_owners,
        )
        self._token = uuid.uuid4().hex
        self._acquired_names: set[str] = set()
        self._closed = threading.Event()
        self._heartbeat_thread: threading.Thread | None = None

    def get_lease_file(self, token: str) -> Location:
        """Return the lease file of the owner `token`."""
        return self._owner_files / f"{token}.lease"

    def open_lease(self) -> str:
        """Create the lease and start the heartbeat, unless it is running.

        Return the lease token.
        """
        if self._heartbeat_thread is None:
            self.get_lease_file(self._token).write_bytes(b"")
            self._write_heartbeat()
            self._heartbeat_thread = threading.Thread(target=self._run_heartbeat_loop, daemon=True)
            self._heartbeat_thread.start()
        return self._token

    def check_lease(self) -> None:
        """Raise LeaseExpiredError if this owner has opened a lease that no longer exists."""
        if self._heartbeat_thread:
            check_lease(self.get_lease_file(self._token))

    def list_locked_names(self) -> set[str]:
        """Return the names that any live owner has locked, including this one."""
        lock_entries = [entry.rpartition(".") for entry in self._lock_files.list_names()]
        live_tokens = {
            token for token in {token for *_, token in lock_entries} if self._is_owner_alive(token)
        }
        return {name for name, _, token in lock_entries if token in live_tokens}

    def try_acquire(self, name: str) -> bool:
        """Acquire the lock `name` without blocking.

        Return False if any owner, even this one, has it.
        """
        self.check_lease()
        if name in self._acquired_names or self._has_competing_owner(name):
            return False
        self.open_lease()
        (self._lock_files / f"{name}.{self._token}").write_bytes(b"")
        self._acquired_names.add(name)
        if self._has_competing_owner(name):
            self.release(name)
        return name in self._acquired_names

    def try_acquire_all(self, names: list[str]) -> bool:
        """Acquire all of the locks `names` or none, to avoid deadlock.

        Return whether it succeeded.
        """
        acquired = [name for name in names if self.try_acquire(name)]
        if acquired != names:
            for name in acquired:
                self.release(name)
        return acquired == names

    def release(self, name: str) -> None:
        """Release the lock `name`."""
        self._acquired_names.discard(name)
        (self._lock_files / f"{name}.{self._token}").remove()

    def close(self) -> None:
        """Stop the heartbeat, release every lock and delete the lease. It can be opened again."""
        self._closed.set()
        if self._heartbeat_thread is None:
            return
        self._heartbeat_thread.join()
        self._heartbeat_thread = None
        self._closed.clear()
        for name in list(self._acquired_names):
            self.release(name)
        self._remove_owner(self._token)

    def _remove_owner(self, token: str) -> None:
        self.get_lease_file(token).remove()
        (self._owner_files / token).remove()

    def _has_competing_owner(self, name: str) -> bool:
        """Return whether another live owner has the lock `name`. Dead owners' files are deleted."""
        for entry in self._lock_files.list_names():
            locked_name, _, token = entry.rpartition(".")
            if locked_name == name and token != self._token:
                if self._is_owner_alive(token):
                    return True
                self._remove_owner(token)
                (self._lock_files / entry).remove()
        return False

    def _is_owner_alive(self, token: str) -> bool:
        try:
            owner = (self._owner_files / token).read_json()
        except InputError:  # truncated by a copy of the store, since its owner writes it atomically
            return False
        if owner is None:
            return False
        if owner["machine"] == _get_pid_namespace_id():
            is_copy = owner.get("folder", self._get_root_inode()) != self._get_root_inode()
            return not is_copy and _get_process_start_time(owner["pid"]) == owner["started"]
        return time.time() - owner["beat"] < _HEARTBEAT_TIMEOUT_SECONDS

    def _get_root_inode(self) -> int | None:
        """Return the inode of a local store, which differs in a copy made while it was locked."""
        return Path(self._root.path).stat().st_ino if self._root.is_local else None

    def _write_heartbeat(self) -> None:
        owner = {
            "machine": _get_pid_namespace_id(),
            "pid": os.getpid(),
            "started": _get_process_start_time(os.getpid()),
        }
        (self._owner_files / self._token).write_json(
            owner | {"folder": self._get_root_inode(), "beat": time.time()}
        )

    def _run_heartbeat_loop(self) -> None:
        while not self._closed.wait(_HEARTBEAT_INTERVAL_SECONDS):
            with suppress(OSError):  # the next heartbeat may succeed
                self.check_lease()
                self._write_heartbeat()


def _get_process_start_time(pid: int) -> int | None:
    """Return the start time of process `pid` in centiseconds since boot, or None if it has exited.

    It is relative to boot so that a change of the system clock does not affect it.
    """
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round((process.create_time() - psutil.boot_time()) * 100)
    except psutil.Error:
        return None


@cache
def _get_pid_namespace_id() -> str:
    """Return an id of this pid namespace. Cloned machines and containers may share a host name."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()
        return f"{boot_id}:{Path('/proc/self/ns/pid').readlink()}"
    except OSError:  # not Linux
        return f"{socket.gethostname()}:{_get_process_start_time(1)}"
