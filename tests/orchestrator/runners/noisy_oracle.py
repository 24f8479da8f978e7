"""A runner outside the package, whose scores are known in advance."""

import json
from pathlib import Path

import numpy as np

from detectors.evaluation.detections import Detections


class NoisyOracle:
    """Returns the ground truth of the first images, one more image for each seed."""

    def __init__(self, *, image_count: int = 4, fail_once: bool = False) -> None:
        self.image_count, self.fail_once = image_count, fail_once

    def run(self, context):
        with (context.output_directory / "calls.txt").open("a") as file:
            file.write("call\n")
        checkpoint = context.output_directory / "checkpoint.json"
        if not checkpoint.exists():
            checkpoint.write_text(json.dumps(self.image_count + context.seed))
            if self.fail_once:
                raise RuntimeError("out of memory")
        split = context.eval
        mask = split.owners() < json.loads(checkpoint.read_text())
        scores = np.ones(mask.sum())
        return Detections(split.owners()[mask], split.boxes[mask], scores, split.labels[mask])


class ReadsUnlisted(NoisyOracle):
    """A runner that reads a file without declaring it in `input_files`."""

    def run(self, context):
        self.image_count = int(Path(__file__).with_name("count.txt").read_text())
        return super().run(context)


class ReadsListed(ReadsUnlisted):
    """A runner that declares the file that it reads in `input_files`."""

    input_files = ("count.txt",)


class ReturnsValue:
    """A runner that returns `Detections(**fields)`, or an empty list without `fields`."""

    def __init__(self, *, fields: dict | None = None) -> None:
        self.fields = fields

    def run(self, context):
        return Detections(**self.fields) if self.fields else []
