"""A small synthetic dataset of shapes, which needs no download."""

import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np

from detectors.base.files import get_cache_directory

SPLIT_SIZES = {"train": 600, "val": 100, "test": 200}
CLASSES = ("ellipse", "rectangle", "triangle")
_DIRECTORY_NAME = "shapes-1"  # change it when the generator changes, to invalidate the cache

Box = tuple[int, int, int, int]


def ensure_synthetic_dataset() -> Path:
    """Return the directory of the dataset, in VOC layout. Generate it on first use."""
    directory = get_cache_directory() / _DIRECTORY_NAME
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        temp_directory = Path(tempfile.mkdtemp(dir=directory.parent))
        write_synthetic_dataset(temp_directory, SPLIT_SIZES)
        try:
            temp_directory.rename(directory)
        except OSError:  # another process created it first
            shutil.rmtree(temp_directory)
    return directory


def write_synthetic_dataset(directory: Path, splits: dict[str, int], seed: int = 0) -> None:
    """Write a VOC dataset of shapes to `directory`. `splits` maps names to image counts."""
    for name in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for split, count in splits.items():
        names = [f"{split}_{index:04d}" for index in range(count)]
        (directory / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(names) + "\n")
        for name in names:
            image, objects = _draw_image(rng)
            (directory / "JPEGImages" / f"{name}.jpg").write_bytes(
                cv2.imencode(".jpg", image)[1].tobytes()
            )
            (directory / "Annotations" / f"{name}.xml").write_text(
                _format_annotation(name, image, objects)
            )


def _draw_image(rng: np.random.Generator) -> tuple[np.ndarray, list[tuple[str, Box]]]:
    width, height = (int(side) for side in rng.integers(112, 200, 2))
    background = rng.integers(0, 110, (5, 5, 3), dtype=np.uint8)
    image = cv2.resize(background, (width, height), interpolation=cv2.INTER_CUBIC)
    objects: list[tuple[str, Box]] = []
    for _ in range(rng.integers(2, 8)):
        scale = np.exp(rng.uniform(np.log(0.14), np.log(0.55)))
        aspect_factor = np.exp(rng.uniform(-0.4, 0.4))
        w, h = round(width * scale * aspect_factor), round(height * scale / aspect_factor)
        x, y = int(rng.integers(0, width - w)), int(rng.integers(0, height - h))
        box = (x, y, x + w, y + h)
        if not any(_has_overlap(box, other) for _, other in objects):
            class_name = CLASSES[rng.integers(len(CLASSES))]
            _draw_shape(image, class_name, box, rng)
            objects.append((class_name, box))
    return image, objects


def _has_overlap(a: Box, b: Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def _draw_shape(image: np.ndarray, class_name: str, box: Box, rng: np.random.Generator) -> None:
    left, top, right, bottom = box[0], box[1], box[2] - 1, box[3] - 1
    colour = rng.permutation([rng.integers(190, 256), *rng.integers(60, 256, 2)]).tolist()
    if class_name == "ellipse":
        centre = ((left + right) / 2, (top + bottom) / 2)
        cv2.ellipse(image, (centre, (right - left, bottom - top), 0), colour, cv2.FILLED)
    elif class_name == "rectangle":
        cv2.rectangle(image, (left, top), (right, bottom), colour, cv2.FILLED)
    else:
        corners = [(left, bottom), (right, bottom), (rng.integers(left, right + 1), top)]
        cv2.fillConvexPoly(image, np.array(corners, np.int32), colour)


def _format_annotation(name: str, image: np.ndarray, objects: list[tuple[str, Box]]) -> str:
    object_elements = "".join(
        f"  <object><name>{class_name}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for class_name, (x1, y1, x2, y2) in objects
    )
    size = f"<size><width>{image.shape[1]}</width><height>{image.shape[0]}</height></size>"
    return (
        f"<annotation>\n  <filename>{name}.jpg</filename>\n  "
        f"{size}\n{object_elements}</annotation>\n"
    )
