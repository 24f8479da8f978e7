"""A baseline that ignores the pixels: it predicts boxes sampled from the training labels."""

import numpy as np

from detectors.evaluation.detections import Detections
from orchestrator.runners.plugin_runner import RunContext


class LocationPrior:
    def __init__(self, *, boxes_per_image: int = 20) -> None:
        self.boxes_per_image = boxes_per_image

    def run(self, context: RunContext) -> Detections:
        train, rng = context.train, np.random.default_rng(context.seed)
        images = np.repeat(np.arange(len(context.eval)), self.boxes_per_image)
        sampled = rng.integers(len(train.boxes), size=len(images))
        scale = context.eval.sizes[images] / train.sizes[train.owners()[sampled]]
        return Detections(
            images=images,
            boxes=train.boxes[sampled] * np.tile(scale, 2),
            scores=rng.random(len(images)),
            labels=train.labels[sampled],
        )
