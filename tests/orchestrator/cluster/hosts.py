"""A Ray cluster on isolated hosts, with real S3 and MLflow servers. See infra/test-services."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import distribution
from itertools import count
from pathlib import Path

import psutil

from detectors.base.files import get_cache_directory
from orchestrator.cluster import NO_METRICS_ENVIRONMENT
from tests.orchestrator.cluster.faults import TIMEOUT_SECONDS, BackgroundCommand, wait_until
from tests.orchestrator.cluster.mlflow_view import read_mlflow_runs
from tests.studies import COMMAND

ROOT = Path(__file__).parents[3]
SERVICES_SCRIPT = ROOT / "infra" / "test-services"
HEAD_ADDRESS = "10.77.0.3"
DASHBOARD_URL = "http://127.0.0.1:8265"
MLFLOW_URI = "http://10.77.0.2:5000"
# Only ada has this much memory. Validating a node takes seconds, so tests that need one node use
# it.
ON_ADA = "--set=resources.memory_per_worker=100"

_RAY_START = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
_DASHBOARD_SCRIPT = f"""
import os, sys, urllib.request as web
token = {{"Authorization": "Bearer " + os.environ["RAY_AUTH_TOKEN"]}}
print(web.urlopen(web.Request("{DASHBOARD_URL}" + sys.argv[1], headers=token)).read().decode())
"""
_COPY_SCRIPT = "import sys, pyarrow.fs; pyarrow.fs.copy_files(*sys.argv[1:])"
_TENANT_SCRIPT = """
import json, sys, time, ray
ray.init("auto")
placement = ray.util.placement_group(json.loads(sys.argv[1]), strategy="STRICT_SPREAD")
assert placement.wait(600)
print("granted", flush=True)
time.sleep(3600)
"""


class Cluster:
    """The test hosts and their Ray processes, with state files in `directory`."""

    def __init__(self, directory):
        self.directory, self._ray_processes, self._host_numbers = directory, {}, count(4)
        self.host_addresses = {}

    def run_script(self, action, *arguments, env=()):
        """Run `action` of infra/test-services, assert that it succeeds, and return its stdout."""
        command = [
            "env",
            *env,
            f"PYTHON={sys.executable}",
            SERVICES_SCRIPT,
            action,
            self.directory,
            *arguments,
        ]
        result = subprocess.run(
            list(map(str, command)),
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            cwd="/",
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def start_on_host(self, host, *arguments, directory=None, env=None):
        """Start the command `arguments` in the background on `host`."""
        return BackgroundCommand(
            [SERVICES_SCRIPT, "on", self.directory, host, *arguments],
            directory or self.directory,
            env,
        )

    def start_head(self):
        """Add the head host and start Ray on it."""
        self.run_script("add-host", "head", 3)
        (dry_run_cache := get_cache_directory() / "dry-runs").mkdir(
            exist_ok=True
        )  # filled by `InstrumentedStudy`
        self.run_script(
            "on", "head", "mount", "--mkdir", "--bind", dry_run_cache, "/mnt/cache/dry-runs"
        )
        # Detect a lost node within seconds; Ray's default takes about a minute.
        health_check_config = {"health_check_period_ms": 1000, "health_check_timeout_ms": 5000}
        options = [
            "--head",
            "--num-cpus=0",
            "--num-gpus=0",
            f"--system-config={json.dumps(health_check_config)}",
        ]
        self._start_ray("head", HEAD_ADDRESS, [*options, "--dashboard-host=127.0.0.1"])

    def add_node(self, name, hidden_directories=()):
        """Add a node with one CPU and four fake GPUs, without detsweep or `hidden_directories`."""
        host_number = next(self._host_numbers)
        self.run_script("add-host", name, host_number)
        package_directories = [
            ROOT / name for name in ("detectors", "detsweep", "orchestrator", "experiments")
        ]
        for directory in (
            *package_directories,
            distribution("detsweep")._path,
            *hidden_directories,
        ):
            self.run_script("on", name, "mount", "-t", "tmpfs", "nothing", directory)
        memory = 2**37 if name == "ada" else 2**36
        options = [
            f"--address={HEAD_ADDRESS}:6379",
            "--num-cpus=1",
            "--num-gpus=4",
            f"--memory={memory}",
        ]
        # The log monitor would poll the log of every past worker. Use `read_worker_logs` instead.
        options += ["--include-log-monitor=false"]
        self._start_ray(name, f"10.77.0.{host_number}", options)

    def _start_ray(self, name, address, options):
        options = [*options, f"--node-ip-address={address}", f"--object-store-memory={10**8}"]
        self.host_addresses[name] = address
        self._ray_processes[name] = ray = self.start_on_host(
            name, *_RAY_START, *options, env=NO_METRICS_ENVIRONMENT
        )
        wait_until(lambda: "Ray runtime started" in ray.output, ray)

    @contextmanager
    def partition_network(self, first_host, second_host):
        """Silently drop packets between the two hosts. Both still reach the head."""
        links = [
            (first_host, self.host_addresses[second_host]),
            (second_host, self.host_addresses[first_host]),
        ]
        unreachable_neighbour = ["lladdr", "02:00:00:00:00:01", "nud", "permanent"]
        for host, address in links:
            self.run_script(
                "on",
                host,
                "ip",
                "neighbour",
                "replace",
                address,
                "dev",
                "eth0",
                *unreachable_neighbour,
            )
        try:
            yield
        finally:
            for host, address in links:
                self.run_script("on", host, "ip", "neighbour", "delete", address, "dev", "eth0")

    def remove_node(self, name):
        """Remove the host abruptly, as in a power failure."""
        self.run_script("remove-host", name)
        self._ray_processes.pop(name).wait(TIMEOUT_SECONDS)

    def stop_hosts(self):
        """Stop all hosts and wait for their Ray processes to exit."""
        self.run_script("stop")
        for ray in self._ray_processes.values():
            ray.wait(TIMEOUT_SECONDS)

    def start_cli(self, *arguments, directory, env=None):
        """Start `detsweep` with `arguments` on the head."""
        return self.start_on_host("head", *COMMAND, *arguments, directory=directory, env=env)

    def start_study(self, instrumented_study, store, *arguments, env=None):
        """Start `detsweep run` for `instrumented_study` on the cluster."""
        options = [
            "--address",
            f"{HEAD_ADDRESS}:6379",
            "--store",
            store,
            "--tracking-uri",
            MLFLOW_URI,
        ]
        return self.start_cli(
            "run",
            instrumented_study.study,
            *options,
            *arguments,
            directory=instrumented_study.directory,
            env=env,
        )

    @contextmanager
    def reserve_gpus(self, *gpu_counts):
        """Reserve each of `gpu_counts` on a separate node, as another Ray user would."""
        bundles = json.dumps([{"GPU": gpu_count} for gpu_count in gpu_counts])
        with self.start_on_host("head", sys.executable, "-c", _TENANT_SCRIPT, bundles) as tenant:
            wait_until(lambda: "granted" in tenant.stdout_text, tenant)
            yield

    def query_dashboard(self, path):
        """Return the Ray dashboard's response to a GET request for `path`."""
        return self.run_script("on", "head", sys.executable, "-c", _DASHBOARD_SCRIPT, path)

    def list_ray_entities(self, kind, *states):
        """Return Ray's `actors` or `placement_groups` (`kind`) that are in one of `states`."""
        entries = json.loads(self.query_dashboard(f"/api/v0/{kind}?limit=10000"))["data"]["result"][
            "result"
        ]
        return [entry for entry in entries if entry["state"] in states]

    def is_empty(self):
        """Return True if the cluster has no active placement group or actor."""
        groups = self.list_ray_entities("placement_groups", "PENDING", "CREATED", "RESCHEDULING")
        return not groups and not self.list_ray_entities(
            "actors", "ALIVE", "PENDING_CREATION", "RESTARTING"
        )

    def download_store(self, store, directory):
        """Copy the store at the URI `store` to the new `directory`, and return `directory`."""
        directory.mkdir()
        self.run_script("on", "head", sys.executable, "-c", _COPY_SCRIPT, store, directory)
        return directory

    def list_synced_runs(self, store):
        """Return the MLflow runs of the store, or a copy of it, in the directory `store`."""
        store_id = json.loads((store / "store.json").read_text())["id"]
        return self._call_from_head(read_mlflow_runs, MLFLOW_URI, store_id)

    def _call_from_head(self, function, *arguments):
        """Call `function` in the head's network namespace, in a thread to save import time."""
        init_pid = (self.directory / "head.host").read_text().split()[0]
        with (
            Path(f"/proc/{init_pid}/ns/net").open() as network,
            ThreadPoolExecutor(1, initializer=partial(os.setns, network)) as thread,
        ):
            return thread.submit(function, *arguments).result()

    def read_worker_logs(self, host):
        """Return the concatenated Ray worker logs of `host`."""
        return self.run_script("on", host, "sh", "-c", "cat /mnt/ray/session_latest/logs/worker-*")

    def read_secrets(self):
        """Return the credentials of the test services."""
        variables = dict(line.split("=", 1) for line in (self.directory / "environment").open())
        names = ("RAY_AUTH_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD")
        return [variables[name].strip() for name in names]

    def find_process(self, host, pid):
        """Return the process whose id in the PID namespace of `host` is `pid`."""
        pid_namespace = (self.directory / f"{host}.host").read_text().split()[1]
        for process in self.list_processes():
            with suppress(OSError):
                proc_directory = Path(f"/proc/{process.pid}")
                namespace_pids = re.search(r"NSpid:(.*)", (proc_directory / "status").read_text())[
                    1
                ].split()
                if (
                    int(namespace_pids[-1]) == pid
                    and str((proc_directory / "ns/pid").readlink()) == pid_namespace
                ):
                    return process
        raise LookupError(pid)

    def list_processes(self):
        """Return the processes of all hosts."""
        init_pids = [int(file.read_text().split()[0]) for file in self.directory.glob("*.host")]
        roots = [
            psutil.Process(pid)
            for pid in (*init_pids, *(ray.pid for ray in self._ray_processes.values()))
        ]
        return [child for root in roots for child in root.children(recursive=True)]


def get_host_process(command):
    """Return the process that runs `command` on its host: the child of the namespace wrapper."""
    (process,) = psutil.Process(command.pid).children()
    return process
