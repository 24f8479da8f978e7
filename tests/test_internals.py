"""The private APIs of Ray, torch and Optuna that detsweep uses. A failure names the changed one."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TRAIN = "ray.train.v2._internal.execution"
TRAINER = "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer"

# Name -> the arguments that we pass to it, or override it with.
PRIVATE_APIS = {
    "ray._private.node:Node.start_api_server": [],
    "ray._private.node:Node.start_monitor": [],
    "ray.autoscaler._private.kuberay.autoscaling_config:AutoscalingConfigProducer": [
        "ray_cluster_name",
        "ray_cluster_namespace",
    ],
    "ray.train.v2._internal.callbacks.placement_group_callback:PlacementGroupCleanerCallback": [],
    "ray.train.v2._internal.callbacks.datasets:DatasetsCallback": [],
    f"{TRAINER}._create_default_callbacks": [],
    f"{TRAINER}._initialize_and_run_controller": [],
    f"{TRAIN}.controller:TrainController": ["scaling_policy", "train_run_context"],
    f"{TRAIN}.controller:TrainController.worker_group_cls": ["train_run_context"],
    f"{TRAIN}.controller:TrainController.run": [],
    f"{TRAIN}.controller:TrainController.get_result": [],
    f"{TRAIN}.scaling_policy:FixedScalingPolicy.after_controller_start": ["train_run_context"],
    f"{TRAIN}.scaling_policy:FixedScalingPolicy._maybe_send_resource_request": [],
    f"{TRAIN}.worker_group:WorkerGroup._create_placement_group": [],
    f"{TRAIN}.worker_group.placement_group_handle:DefaultPlacementGroupHandle": [],
    "optuna:Study._get_trials": ["deepcopy", "states", "use_cache"],
    "torch:_foreach_mul_": [],
    "torch:_foreach_lerp_": [],
    "torch:_shape_as_tensor": [],
    "torch.nn.modules.batchnorm:_BatchNorm": [],
    "torch.utils._python_dispatch:TorchDispatchMode._should_skip_dynamo": [],
    "torch.utils._pytree:tree_leaves": [],
    "torch.utils._pytree:tree_map_only": [],
    "torch.utils.flop_counter:flop_registry": [],
    "torch.nn.modules._functions:SyncBatchNorm.forward": ["momentum", "process_group"],
    "torch._dynamo:maybe_mark_dynamic": [],
    "torch._inductor.runtime.cache_dir_utils:default_cache_dir": [],
}


@pytest.mark.parametrize("name", PRIVATE_APIS)
def test_private_api_exists_with_expected_parameters(name):
    api = pkgutil.resolve_name(name)
    if PRIVATE_APIS[name]:
        assert set(PRIVATE_APIS[name]) <= set(inspect.signature(api).parameters)


def test_private_apis_are_used_only_in_internals_modules():
    private_pattern = re.compile(r"(ray|torch|nn|optuna)(\.\w+)*\._[a-zA-Z]|unittest")
    using_files = set()
    for file in (*ROOT.glob("detectors/**/*.py"), *ROOT.glob("orchestrator/**/*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None)
                names = [".".join(filter(None, [module, alias.name])) for alias in node.names]
            else:
                names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            using_files |= {file.name for name in names if private_pattern.match(name)}
    assert using_files <= {"ray_internals.py", "torch_internals.py", "optuna_internals.py"}
    assert "ray_internals.py" in using_files
