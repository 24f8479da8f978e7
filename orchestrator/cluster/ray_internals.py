"""All uses of Ray's private API. tests/test_internals.py reports any that has changed."""

import os
from typing import Any

import ray
from ray._private.node import Node
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.train.v2._internal.execution.worker_group.placement_group_handle import (
    DefaultPlacementGroupHandle,
)
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

# Each starts an unneeded actor: the placement group ends with the driver, and Ray Data is unused.
_EXCLUDED_CALLBACKS = ("PlacementGroupCleanerCallback", "DatasetsCallback")


def start_minimal_head(memory_bytes: int, temp_directory: str, **options: Any) -> None:
    """Start a head node without the autoscaler and the API server.

    That server queries cloud metadata addresses. Ray starts it even with the dashboard off, and no
    setting prevents it.
    """
    for name in ("start_api_server", "start_monitor"):
        getattr(Node, name)  # raises if Ray renamed the method, so that the process never starts
        setattr(Node, name, lambda *_, **__: None)
    ray.init(
        "local", include_dashboard=False, _memory=memory_bytes, _temp_dir=temp_directory, **options
    )


def read_kuberay_autoscaling_config(cluster: str, namespace: str) -> dict[str, Any]:
    """Return the autoscaler config of the KubeRay `cluster` in `namespace`."""
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    return AutoscalingConfigProducer(cluster, namespace)()


class ReservedTrainer(DataParallelTrainer):
    """A trainer that starts its workers on the placement group in its config's `placement`.

    By default, Ray Train reserves one from a controller process that cannot be cancelled, and leaks
    detached actors and autoscaler requests.
    """

    controller_node: str
    controller: Any = None

    def _create_default_callbacks(self) -> list:
        callbacks = super()._create_default_callbacks()
        return [c for c in callbacks if type(c).__name__ not in _EXCLUDED_CALLBACKS]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        policy = _ReservedScalingPolicy(arguments["train_run_context"].scaling_config)
        train_variables = {k: v for k, v in os.environ.items() if k.startswith("RAY_TRAIN_")}
        logging_variables = {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0"}
        self.controller = ray.remote(
            num_cpus=0,
            label_selector={"ray.io/node-id": self.controller_node},
            runtime_env={"env_vars": train_variables | logging_variables},
        )(_Controller).remote(**arguments | {"scaling_policy": policy})
        ray.get(self.controller.run.remote())
        return ray.get(self.controller.get_result.remote())


class _ReservedGroup(WorkerGroup):
    def _create_placement_group(self, *_: Any, **__: Any) -> DefaultPlacementGroupHandle:
        config: Any = self._train_run_context.train_loop_config
        return DefaultPlacementGroupHandle(config["placement"])


class _Controller(TrainController):
    worker_group_cls = _ReservedGroup


class _ReservedScalingPolicy(FixedScalingPolicy):
    """A scaling policy that sends no requests to the autoscaler."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass
