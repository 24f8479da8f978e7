"""Throughput from JPEG files to augmented samples on one core, with no image cache."""

from collections.abc import Iterator

import cv2
import numpy as np
import torch

from benchmarks.cases import Case
from benchmarks.peers.torchvision_ssd import MEAN_COLOUR, VocSamples
from benchmarks.synthetic import AERIAL, VOC_LIKE, DatasetProfile, create_temp_dataset
from benchmarks.throughput import measure_throughput
from detectors.data.augment.pipeline import SsdAugment
from detectors.data.dataset import read_ground_truth
from detectors.data.samples import load_image, load_training_sample

SIZE = 300
AUGMENTS = {
    "torchvision's crops": SsdAugment(
        SIZE, MEAN_COLOUR, crop_rule="torchvision", crop_tries=40, interpolations=("linear",)
    ),
    "the paper's crops and five interpolations": SsdAugment(SIZE, MEAN_COLOUR),
}


def measure_cases() -> Iterator[Case]:
    """Yield the cases for VOC-like and aerial images."""
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    yield from measure_input_pipeline(VOC_LIKE, 100)
    yield from measure_input_pipeline(AERIAL, 40)


def measure_input_pipeline(profile: DatasetProfile, image_count: int) -> Iterator[Case]:
    """Yield a case for decoding alone, and one for each of `AUGMENTS`."""
    with create_temp_dataset(profile, image_count) as root:
        split = read_ground_truth(root / "VOCdevkit", "train")
        samples = VocSamples(root, split.classes)
        rng = np.random.default_rng(0)
        torch.manual_seed(0)

        def run_peer() -> None:
            for index in range(image_count):
                # torchvision resizes inside the model, in this way.
                image = samples[index][0][None]
                torch.nn.functional.interpolate(image, (SIZE, SIZE), mode="bilinear")

        def decode_images() -> None:
            for index in range(image_count):
                load_image(split, index)

        size = f"{profile.width}x{profile.height}"
        note = "the most that any augmentation could reach"
        yield measure_throughput(
            f"{size}, decoding alone", image_count, decode_images, run_peer, 10, note=note
        )
        for name, augment in AUGMENTS.items():

            def run_detsweep(augment: SsdAugment = augment) -> None:
                for index in range(image_count):
                    augment(*load_training_sample(split, index), rng)

            yield measure_throughput(f"{size}, {name}", image_count, run_detsweep, run_peer, 10)
