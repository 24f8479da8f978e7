"""`Location` on a real S3 server."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.orchestrator.cluster.faults import InstrumentedStudy, assert_same_runs, wait_until
from tests.orchestrator.cluster.hosts import ON_ADA

pytestmark = pytest.mark.slow

CONCURRENT_REWRITE_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
from detectors.base.storage import Location

file = Location.from_uri("s3://store/rewritten") / "journal.json"
file.write_json([])
with ThreadPoolExecutor() as pool:
    writing = pool.submit(lambda: [file.write_json([n] * n) for n in range(60)])
    seen = []
    while not writing.done():
        seen.append(file.read_json())
assert all(rows == [len(rows)] * len(rows) for rows in seen)
print(len({len(rows) for rows in seen}))
"""

WRITE_DURING_OUTAGE_SCRIPT = """
import os, time
from detectors.base.storage import Location

file = Location.from_uri("s3://store/outage") / "state.json"
assert not file.exists()
print("reached", flush=True)
while not os.path.exists("go"):
    time.sleep(0.05)
file.write_json("through")
print(file.read_json())
"""


def test_read_during_rewrite_returns_complete_file(cluster):
    assert (
        int(cluster.run_script("on", "head", sys.executable, "-c", CONCURRENT_REWRITE_SCRIPT)) > 3
    )


def test_write_is_retried_until_outage_ends(cluster, tmp_path):
    route = ["on", "head", "ip", "route"]
    with cluster.start_on_host(
        "head", sys.executable, "-c", WRITE_DURING_OUTAGE_SCRIPT, directory=tmp_path
    ) as writer:
        wait_until(lambda: "reached" in writer.stdout_text, writer)
        cluster.run_script(*route, "add", "unreachable", "10.77.0.2")
        try:
            (tmp_path / "go").touch()
            with pytest.raises(subprocess.TimeoutExpired):
                writer.wait(15)  # longer than pyarrow's built-in retries
        finally:
            cluster.run_script(*route, "delete", "unreachable", "10.77.0.2")
        assert writer.assert_exit_status(0).stdout_text.endswith("through\n")


def test_study_loses_no_work_during_s3_outage(cluster, tmp_path):
    """The outage is longer than pyarrow's built-in retries. DETSWEEP_OUTAGE_SECONDS extends it."""
    instrumented_study = InstrumentedStudy(tmp_path, seeds=[0, 1])
    pause, outage_file = instrumented_study.add_breakpoint(6), tmp_path / "unavailable"
    proxy = [sys.executable, Path(__file__).with_name("failing_proxy.py"), outage_file]
    # The proxy address is in the store URI, because nodes do not inherit the driver's environment.
    store = "s3://store/unavailable?endpoint_override=10.77.0.2:8334&scheme=http"
    with cluster.start_on_host("services", *proxy) as server:
        wait_until(lambda: "listening" in server.stdout_text, server)
        with cluster.start_study(instrumented_study, store, ON_ADA) as command:
            pause.wait_until_reached(command)
            outage_file.touch()
            pause.resume_worker()
            time.sleep(float(os.environ.get("DETSWEEP_OUTAGE_SECONDS", 15)))
            outage_file.unlink()
            command.assert_exit_status(0)
        assert "refused HEAD" in server.stdout_text
    downloaded_store = cluster.download_store("s3://store/unavailable", tmp_path / "kept")
    assert (
        instrumented_study.list_repeated_steps(0) == instrumented_study.list_repeated_steps(1) == []
    )
    assert_same_runs(downloaded_store, instrumented_study.train_reference())
