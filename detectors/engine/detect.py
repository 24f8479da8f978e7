"""Running a detector on a whole split, sharded over the workers."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from detectors.base.seeding import derive_seed, seed_global_generators
from detectors.config.components import compute_plugin_digests
from detectors.config.evaluation import PostprocessConfig
from detectors.config.run import RunConfig
from detectors.data.samples import load_image, load_masked_image
from detectors.data.split import Split
from detectors.engine.batches import stack_images
from detectors.engine.loaders import prefetch_batches
from detectors.evaluation.detections import Detections
from detectors.models.detector import Detector, Resize, detect_in_original_pixels
from detectors.ops import distributed

# Fixed, so that the composition of each batch is independent of the number of workers.
_BATCH_SIZE = 16


ShapeGroups = list[
    tuple[torch.Tensor, torch.Tensor]
]  # indices in the batch, and the stacked images


def group_by_shape(images: list[np.ndarray]) -> ShapeGroups:
    """Stack the `images` of each shape. Padding would make detections depend on the batch."""
    indices_by_shape = defaultdict(list)
    for index, image in enumerate(images):
        indices_by_shape[image.shape].append(index)
    return [
        (torch.tensor(indices), stack_images([images[index] for index in indices]))
        for indices in indices_by_shape.values()
    ]


def detect_shape_groups(
    network: Detector,
    shape_groups: ShapeGroups,
    sizes: ArrayLike,
    config: PostprocessConfig,
    precision: str,
) -> Detections:
    """Return the detections of a batch. `sizes` (B, 2) holds the original widths and heights."""
    results = []
    for indices, images in shape_groups:
        group_sizes = torch.tensor(np.asarray(sizes)[indices.numpy()], device=network.device)
        detections = detect_in_original_pixels(
            network, images.to(network.device, non_blocking=True), group_sizes, config, precision
        )
        results.append(replace(detections, images=indices.int().numpy()[detections.images]))
    return Detections.concatenate(results)


class _EvaluationBatches:
    def __init__(self, split: Split, resize: Resize, black_out: bool) -> None:
        self.split, self.resize = split, resize
        self.load = load_masked_image if black_out else load_image

    def __getitem__(self, start_index: int) -> ShapeGroups:
        indices = range(start_index, min(start_index + _BATCH_SIZE, len(self.split)))
        return group_by_shape([self.resize(self.load(self.split, i)) for i in indices])


@torch.inference_mode()
def detect_split(
    detector: Detector, split: Split, config: RunConfig, on_batch: Callable[[], None] = lambda: None
) -> Detections:
    """Return the detections of `detector` on every image of `split`.

    Every rank must call this, and receives all detections. `on_batch` is called after each batch.
    """
    seed_global_generators(config.seed)
    network = detector.for_inference()
    start_indices = range(0, len(split), _BATCH_SIZE)[
        distributed.get_rank() :: distributed.get_world_size()
    ]
    source = _EvaluationBatches(split, network.resize, config.eval.black_out)
    batches = prefetch_batches(
        source, start_indices, network.device, has_plugins=bool(compute_plugin_digests(config))
    )
    detections_by_batch = {}
    for start_index, shape_groups in zip(start_indices, batches, strict=True):
        sizes = split.sizes[start_index : start_index + _BATCH_SIZE]
        seed_global_generators(
            derive_seed(config.seed, start_index)
        )  # a plugin may be random in eval mode too
        detections = detect_shape_groups(
            network, shape_groups, sizes, config.eval, config.train.precision
        )
        detections_by_batch[start_index] = replace(
            detections, images=detections.images + start_index
        )
        on_batch()
    for shard in distributed.all_gather(detections_by_batch):
        detections_by_batch = detections_by_batch | shard
    return Detections.concatenate(
        [detections_by_batch[start_index] for start_index in sorted(detections_by_batch)]
    )
