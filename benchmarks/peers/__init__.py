"""Baselines built from existing tools, used as their documentation recommends."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.managed_subprocess import ManagedSubprocess

if TYPE_CHECKING:
    from benchmarks.peers.ray_baseline import RayBaseline

_OFFLINE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds Ray to loopback
    "GLOO_SOCKET_IFNAME": "lo",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}


def run_ray_baseline[Result](invoke: "Callable[[RayBaseline], Result]") -> Result:
    """Call a method of `RayBaseline` in a new process, from a cold start until Ray has ended."""
    from huggingface_hub.constants import HF_HOME

    from detectors.base.files import get_cache_directory

    # The peer gets its own home directory, and should still find these caches.
    caches = {"HF_HOME": HF_HOME, "DETSWEEP_CACHE": str(get_cache_directory())}
    env = _OFFLINE_ENVIRONMENT | caches | {"PYTHONPATH": str(Path(__file__).parents[2])}
    log = Path(tempfile.mkstemp(prefix="peer-", suffix=".log")[1])
    with ManagedSubprocess["RayBaseline"](
        "benchmarks.peers.ray_baseline:RayBaseline", env=env
    ) as peer:
        result = peer.submit(invoke, log).result()
    log.unlink()
    return result
