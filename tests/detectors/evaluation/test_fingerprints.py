from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from detectors.evaluation.matching import convert_to_xywh
from detectors.evaluation.ranking import rank_within_groups
from detectors.evaluation.results.common import convert_to_corners
from detectors.evaluation.results.fingerprints import compute_fingerprint, find_copy
from tests.detectors.evaluation.simulated_detectors import make_detections, make_ground_truth

GROUND_TRUTH = make_ground_truth(np.random.default_rng(0), 100, 5)


def make_run(seed, clutter=4):
    """Return seeded detections, sorted by descending score."""
    run = make_detections(np.random.default_rng(seed), GROUND_TRUTH, clutter=clutter)
    return run.take(np.argsort(-run.scores))


def is_copy(first, second):
    """Return whether the fingerprints identify two runs as copies."""
    return find_copy([compute_fingerprint(GROUND_TRUTH, run) for run in (first, second)]) == (0, 1)


def convert_numbers(run, convert_box, convert_score=None):
    """Return `run` with its xywh boxes and its scores converted by the given functions."""
    scores = (convert_score or convert_box)(run.scores)
    return replace(
        run, boxes=convert_to_corners(convert_box(convert_to_xywh(run.boxes))), scores=scores
    )


def round_as_yolo(run, decimals):
    """Return `run` with its boxes rounded to `decimals` in YOLO coordinates."""
    low, high = np.hsplit(run.boxes / 500, 2)
    centers, sides = ((low + high) / 2).round(decimals), (high - low).round(decimals)
    return replace(run, boxes=500 * np.hstack([centers - sides / 2, centers + sides / 2]))


def apply_nms(run):
    """Return `run` after class-agnostic NMS at IoU 0.4."""
    boxes, scores, images = map(torch.tensor, (run.boxes, run.scores, run.images))
    return run.take(batched_nms(boxes, scores, images, 0.4).numpy())


CONVERSIONS = {
    "float32": lambda run: convert_numbers(run, np.float32),
    "float16": lambda run: convert_numbers(run, lambda a: a.astype("f2").astype("f8")),
    "bfloat16": lambda run: convert_numbers(
        run, lambda a: torch.tensor(a).bfloat16().double().numpy()
    ),
    "one decimal": lambda run: convert_numbers(run, lambda a: a.round(1)),
    "truncated": lambda run: convert_numbers(run, np.trunc, lambda a: a.round(2)),
    "integer corners": lambda run: replace(run, boxes=run.boxes.round()),
    "yolo": lambda run: round_as_yolo(run, 3),
    "reversed": lambda run: run.take(np.arange(len(run))[::-1]),
    "threshold": lambda run: run.take(np.flatnonzero(run.scores > 0.7)),
    "limit": lambda run: run.take(np.flatnonzero(rank_within_groups(run.images) < 3)),
    "nms": apply_nms,
}


@pytest.mark.parametrize("clutter", [0, 12])
def test_copies_of_one_run_are_recognized(clutter):
    run = make_run(0, clutter)
    copies = {name: convert(run) for name, convert in CONVERSIONS.items()}
    for other in (run, copies["truncated"], copies["threshold"]):
        assert [name for name, copy in copies.items() if not is_copy(other, copy)] == []


@pytest.mark.parametrize("name", CONVERSIONS)
def test_different_seeds_with_same_conversion_are_not_copies(name):
    assert not is_copy(CONVERSIONS[name](make_run(0)), CONVERSIONS[name](make_run(1)))


@pytest.mark.parametrize(("box_noise", "score_noise"), [(0.2, 0), (0, 0.005), (0.1, 0.002)])
def test_close_seeds_are_not_copies(box_noise, score_noise):
    run, rng = make_run(0), np.random.default_rng(0)
    boxes = run.boxes + rng.normal(0, box_noise, run.boxes.shape)
    scores = run.scores + rng.normal(0, score_noise, len(run))
    assert not is_copy(run, replace(run, boxes=boxes, scores=scores))


def test_copy_detection_with_constant_scores_uses_boxes_and_misses():
    def make_constant_run(seed, **options):
        run = make_detections(np.random.default_rng(seed), GROUND_TRUTH, clutter=0, **options)
        return replace(run, scores=np.ones(len(run)))

    round_boxes = CONVERSIONS["integer corners"]
    first, second = (make_constant_run(seed, noise=0.004, recall=1) for seed in range(2))
    assert is_copy(first, round_boxes(first))
    assert not is_copy(round_boxes(first), round_boxes(second))
    assert not is_copy(*(make_constant_run(seed, noise=0) for seed in range(2)))


@pytest.mark.parametrize("factor", [0.9, 100])
def test_rescaled_scores_are_a_copy(factor):
    run = make_run(0)
    assert is_copy(run, replace(run, scores=factor * run.scores))


def test_copy_is_located_among_many_files():
    runs = [make_run(seed) for seed in range(6)]
    runs += [runs[0].take(np.arange(0)), CONVERSIONS["float16"](runs[3])]
    assert find_copy([compute_fingerprint(GROUND_TRUTH, run) for run in runs]) == (3, 7)
