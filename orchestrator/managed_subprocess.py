"""An object served by a subprocess that cannot outlive the caller.

Ray and MLflow each run in one. Their output goes to a log file, their imports overlap with the
caller's planning, and their descendants are killed however the caller exits: the caller holds the
only write end of the subprocess's standard input, which is closed even after `kill -9`.
"""

import gc
import importlib
import logging
import multiprocessing
import os
import pickle
import pkgutil
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, cast

import psutil

from detectors.base.errors import InputError
from detectors.base.files import get_cache_directory

_KILL_TIMEOUT_SECONDS = 10
_FULL_COLLECTION_THRESHOLD = 100
_PROGRESS_LOG_LEVEL = logging.INFO + 1
# The time allowed for the last MLflow sync, which records the runs' final states.
FINAL_SYNC_TIMEOUT_SECONDS = 60
# Makes a set of strings in a plugin iterate in the same order in every process.
FIXED_HASH_SEED_ENV = {"PYTHONHASHSEED": "0"}
WORKER_DIED_MESSAGE = "a worker died: it crashed, was killed, or ran out of memory"

# Set in a subprocess when the caller closes its pipe, which starts the grace period.
caller_disconnected = threading.Event()
_log = logging.getLogger("orchestrator")


class _LogMessage(NamedTuple):
    level: int
    text: str


class _ResponsePipe(logging.Handler):
    """The subprocess's pipe to the caller, for responses and log records."""

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self.send(_LogMessage(record.levelno, record.getMessage()))

    def send(self, message: tuple) -> None:
        assert self.lock
        with self.lock, suppress(BrokenPipeError):
            self._pipe.write(pickle.dumps(message))
            self._pipe.flush()


class SubprocessError(Exception):
    """The subprocess exited, or a call raised an error that cannot be re-raised unchanged."""


class _Invocation(NamedTuple):
    method_name: str
    pickled_arguments: bytes


class _Request(NamedTuple):
    sys_path: list[str]
    log: Path | None
    object_index: int
    invocation: _Invocation
    retains_result: bool  # if so, the response is the result's object index


class _Proxy:
    """Passes each method call to `handle`, and returns its result."""

    def __init__(self, handle: Callable[[_Invocation], object]) -> None:
        self._handle = handle

    def __getattr__(self, name: str) -> Callable[..., object]:
        return lambda *args, **kwargs: self._handle(_Invocation(name, pickle.dumps((args, kwargs))))


@dataclass(frozen=True)
class PendingCall[Result]:
    """A call in progress. Get its result once, before the next call to the same subprocess."""

    _process: "ManagedSubprocess[Any]"
    _convert: Callable[[Any], Result]

    def wait(self, timeout: float | None) -> bool:
        """Wait for the response, emitting the subprocess's log records. Return True if it arrived.

        `timeout` is the longest wait for each message, in seconds.
        """
        return self._process._wait_for_response(timeout)

    def result(self) -> Result:
        """Wait for the call to finish, and return its result or raise its error."""
        return self._convert(self._process._take_response())


class RemoteObject[Service]:
    """An instance of `Service` in a subprocess. A call's output is appended to its `log`."""

    def __init__(self, process: "ManagedSubprocess[Any]", index: int) -> None:
        self._owner, self._index = process, index

    def call(self, log: Path | None = None) -> Service:
        """Return a proxy whose methods wait for their results: `remote.call(log).method(1)`."""

        def call_and_wait(invocation: _Invocation) -> object:
            self._send(invocation, log, retains_result=False)
            return self._owner._take_response()

        return cast(Service, _Proxy(call_and_wait))

    def submit[Result](
        self, invoke: Callable[[Service], Result], log: Path | None = None
    ) -> PendingCall[Result]:
        """Start the one method call that `invoke` makes: `lambda service: service.method(1)`."""
        self._send(_record_invocation(invoke), log, retains_result=False)
        return PendingCall(self._owner, lambda value: value)

    def create[Result](
        self, invoke: Callable[[Service], Result], log: Path | None = None
    ) -> "PendingCall[RemoteObject[Result]]":
        """Like `submit`, but the result stays in the subprocess, which must not be `forking`."""
        self._send(_record_invocation(invoke), log, retains_result=True)
        return PendingCall(self._owner, lambda index: RemoteObject(self._owner, index))

    def _send(self, invocation: _Invocation, log: Path | None, *, retains_result: bool) -> None:
        self._owner._send_request(_Request(sys.path, log, self._index, invocation, retains_result))


def _record_invocation(invoke: Callable[[Any], object]) -> _Invocation:
    invocation = invoke(_Proxy(lambda invocation: invocation))
    if not isinstance(invocation, _Invocation):
        raise TypeError("invoke must return the result of one method call, unchanged")
    return invocation


class ManagedSubprocess[Service](RemoteObject[Service]):
    """Serves one instance of `class_path` (`module:Class`), which the caller need not import.

    With `forking`, each call gets a new process and instance, with the libraries already imported.
    The subprocess may run for `grace_seconds` after it is closed.
    """

    def __init__(
        self,
        class_path: str,
        *,
        grace_seconds: float = 0,
        env: dict[str, str] | None = None,
        forking: bool = False,
        stderr: int | None = subprocess.DEVNULL,
    ) -> None:
        super().__init__(self, 0)
        self.on_progress: Callable[[], None] = lambda: None
        self._grace_seconds = grace_seconds
        self._was_called = False
        # Ray puts sockets here, whose paths must be short.
        self._temp_directory = tempfile.mkdtemp(prefix="detsweep-", dir="/tmp")
        arguments = [class_path, str(grace_seconds), self._temp_directory, str(forking)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=os.environ | (env or {}),
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._request_pipe = self._process.stdin
        self._responses: queue.SimpleQueue = queue.SimpleQueue()
        self._next_response: tuple[Any, Exception | str | None] | None = None
        threading.Thread(
            target=self._read_responses, args=[self._process.stdout], daemon=True
        ).start()

    def _read_responses(self, pipe: IO[bytes]) -> None:
        with pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._responses.put(pickle.load(pipe))
        self._responses.put((None, "the process ended early"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            self._process.wait(self._grace_seconds if self._was_called else 0)
        _kill_session(self._process.pid, self._temp_directory)
        self._process.wait()

    def _send_request(self, request: _Request) -> None:
        self._was_called, self._log = True, request.log
        with suppress(BrokenPipeError):  # `_take_response` reports it
            pickle.dump(request, self._request_pipe)
            self._request_pipe.flush()

    def _wait_for_response(self, timeout: float | None) -> bool:
        with suppress(queue.Empty):
            while self._next_response is None:
                message = self._responses.get(timeout=timeout)
                if isinstance(message, _LogMessage) and message.level == _PROGRESS_LOG_LEVEL:
                    self.on_progress()
                elif isinstance(message, _LogMessage):
                    _log.log(message.level, "%s", message.text)
                else:
                    self._next_response = message
        return self._next_response is not None

    def _take_response(self) -> Any:
        self._wait_for_response(None)
        assert self._next_response
        (value, error), self._next_response = self._next_response, None
        if isinstance(error, Exception):
            raise error
        if error:
            raise SubprocessError(f"{error} (see {self._log})" if self._log else error)
        return value

    def close(self) -> None:
        """Close the request pipe. The subprocess exits within `grace_seconds`."""
        with suppress(BrokenPipeError):
            self._request_pipe.close()


def report_progress() -> None:
    """From a subprocess, trigger the caller's `on_progress` callback."""
    _log.log(_PROGRESS_LOG_LEVEL, "")


def reduce_full_collections() -> None:
    """Raise the garbage collector's threshold for full collections.

    Each one traverses all of torch's objects, and importing torch alone would trigger several.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _FULL_COLLECTION_THRESHOLD)


def reset_cached_log(name: str) -> Path:
    """Return an empty log file in the cache, for a call that has no store to log to."""
    log = get_cache_directory() / f"last-{name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_bytes(b"")
    return log


def _kill_session(leader: int, temp_directory: str) -> None:
    """Kill the subprocess and its descendants, and remove `temp_directory`.

    Ray's workers leave the process group of `leader`, but stay in its session.
    """
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
    while (members := _list_session_members(leader)) and time.monotonic() < deadline:
        for pid in members:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    shutil.rmtree(temp_directory, ignore_errors=True)


def _list_session_members(leader: int) -> list[int]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            is_member = pid != os.getpid() and os.getsid(pid) == leader
            if is_member and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                members.append(pid)
    return members


def serve(class_path: str, grace_seconds: float, temp_directory: str, forking: bool) -> None:
    """Handle requests in the subprocess until the caller closes its pipe."""
    # Duplicate the pipes, so that child processes neither hold them open nor read from them.
    request_pipe, response_pipe = (
        os.fdopen(os.dup(0), "rb"),
        _ResponsePipe(os.fdopen(os.dup(1), "wb")),
    )
    _log.addHandler(response_pipe)
    _log.setLevel(logging.INFO)
    logging.getLogger("detectors").addHandler(response_pipe)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    tempfile.tempdir = temp_directory
    if grace_seconds:
        # Job schedulers signal every process. This one finishes its work and exits with the caller.
        signal.signal(signal.SIGTERM, lambda *_: None)
    requests: queue.SimpleQueue = queue.SimpleQueue()

    def exit_session() -> None:
        _kill_session(os.getpid(), temp_directory)
        os._exit(0)

    def read_requests() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(request_pipe))
        caller_disconnected.set()
        requests.put(None)
        time.sleep(grace_seconds)
        exit_session()

    threading.Thread(target=read_requests, daemon=True).start()
    gc.disable()  # imports leave little garbage, and a fork would copy each page that is traversed
    with suppress(Exception):  # it fails again below, where it can be reported
        pkgutil.resolve_name(class_path)
        if forking:
            importlib.import_module("detectors.ops.torch_internals").import_compiler()
    gc.freeze()
    gc.enable()
    reduce_full_collections()
    objects: list[object] = []
    while request := requests.get():
        sys.path[:] = request.sys_path
        if request.log:
            with suppress(OSError), request.log.open("a") as file:  # the disk may be full
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        handle_request = partial(_handle_request, request, class_path, objects)
        response_pipe.send(_call_in_fork(handle_request) if forking else handle_request())
    exit_session()


def _call_in_fork(handle_request: Callable[[], tuple]) -> tuple:
    parent_end, child_end = multiprocessing.Pipe()
    if not (child_pid := os.fork()):
        try:
            parent_end.close()
            # Ray kills a worker's children, so the parent may die without killing this fork.
            threading.Thread(
                target=lambda: child_end.poll(None) and os._exit(1), daemon=True
            ).start()
            child_end.send(handle_request())
        finally:
            os._exit(0)
    with parent_end, child_end:
        # The fork's children may hold the pipe open, so EOF cannot be used to detect its exit.
        while not parent_end.poll(0.2):
            if os.waitpid(child_pid, os.WNOHANG)[0]:
                return parent_end.recv() if parent_end.poll() else (None, WORKER_DIED_MESSAGE)
        response = parent_end.recv()
    os.waitpid(child_pid, 0)
    return response


def _handle_request(
    request: _Request, class_path: str, objects: list[object]
) -> tuple[Any, Exception | str | None]:
    """Return the result and the error. `objects` has the served instance and retained results."""
    try:
        if not objects:
            objects.append(pkgutil.resolve_name(class_path)())
        args, kwargs = pickle.loads(request.invocation.pickled_arguments)
        method = getattr(objects[request.object_index], request.invocation.method_name)
        result = method(*args, **kwargs)
        if not request.retains_result:
            return result, None
        objects.append(result)
        return len(objects) - 1, None
    except InputError as error:
        return None, error
    except (Exception, SystemExit) as error:
        from detectors.base.storage import StorageWriteError

        with suppress(OSError):
            traceback.print_exc()
        return None, StorageWriteError.find_in_chain(error) or f"{type(error).__name__}: {error}"
    finally:
        with suppress(OSError):
            sys.stdout.flush()


if __name__ == "__main__":
    # Import the module by name, so that the served code sees the same `caller_disconnected`.
    importlib.import_module("orchestrator.managed_subprocess").serve(
        sys.argv[1], float(sys.argv[2]), sys.argv[3], sys.argv[4] == "True"
    )
