"""The dataset index at COCO's size, compared with pycocotools, on generated annotations.

The images are copies of one tiny JPEG, and the masks are short. Real COCO masks are longer, which
slows pycocotools more than detsweep. DETSWEEP_BENCHMARK_SCALE=0.1 gives a quick run.
"""

import io
import json
import multiprocessing
import os
import pickle
import shutil
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
from PIL import Image
from pycocotools.coco import COCO

from benchmarks.cases import Case, get_benchmark_scale, measure_interleaved, measure_seconds
from detectors.base.files import get_cache_directory
from detectors.config.data import DataConfig
from detectors.data.dataset import open_dataset, read_ground_truth

COCO_IMAGES, COCO_BOXES, COCO_CLASSES = 118_000, 860_000, 80
VOC_IMAGES, VOC_BOXES_PER_IMAGE = 16_551, 3
IMAGE_SIZE = (64, 48)
REPEATS = 3
MB = 1e6


def measure_cases() -> Iterator[Case]:
    """Yield the cases at COCO's size, and the scaling cases at ten times VOC's."""
    with tempfile.TemporaryDirectory() as temp_directory:
        root = Path(temp_directory)
        with patch.dict(os.environ, DETSWEEP_CACHE=str(root / "cache")):
            yield from _measure_at_coco_size(root / "coco")
            yield from _measure_scaling(root, round(VOC_IMAGES * get_benchmark_scale()))


def _measure_at_coco_size(directory: Path) -> Iterator[Case]:
    image_count, box_count = (
        round(COCO_IMAGES * get_benchmark_scale()),
        round(COCO_BOXES * get_benchmark_scale()),
    )
    file = _write_coco(directory, "train2017", image_count, box_count)
    _write_coco(directory, "val2017", image_count // 24, box_count // 24)
    size = f"{image_count:,} images, {box_count:,} boxes"

    times, peer_times, _ = measure_interleaved(
        partial(_rebuild_index, file), partial(COCO, file), REPEATS
    )
    yield Case("first indexing", times, peer_times, "s", 1, f"{size}; beside pycocotools' load")

    config = DataConfig(path=str(directory))
    first_open_seconds = measure_seconds(partial(open_dataset, config))
    open_times = [_run_in_new_process(_time_dataset_open, config) for _ in range(REPEATS)]
    note = (
        f"in a new process, beside a limit; the first open, with its image check, "
        f"{first_open_seconds:.3g} s"
    )
    yield Case("cached open", open_times, [1.0], "s", 1, note)

    pickled_split = pickle.dumps(open_dataset(config).train)
    private_megabytes = [
        _run_in_new_process(_measure_private_megabytes, pickled_split) for _ in range(REPEATS)
    ]
    yield Case(
        "index in a loader worker",
        private_megabytes,
        [50.0],
        "MB",
        1,
        "private memory, beside a limit",
    )


def _measure_scaling(root: Path, image_count: int) -> Iterator[Case]:
    """Yield the cost per image at 10 times `image_count`. The target allows a 25% increase."""
    times, peaks = [], []
    for count in (10 * image_count, image_count):
        directory = _write_voc(root / f"voc{count}", count)
        function = partial(_rebuild_index, directory)
        times.append([measure_seconds(function) / count * 1e6 for _ in range(REPEATS)])
        tracemalloc.start()
        function()
        peaks.append([tracemalloc.get_traced_memory()[1] / count])
        tracemalloc.stop()
    note = f"{10 * image_count:,} XML files, beside our own cost at a tenth of that"
    yield Case("indexing time at ten times VOC", times[0], times[1], "µs an image", 0.8, note)
    yield Case("peak memory at ten times VOC", peaks[0], peaks[1], "bytes an image", 0.8, note)


def _rebuild_index(path: Path) -> None:
    shutil.rmtree(get_cache_directory(), ignore_errors=True)
    read_ground_truth(path)


def _run_in_new_process(function: Callable[[Any], float], argument: object) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, argument).result()


def _time_dataset_open(config: DataConfig) -> float:
    return measure_seconds(partial(open_dataset, config))


def _measure_private_megabytes(pickled_split: bytes) -> float:
    def get_private_bytes() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    before = get_private_bytes()
    split = pickle.loads(pickled_split)
    for value in split.to_entry().values():
        if isinstance(value, np.ndarray):
            value.view(np.uint8).sum()  # touches every page, as an epoch does
    return (
        max(get_private_bytes() - before, 4096) / MB
    )  # a page at least, so that the ratio is finite


def _generate_boxes(count: int) -> list[list[float]]:
    """Return `count` boxes as x, y, width, height inside an image of `IMAGE_SIZE`."""
    return (
        np.random.default_rng(count).uniform(2, min(IMAGE_SIZE) / 2, (count, 4)).round(2).tolist()
    )


def _write_coco(directory: Path, split: str, image_count: int, box_count: int) -> Path:
    rng = np.random.default_rng(0)
    names = [f"{index:012}.jpg" for index in range(image_count)]
    image_indices = rng.integers(image_count, size=box_count).tolist()
    labels = rng.integers(COCO_CLASSES, size=box_count).tolist()
    content = {
        "images": [
            {"id": index, "file_name": name, "width": IMAGE_SIZE[0], "height": IMAGE_SIZE[1]}
            for index, name in enumerate(names)
        ],
        "annotations": [
            {
                "segmentation": [[x, y, x + 2, y, x + 2, y + 2, x, y + 2]],
                "area": round(width * height / 2, 2),
                "iscrowd": 0,
                "image_id": image_indices[index],
                "bbox": [x, y, width, height],
                "category_id": labels[index] + 1,
                "id": index + 1,
            }
            for index, (x, y, width, height) in enumerate(_generate_boxes(box_count))
        ],
        "categories": [{"id": n + 1, "name": f"class {n}"} for n in range(COCO_CLASSES)],
    }
    file = directory / "annotations" / f"instances_{split}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))
    jpeg_buffer = io.BytesIO()
    Image.new("RGB", IMAGE_SIZE).save(jpeg_buffer, "JPEG")
    (directory / split).mkdir()
    for name in names:
        (directory / split / name).write_bytes(jpeg_buffer.getvalue() + split.encode())
    time.sleep(0.1)  # the cache does not trust files with a very recent modification time
    return file


def _write_voc(directory: Path, image_count: int) -> Path:
    directory.mkdir()
    objects = "".join(
        f"<object><name>class {label}</name><difficult>0</difficult><bndbox><xmin>{x}</xmin>"
        f"<ymin>{y}</ymin><xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>"
        for label, (x, y, width, height) in enumerate(_generate_boxes(VOC_BOXES_PER_IMAGE))
    )
    size = f"<size><width>{IMAGE_SIZE[0]}</width><height>{IMAGE_SIZE[1]}</height></size>"
    for index in range(image_count):
        (directory / f"{index:06}.xml").write_text(f"<annotation>{size}{objects}</annotation>")
    return directory
