"""Starting the subprocess that runs each job in a fork. The caller need not import torch."""

import subprocess
from typing import TYPE_CHECKING

from orchestrator.managed_subprocess import ManagedSubprocess

if TYPE_CHECKING:
    from orchestrator.runners.forked import ForkedRunner

type ForkServer = ManagedSubprocess[ForkedRunner]


def start_fork_server(
    *, env: dict[str, str] | None = None, stderr: int | None = subprocess.DEVNULL
) -> ForkServer:
    """Start a subprocess that runs each call to `ForkedRunner` in a new fork."""
    class_path = "orchestrator.runners.forked:ForkedRunner"
    return ManagedSubprocess(class_path, env=env, forking=True, stderr=stderr)
