"""GPU results agree with the CPU's. Without a GPU, the CPU in bf16 is the device under test."""

import pytest
import safetensors.torch
import torch

from detectors.base.files import get_cache_directory
from detectors.data.dataset import open_dataset
from detectors.data.samples import load_image
from detectors.engine.detect import detect_split
from detectors.engine.model_artifact import ModelArtifact
from detectors.inference.export import export_onnx
from detectors.inference.predict import TrainedDetector
from detectors.ops.devices import get_native_precision
from orchestrator.study.recipes import load_config
from tests.detectors import small_torchvision, small_transformers
from tests.detectors.engine.test_trainer import ANCHOR_FREE, run_training
from tests.detectors.export_helpers import create_onnx_session
from tests.devices import needs_cuda

CPU, GPU = torch.device("cpu"), torch.device("cuda")
LOW_LR_OVERRIDES = ("train.optimizer={type: sgd}", "train.lr=1e-3", "train.clip_norm=10")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    """The CPU, and the GPU with TF32 disabled in cuDNN."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device(request.param)


def get_precision_override(device):
    """Return bf16 for the CPU and fp32 for a GPU, so that the reference is never tested against
    itself.
    """
    return f"train.precision={'bf16' if device == CPU else 'fp32'}"


def get_total_losses(trainer):
    """Return the total loss of each step of `trainer`, on the CPU."""
    return sum(trainer.losses.values()).cpu()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_losses_in_each_precision_match_cpu_fp32(make_config, device, precision):
    if (device, precision) == (CPU, "fp32"):
        pytest.skip("this is the reference")
    torch.set_num_threads(3)  # so that a GPU gets loader processes
    config = make_config(*LOW_LR_OVERRIDES, f"train.precision={precision}")
    reference = run_training(make_config(*LOW_LR_OVERRIDES), CPU)
    torch.testing.assert_close(
        get_total_losses(run_training(config, device)),
        get_total_losses(reference),
        rtol=0.03,
        atol=0,
    )


def test_cpu_checkpoint_resumes_on_other_device(make_config, device):
    config = make_config(*LOW_LR_OVERRIDES, "train.ema=0.9")
    device_config = make_config(*LOW_LR_OVERRIDES, "train.ema=0.9", get_precision_override(device))
    resumed, saved_state = (
        run_training(device_config, device, 0),
        run_training(config, CPU, 5).get_state(),
    )
    resumed.load_state(5, safetensors.torch.load(safetensors.torch.save(saved_state)))
    list(resumed.train_until(8))
    uninterrupted = run_training(config, CPU)
    torch.testing.assert_close(
        get_total_losses(resumed), get_total_losses(uninterrupted), rtol=0.03, atol=0
    )
    # Compare with the size of the last updates, so that unchanged weights cannot pass.
    actual, expected = resumed.get_state(), uninterrupted.get_state()
    for prefix in ("model/", "averaged/"):
        names = [
            name for name in saved_state if name.startswith(prefix) and name.endswith("weight")
        ]
        error, update_size = (
            sum((expected[n] - state[n]).norm() for n in names) for state in (actual, saved_state)
        )
        assert error < 0.25 * update_size


def test_same_weights_give_cpu_scores_on_other_device(make_config, device):
    config = make_config()
    detector, split = run_training(config, CPU).detector, open_dataset(config.data).eval
    expected = detect_split(detector, split, config)
    actual = detect_split(detector.to(device), split, make_config(get_precision_override(device)))
    for image in range(len(split)):
        top_score = expected.scores[expected.images == image][0]
        assert actual.scores[actual.images == image][0] == pytest.approx(
            top_score, abs=1e-2 if device == CPU else 1e-3
        )


@pytest.mark.slow
def test_compiled_run_with_intermediate_evaluation_matches_eager_run(make_config, device):
    torch.set_num_threads(3)
    overrides = (*LOW_LR_OVERRIDES, "train.lr=2e-4", "train.steps=6", "model.backbone.depth=1")
    config = make_config(*overrides, "train.compile=true")
    compiled, eager = run_training(config, device, 0), run_training(make_config(*overrides), device)
    for step in compiled.train_until(6):
        if step == 4:
            assert len(detect_split(compiled.detector, open_dataset(config.data).eval, config))
    assert compiled.compile_status == "compiled" and any(
        (get_cache_directory() / "compiled").rglob("*.py")
    )
    torch.testing.assert_close(compiled.losses, eager.losses, rtol=1e-2, atol=0)
    weights = (trainer.model.state_dict() for trainer in (compiled, eager))
    torch.testing.assert_close(*weights, rtol=1e-2, atol=1e-3)


@needs_cuda
@pytest.mark.parametrize(
    "components", [(), ANCHOR_FREE, ("model.assigner=atss", "model.box_loss=ciou")]
)
def test_training_step_has_no_host_sync(make_config, components):
    config = make_config(
        *LOW_LR_OVERRIDES,
        *components,
        "train.ema=0.9",
        f"train.precision={get_native_precision(GPU)}",
    )
    steps = run_training(config, GPU, 0).train_until(8)
    next(steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert [next(steps) for _ in range(3)] == [2, 3, 4]  # the fifth reads the loss
    finally:
        torch.cuda.set_sync_debug_mode("default")


def make_family_config(family, data, precision):
    """Return a small config without denoising, since a GPU draws different random numbers."""
    settings = [f"data.path={data.path}", "data.train=train", "data.eval=test", "train.steps=3"]
    settings += ["train.lr=1e-5", "eval.score_threshold=0.001"]
    if family in small_torchvision.SMALL_ARCHITECTURES:
        return small_torchvision.make_small_config(family, *settings, precision=precision)
    if family in small_transformers.SMALL_MODELS:
        # Every cell is a query: untrained scores are too close for half precision to rank.
        model_options = {} if family == "detr" else {"num_denoising": 0, "num_queries": 84}
        component = small_transformers.make_small_component(family, **model_options)
        return small_transformers.make_small_config(component, *settings, precision=precision)
    settings += ["model.size=96", "model.backbone.weights=null", "train.batch=4"]
    return load_config(family, settings).resolve_defaults(10, precision, "voc07")


@needs_cuda
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    "family",
    [
        "ssd300",
        "issd320",
        "lrf300",
        "fast",
        *small_torchvision.SMALL_ARCHITECTURES,
        *small_transformers.SMALL_MODELS,
    ],
)
def test_each_family_trains_detects_and_exports_on_gpu_as_on_cpu(make_config, device, family):
    data = make_config().data
    config, half_config = (
        make_family_config(family, data, p) for p in ("fp32", get_native_precision(device))
    )
    cpu_trainer, gpu_trainer, half_trainer = (
        run_training(config),
        run_training(config, device),
        run_training(half_config, device),
    )
    has_random_sampling = family == "faster_rcnn"  # it samples anchors and proposals
    torch.testing.assert_close(
        get_total_losses(gpu_trainer),
        get_total_losses(cpu_trainer),
        rtol=0.3 if has_random_sampling else 0.02,
        atol=0,
    )
    torch.testing.assert_close(
        get_total_losses(half_trainer),
        get_total_losses(gpu_trainer),
        rtol=0.3 if has_random_sampling else 0.1,
        atol=0,
    )

    split = open_dataset(data).eval
    assert len(detect_split(half_trainer.detector, split, half_config))
    image = gpu_trainer.detector.resize(load_image(split, 0))
    (prediction,) = TrainedDetector(
        ModelArtifact(gpu_trainer.detector, config, split.classes)
    ).predict(image)
    exported = export_onnx(
        TrainedDetector(ModelArtifact(gpu_trainer.detector.cpu(), config, split.classes))
    )
    _, scores, _ = create_onnx_session(exported).run(None, {"image": image})
    assert prediction.scores[:5] == pytest.approx(scores[:5], abs=2e-3)
