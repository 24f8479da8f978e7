"""Checks that use a file's boxes to detect a wrong test set, id mapping or box format.

Matching ids are not sufficient: exporters number each split's images from 0, and frameworks
renumber classes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import (
    Mask,
    convert_to_xywh,
    find_candidate_pairs,
    get_unscored_mask,
)
from detectors.evaluation.protocol_parameters import Floats
from detectors.evaluation.ranking import Indices, mark_run_starts
from detectors.evaluation.results.common import decode_names
from detectors.evaluation.results.result_warnings import ResultWarning, WarningKind

_MIN_CONFIDENT_SCORE = 0.5
_MIN_EVIDENCE_COUNT = 8
_MAX_MISSED_FRACTION = 0.2
_MIN_SWAPPED_FRACTION = 0.75
_MIN_IOU = 0.5
_MIN_WIN_COUNT = 3
_SAMPLE_SIZE = 2000  # boxes in the first pass, which decides whether to test more


@dataclass(frozen=True)
class MappingSuggestion:
    """The id mappings that fit much better than the current one.

    There are several only if they tie.
    """

    mapping_names: list[str]
    tested_count: int
    match_count: int
    current_match_count: int


def find_mismatches(ground_truth: Split, detections: Detections) -> list[ResultWarning]:
    """Return at most one warning: the first mismatch of `detections` with `ground_truth`."""
    if not len(detections):
        return []
    sorted_detections = _select_top_detections(ground_truth, detections)
    box_warnings = (
        check(ground_truth, sorted_detections)
        for check in (_check_box_format, _check_image_fit, _check_class_fit)
    )
    # The first mismatch usually causes the others.
    return list(islice(chain(*box_warnings, _check_coverage(ground_truth, detections)), 1))


def _select_top_detections(
    ground_truth: Split, detections: Detections, max_count: int | None = None
) -> Detections:
    """Return up to `max_count` detections by descending score.

    At most three per object and one per image are kept, since the rest are mostly false positives.
    """
    count = min(
        3 * len(ground_truth.boxes) + len(ground_truth),
        max_count or len(detections),
        len(detections),
    )
    indices = np.argpartition(-detections.scores, count - 1)[:count] if count else np.arange(0)
    return detections.take(indices[np.argsort(-detections.scores[indices])])


def _compute_best_ious(ground_truth: Split, detections: Detections, images: Indices) -> Floats:
    """Return the (D,) best IoU with an object of any class, in `images`. An image of -1 gives 0."""
    rows, ious = np.flatnonzero(images >= 0), np.zeros(len(detections))
    reassigned = replace(detections, images=images.astype(np.int32)).take(rows)
    pairs = find_candidate_pairs(
        ground_truth, reassigned, 1e-9, match_next_best=False, any_class=True
    )
    ious[rows[pairs.detection_indices]] = pairs.ious
    return ious


def _match_objects(
    ground_truth: Split, sorted_detections: Detections
) -> tuple[Detections, Indices]:
    """Return the top detection, of any class, and the true label of each detected object."""
    pairs = find_candidate_pairs(
        ground_truth, sorted_detections, _MIN_IOU, match_next_best=False, any_class=True
    )
    objects, first_indices = np.unique(pairs.object_indices, return_index=True)
    return sorted_detections.take(pairs.detection_indices[first_indices]), ground_truth.labels[
        objects
    ]


def compute_confusion_matrix(
    ground_truth: Split, detections: Detections, label_count: int
) -> Indices:
    """Return the (label_count, K) count of the objects of each class detected under each label."""
    top_detections, true_labels = _match_objects(
        ground_truth, _select_top_detections(ground_truth, detections)
    )
    confusion = np.zeros((label_count, len(ground_truth.classes)), np.int32)
    np.add.at(confusion, (top_detections.labels, true_labels), 1)
    return confusion


def _select_alternatives(mappings: Mapping[str, Indices], current_name: str) -> dict[str, Indices]:
    """Return the distinct `mappings` that differ from the current one."""
    name_by_content = {mappings[current_name].tobytes(): current_name}
    return {
        name: mapping
        for name, mapping in mappings.items()
        if name_by_content.setdefault(mapping.tobytes(), name) == name != current_name
    }


def _has_decisive_wins(wins: Mask, losses: Mask, min_win_count: float) -> bool:
    return int(wins.sum()) >= max(_MIN_WIN_COUNT, 5 * int(losses.sum()), min_win_count)


def has_better_fit(ground_truth: Split, detections: Detections, alternative: Detections) -> bool:
    """Return True if `alternative`, another interpretation of the same rows, fits much better."""
    max_count = min(_SAMPLE_SIZE, max(1, len(ground_truth.boxes)))
    samples = (
        _select_top_detections(ground_truth, candidate, max_count)
        for candidate in (detections, alternative)
    )
    current_matches, alternative_matches = (
        _compute_best_ious(ground_truth, candidate, candidate.images) >= _MIN_IOU
        for candidate in samples
    )
    return _has_decisive_wins(
        alternative_matches, current_matches, max(_MIN_EVIDENCE_COUNT, len(alternative_matches) / 5)
    )


def _select_best_names(scores: Mapping[str, tuple]) -> list[str]:
    """Return the names of the id mappings that tie for the highest score."""
    return [name for name, score in scores.items() if score == max(scores.values())]


def suggest_image_mapping(
    ground_truth: Split, detections: Detections, mappings: Mapping[str, Indices], current_name: str
) -> MappingSuggestion | None:
    """Return the image id mappings that fit much better than `current_name`, or None.

    `detections.images` are key indices. Each of `mappings` maps every key to an image or -1.
    """
    alternatives = {
        name: mapping
        for name, mapping in _select_alternatives(mappings, current_name).items()
        if (mapping >= 0).all()
    }
    if not alternatives:
        return None
    has_objects = np.append(np.diff(ground_truth.offsets) > 0, False)
    # The file may cover only part of the test set.
    expected_object_count = max(
        1, len(ground_truth.boxes) * len(mappings[current_name]) // len(ground_truth)
    )

    def has_higher_ious(ious: Floats, other_ious: Floats, is_tested: Mask) -> bool:
        # The next frame of a video also matches, with a lower IoU.
        wins = (ious >= _MIN_IOU) & (ious > other_ious + 0.05)
        losses = (other_ious >= _MIN_IOU) & (other_ious > ious + 0.05)
        return _has_decisive_wins(wins, losses, is_tested.sum() / 5)

    for max_count in (min(_SAMPLE_SIZE, expected_object_count), expected_object_count):
        sample, ious_by_mapping = _select_top_detections(ground_truth, detections, max_count), {}
        current_ious = _compute_best_ious(
            ground_truth, sample, current_images := mappings[current_name][sample.images]
        )
        for name, mapping in alternatives.items():
            ious = _compute_best_ious(ground_truth, sample, images := mapping[sample.images])
            if has_higher_ious(
                ious, current_ious, has_objects[images] & (images != current_images)
            ):
                chance_ious = _compute_best_ious(
                    ground_truth, sample, (images + len(ground_truth) // 2) % len(ground_truth)
                )
                if has_higher_ious(ious, chance_ious, has_objects[images]):
                    ious_by_mapping[name] = ious
        if not ious_by_mapping:
            return None
    best_names = _select_best_names({name: (ious.sum(),) for name, ious in ious_by_mapping.items()})
    return MappingSuggestion(
        best_names,
        len(current_ious),
        int((ious_by_mapping[best_names[0]] >= _MIN_IOU).sum()),
        int((current_ious >= _MIN_IOU).sum()),
    )


def suggest_class_mapping(
    ground_truth: Split, detections: Detections, mappings: Mapping[str, Indices], current_name: str
) -> MappingSuggestion | None:
    """Return the class id mappings that fit much better than `current_name`, or None.

    `detections.labels` are key indices. Each of `mappings` maps every key to a class or -1.
    """
    if not (alternatives := _select_alternatives(mappings, current_name)):
        return None
    for max_count in (_SAMPLE_SIZE, None):
        top_detections, true_labels = _match_objects(
            ground_truth, _select_top_detections(ground_truth, detections, max_count)
        )
        current_labels, mapping_scores = mappings[current_name][top_detections.labels], {}
        for name, mapping in alternatives.items():
            predicted_labels = mapping[top_detections.labels]
            differs, is_correct = (
                predicted_labels != current_labels,
                predicted_labels == true_labels,
            )
            wins = differs & is_correct
            if not _has_decisive_wins(
                wins, differs & (current_labels == true_labels), differs.sum() / 2
            ):
                continue
            # A permutation of the classes can resemble a shift, but leaves some classes swapped.
            is_swapped = _find_swapped_labels(
                predicted_labels,
                true_labels,
                len(ground_truth.classes),
                min_count=min(3, len(true_labels) // 5),
            )
            if is_swapped.sum() >= min(_MIN_EVIDENCE_COUNT, len(true_labels) / 5):
                continue
            loses_keys = (mapping < 0).sum() > (mappings[current_name] < 0).sum()
            if not loses_keys or _is_systematic(top_detections.scores[wins], true_labels[wins]):
                mapping_scores[name] = (int(is_correct.sum()), -int((mapping < 0).sum()))
        if not mapping_scores:
            return None
    best_names = _select_best_names(mapping_scores)
    return MappingSuggestion(
        best_names,
        len(true_labels),
        mapping_scores[best_names[0]][0],
        int((current_labels == true_labels).sum()),
    )


def _find_swapped_labels(
    predicted_labels: Indices, true_labels: Indices, class_count: int, min_count: int
) -> Mask:
    """Return the mask of labels whose off-diagonal confusion cell dominates row and column.

    The ordinary confusions of a detector do not dominate both.
    """
    cells, cell_indices, counts = np.unique(
        (predicted_labels.astype(np.int64) + 1) * class_count + true_labels,
        return_inverse=True,
        return_counts=True,
    )
    rows, columns = np.divmod(cells, class_count)
    marginal_counts = np.maximum(
        np.bincount(rows, counts)[rows], np.bincount(columns, counts)[columns]
    )
    # Where objects overlap, a box also matches its neighbors, but the correct label stays rare.
    correct_counts = np.bincount(
        true_labels[predicted_labels == true_labels] + 1, minlength=class_count + 1
    )
    is_rarely_correct = (2 * counts > marginal_counts) & (
        counts >= 5 * (1 + correct_counts[rows] + correct_counts[columns + 1])
    )
    is_dominant = (counts >= _MIN_SWAPPED_FRACTION * marginal_counts) | is_rarely_correct
    return ((rows != columns + 1) & (counts >= min_count) & is_dominant)[cell_indices]


def _is_systematic(scores: NDArray[np.floating], true_labels: Indices) -> bool:
    """Return False for one class at low confidence, which an untrained detector may predict."""
    return len(np.unique(true_labels)) > 1 or scores.mean() >= _MIN_CONFIDENT_SCORE


def find_missed_images(ground_truth: Split, detections: Detections) -> Mask:
    """Return the (N,) mask of the images that have scored objects and no detection."""
    has_objects = (
        np.bincount(
            ground_truth.owners()[~get_unscored_mask(ground_truth)], minlength=len(ground_truth)
        )
        > 0
    )
    return has_objects & (np.bincount(detections.images, minlength=len(ground_truth)) == 0)


def _check_coverage(ground_truth: Split, detections: Detections) -> Iterator[ResultWarning]:
    """Warn if the file appears to cover only part of the test set.

    A high score threshold also empties some images, but leaves others with one or two detections.
    """
    is_missed, counts = (
        find_missed_images(ground_truth, detections),
        np.bincount(detections.images, minlength=len(ground_truth)),
    )
    is_tested = is_missed | (counts > 0)
    missed_fraction, sparse_image_count = (
        is_missed.sum() / is_tested.sum(),
        ((counts > 0) & (counts <= 2)).sum(),
    )
    starts = np.flatnonzero(mark_run_starts(is_missed[is_tested]))
    longest_gap = np.diff(starts, append=is_tested.sum())[is_missed[is_tested][starts]].max(
        initial=0
    )
    is_video = ground_truth.groups.max() + 1 < len(
        ground_truth
    )  # adjacent frames are missed together
    has_gap = not is_video and is_tested.sum() * missed_fraction**longest_gap < 1e-6
    if (
        missed_fraction > _MAX_MISSED_FRACTION
        or is_missed.sum() > 2 * sparse_image_count + 2
        or has_gap
    ):
        yield ResultWarning(
            WarningKind.INCOMPLETE,
            f"has no detection on {is_missed.sum():,} of the {len(ground_truth):,} images, though "
            f"they have objects (first: {decode_names(ground_truth.files[is_missed][:1])[0]}); it "
            "seems to cover only part of the test set, or to be filtered by a high score "
            "threshold",
        )


def _check_box_format(
    ground_truth: Split, sorted_detections: Detections
) -> Iterator[ResultWarning]:
    detections = sorted_detections.take(np.arange(min(_SAMPLE_SIZE, len(sorted_detections))))
    first_half, second_half = np.hsplit(convert_to_xywh(detections.boxes), 2)
    formats = {
        "a centre and a size": [first_half - second_half / 2, first_half + second_half / 2],
        "two corners": [first_half, np.maximum(first_half, second_half)],
    }
    for name, halves in formats.items():
        if has_better_fit(ground_truth, detections, replace(detections, boxes=np.hstack(halves))):
            message = f"its boxes fit far better as {name} than as x, y, width, height"
            yield ResultWarning(WarningKind.BOX_FORMAT, message)


def _check_image_fit(ground_truth: Split, sorted_detections: Detections) -> Iterator[ResultWarning]:
    top_per_image = sorted_detections.take(
        np.unique(sorted_detections.images, return_index=True)[1]
    )
    confident = top_per_image.take(np.flatnonzero(top_per_image.scores >= _MIN_CONFIDENT_SCORE))
    if len(confident) < _MIN_EVIDENCE_COUNT:
        return

    def compute_mean_iou(shift: int) -> float:
        return float(
            _compute_best_ious(
                ground_truth, confident, (confident.images + shift) % len(ground_truth)
            ).mean()
        )

    actual_iou, chance_iou = (
        compute_mean_iou(0),
        np.mean([compute_mean_iou(len(ground_truth) * quarter // 4) for quarter in (1, 2, 3)]),
    )
    if actual_iou < min(0.6, chance_iou + 0.1):
        yield ResultWarning(
            WarningKind.WRONG_IMAGES,
            "its most confident boxes fit their images no better than they fit others (mean IoU "
            f"{actual_iou:.2f} and {chance_iou:.2f}); it seems to be for another split with the "
            "same ids, or to number the images differently (add a file_name to each record to "
            "rule that out), or its boxes are not x, y, width, height in the images' own pixels",
        )


def _check_class_fit(ground_truth: Split, sorted_detections: Detections) -> Iterator[ResultWarning]:
    top_detections, true_labels = _match_objects(ground_truth, sorted_detections)
    is_swapped = _find_swapped_labels(
        top_detections.labels, true_labels, len(ground_truth.classes), min_count=3
    )
    if is_swapped.sum() >= _MIN_EVIDENCE_COUNT and _is_systematic(
        top_detections.scores[is_swapped], true_labels[is_swapped]
    ):
        counts = np.bincount(true_labels[is_swapped])
        predicted_label = top_detections.labels[is_swapped & (true_labels == counts.argmax())][0]
        yield ResultWarning(
            WarningKind.WRONG_CLASSES,
            f"it takes most objects of class '{ground_truth.classes[counts.argmax()]}' "
            f"({counts.max():,}) for '{ground_truth.classes[predicted_label]}'; it seems to "
            "number the classes differently from the ground truth; add class names to the file "
            "to rule that out",
        )
