"""Inference on a CPU: post-processing alone, then `predict` from JPEG files to detections."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.networks import CPU, DISPLAY_NAMES, build_peer_model, build_untrained_config
from benchmarks.peers import torchvision_ssd
from benchmarks.synthetic import (
    COCO_LIKE,
    VOC_LIKE,
    DatasetProfile,
    create_temp_dataset,
    generate_trained_outputs,
    generate_untrained_outputs,
)
from benchmarks.throughput import measure_throughput
from detectors.config.evaluation import PostprocessConfig
from detectors.data.dataset import read_ground_truth
from detectors.engine.detect import detect_split
from detectors.engine.model_artifact import ModelArtifact
from detectors.engine.trainer import Trainer
from detectors.evaluation.scoring import score
from detectors.inference.predict import TrainedDetector
from detectors.models.build import build_detector
from detectors.models.ssd.postprocess import postprocess_outputs
from detectors.ops.devices import get_native_precision

# SSD300's anchors on a network that learns solid-colour boxes in a minute.
_SMALL_MODEL_OVERRIDES = (
    *("model.backbone={type: tiny, width: 8}", "model.neck.norm=null", "augment=flip"),
    *("model.neck.extras.widths=[32]", "model.neck.extras.norm=true", "train.warmup=20"),
    *("train.optimizer=adamw", "train.lr=6e-3", "train.schedule=cosine"),
)
_TRAINING_STEPS = 500


def measure_cases() -> Iterator[Case]:
    """Yield the post-processing and end-to-end prediction cases."""
    for profile in (VOC_LIKE, COCO_LIKE):
        yield from measure_postprocessing(profile, 16, _TRAINING_STEPS)
    yield from measure_prediction("small", 64)
    yield from measure_prediction("ssd300", 8)


def measure_postprocessing(
    profile: DatasetProfile, batch_size: int, training_steps: int
) -> Iterator[Case]:
    """Yield post-processing cases for untrained, trained and synthetic high-confidence outputs."""
    anchors = torchvision_ssd.build_ssd300_anchors()
    outputs, accuracy = _compute_trained_outputs(profile, batch_size, training_steps)
    for kind, (offsets, logits), note in (
        ("untrained", generate_untrained_outputs(profile, anchors, batch_size), ""),
        ("trained", outputs, f"{accuracy:.0%} mAP on its painted boxes"),
        (
            "very confident",
            generate_trained_outputs(profile, anchors, batch_size),
            "made-up scores",
        ),
    ):
        sizes = torch.ones(batch_size, 2)
        run_detsweep = partial(
            postprocess_outputs, offsets, logits, anchors, sizes, PostprocessConfig()
        )
        run_peer = partial(
            torchvision_ssd.SsdReference(anchors).compute_detections, offsets, logits
        )
        name = f"post-processing, {profile.class_count + 1} classes, {kind}"
        yield measure_throughput(name, batch_size, run_detsweep, run_peer, 3, 7, note)


def _compute_trained_outputs(
    profile: DatasetProfile, batch_size: int, steps: int
) -> tuple[tuple[Tensor, Tensor], float]:
    """Train a small network, and return its offsets and logits on one batch, and its mAP."""
    config = build_untrained_config("ssd300", 8, *_SMALL_MODEL_OVERRIDES, f"train.steps={steps}")
    with create_temp_dataset(profile, 20 * batch_size, fill_boxes=True) as root:
        split = read_ground_truth(root / "VOCdevkit", "train")
        trainer = Trainer(config, split, CPU)
        list(trainer.train_until(steps))
        detections = detect_split(trainer.detector, split, config)
        images = torch.cat([trainer.batches[step][0].images for step in range(batch_size // 8 + 1)])
    with torch.no_grad():
        outputs = trainer.detector.eval()(images[:batch_size])
    return outputs, score(split, detections, "voc07").metrics["mAP"] or 0


def measure_prediction(recipe: str, image_count: int) -> Iterator[Case]:
    """Yield `predict` cases in fp32, and in the CPU's half precision if it has one."""
    config, classes = build_untrained_config(recipe), tuple(map(str, range(VOC_LIKE.class_count)))
    artifact = ModelArtifact(build_detector(config.model, len(classes)), config, classes)
    model = build_peer_model(recipe, artifact.detector, len(classes))
    with create_temp_dataset(VOC_LIKE, image_count) as root:
        files = sorted(root.rglob("*.jpg"))
        for precision in dict.fromkeys(["fp32", get_native_precision(CPU)]):
            run_detsweep = partial(TrainedDetector(artifact, precision).predict, files)
            run_peer = partial(torchvision_ssd.predict_files, model, files)
            name = f"predict in {precision}, untrained {DISPLAY_NAMES[recipe]}"
            yield measure_throughput(name, image_count, run_detsweep, run_peer, 2, 3)
