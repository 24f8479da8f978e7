"""Generated inputs for the benchmarks: JPEG files, targets and a detector's raw output."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from detectors.ops.boxes import compute_pairwise_iou, convert_to_corners, encode_boxes


@dataclass(frozen=True)
class DatasetProfile:
    """A synthetic dataset's parameters. The object count is long-tailed, as in real datasets."""

    width: int
    height: int
    mean_objects: float
    class_count: int

    def sample_objects(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return one image's boxes (n, 4), as fractions, and labels (n,)."""
        count = rng.geometric(1 / self.mean_objects)
        sides = np.exp(rng.uniform(-3, -0.4, (count, 1)) + rng.uniform(-0.35, 0.35, (count, 2)))
        starts = (1 - sides) * rng.random((count, 2))
        return np.hstack([starts, starts + sides]), rng.integers(self.class_count, size=count)


VOC_LIKE = DatasetProfile(500, 375, mean_objects=2.5, class_count=20)
COCO_LIKE = DatasetProfile(640, 480, mean_objects=7, class_count=80)
AERIAL = DatasetProfile(1024, 540, mean_objects=20, class_count=3)


@contextmanager
def create_temp_dataset(
    profile: DatasetProfile, image_count: int, *, fill_boxes: bool = False
) -> Iterator[Path]:
    """Yield a temporary directory with VOCdevkit/VOC2012, whose train and val splits are equal.

    With `fill_boxes`, each box is filled with its class's colour, so that a detector can learn it.
    """
    rng = np.random.default_rng(0)
    names = [f"{index:06d}" for index in range(image_count)]
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root, "VOCdevkit", "VOC2012")
        for subdirectory in ("JPEGImages", "Annotations", "ImageSets/Main"):
            (directory / subdirectory).mkdir(parents=True)
        for split in ("train", "val"):
            (directory / f"ImageSets/Main/{split}.txt").write_text("\n".join(names) + "\n")
        for name in names:
            image, (boxes, labels) = _generate_texture(profile, rng), profile.sample_objects(rng)
            pixels = (boxes * ([profile.width, profile.height] * 2)).astype(int)
            if fill_boxes:
                _fill_boxes(image, pixels, labels)
            cv2.imwrite(str(directory / f"JPEGImages/{name}.jpg"), image)
            annotation = _render_annotation(name, profile, pixels, labels)
            (directory / f"Annotations/{name}.xml").write_text(annotation)
        yield Path(root)


def _generate_texture(profile: DatasetProfile, rng: np.random.Generator) -> np.ndarray:
    """Return multi-scale noise, whose JPEG has the size and decoding time of a photograph."""
    size = (profile.width, profile.height)
    image = np.full((*size[::-1], 3), 120, np.float32)
    for cell, strength in ((64, 40), (16, 16), (4, 11), (2, 9)):
        noise = rng.standard_normal((size[1] // cell, size[0] // cell, 3), np.float32)
        image += cv2.resize(noise * strength, size, interpolation=cv2.INTER_CUBIC)
    return image.clip(0, 255).astype(np.uint8)


def _fill_boxes(image: np.ndarray, boxes: np.ndarray, labels: np.ndarray) -> None:
    for index in np.argsort(-(boxes[:, 2:] - boxes[:, :2]).prod(axis=1)):
        x1, y1, x2, y2 = boxes[index]
        image[y1:y2, x1:x2] = np.multiply(np.unravel_index(labels[index], (4, 4, 5)), (85, 85, 63))


def _render_annotation(
    name: str, profile: DatasetProfile, pixels: np.ndarray, labels: np.ndarray
) -> str:
    objects = "".join(
        f"<object><name>class{label:02d}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for (x1, y1, x2, y2), label in zip(pixels, labels, strict=True)
    )
    size = f"<size><width>{profile.width}</width><height>{profile.height}</height></size>"
    return f"<annotation><filename>{name}.jpg</filename>{size}{objects}</annotation>"


def generate_padded_targets(
    profile: DatasetProfile, batch_size: int, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Return boxes (B, M, 4), padded with 0, and labels (B, M), padded with -1."""
    rng = np.random.default_rng(seed)
    boxes, labels = zip(*(profile.sample_objects(rng) for _ in range(batch_size)), strict=True)
    pad = torch.nn.utils.rnn.pad_sequence
    return (
        pad([torch.tensor(values, dtype=torch.float32) for values in boxes], batch_first=True),
        pad([torch.tensor(values) for values in labels], batch_first=True, padding_value=-1),
    )


def generate_untrained_outputs(
    profile: DatasetProfile, anchors: Tensor, batch_size: int
) -> tuple[Tensor, Tensor]:
    """Return offsets and logits with nearly uniform scores, most of which exceed 0.01."""
    generator = torch.Generator().manual_seed(0)
    offsets = torch.randn(batch_size, len(anchors), 4, generator=generator)
    logits = torch.randn(batch_size, len(anchors), profile.class_count + 1, generator=generator)
    return offsets * 0.5, logits * 0.3


def generate_trained_outputs(
    profile: DatasetProfile, anchors: Tensor, batch_size: int
) -> tuple[Tensor, Tensor]:
    """Return offsets and logits that are mostly background, with confident boxes on each object."""
    offsets, logits = generate_untrained_outputs(profile, anchors, batch_size)
    logits *= 4
    logits[..., 0] += 8.5
    for image, (boxes, labels) in enumerate(
        zip(*generate_padded_targets(profile, batch_size), strict=True)
    ):
        ious, objects = compute_pairwise_iou(boxes[labels >= 0], convert_to_corners(anchors)).max(0)
        overlapping = (ious > 0.2).nonzero()[:, 0]
        logits[image, overlapping, labels[objects[overlapping]] + 1] += 16 * ious[overlapping]
        offsets[image, overlapping] += encode_boxes(
            boxes[objects[overlapping]], anchors[overlapping]
        )
    return offsets, logits
