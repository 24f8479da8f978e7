import pkgutil
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

from detectors.base.errors import InputError
from detectors.data.dataset import open_dataset
from detectors.data.synthetic import CLASSES, write_synthetic_dataset
from detectors.engine.detect import detect_split
from detectors.engine.model_artifact import ModelArtifact
from detectors.engine.run_ids import build_checkpoint_chain
from detectors.engine.trainer import Trainer
from detectors.evaluation.scoring import score
from detectors.inference.export import export_onnx
from detectors.inference.predict import TrainedDetector
from detectors.models.build import build_detector, validate_detector
from detectors.models.huggingface.classes import build_classifier_rows
from detectors.models.huggingface.d_fine_loss import compute_d_fine_loss
from detectors.models.huggingface.global_batch_loss import DENOISING_FUNCTION_NAME
from tests.detectors.export_helpers import (
    assert_same_detections,
    create_onnx_session,
    make_smooth_image,
)
from tests.detectors.small_transformers import (
    SMALL_MODELS,
    make_small_component,
    make_small_config,
    save_small_model,
)

CPU = torch.device("cpu")
BOXES = torch.tensor([[[0.1, 0.2, 0.6, 0.7], [0.5, 0.5, 0.9, 1]], [[0, 0, 0, 0], [0, 0, 0, 0]]])
LABELS = torch.tensor([[0, 2], [-1, -1]])
parametrize_models = pytest.mark.parametrize("kind", SMALL_MODELS)


@pytest.fixture(scope="module")
def data_override(tmp_path_factory):
    """The `data.path` override for a small synthetic dataset."""
    directory = tmp_path_factory.mktemp("shapes")
    write_synthetic_dataset(directory, {"train": 8, "test": 4})
    return f"data.path={directory}"


@parametrize_models
def test_saved_model_matches_transformers_with_classes_joined_by_name(kind, tmp_path):
    model, processor = save_small_model(
        kind, tmp_path, ["Triangle", "star", "ellipse", "rectangle"]
    )
    config = make_small_config({"type": "transformers", "name": str(tmp_path)}, "train.steps=0")
    detector = TrainedDetector(
        ModelArtifact(build_detector(config.model, CLASSES), config, CLASSES)
    )
    image = make_smooth_image(120, 90)
    with torch.no_grad():
        output = model(**processor(image, return_tensors="pt"))
    [expected] = processor.post_process_object_detection(output, 0, [(90, 120)])
    labels = np.array([2, -1, 0, 1])[expected["labels"]]
    order = [n for n in expected["scores"].argsort(descending=True).tolist() if labels[n] >= 0]
    expected_arrays = (
        expected["boxes"][order].numpy(),
        expected["scores"][order].numpy(),
        labels[order],
    )
    assert_same_detections(
        detector.predict(image)[0], *expected_arrays, pixel_tolerance=0.1, score_tolerance=1e-3
    )


@parametrize_models
def test_loss_matches_transformers_and_is_finite_without_boxes(kind):
    component = make_small_component(kind, **({} if kind == "detr" else {"num_denoising": 0}))
    detector = build_detector(make_small_config(component).model, CLASSES)
    images = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)
    cxcywh_boxes = torch.tensor([[0.35, 0.45, 0.5, 0.5], [0.7, 0.75, 0.4, 0.5]])
    labels = [{"class_labels": LABELS[0][:n], "boxes": cxcywh_boxes[:n]} for n in (2, 0)]
    expected = detector.net(pixel_values=detector.normalised(images), labels=labels).loss
    assert (detector.net.loss_function is compute_d_fine_loss) == (kind == "d_fine")
    terms, count = detector.losses(detector, None, (images, BOXES, LABELS))
    assert float(sum(terms.values()).detach() / count) == pytest.approx(expected.item(), rel=1e-5)

    detector = build_detector(make_small_config(kind).model, CLASSES)
    terms, _ = detector.losses(detector, None, (images, BOXES * 0, torch.full((2, 2), -1)))
    sum(terms.values()).backward()
    assert all(p.grad.isfinite().all() for p in detector.parameters() if p.grad is not None)


@parametrize_models
def test_resumed_bf16_run_equals_uninterrupted_run(kind, data_override):
    config = make_small_config(kind, data_override, "train.ema=0.9", precision="bf16")
    dataset = open_dataset(config.data)
    uninterrupted, resumed = (Trainer(config, dataset.train, CPU) for _ in range(2))
    list(uninterrupted.train_until(1))
    resumed.load_state(1, uninterrupted.get_state())
    list(uninterrupted.train_until(2))
    list(resumed.train_until(2))
    torch.testing.assert_close(uninterrupted.get_state(), resumed.get_state(), rtol=0, atol=0)
    assert detect_split(uninterrupted.detector, dataset.eval, config).boxes.dtype == np.float32


def test_backbone_lr_scales_backbone_learning_rate(data_override):
    config = make_small_config(
        make_small_component("rt_detr") | {"backbone_lr": 0.25}, data_override
    )
    trainer = Trainer(config, open_dataset(config.data).train, CPU)
    list(trainer.train_until(1))
    learning_rates = {
        p: group["lr"] for group in trainer.optimizer.param_groups for p in group["params"]
    }
    for name, parameter in trainer.model.named_parameters():
        assert learning_rates[parameter] == (2.5e-4 if ".backbone." in name else 1e-3), name


def test_run_id_depends_on_model_directory_content_and_not_path(tmp_path):
    def get_run_id(directory):
        config = make_small_config({"type": "transformers", "name": str(tmp_path / directory)})
        return build_checkpoint_chain(config, "data").run_id

    for directory, labels in (("a", CLASSES), ("b", CLASSES), ("c", CLASSES[::-1])):
        save_small_model("rt_detr", tmp_path / directory, labels)
    assert get_run_id("a") == get_run_id("b") != get_run_id("c")


@pytest.mark.parametrize(
    ("component", "message"),
    [
        (make_small_component("rt_detr", num_querys=5), "did you mean 'num_queries'"),
        (make_small_component("rt_detr", backbone_config={"depth": [1]}), "did you mean 'depths'"),
        (make_small_component("rt_detr", num_labels=5), "derived from the dataset's classes"),
        ({"type": "transformers"}, "should name a model of transformers"),
        ({"type": "transformers", "config": {"model_type": "resnet"}}, "not one of"),
        ({"type": "transformers", "name": "no such folder"}, "is not a directory, nor a hub name"),
    ],
)
def test_invalid_detector_option_is_rejected_with_reason(component, message):
    with pytest.raises(InputError, match=message):
        validate_detector(make_small_config(component).model, 3)


def test_missing_transformers_extra_gives_one_line_error(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = cli("model", "rt-detr", "--classes", 3)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and 'pip install ".[transformers]"' in line


def test_classifier_rows_are_joined_by_class_name():
    pretrained_classes = ["N/A", "dining table", "airplane", "cat"]
    expected = [(None, 0), ("diningtable", 1), ("aeroplane", 2), (None, 3), ("yak", None)]
    assert (
        build_classifier_rows(["aeroplane", "yak", "diningtable"], pretrained_classes, {})
        == expected
    )
    assert build_classifier_rows(["a", "b", "c"], pretrained_classes, {"b": "cat"}) == [
        ("a", None),
        ("b", 3),
        ("c", None),
    ]


@pytest.mark.parametrize("kind", ["rt_detr", "d_fine"])
def test_private_denoising_function_exists(kind):
    assert callable(
        pkgutil.resolve_name(
            f"transformers.models.{kind}.modeling_{kind}:{DENOISING_FUNCTION_NAME}"
        )
    )


def train_three_steps(kind, data_override):
    """Train a model of `kind` for three steps, and return its losses and weights."""
    config = make_small_config(
        kind, data_override, "train.steps=3", "train.batch=5", "train.optimizer=sgd"
    )
    trainer = Trainer(config, open_dataset(config.data).train, CPU)
    list(trainer.train_until(3))
    return trainer.losses | trainer.model.state_dict()


def run_rank(rank, data_override, directory):
    """Train each model as one of two ranks, and save the results in `directory`."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/meeting", rank=rank, world_size=2)
    results = {kind: train_three_steps(kind, data_override) for kind in SMALL_MODELS}
    torch.save(results, directory / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_workers_match_losses_and_weights_of_one_worker(
    data_override, tmp_path, monkeypatch, request
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (data_override, tmp_path), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # the single worker gets the threads of both ranks
    for kind, actual in first.items():
        torch.testing.assert_close(
            actual, train_three_steps(kind, data_override), rtol=1e-3, atol=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rt_detr", "d_fine"])
def test_transformers_detector_overfits_synthetic_shapes(kind, data_override):
    training = ["train.steps=400", "train.lr=3e-3", "train.warmup=10", "train.schedule=cosine"]
    config = make_small_config(
        kind,
        data_override,
        *training,
        "augment={type: flip, mirror_probability: 0}",
        "data.limit=4",
    )
    split = open_dataset(config.data).train
    trainer = Trainer(config, split, CPU)
    list(trainer.train_until(config.train.length))
    assert score(split, detect_split(trainer.detector, split, config), "voc12").metrics["mAP"] > 0.8


@pytest.mark.slow
@parametrize_models
def test_transformers_detector_export_matches_predict(kind, tmp_path):
    save_small_model(kind, tmp_path)
    config = make_small_config({"type": "transformers", "name": str(tmp_path)})
    detector = TrainedDetector(
        ModelArtifact(build_detector(config.model, CLASSES), config, CLASSES)
    )
    image = make_smooth_image(64, 64)
    outputs = create_onnx_session(export_onnx(detector)).run(None, {"image": image})
    assert_same_detections(detector.predict(image)[0], *outputs, score_tolerance=1e-3)


@pytest.mark.slow
def test_zero_step_export_matches_transformers_pipeline(tmp_path):
    model, processor = save_small_model("rt_detr", tmp_path)
    config = make_small_config({"type": "transformers", "name": str(tmp_path)}, "train.steps=0")
    detector = TrainedDetector(
        ModelArtifact(build_detector(config.model, CLASSES), config, CLASSES)
    )
    image = np.random.default_rng(0).integers(256, size=(321, 480, 3), dtype=np.uint8)
    with torch.no_grad():
        output = model(**processor(image, return_tensors="pt"))
    [expected] = processor.post_process_object_detection(output, 0, [image.shape[:2]])
    boxes, scores, labels = create_onnx_session(export_onnx(detector)).run(None, {"image": image})
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-3)
    np.testing.assert_allclose(boxes[0], expected["boxes"][0], atol=0.5)
    assert labels[0] == expected["labels"][0]
