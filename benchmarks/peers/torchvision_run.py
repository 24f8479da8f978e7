"""A complete run with torchvision's SSD class, preset and loop, on one of our networks."""

import tempfile
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD

from benchmarks.peers import torchvision_ssd
from detectors.config.model import get_height_and_width
from detectors.config.run import RunConfig
from detectors.data.dataset import open_dataset
from detectors.engine.schedules import build_phases, get_learning_rate
from detectors.evaluation.detections import Detections
from detectors.evaluation.scoring import score
from detectors.maps import IMAGE, list_levels
from detectors.models.build import build_detector


class _FeatureExtractor(nn.Module):
    """The backbone, neck and head, in torch's default memory layout."""

    def __init__(self, config: RunConfig, class_count: int) -> None:
        super().__init__()
        detector: Any = build_detector(config.model, class_count)
        self.backbone, self.later = detector.backbone, nn.Sequential(detector.neck, detector.head)
        self.to(memory_format=torch.contiguous_format)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        maps = self.later({IMAGE: image, **self.backbone(image)})
        return {name: maps[name] for name in list_levels(maps)}


def train_and_score(config_json: str) -> dict[str, float | None]:
    """Train a variant of the `small` recipe on a VOC directory; return its loss and metrics.

    The metrics come from detsweep's scorer, as on the other side.
    """
    config = RunConfig.model_validate_json(config_json)
    dataset, train, size = open_dataset(config.data), config.train, config.model.size
    torch.manual_seed(config.seed)
    anchors = DefaultBoxGenerator([[2, 3]] * 4, scales=torchvision_ssd.SMALL_SCALES)
    class_count = len(dataset.classes)
    model = SSD(
        _FeatureExtractor(config, class_count), anchors, get_height_and_width(size), class_count + 1
    )

    with tempfile.TemporaryDirectory() as root:
        (Path(root) / "VOCdevkit").mkdir()
        (Path(root) / "VOCdevkit/VOC2012").symlink_to(str(config.data.path))
        samples = torchvision_ssd.VocSamples(Path(root), dataset.classes, str(config.data.train))
        get_lr = partial(get_learning_rate, build_phases(train))
        loop = torchvision_ssd.train_model(
            model, samples, train.batch, get_lr, False, train.clip_norm
        )
        *_, loss = islice(loop, train.length)

    ground_truth = dataset.eval
    outputs = torchvision_ssd.predict_files(
        model, [ground_truth.path(image) for image in range(len(ground_truth))]
    )
    boxes, scores, labels = (
        torch.cat([output[key] for output in outputs]).numpy()
        for key in ("boxes", "scores", "labels")
    )
    images = np.repeat(
        np.arange(len(outputs), dtype=np.int32), [len(output["scores"]) for output in outputs]
    )
    detections = Detections(images, boxes, scores, labels.astype(np.int32) - 1)
    return {"loss": loss, **score(ground_truth, detections, str(config.eval.protocol)).metrics}
