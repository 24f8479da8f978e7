"""A worker's reports on a job: heartbeats, and the outcome after an exception."""

import time
import traceback
from collections.abc import Callable

from detectors.base.errors import InputError
from detectors.base.storage import StorageWriteError
from orchestrator.scheduling.jobs import JobOutcome

_HEARTBEAT_INTERVAL_SECONDS = 1.0


def build_failure_outcome(error: BaseException) -> JobOutcome:
    """Return the failed outcome for `error`.

    A store write error is raised, since it ends the study.
    """
    if write_error := StorageWriteError.find_in_chain(error):
        raise write_error
    traceback.print_exc()
    if isinstance(error, InputError):
        return JobOutcome("failed", str(error))
    return JobOutcome("failed", f"{type(error).__name__}: {error}".splitlines()[0], retry=True)


def throttle_heartbeat(send_heartbeat: Callable[[], object]) -> Callable[[], None]:
    """Return a function that calls `send_heartbeat` at most once per heartbeat interval."""
    next_heartbeat_time = 0.0

    def send_if_due() -> None:
        nonlocal next_heartbeat_time
        if time.monotonic() > next_heartbeat_time:
            send_heartbeat()
            next_heartbeat_time = time.monotonic() + _HEARTBEAT_INTERVAL_SECONDS

    return send_if_due
