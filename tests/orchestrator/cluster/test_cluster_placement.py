"""Placement of runs on fake GPUs, and requests that a cluster rejects."""

import json
from contextlib import ExitStack

import pytest

from detectors.data.synthetic import write_synthetic_dataset
from orchestrator.cluster import FAKE_GPUS_VARIABLE
from tests.orchestrator.cluster.faults import (
    InstrumentedStudy,
    read_attempts,
    read_results,
    wait_until,
)

pytestmark = pytest.mark.slow

FAKE_GPU_ENV = {FAKE_GPUS_VARIABLE: "1"}


def make_gpu_study(directory, gpus_per_worker, run_count, workers=1, **extra_settings):
    """Return a `InstrumentedStudy` of `run_count` runs that request `gpus_per_worker`."""
    resources = {"gpus_per_worker": gpus_per_worker, "workers": workers, "cpus_per_worker": None}
    settings = {"resources": resources | {"max_concurrent": None}, "train.batch": 8}
    return InstrumentedStudy(directory, set=settings | extra_settings, seeds=list(range(run_count)))


def list_devices(store):
    """Return each run's host and GPUs per rank. Every run must have exactly one attempt."""
    return [
        [(rank["host"], *rank["gpus"]) for rank in attempt["placement"]]
        for (attempt,) in read_attempts(store)
    ]


@pytest.mark.parametrize(
    ("gpus", "reserved_gpus", "concurrency"), [(0.25, (4, 3), 4), (1, (3, 3), 2)]
)
def test_runs_fill_free_gpus_and_remaining_runs_wait(
    cluster, tmp_path, gpus, reserved_gpus, concurrency
):
    instrumented_study = make_gpu_study(tmp_path, gpus, run_count=concurrency + 2)
    pauses = [instrumented_study.add_breakpoint(1, seed) for seed in range(concurrency)]
    with (
        cluster.reserve_gpus(*reserved_gpus),
        cluster.start_study(
            instrumented_study, instrumented_study.store, env=FAKE_GPU_ENV
        ) as command,
    ):
        assert len({pause.wait_until_reached(command) for pause in pauses}) == concurrency
        # An autoscaler scales on the pending placement groups.
        assert len(cluster.list_ray_entities("placement_groups", "PENDING")) == 2
        assert len(list(instrumented_study.store.glob("runs/*"))) == concurrency
        for pause in pauses:
            pause.resume_worker()
        command.assert_exit_status(0)
    assert len(read_results(instrumented_study.store)) == concurrency + 2
    concurrent_devices = {
        device for (device,) in list_devices(instrumented_study.store)[:concurrency]
    }
    assert len(concurrent_devices) == concurrency * gpus and all(
        len(device) == 2 for device in concurrent_devices
    )
    assert {device for (device,) in list_devices(instrumented_study.store)} == concurrent_devices


def test_eight_gpu_runs_wait_for_all_gpus_and_run_sequentially(cluster, tmp_path):
    # Without a plugin, the second run reuses the workers of the first.
    instrumented_study = make_gpu_study(tmp_path, 1, run_count=2, workers=8, loss="multibox")
    with ExitStack() as commands:
        with cluster.reserve_gpus(1):
            command = commands.enter_context(
                cluster.start_study(instrumented_study, instrumented_study.store, env=FAKE_GPU_ENV)
            )
            wait_until(lambda: "Waiting for the cluster to grant 8 x" in command.output, command)
            assert not list(instrumented_study.store.glob("runs/*"))
        command.assert_exit_status(0)
    all_gpus = [(host, str(gpu)) for host in ("ada", "bob") for gpu in range(4)]
    assert [sorted(run) for run in list_devices(instrumented_study.store)] == [all_gpus] * 2


def test_unsuitable_cluster_is_rejected_before_training(cluster, tmp_path):
    instrumented_study = InstrumentedStudy(tmp_path)

    def get_error_output(*settings, store=instrumented_study.store):
        with cluster.start_study(
            instrumented_study, store, *(f"--set={setting}" for setting in settings)
        ) as command:
            return command.assert_exit_status(2).output

    assert "/mnt/mine is not the driver's store" in get_error_output(store="/mnt/mine")
    assert "Ray counts 4 GPUs, but torch" in get_error_output("resources.gpus_per_worker=1")

    write_synthetic_dataset(
        other_dataset := tmp_path / "other", {"train": 23, "val": 8, "test": 20}
    )
    cluster.run_script("on", "bob", "mount", "--bind", other_dataset, tmp_path / "shapes")
    message = get_error_output()
    assert "node bob" in message and "shapes is" in message and "but the driver's is" in message

    node_types = {"head": {}, "gpu": {"resources": {"CPU": 8, "GPU": 4}, "max_workers": 5}}
    config = json.dumps({"head_node_type": "head", "available_node_types": node_types})
    write_arguments = ["on", "head", "sh", "-c", 'echo "$0" > ~/ray_bootstrap_config.yaml']
    cluster.run_script(*write_arguments, config)
    try:
        message = get_error_output("resources.gpus_per_worker=1", "resources.workers=24")
    finally:
        cluster.run_script(*write_arguments, "{}")
    assert "needs 24 GPUs (24 x 1), but there are 20: 4 short" in message
    assert not instrumented_study.count_steps()
