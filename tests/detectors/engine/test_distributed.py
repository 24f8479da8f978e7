import copy
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from detectors.config.run import RunConfig
from detectors.engine import compilation
from detectors.engine.batch_norm import SyncBatchNormMode
from detectors.ops.torch_internals import import_compiler
from tests.detectors.engine.test_trainer import (
    ANCHOR_FREE,
    create_trainer,
    run_training,
    serialize_state,
)
from tests.devices import needs_cuda


def _make_layer_and_inputs(dtype, side, device):
    torch.manual_seed(0)
    layer = nn.BatchNorm2d(6)
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    feature_maps = (3 * torch.randn(3, 6, side, side) + 5).to(
        dtype, memory_format=torch.channels_last
    )
    return [value.to(device) for value in (layer, feature_maps, torch.randn_like(feature_maps))]


def _compare_with_global_batch(rank, rendezvous_file, device):
    dist.init_process_group("gloo", f"file://{rendezvous_file}", rank=rank, world_size=2)
    rank_slice = [slice(0, 2), slice(2, 3)][rank]
    for dtype, side, tolerance in (
        (torch.float32, 5, 1e-4),
        (torch.float32, 1, 1e-3),
        (torch.bfloat16, 5, 5e-2),
    ):
        reference_layer, feature_maps, gradient = _make_layer_and_inputs(dtype, side, device)
        expected = reference_layer(feature_maps.requires_grad_())
        expected.backward(gradient)

        synced_layer, _, _ = _make_layer_and_inputs(dtype, side, device)
        shard = feature_maps.detach()[rank_slice].requires_grad_()
        with SyncBatchNormMode():
            actual = synced_layer(shard)
        actual.backward(gradient[rank_slice])
        for parameter in synced_layer.parameters():
            dist.all_reduce(parameter.grad)
        torch.testing.assert_close(
            [
                actual,
                shard.grad,
                synced_layer.weight.grad,
                synced_layer.bias.grad,
                synced_layer.state_dict(),
            ],
            [
                expected[rank_slice],
                feature_maps.grad[rank_slice],
                reference_layer.weight.grad,
                reference_layer.bias.grad,
                reference_layer.state_dict(),
            ],
            rtol=tolerance,
            atol=tolerance,
        )
    if device == "cuda":
        torch_layer = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(synced_layer))
        counts = (
            _count_operations(synced_layer, shard, SyncBatchNormMode()),
            _count_operations(torch_layer, shard),
        )
        assert 0 < counts[0] <= counts[1]
    dist.destroy_process_group()


class OperationCounter(TorchDispatchMode):
    """A dispatch mode that counts tensor operations."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "prim":  # prim operations only query a fake tensor's device
            self.count += 1
        return func(*args, **(kwargs or {}))


def _count_operations(layer, feature_maps, *modes):
    with ExitStack() as stack:
        for mode in (counter := OperationCounter(), *modes):
            stack.enter_context(mode)
        torch.autograd.grad(layer(feature_maps).sum(), [feature_maps, *layer.parameters()])
    return counter.count


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_synchronized_batch_norm_equals_batch_norm_on_global_batch(tmp_path, device):
    # The shards are uneven, and one is a single image on a 1x1 map. gloo lets ranks share a GPU.
    program = f"import sys, {__name__} as module; module.spawn_two_ranks(*sys.argv[1:])"
    command = [sys.executable, "-c", program, tmp_path / "meet", device]
    subprocess.run(command, check=True, env=_make_rank_environment(device))


def spawn_two_ranks(rendezvous_file, device):
    """Run the batch norm comparison on two ranks."""
    start_method = "fork" if device == "cpu" else "spawn"
    torch.multiprocessing.start_processes(
        _compare_with_global_batch, (rendezvous_file, device), nprocs=2, start_method=start_method
    )


def _train_on_three_ranks(rank, rendezvous_file, config_json, mosaic_config_json):
    mosaic_config = RunConfig.model_validate_json(mosaic_config_json)
    single_process = run_training(mosaic_config)
    dist.init_process_group("gloo", f"file://{rendezvous_file}", rank=rank, world_size=3)
    distributed, resumed_mosaic = run_training(mosaic_config), create_trainer(mosaic_config)
    resumed_mosaic.load_state(2, run_training(mosaic_config, steps=2).get_state())
    list(resumed_mosaic.train_until(mosaic_config.train.length))
    assert serialize_state(resumed_mosaic) == serialize_state(distributed)
    assert torch.equal(
        distributed.batches[1][0].images,
        single_process.batches[1][0].images[distributed.batches.shards[0]],
    )
    torch.testing.assert_close(
        distributed.get_state(), single_process.get_state(), rtol=1e-3, atol=1e-3
    )

    config = RunConfig.model_validate_json(config_json)
    uninterrupted, resumed = run_training(config), create_trainer(config)
    resumed.load_state(2, run_training(config, steps=2).get_state())
    list(resumed.train_until(config.train.length))
    assert serialize_state(resumed) == serialize_state(uninterrupted)
    assert not uninterrupted._ddp.find_unused_parameters

    with_unused_parameter = create_trainer(config)
    with_unused_parameter.model.spare = nn.Parameter(torch.zeros(1))
    with_unused_parameter.parameters.append(with_unused_parameter.model.spare)
    list(with_unused_parameter.train_until(config.train.length))
    assert with_unused_parameter._ddp.find_unused_parameters
    torch.testing.assert_close(
        with_unused_parameter.losses, uninterrupted.losses, rtol=1e-3, atol=0
    )

    train = config.train.model_copy(update={"freeze_bn": "all"})
    frozen_config = config.model_copy(update={"train": train})
    eager = run_training(frozen_config)
    compilation.should_compile = lambda *_: True
    compilation.compile_pass = lambda eager, _: eager.compile_graph(with_loss=True, backend="eager")
    compiled = run_training(frozen_config)
    assert (compiled.compile_status, run_training(config).compile_status) == ("compiled", None)
    torch.testing.assert_close(compiled.get_state(), eager.get_state(), rtol=1e-3, atol=1e-4)
    dist.destroy_process_group()


def spawn_three_ranks(*args):
    """Run the training checks on three ranks."""
    import_compiler()
    torch.multiprocessing.start_processes(
        _train_on_three_ranks, args, nprocs=3, start_method="fork"
    )


@pytest.mark.slow
def test_three_ranks_resume_exactly_find_unused_parameters_and_compile(make_config, tmp_path):
    overrides = ("train.steps=4", "model.backbone.depth=1", "train.optimizer={type: sgd}")
    program = f"import sys, {__name__} as module; module.spawn_three_ranks(*sys.argv[1:])"
    configs = (
        make_config(*overrides, "train.lr=1e-3", *extra_overrides)
        for extra_overrides in ((), ANCHOR_FREE)
    )
    args = [tmp_path / "meet", *(config.model_dump_json() for config in configs)]
    subprocess.run([sys.executable, "-c", program, *args], check=True, env=_make_rank_environment())


def _make_rank_environment(device="cpu"):
    """Return environment variables for one thread per rank and gloo on loopback."""
    root = str(Path(__file__).parents[3])
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    paths = filter(None, [root, os.environ.get("PYTHONPATH")])
    return os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.mark.slow
def test_torchrun_on_two_ranks_matches_single_process(make_config, tmp_path):
    config = make_config("train.batch=5", "train.steps=4", "train.optimizer={type: sgd}")
    (tmp_path / "config.json").write_text(config.model_dump_json())
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    outputs = {}
    for name, launcher in {"one": [], "two": [*torchrun, "--local-addr=127.0.0.1"]}.items():
        command = [sys.executable, *launcher, "-m", "detectors", "config.json", name]
        result = subprocess.run(
            command, cwd=tmp_path, env=_make_rank_environment(), capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        weights = safetensors.torch.load_file(tmp_path / name / "weights.safetensors")
        outputs[name] = weights, json.loads(result.stdout)["metrics"]["mAP"]
    torch.testing.assert_close(outputs["two"], outputs["one"], rtol=1e-3, atol=1e-3)
