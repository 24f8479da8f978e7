"""The only package that imports Ray. It does so in a subprocess, never in the caller's process."""

import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.managed_subprocess import FIXED_HASH_SEED_ENV, ManagedSubprocess

if TYPE_CHECKING:
    from orchestrator.cluster.driver import Driver
    from orchestrator.cluster.ray_jobs import JobsClient

# If set to 1, runs are scheduled on nodes that declare GPUs they do not have, and train on CPUs.
FAKE_GPUS_VARIABLE = "DETSWEEP_FAKE_GPUS"

_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    # The store holds results and resumes runs, so Tune's own files are not needed.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",
    # The watcher costs a process per group, and node loss is handled the same way without it.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Inside a Ray job, merge the driver's runtime environment into the job's.
    "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
}

# Disables the dashboard metrics, which every Ray process would otherwise collect and send.
NO_METRICS_ENVIRONMENT = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
}

# By default glibc returns activation memory to the OS after every step, and the page faults cost
# about 10% of a CPU step. Huge pages reduce the remaining faults, such as for a checkpoint's copy.
MALLOC_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(2**31 - 1),
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
WORKER_ENVIRONMENT = MALLOC_ENVIRONMENT | FIXED_HASH_SEED_ENV


class CheckResult(NamedTuple):
    """The result of one `doctor` check. The field names are keys of `doctor --json`."""

    check: str
    where: str
    passed: bool
    found: str  # the observation, with a hint if the check failed


class ThroughputResult(NamedTuple):
    """One node's training throughput on one recipe. The field names are keys of `doctor --json`."""

    node: str
    device: str
    cores: int
    recipe: str
    batch: int
    precision: str
    images_per_second: float


class LoggerSettings(NamedTuple):
    """The configuration of the study's Tune loggers."""

    options_by_name: dict[str, dict[str, Any]]  # the study's `loggers`
    import_directory: Path  # searched for a `module:Class`
    output_directory: Path  # gets one subdirectory for each trial


def start_driver(address: str | None) -> "ManagedSubprocess[Driver]":
    """Start the driver subprocess, which connects to a cluster only when called.

    If `address` is None, it gets the environment of an embedded cluster.
    """
    environment = _RAY_ENVIRONMENT | ({} if address else _build_embedded_environment())
    return ManagedSubprocess(f"{__name__}.driver:Driver", env=environment)


def start_jobs_client() -> "ManagedSubprocess[JobsClient]":
    """Start the subprocess that calls the Ray Jobs API."""
    return ManagedSubprocess(f"{__name__}.ray_jobs:JobsClient", env=_RAY_ENVIRONMENT)


def _build_embedded_environment() -> dict[str, str]:
    loopback_interface = "lo0" if sys.platform == "darwin" else "lo"
    isolation_variables = {
        # Despite its name, this makes Ray bind to loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
        # Other users of this machine can reach loopback too.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Planning has put the pretrained weights in the cache.
        "HF_HUB_OFFLINE": "1",
    }
    return WORKER_ENVIRONMENT | NO_METRICS_ENVIRONMENT | isolation_variables
