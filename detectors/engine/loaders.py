"""Loader processes that prefetch batches for a GPU. They are reused across runs."""

import logging
import os
import pickle
import shutil
import tempfile
import traceback
import uuid
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader

from detectors.base import LOADER_COUNT_VARIABLE
from detectors.base.errors import InputError
from detectors.ops.torch_internals import tree_leaves
from detectors.plugins import describe_error

SHARED_MEMORY_PATH = "/dev/shm"
SHARED_MEMORY_HINT = "increase the container's shared memory, as with Docker's --shm-size=8g"
_RESERVED_BYTES = 32 * 2**20  # NCCL and Python's locks need shared memory too
_MAX_LOADERS = 256
_log = logging.getLogger(__name__)


def get_loader_count(device: torch.device) -> int:
    """Return the number of loader processes, which an environment variable can override.

    A GPU worker gets one per spare thread, and at least one. A CPU worker gets none.
    """
    if override := os.environ.get(LOADER_COUNT_VARIABLE):
        if not override.isdecimal() or int(override) > _MAX_LOADERS:
            raise InputError(
                f"should be a number from 0 to {_MAX_LOADERS}, not '{override}'",
                LOADER_COUNT_VARIABLE,
            )
        return int(override)
    return max(1, torch.get_num_threads() - 1) if device.type == "cuda" else 0


def count_warmup_steps(device: torch.device) -> int:
    """Return how many initial steps a timing excludes, for compilation and prefetching."""
    return 3 + 4 * get_loader_count(device) if device.type == "cuda" else 1


def prefetch_batches(
    source: Any, keys: Sequence[int], device: torch.device, *, has_plugins: bool
) -> Generator[Any, None, None]:
    """Yield `source[key]` for each of `keys`. With `has_plugins`, new loaders are forked."""
    cv2.setNumThreads(0)
    settings = (get_loader_count(device), device.type == "cuda")
    if not (settings[0] and keys):
        yield from (source[key] for key in keys)
    elif has_plugins:
        # A fork inherits the plugins as this process loaded them, so they need not be pickled.
        yield from LoaderPool(*settings, source).fetch_batches(keys)
    else:
        _idle_pools[:] = [pool for pool in _idle_pools if pool.settings == settings]
        pool = _idle_pools.pop() if _idle_pools else LoaderPool(*settings)
        with tempfile.NamedTemporaryFile(prefix=uuid.uuid4().hex) as file:
            pickle.dump(source, file)
            file.flush()
            yield from pool.fetch_batches(keys, file.name)
        _idle_pools.append(
            pool
        )  # skipped after an error or an early exit, which leave pending work


class LoaderPool:
    """A pool of persistent, forked `DataLoader` workers."""

    def __init__(self, worker_count: int, pin_memory: bool, source: Any = None) -> None:
        self.settings, self._requests = (worker_count, pin_memory), _Requests()
        fetcher: Any = _Fetcher(source)
        self._loader = DataLoader(
            fetcher,
            None,
            sampler=self._requests,
            num_workers=worker_count,
            pin_memory=pin_memory,
            persistent_workers=True,
            multiprocessing_context="fork",
        )

    def fetch_batches(self, keys: Sequence[int], file: str | None = None) -> Iterator[Any]:
        """Yield the values of `keys` from the source pickled in `file`, or the inherited one."""
        self._requests.keys, self._requests.file = keys, file
        for value in self._loader:
            if isinstance(value, Exception):
                raise value
            yield value


_idle_pools: list[LoaderPool] = []


@dataclass
class _Requests:
    keys: Sequence[int] = ()
    file: str | None = None

    def __iter__(self) -> Iterator[tuple[str | None, int]]:
        return ((self.file, key) for key in self.keys)


@dataclass
class _Fetcher:
    source: Any

    def __getitem__(self, request: tuple[str | None, int]) -> Any:
        file, key = request
        try:
            value = (_load_source(file) if file else self.source)[key]
        except Exception as error:
            return _make_picklable(error)  # torch would replace its message with a traceback
        return value if _move_to_shared_memory(value) else _PickledValue(pickle.dumps(value))


@lru_cache(maxsize=1)
def _load_source(file: str) -> Any:
    return pickle.loads(Path(file).read_bytes())


def _make_picklable(error: Exception) -> Exception:
    copy: Exception = RuntimeError(describe_error(error))
    with suppress(Exception):
        copy = pickle.loads(pickle.dumps(error))
    copy.add_note(f"In a loader:\n{traceback.format_exc()}")
    return copy


def _move_to_shared_memory(value: Any) -> bool:
    """Move the tensors in `value` to shared memory, and return whether that succeeded.

    torch would do it in a thread whose exception is lost, which would block the trainer.
    """
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    size = sum(tensor.nbytes for tensor in tensors)
    if shutil.disk_usage(SHARED_MEMORY_PATH).free < size + _RESERVED_BYTES:
        return False
    try:
        for tensor in tensors:
            tensor.share_memory_()
    except RuntimeError:  # another loader has just used the free space
        return False
    return True


@dataclass
class _PickledValue:
    """Sends a value through the pipe instead of shared memory. It unpickles as that value."""

    pickled: bytes

    def __reduce__(self) -> tuple:
        return _unpickle_value, (self.pickled,)


def _unpickle_value(pickled: bytes) -> Any:
    _warn_about_pipe_fallback()
    return pickle.loads(pickled)


@cache
def _warn_about_pipe_fallback() -> None:
    message = f"{SHARED_MEMORY_PATH} on {os.uname().nodename} is too small for the loaders"
    _log.warning(
        f"{message}, so batches are sent through pipes, which is slower; {SHARED_MEMORY_HINT}"
    )
