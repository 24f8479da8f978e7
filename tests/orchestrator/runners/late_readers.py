"""Plugins that access files after the dry run's four steps.

Tests copy this module next to a study.
"""

import os
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn

DIRECTORY = Path(__file__).parent


def read_number(name):
    """Return the number in the file `name`.

    As a parameter, the path is hidden from source analysis.
    """
    return float((DIRECTORY / name).read_text())


class LateNeck(nn.Module):
    """A neck that reads input files on `rank`, from its seventh training step on."""

    def __init__(self, *, rank: int = 0):
        super().__init__()
        self.rank, self.call_count = rank, 0

    def forward(self, maps):
        self.call_count += self.training
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        if self.call_count < 7 or rank != self.rank:
            return maps
        gain = self.read_gain() if self.training else read_number("inputs/scoring.txt")
        return {name: value * gain for name, value in maps.items()}

    def read_gain(self):
        """Return a gain that depends on a file, a directory of images and an optional file."""
        gain = read_number("inputs/gain.txt")
        for name in sorted(path.name for path in (DIRECTORY / "inputs/images").iterdir()):
            gain += cv2.imread(str(DIRECTORY / "inputs/images" / name)).mean() / 255
        try:
            gain += read_number("inputs/optional.txt")
        except FileNotFoundError:
            self.write_outputs()
        return float(gain)

    def write_outputs(self):
        """Write and read back files that are outputs, not inputs."""
        with (DIRECTORY / "train.log").open("a") as log:
            log.write(f"{os.getpid()}\n")
        (DIRECTORY / "train.log").read_text()
        (DIRECTORY / "debug").mkdir(exist_ok=True)
        file_count = len(list((DIRECTORY / "debug").iterdir()))
        cv2.imwrite(str(DIRECTORY / f"debug/{file_count}.png"), np.zeros((2, 2), np.uint8))


class LiteralNeck(nn.Module):
    """A neck that names its input file in a literal, and reads it after 100 training steps."""

    def __init__(self, *, name: str = "literal.txt"):
        super().__init__()
        self.file, self.call_count = DIRECTORY / "inputs" / name, 0

    def forward(self, maps):
        self.call_count += self.training
        gain = float(self.file.read_text()) if self.call_count > 100 else 1.0
        return {name: value * gain for name, value in maps.items()}


class Background:
    """An augmentation that reads a file with `probability`."""

    def __init__(self, size, *, probability: float = 0.01, only_in_loader: bool = False):
        self.size, self.probability, self.only_in_loader = size, probability, only_in_loader

    def __call__(self, image, boxes, labels, rng):
        fractions = (boxes / np.tile(image.shape[1::-1], 2)).astype(np.float32)
        image = cv2.resize(image, (self.size, self.size))
        is_enabled = not self.only_in_loader or torch.utils.data.get_worker_info()
        if rng.random() < self.probability and is_enabled:
            image[:8] = read_number("inputs/shade.txt")
        return image, fractions, labels


def mix_first(size):
    """Return a mixing function that draws a second sample and discards the first."""
    return lambda sample, draw, rng: (draw(), sample)[0]
