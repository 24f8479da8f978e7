import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torchvision.models import detection
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from detectors.base.errors import InputError
from detectors.data.dataset import open_dataset
from detectors.data.resizing import stretch_image
from detectors.data.samples import load_image
from detectors.data.synthetic import write_synthetic_dataset
from detectors.engine.detect import detect_split
from detectors.engine.model_artifact import ModelArtifact
from detectors.engine.trainer import Trainer
from detectors.evaluation.scoring import score
from detectors.inference.export import export_onnx
from detectors.inference.predict import TrainedDetector
from detectors.models.build import build_detector, validate_detector
from orchestrator.study.recipes import load_config
from tests.detectors.export_helpers import assert_same_detections, create_onnx_session
from tests.detectors.small_torchvision import SMALL_ARCHITECTURES, make_small_config

CPU = torch.device("cpu")
BOXES = torch.tensor([[[0.1, 0.2, 0.6, 0.7], [0.5, 0.5, 0.9, 1]], [[0, 0, 0, 0], [0, 0, 0, 0]]])
LABELS = torch.tensor([[0, 2], [-1, -1]])


@pytest.fixture(scope="module")
def data_override(tmp_path_factory):
    """The `data.path` override for a small synthetic dataset."""
    directory = tmp_path_factory.mktemp("shapes")
    write_synthetic_dataset(directory, {"train": 8, "test": 4})
    return f"data.path={directory}"


def make_noise_images(count=2):
    """Return `count` random 64 x 64 images."""
    return torch.randint(256, (count, 3, 64, 64), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("recipe", "builder", "class_count"),
    [
        ("retinanet", detection.retinanet_resnet50_fpn, 20),
        ("fcos", detection.fcos_resnet50_fpn, 20),
        ("faster-rcnn", detection.fasterrcnn_resnet50_fpn, 21),
    ],
)
def test_recipe_parameter_shapes_match_torchvision_builder(recipe, builder, class_count):
    with torch.device("meta"):
        expected = builder(weights_backbone=None, num_classes=class_count)
        actual = build_detector(load_config(recipe).model, 20, pretrained=False)
    assert sorted(p.shape for p in actual.parameters()) == sorted(
        p.shape for p in expected.parameters()
    )


@pytest.mark.parametrize("architecture", SMALL_ARCHITECTURES)
def test_losses_and_detections_match_torchvision_pipeline(architecture):
    config = make_small_config(architecture, "eval.score_threshold=0.001")
    detector, images = build_detector(config.model, 3), make_noise_images()
    reference = copy.deepcopy(detector.net)
    # Resizing would draw a random number, and so change which proposals are sampled.
    mean, std = ([255 * x for x in xs] for xs in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    reference.transform = GeneralizedRCNNTransform(64, 64, mean, std, _skip_resize=True)
    label_offset = 1 if architecture in ("ssdlite", "faster_rcnn") else 0
    targets = [
        {"boxes": 64 * boxes[labels >= 0], "labels": labels[labels >= 0] + label_offset}
        for boxes, labels in zip(BOXES, LABELS, strict=True)
    ]
    torch.manual_seed(0)
    expected = reference(list(images.float()), targets)
    torch.manual_seed(0)
    terms, count = detector.losses(detector, None, (images, BOXES, LABELS))
    actual = [float(term.detach() / count) for term in terms.values()]
    assert actual == pytest.approx([float(term.detach()) for term in expected.values()], rel=1e-5)

    detections = detector.eval().detect(images[:1], torch.tensor([[128, 64]]), config.eval)
    detector.net.transform = reference.transform
    with torch.no_grad():
        [expected] = detector.net([images[0].float()])
    top_box = expected["boxes"][0] * torch.tensor([2, 1, 2, 1])
    assert np.abs(detections.boxes - top_box.numpy()).max(1).min() < 0.01
    assert detections.scores[0] == pytest.approx(float(expected["scores"][0]), rel=1e-4)
    assert 0 <= detections.labels.min() <= detections.labels.max() <= 2


@pytest.mark.parametrize("architecture", SMALL_ARCHITECTURES)
def test_adapter_trains_without_boxes_and_reports_cost(architecture):
    config = make_small_config(architecture)
    detector = build_detector(config.model, 3)
    terms, _ = detector.losses(
        detector, None, (make_noise_images(), BOXES * 0, torch.full((2, 2), -1))
    )
    sum(terms.values()).backward()
    assert all(p.grad.isfinite().all() for p in detector.parameters() if p.grad is not None)
    model_stats = validate_detector(config.model, 3)
    assert model_stats.parameters == sum(p.numel() for p in detector.parameters())
    assert model_stats.macs > model_stats.parameters


@pytest.mark.parametrize("architecture", SMALL_ARCHITECTURES)
def test_resumed_bf16_run_equals_uninterrupted_run(architecture, data_override):
    config = make_small_config(architecture, data_override, "train.steps=2", precision="bf16")
    dataset = open_dataset(config.data)
    uninterrupted, resumed = (Trainer(config, dataset.train, CPU) for _ in range(2))
    list(uninterrupted.train_until(1))
    resumed.load_state(1, uninterrupted.get_state())
    list(uninterrupted.train_until(2))
    list(resumed.train_until(2))
    torch.testing.assert_close(uninterrupted.get_state(), resumed.get_state(), rtol=0, atol=0)
    assert detect_split(uninterrupted.detector, dataset.eval, config).boxes.dtype == np.float32


@pytest.mark.parametrize(
    "setting", ["model.head=multi_path", "loss={type: multibox, beta: 2}", "eval.clip=false"]
)
def test_setting_ignored_by_torchvision_detector_is_rejected(setting):
    with pytest.raises(InputError, match="has no effect on torchvision's retinanet") as error:
        load_config("retinanet", [setting])
    assert setting.startswith(error.value.key)


def train_one_step(architecture, data_override):
    """Train for one step, and return the trainer's state without the optimizer."""
    config = make_small_config(architecture, data_override, "train.steps=1")
    trainer = Trainer(config, open_dataset(config.data).train, CPU)
    list(trainer.train_until(1))
    return {name: value for name, value in trainer.get_state().items() if "optimizer" not in name}


def run_rank(rank, data_override, directory):
    """Train each architecture as one of two ranks, and save the states in `directory`."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/meeting", rank=rank, world_size=2)
    torch.save(
        {
            architecture: train_one_step(architecture, data_override)
            for architecture in SMALL_ARCHITECTURES
        },
        directory / f"{rank}.pt",
    )
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_workers_match_step_of_one_worker(data_override, tmp_path, monkeypatch, request):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (data_override, tmp_path), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    del first["faster_rcnn"]  # each worker samples its own anchors and proposals
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # the single worker gets the threads of both ranks
    for architecture, state in first.items():
        torch.testing.assert_close(
            state, train_one_step(architecture, data_override), rtol=2e-3, atol=2e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SMALL_ARCHITECTURES)
def test_torchvision_detector_overfits_and_its_export_matches_predict(architecture, data_override):
    training = ["train.steps=150", "train.optimizer=adamw", "train.lr=3e-3", "train.warmup=10"]
    if architecture == "retinanet":  # its head has no normalization, and starts very small
        training += ["model.torchvision.width=64", "train.lr=1e-3", "train.steps=300"]
    config = make_small_config(
        architecture, data_override, *training, "augment=flip", "data.limit=4", "data.train=train"
    )
    split = open_dataset(config.data).train
    trainer = Trainer(config, split, CPU)
    list(trainer.train_until(config.train.length))
    assert score(split, detect_split(trainer.detector, split, config), "voc12").metrics["mAP"] > 0.5

    # Export traces a blank image, on which a trained model detects nothing.
    detector = TrainedDetector(ModelArtifact(trainer.detector, config, split.classes))
    image = stretch_image(load_image(split, 0), 64)
    outputs = create_onnx_session(export_onnx(detector, 0.3)).run(None, {"image": image})
    assert_same_detections(detector.predict(image, 0.3)[0], *outputs)
