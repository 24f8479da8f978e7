"""Training batches, as a pure function of seed, step and position in the global batch."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from detectors.base.seeding import seed_temporarily
from detectors.config.components import Component
from detectors.config.run import RunConfig
from detectors.data.augment.mixing import Sample
from detectors.data.samples import load_training_sample
from detectors.data.split import Split
from detectors.models.detector import Batch, Detector, get_letterbox
from detectors.ops import distributed

_ORDER_STREAM, _AUGMENT_STREAM = 0, 1
# For letterboxed images. Decoding a photograph can take longer than a small network's step.
_MAX_CACHE_BYTES = 256 * 2**20


class SeededAugmentation(NamedTuple):
    """Wraps an augmentation plugin, and seeds the global generators from `rng` for each call."""

    augment: Callable

    def __call__(self, *arguments: Any) -> Any:
        # Seed from a child of `rng`, the last argument, so that its own stream is unchanged.
        with seed_temporarily(int(arguments[-1].spawn(1)[0].integers(2**32))):
            return self.augment(*arguments)


def _build_augmentation(component: Component, kind: str, **supplied_arguments: Any) -> Any:
    augmentation = component.build(kind, **supplied_arguments)
    return SeededAugmentation(augmentation) if component.is_plugin else augmentation


class TrainingBatches:
    """`batches[step]` is this rank's shard of each gradient accumulation pass of that step."""

    def __init__(self, split: Split, config: RunConfig, model: Detector) -> None:
        train, size = config.train, config.model.size
        self.split, self.seed, self.batch_size = split, config.seed, train.batch
        self.letterbox = get_letterbox(model)
        self.augment = _build_augmentation(
            config.augment, "augment", size=size, mean_colour=model.mean_colour
        )
        self.mix = _build_augmentation(config.mix, "mix", size=size) if config.mix else None
        self.mixed_steps = train.mixed_steps
        passes = np.array_split(np.arange(train.batch), train.accumulate)
        self.shards = [
            np.array_split(positions, distributed.get_world_size())[distributed.get_rank()]
            for positions in passes
        ]
        self._letterbox_cache: dict[int, Sample] = {}

    def __getitem__(self, step: int) -> list[Batch]:
        return [
            _collate_samples([self._load_sample(step, int(position)) for position in shard])
            for shard in self.shards
        ]

    def load_first_images(self, count: int) -> torch.Tensor:
        """Return the first `count` images (count, 3, H, W), for any rank and batch size."""
        return stack_images([self._load_sample(0, position)[0] for position in range(count)])

    def _load_sample(self, step: int, position: int) -> Sample:
        epoch, epoch_position = divmod(step * self.batch_size + position, len(self.split))
        index = int(_compute_epoch_order(self.seed, epoch, len(self.split))[epoch_position])
        return self.augment_sample(
            index, np.random.default_rng([self.seed, _AUGMENT_STREAM, step, position]), step
        )

    def augment_sample(self, index: int, rng: np.random.Generator, step: int = 0) -> Sample:
        """Return image `index` of the split with the augmentation and mixing used at `step`."""

        def draw_sample() -> Sample:
            return self.augment(*self._read_sample(int(rng.integers(len(self.split)))), rng)

        sample = self.augment(*self._read_sample(index), rng)
        if self.mix and (self.mixed_steps is None or step < self.mixed_steps):
            return self.mix(sample, draw_sample, rng)
        return sample

    def _read_sample(self, index: int) -> Sample:
        if not self.letterbox:
            return load_training_sample(self.split, index)
        if not (sample := self._letterbox_cache.get(index)):
            image, boxes, labels = load_training_sample(self.split, index)
            sample = (*self.letterbox.render_for_training(image, boxes), labels)
            if len(self._letterbox_cache) * sample[0].nbytes < _MAX_CACHE_BYTES:
                self._letterbox_cache[index] = sample
        return sample[0].copy(), sample[1].copy(), sample[2].copy()  # a plugin may mutate them


@lru_cache(maxsize=4)
def _compute_epoch_order(seed: int, epoch: int, image_count: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER_STREAM, epoch]).permutation(image_count)


def _collate_samples(samples: list[Sample]) -> Batch:
    max_objects = max(1, *(len(labels) for _, _, labels in samples))
    boxes = np.zeros((len(samples), max_objects, 4), np.float32)
    labels = np.full((len(samples), max_objects), -1, np.int64)
    for index, (_, sample_boxes, sample_labels) in enumerate(samples):
        boxes[index, : len(sample_labels)] = sample_boxes
        labels[index, : len(sample_labels)] = sample_labels
    images = stack_images([image for image, _, _ in samples])
    return Batch(images, torch.from_numpy(boxes), torch.from_numpy(labels))


def stack_images(images: list[np.ndarray]) -> torch.Tensor:
    """Stack `images`, each (H, W, 3), into a channels-last tensor (B, 3, H, W)."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
