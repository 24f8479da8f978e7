"""Compare VisDrone scoring with a reference implementation that rasterizes ignore regions."""

import numpy as np
import pytest

from detectors.evaluation.scoring import score
from tests.detectors.evaluation.reference_scoring import compute_overlap
from tests.detectors.evaluation.scoring_fixtures import (
    make_detections,
    make_random_cases,
    make_scoring_inputs,
    make_split,
)


def is_outside_ignore_regions(box, regions):
    """Return whether less than half of `box` lies in `regions`."""
    mask = np.zeros((502, 502))
    for region in regions:
        x, y, width, height = np.maximum(1, [*region[:2], *np.subtract(region[2:], region[:2])])
        mask[y : y + height + 1, x : x + width + 1] = 1
    x, y, width, height = np.maximum(1, [*box[:2], *np.subtract(box[2:], box[:2])])
    return mask[y + 1 : y + height + 1, x + 1 : x + width + 1].sum() < width * height / 2


def compute_ap_and_recall(images, label, iou, limit):
    """Return AP and recall of class `label` at `iou`, with `limit` detections per image."""
    outcomes, object_count = [], 0
    for annotations, detections in images:
        objects, matched = [(box, flag) for box, k, flag in annotations if k == label], set()
        object_count += len(objects)
        for box, confidence, k in sorted(detections[:limit], key=lambda row: -row[1]):
            candidates = [
                (not flag, box_overlap, j)
                for j, (other, flag) in enumerate(objects)
                if k == label
                and (box_overlap := compute_overlap(box, other, flag)) >= iou
                and j not in matched
            ]
            if k == label and (not candidates or max(candidates)[0]):
                outcomes.append((confidence, bool(candidates)))
                matched |= {max(candidates)[2]} if candidates else set()
    hits = [hit for _, hit in sorted(outcomes, key=lambda row: -row[0])]
    precisions = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return sum(max(precisions[n:]) for n in np.flatnonzero(hits)) / object_count, sum(
        hits
    ) / object_count


@pytest.mark.parametrize("seed", range(8))
def test_visdrone_scores_match_reference_implementation(seed):
    images = [
        (objects, detections, [(0, 0, 30, 30), (20, 20, 60, 60)] if index % 2 else [])
        for index, (objects, detections, _) in enumerate(make_random_cases(seed, 8))
    ]
    filtered_images = [
        tuple(
            [row for row in rows if is_outside_ignore_regions(row[0], regions)]
            for rows in (objects, detections)
        )
        for objects, detections, regions in images
    ]
    labels = [label for objects, _ in filtered_images for label in {row[1] for row in objects}]

    def compute_mean_scores(ious, limit=500):
        scores_by_label = {
            k: [compute_ap_and_recall(filtered_images, k, iou, limit) for iou in ious]
            for k in set(labels)
        }
        return np.mean([scores_by_label[label] for label in labels], axis=(0, 1))

    ious = np.linspace(0.5, 0.95, 10)
    expected = {
        "AP": compute_mean_scores(ious)[0],
        "AP50": compute_mean_scores([0.5])[0],
        "AP75": compute_mean_scores([0.75])[0],
    }
    expected |= {f"AR{limit}": compute_mean_scores(ious, limit)[1] for limit in (1, 10, 100, 500)}
    assert score(*make_scoring_inputs(images), "visdrone").metrics == pytest.approx(expected)


@pytest.mark.parametrize(("preceding_count", "recall"), [(499, 1), (500, 0)])
def test_visdrone_counts_first_500_detections_per_image_in_file_order(preceding_count, recall):
    ground_truth = make_split([[((0, 0, 10, 10), 0)]], ("car", "van"))
    detections = make_detections(
        [(0, (50, 50, 60, 60), 0.1, 1)] * preceding_count + [(0, (0, 0, 10, 10), 1, 0)]
    )
    assert score(ground_truth, detections, "visdrone").metrics["AP"] == recall
