"""End-to-end time of `detsweep compare` on result files of COCO val2017's size.

The peer only scores each file once, with no confidence interval. Each side runs as a separate
process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from benchmarks.cases import Case, get_benchmark_scale
from benchmarks.command import DETSWEEP_EXECUTABLE
from benchmarks.detector_output import generate_detections, generate_split
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import convert_to_xywh
from detectors.evaluation.results.coco_dictionary import write_ground_truth

IMAGE_COUNT, CLASS_COUNT, OBJECTS_PER_IMAGE, DETECTIONS_PER_IMAGE = 5000, 80, 7.3, 100
ROWS, SEED_COUNT, FILE_COUNT_FACTOR = ("base", "ours"), 3, 10

_PEER_SCRIPT = """
import contextlib, json, sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

scores = []
with contextlib.redirect_stdout(None):
    ground_truth = COCO(sys.argv[1])
    for file in sys.argv[2:]:
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(file), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        scores.append(evaluation.stats[0])
print(json.dumps(scores))
"""


class CommandResult(NamedTuple):
    """The duration, peak resident memory and standard output of a command."""

    seconds: float
    peak_gigabytes: float
    stdout: bytes


def time_command(command: Sequence[str], directory: Path) -> CommandResult:
    """Run `command` in `directory`, and return its measurements."""
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE) as process:
        stdout = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command[:2]} failed")
    return CommandResult(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, stdout)


def generate_limited_detections(ground_truth: Split, seed: int) -> Detections:
    """Return synthetic detections, limited to the top `DETECTIONS_PER_IMAGE` of each image."""
    detections = generate_detections(
        ground_truth, round(1.4 * DETECTIONS_PER_IMAGE * len(ground_truth)), seed
    )
    detections = detections.take(np.lexsort((-detections.scores, detections.images)))
    ranks = np.arange(len(detections)) - np.searchsorted(detections.images, detections.images)
    return detections.take(np.flatnonzero(ranks < DETECTIONS_PER_IMAGE))


def write_results(detections: Detections, file: Path) -> None:
    """Write `detections` as COCO results at full precision, as MMDetection and Detectron2 do."""
    columns = (
        detections.images + 1,
        detections.labels + 1,
        convert_to_xywh(detections.boxes),
        detections.scores,
    )
    keys = ("image_id", "category_id", "bbox", "score")
    rows = zip(*(column.tolist() for column in columns), strict=True)
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(msgspec.json.encode([dict(zip(keys, row, strict=True)) for row in rows]))


def write_files(directory: Path, image_count: int, seed_count: int) -> None:
    """Write synthetic ground truth, and `seed_count` result files per row, to `directory`."""
    ground_truth = generate_split(image_count, CLASS_COUNT, OBJECTS_PER_IMAGE)
    ground_truth = replace(ground_truth, difficult=np.zeros_like(ground_truth.difficult))
    write_ground_truth(ground_truth, directory / "truth.json")
    for row_index, row in enumerate(ROWS):
        for seed in range(seed_count):
            detections = generate_limited_detections(ground_truth, row_index * seed_count + seed)
            write_results(detections, directory / row / f"seed{seed}.json")


def measure_compare_command(image_count: int, repeats: int = 3) -> Iterator[Case]:
    """Yield a case against pycocotools, and one for scaling with the number of files."""

    def run_detsweep(pattern: str) -> CommandResult:
        rows = (f"{row}={row}/{pattern}.json" for row in ROWS)
        return time_command(
            [DETSWEEP_EXECUTABLE, "compare", "truth.json", *rows, "--json"], directory
        )

    with tempfile.TemporaryDirectory() as temp_directory:
        # In a separate process, since a child's peak memory starts from its parent's.
        write_statement = f"write_files(Path(), {image_count}, {SEED_COUNT * FILE_COUNT_FACTOR})"
        import_statement = (
            f"import sys; sys.path[:0] = {sys.path}; from {__name__} import Path, write_files"
        )
        time_command(
            [sys.executable, "-c", f"{import_statement}; {write_statement}"],
            directory := Path(temp_directory),
        )
        results = [run_detsweep(f"seed[0-{SEED_COUNT - 1}]") for _ in range(repeats)]
        scaled_result = run_detsweep("seed*")
        files = [f"{row}/seed{seed}.json" for row in ROWS for seed in range(SEED_COUNT)]
        peer = time_command([sys.executable, "-c", _PEER_SCRIPT, "truth.json", *files], directory)

    means = [row["metrics"]["AP"]["mean"] for row in json.loads(results[0].stdout)["rows"]]
    np.testing.assert_allclose(means, np.reshape(json.loads(peer.stdout), (2, -1)).mean(1), 1e-9)
    name, times = (
        f"{len(files)} files of {image_count:,} images",
        [result.seconds for result in results],
    )
    memory = (
        f"{max(result.peak_gigabytes for result in results):.2f} GB against "
        f"{peer.peak_gigabytes:.2f}"
    )
    yield Case(name, times, [peer.seconds], "s", 15, f"both give AP {means[0]:.6f}; {memory}")
    note = (
        f"the peer is {FILE_COUNT_FACTOR} times our own time above; "
        f"{scaled_result.peak_gigabytes:.2f} GB"
    )
    linear_times = [FILE_COUNT_FACTOR * seconds for seconds in times]
    yield Case(
        f"{FILE_COUNT_FACTOR} times the files", [scaled_result.seconds], linear_times, "s", 1, note
    )


def measure_cases() -> Iterator[Case]:
    """Yield the cases at COCO val2017's size times the benchmark scale."""
    yield from measure_compare_command(round(IMAGE_COUNT * get_benchmark_scale()))
