"""Test environment, test ordering and shared fixtures."""

import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from orchestrator.cluster import MALLOC_ENVIRONMENT

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", ORT_DISABLE_TELEMETRY="1")
os.environ.update(RAY_worker_niceness="0")  # so that concurrent tests do not starve Ray's workers
os.environ.update(MALLOC_ENVIRONMENT)  # for the processes that pytest is about to start
_paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
os.environ.pop("MLFLOW_TRACKING_URI", None)
# The hub's client overflows on a timeout of over 24 days, which some machines set to disable it.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 1_000_000:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "1000000"
# A shell's background job ignores SIGINT, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

LONG_RUNNING_MODULES = (
    *("augment", "built_in_studies", "coverage", "docs", "embedded", "faults_embedded", "recovery"),
    *("learning", "determinism", "plugin_workflow", "packaging", "run", "search", "searches"),
    *("speed_benchmarks", "transformers"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign tests that share the cluster fixture or a module to one xdist worker."""
    for item in items:
        group = "cluster" if "cluster" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
        if item.get_closest_marker("idle"):
            item.add_marker(pytest.mark.slow)
    # Start the longest groups first, so that the workers finish at about the same time.
    long_running_stems = {f"test_{name}" for name in LONG_RUNNING_MODULES}
    items.sort(
        key=lambda item: (
            "cluster" not in item.fixturenames,
            item.path.stem not in long_running_stems,
        )
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Skip a slow test that has not started by `DETSWEEP_SLOW_TEST_DEADLINE`."""
    deadline = float(os.environ.get("DETSWEEP_SLOW_TEST_DEADLINE", "inf"))  # in Unix time
    can_be_skipped = item.get_closest_marker("slow") and not item.get_closest_marker("idle")
    if can_be_skipped and time.time() > deadline:
        pytest.skip("not started before DETSWEEP_SLOW_TEST_DEADLINE")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """A temporary `DETSWEEP_CACHE` directory for the test session."""
    os.environ["DETSWEEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def shared_dry_run_process(isolated_cache):
    """One subprocess for all dry runs of the test session."""
    from orchestrator.planning.dry_runs import share_dry_run_process

    with share_dry_run_process():
        yield


@pytest.fixture(scope="session")
def fork_server(isolated_cache):
    """A fork server to pass to `run_locally`."""
    from orchestrator.runners.fork_server import start_fork_server

    with start_fork_server() as server:
        yield server


@pytest.fixture(scope="session")
def real_data():
    """The directory of real datasets. If it is missing, tests skip, or fail in CI."""
    default_directory = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("DETSWEEP_TEST_DATA", default_directory))
    if not directory.is_dir():
        fail_or_skip = pytest.fail if os.environ.get("DETSWEEP_REQUIRE_DATA") else pytest.skip
        fail_or_skip(f"no real data in {directory}")
    return directory


@pytest.fixture
def cli(monkeypatch, capsys):
    """A function that runs the CLI in this process, which avoids importing torch again."""
    from orchestrator.cli import main

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["detsweep", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(returncode=exit_info.value.code or 0, stdout=stdout, stderr=stderr)

    return run_cli
