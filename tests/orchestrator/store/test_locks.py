"""Locks on the runs of a store."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.store import Store

LOCK_OWNER_SCRIPT = """
import sys
from orchestrator.store import Store
print(Store(sys.argv[1]).locks.try_acquire("run"), flush=True)
input()
"""


@pytest.fixture
def locks_factory(tmp_path):
    """A function that returns the locks of a new owner. All are closed after the test."""
    instances = []

    def create_locks():
        instances.append(Store(tmp_path).locks)
        return instances[-1]

    yield create_locks
    for locks in instances:
        locks.close()


def test_lock_has_at_most_one_owner_under_contention(locks_factory):
    owners = [locks_factory() for _ in range(4)]
    with ThreadPoolExecutor(len(owners)) as pool:
        for name in map(str, range(25)):
            acquired_count = sum(pool.map(lambda owner, name=name: owner.try_acquire(name), owners))
            assert acquired_count == 1 or (acquired_count == 0 and owners[0].try_acquire(name))


def test_lock_is_released_when_owner_process_dies(tmp_path, locks_factory):
    locks, pipes = locks_factory(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", LOCK_OWNER_SCRIPT, tmp_path], **pipes
    ) as owner_process:
        assert owner_process.stdout.readline() == b"True\n"
        assert locks.list_locked_names() == {"run"} and not locks.try_acquire("run")
        owner_process.kill()
    assert locks.list_locked_names() == set() and locks.try_acquire("run")


@pytest.mark.parametrize(("heartbeat_age", "is_expired"), [(30, False), (120, True)])
def test_remote_lock_expires_without_recent_heartbeat(
    tmp_path, locks_factory, heartbeat_age, is_expired
):
    root = Store(tmp_path).root
    (root / "claims" / "run.far").write_bytes(b"")
    (root / "claimants" / "far").write_json({"machine": "far", "beat": time.time() - heartbeat_age})
    assert locks_factory().try_acquire("run") == is_expired
