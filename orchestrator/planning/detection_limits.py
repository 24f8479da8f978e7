"""Inference of a result file's score threshold and per-image limit from its detections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from orchestrator.store.manifest import DetectionLimits

_MAX_P_VALUE = 1e-4
_TAIL_LENGTH = 15
_MIN_TYPICAL_LIMIT = 10
_MIN_FULL_IMAGES = 3


@dataclass(frozen=True)
class ObservedLimits:
    """The statistics of a result file that indicate a score threshold or a per-image limit."""

    lowest_scores: tuple[float, ...]  # ascending
    max_per_image: int
    is_every_image_full: bool
    is_count_limited: bool

    @classmethod
    def from_detections(cls, detections: Detections, ground_truth: Split) -> Self:
        """Compute the statistics of `detections` on the images of `ground_truth`."""
        counts = np.bincount(detections.images, minlength=len(ground_truth))
        tail = detections.scores
        if len(tail) > _TAIL_LENGTH:
            tail = np.partition(tail, _TAIL_LENGTH)[:_TAIL_LENGTH]
        return cls(
            lowest_scores=tuple(sorted(tail.tolist())) or (1.0,),
            max_per_image=int(counts.max()),
            is_every_image_full=bool((counts == counts.max()).all()),
            is_count_limited=_is_count_limited(counts, np.diff(ground_truth.offsets)),
        )

    def is_threshold_above(self, score: float) -> bool:
        """Test whether the gap down to `score` is too wide for the spacing of the lowest scores.

        If the scores continued as a Poisson process, the gap would be one more exponential spacing.
        """
        gap, span = self.lowest_scores[0] - score, self.lowest_scores[-1] - self.lowest_scores[0]
        return gap > 0 and (span / (span + gap)) ** (len(self.lowest_scores) - 1) < _MAX_P_VALUE


def infer_detection_limits(
    files: Sequence[ObservedLimits], trained_threshold: float = math.inf
) -> list[DetectionLimits]:
    """Return the limits of each file of one test set, given the threshold of any trained rows.

    A file has a score threshold if its scores stop abruptly and another run has a whole tail of
    lower scores. The first test allows for different detectors, and the second for small samples.
    """
    tails = [file.lowest_scores for file in files]
    lowest_score = min([trained_threshold, *(tail[0] for tail in tails)])
    tail_end = min([trained_threshold, *(tail[-1] for tail in tails if len(tail) == _TAIL_LENGTH)])
    return [
        DetectionLimits(
            lowest_score=file.lowest_scores[0],
            most_per_image=file.max_per_image,
            by_score=not file.is_every_image_full
            and file.lowest_scores[0] > tail_end
            and file.is_threshold_above(lowest_score),
            by_count=file.is_count_limited,
        )
        for file in files
    ]


def _is_count_limited(counts: np.ndarray, object_counts: np.ndarray) -> bool:
    """Test whether many images have the highest count, which is rare without a limit."""
    limit = int(counts.max())
    # An image with one detection for each object has that count without any limit.
    full_object_counts = object_counts[(counts == limit) & (object_counts != limit)]
    full_count = len(full_object_counts)
    if full_count < max(_MIN_FULL_IMAGES, 3 * int((counts == limit - 1).sum())):
        return False
    if limit < _MIN_TYPICAL_LIMIT and (full_object_counts > limit).sum() < _MIN_FULL_IMAGES:
        return False
    from scipy.special import bdtrc

    # A binomial test against equal frequencies of the top `width` counts.
    width = max(3, math.ceil(limit / 3))
    trial_count = full_count + int(((counts > limit - width) & (counts < limit)).sum())
    return bool(bdtrc(full_count - 1, trial_count, 1 / width) < _MAX_P_VALUE)
