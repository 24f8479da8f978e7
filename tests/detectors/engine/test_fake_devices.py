"""The GPU code path, on tensors that have a device and a shape but no values.

Reading a value fails, and so does mixing such a tensor with a CPU tensor. torchvision's and
transformers' detectors read values by design, so only test_cuda.py covers them.
"""

import sys

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from detectors.config.model import get_height_and_width
from detectors.data.dataset import open_dataset
from detectors.engine.batch_norm import SyncBatchNormMode
from detectors.engine.forward_pass import EagerPass
from detectors.engine.trainer import Trainer
from detectors.models.build import build_detector
from detectors.models.detector import Batch
from detectors.models.heads.predictor import Predictor
from detectors.models.ssd.composed_loss import build_loss
from orchestrator.study.recipes import load_config
from tests.detectors.engine.test_distributed import OperationCounter
from tests.detectors.engine.test_trainer import ANCHOR_FREE

META, GPU = torch.device("meta"), torch.device("cuda", 0)
PAPER_RECIPES = ("ssd300", "ssd300-resnet50", "issd320-resnet50", "lrf300")


def make_step_config(recipe, data, *overrides):
    """Return a resolved config of `recipe` that can run on tensors without values."""
    settings = [f"data.path={data.path}", "data.train=train", "data.eval=test", "train.steps=3"]
    settings += ["train.batch=3", "train.ema=0.9", "train.clip_norm=10", "model.predictor_gain=1"]
    settings += ["train.optimizer={type: adamw}"]  # fused SGD has no meta kernel
    if recipe != "tiny":
        settings.append("model.backbone.weights=null")
    return load_config(recipe, [*settings, *overrides]).resolve_defaults(10, "fp32", "voc07")


def run_step_on_meta(config, monkeypatch):
    """Run one optimizer step on the meta device."""
    adam = sys.modules["torch.optim.adam"]
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda *_, **__: None)
    monkeypatch.setattr("torch.nn.utils.clip_grad._has_foreach_support", lambda *_: True)
    monkeypatch.setattr("torch.nn.utils.clip_grad._device_has_foreach_support", lambda *_: True)

    def build_on_meta(*args, **options):
        with META:
            return build_detector(*args, **options)

    monkeypatch.setattr("detectors.engine.trainer.build_detector", build_on_meta)
    trainer = Trainer(config, open_dataset(config.data).train, META)
    assert next(trainer.train_until(3)) == 1
    assert all(trainer.optimizer.state[p]["exp_avg"].is_meta for p in trainer.parameters)


def compute_losses_on_fake_cuda(config, monkeypatch):
    """Run a bf16 forward pass on fake CUDA tensors, and check devices and dtypes."""
    monkeypatch.setattr("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda *_, **__: True)
    with META:
        model = build_detector(config.model, 3, pretrained=False).requires_grad_(False)
        loss = build_loss(config, model, 3)
    sides, dtypes = get_height_and_width(config.model.size), set()
    model.predictor.register_forward_hook(lambda *args: dtypes.add(args[-1][1].dtype))
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in (model, loss):
            module._apply(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device=GPU))
        batch = Batch(
            torch.empty(3, 3, *sides, dtype=torch.uint8, device=GPU),
            torch.empty(3, 2, 4, device=GPU),
            torch.empty(3, 2, dtype=torch.int64, device=GPU),
        )
        terms, positives = EagerPass(model, loss, "bf16", None)(batch)
    assert dtypes == {torch.bfloat16} and positives.device == GPU
    assert {(term.device, term.dtype) for term in terms.values()} == {(GPU, torch.float32)}


parametrize_fake_devices = pytest.mark.parametrize(
    "step", [run_step_on_meta, compute_losses_on_fake_cuda]
)


@parametrize_fake_devices
@pytest.mark.parametrize(
    "recipe", ["tiny", *(pytest.param(r, marks=pytest.mark.slow) for r in (*PAPER_RECIPES, "fast"))]
)
def test_training_step_has_no_host_sync_or_cpu_tensor(make_config, monkeypatch, step, recipe):
    step(make_step_config(recipe, make_config().data), monkeypatch)


@parametrize_fake_devices
@pytest.mark.parametrize("overrides", [(), ("model.assigner=atss", "model.box_loss=ciou")])
def test_anchor_free_step_has_no_host_sync_or_cpu_tensor(make_config, monkeypatch, step, overrides):
    config = make_step_config(
        "tiny", make_config().data, *ANCHOR_FREE, "train.freeze=[]", *overrides
    )
    step(config, monkeypatch)


@parametrize_fake_devices
@pytest.mark.parametrize(("defect", "message"), [("sync", "item|_local_scalar"), ("cpu", "cpu")])
def test_fake_device_detects_injected_host_sync_or_cpu_tensor(
    make_config, monkeypatch, step, defect, message
):
    def forward_with_fault(self, feature_maps):
        offsets, logits = original_forward(self, feature_maps)
        if len(offsets) == 3:  # and not while the detector is built
            offsets = offsets * (offsets.sum().item() if defect == "sync" else torch.ones(4))
        return offsets, logits

    original_forward, config = Predictor.forward, make_step_config("tiny", make_config().data)
    monkeypatch.setattr(Predictor, "forward", forward_with_fault)
    with pytest.raises(RuntimeError, match=message):
        step(config, monkeypatch)


def test_synchronized_batch_norm_uses_fused_kernel_without_extra_operations(monkeypatch):
    """The fused function has no kernels for fake tensors, so a stub counts its calls."""
    fused_calls = []

    def record_call(feature_maps, *settings):
        fused_calls.append(settings[:6])
        return feature_maps

    monkeypatch.setattr("torch.nn.modules._functions.SyncBatchNorm.apply", record_call)
    monkeypatch.setattr("detectors.engine.batch_norm.fused_shared_batch_norm", record_call)
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda *_: 2)
    with FakeTensorMode():
        layer, feature_maps = nn.BatchNorm2d(6, device=GPU), torch.empty(2, 6, 5, 5, device=GPU)
        torch_layer = nn.SyncBatchNorm.convert_sync_batchnorm(layer)
        with SyncBatchNormMode(), OperationCounter() as actual:
            layer(feature_maps)
        with OperationCounter() as expected:
            torch_layer(feature_maps)
    assert len(fused_calls) == 2 and list(map(id, fused_calls[0])) == list(map(id, fused_calls[1]))
    assert 0 < actual.count <= expected.count
