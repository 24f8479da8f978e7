"""Match records: the data needed to recompute AP for any multiset of the evaluated images."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from detectors.base.errors import InputError, format_suggestion
from detectors.data.split import Split
from detectors.evaluation import visdrone
from detectors.evaluation.detections import Detections
from detectors.evaluation.matching import (
    Mask,
    classify_detections,
    find_candidate_pairs,
    get_counted_mask,
)
from detectors.evaluation.precision import (
    Outcomes,
    compute_average_precision,
    compute_precision_curve,
    select_integer_dtype,
)
from detectors.evaluation.protocol_parameters import PROTOCOL_PARAMETERS, Floats, get_metric_indices
from detectors.evaluation.protocols import RESAMPLED_METRICS, check_protocol
from detectors.evaluation.ranking import Indices, mark_run_starts, rank_detections

_BIT_PACKED_FIELDS = ("new_tie", "hits", "misses")


@dataclass(frozen=True, eq=False)
class MatchRecords:
    """The outcomes of D ranked detections at S sizes and T IoU thresholds, and the M objects.

    The split has N images and K classes. The field names are the stored array names.
    """

    protocol: str
    groups: NDArray[np.int32]  # (N,) the resampling group of each image, as in `Split`

    class_offsets: NDArray[np.int64]  # (K + 1,) the start of each class's detections
    images: NDArray[np.int32]  # (D,)
    new_tie: Mask  # (D,) False where the previous detection has the same image and score
    hits: Mask  # (S, T, D) true positives
    misses: Mask  # (S, T, D) false positives

    object_images: NDArray[np.int32]  # (M,)
    object_labels: NDArray[np.int32]  # (M,)
    object_counted: Mask  # (S, M)

    @property
    def group_count(self) -> int:
        """The number of resampling groups (images or sequences)."""
        return int(self.groups.max(initial=-1)) + 1

    def resample(self, group_weights: Indices, metric: str | None = None) -> Floats:
        """Return the (B,) `metric` under the (B, group_count) counts `group_weights`."""
        weights = group_weights[:, self.groups]
        return self.average_classes(self.compute_class_ap(weights, metric), weights)

    def average_classes(self, class_values: Floats, weights: Indices | None = None) -> Floats:
        """Return the protocol's (B,) mean of (B, K) `class_values`, under (B, N) `weights`."""
        if not PROTOCOL_PARAMETERS[self.protocol].weight_classes_by_images:
            return compute_nanmean(class_values)
        if weights is None:
            weights = np.ones((1, len(self.groups)), np.int32)
        image_counts = ((self._count_objects(0) > 0).astype(np.int64) @ weights.T).T
        with np.errstate(invalid="ignore"):
            return np.nansum(class_values * image_counts, axis=-1) / image_counts.sum(axis=-1)

    def compute_class_recall(self) -> Floats:
        """Return the (1, K) recall of each class, averaged over the IoU thresholds."""
        cumulative_hits = np.append(0, self.hits[0].sum(axis=0).cumsum())[self.class_offsets]
        with np.errstate(invalid="ignore"):
            return np.diff(cumulative_hits)[None] / (
                self._count_objects(0).sum(axis=1) * self.hits.shape[1]
            )

    def compute_class_ap(self, weights: Indices | None = None, metric: str | None = None) -> Floats:
        """Return the (B, K) AP under (B, N) integer image `weights`; NaN for an empty class.

        By default each image has weight 1, and `metric` is the protocol's primary metric.
        """
        if weights is None:
            weights = np.ones((1, len(self.groups)), np.int32)
        weights_by_image = np.ascontiguousarray(
            weights.T, select_integer_dtype(int(weights.max(initial=0)))
        )
        size_index, threshold_indices = self._get_metric_indices(metric)
        object_counts = self._count_objects(size_index) @ weights_by_image
        class_ap = np.zeros(object_counts.shape)
        for label, outcomes in self._iterate_class_outcomes(size_index, threshold_indices):
            recalls = PROTOCOL_PARAMETERS[self.protocol].recall_points
            class_ap[label] = compute_average_precision(
                outcomes, weights_by_image, object_counts[label], recalls
            )
        return class_ap.T

    def curves(self, metric: str | None = None) -> Floats:
        """Return the (K, 101) precision at recall 0, 0.01, ... 1; NaN for an empty class."""
        size_index, threshold_indices = self._get_metric_indices(metric)
        object_counts = self._count_objects(size_index).sum(axis=1)
        curves = np.zeros((len(object_counts), 101))
        for label, outcomes in self._iterate_class_outcomes(size_index, threshold_indices):
            for hits, misses in zip(outcomes.hits, outcomes.misses, strict=True):
                object_count = object_counts[label]
                curves[label] += (
                    compute_precision_curve(hits[hits | misses], object_count)
                    if object_count
                    else np.nan
                )
        return curves / len(threshold_indices)

    def to_arrays(self) -> dict[str, NDArray]:
        """Return the fields as contiguous arrays, with the per-detection masks bit-packed."""
        packed = {name: np.packbits(getattr(self, name), axis=-1) for name in _BIT_PACKED_FIELDS}
        arrays = {**vars(self), **packed, "protocol": np.frombuffer(self.protocol.encode(), "u1")}
        return {name: np.ascontiguousarray(array) for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray]) -> Self:
        """Restore the records from the output of `to_arrays`."""
        values = dict(arrays)
        for name in _BIT_PACKED_FIELDS:
            values[name] = np.unpackbits(values[name], -1, len(values["images"])).astype(bool)
        return cls(values.pop("protocol").tobytes().decode(), **values)

    def _get_metric_indices(self, metric: str | None) -> tuple[int, list[int]]:
        valid_names = RESAMPLED_METRICS[self.protocol]
        if metric and metric not in valid_names:
            raise InputError(
                f"'{metric}' cannot be resampled; {format_suggestion(metric, valid_names)}"
            )
        return get_metric_indices(metric or valid_names[0], PROTOCOL_PARAMETERS[self.protocol])

    def _count_objects(self, size_index: int) -> csr_array:
        """Return the (K, N) object count of each class in each image."""
        counts = self.object_counted[size_index].astype(np.int32)
        shape = (len(self.class_offsets) - 1, len(self.groups))
        return csr_array((counts, (self.object_labels, self.object_images)), shape)

    def _iterate_class_outcomes(
        self, size_index: int, threshold_indices: list[int]
    ) -> Iterator[tuple[int, Outcomes]]:
        tie_ids = np.cumsum(self.new_tie, dtype=np.int64)
        hits, misses = (
            self.hits[size_index, threshold_indices],
            self.misses[size_index, threshold_indices],
        )
        for label, bounds in enumerate(pairwise(self.class_offsets)):
            class_slice = slice(*bounds)
            yield (
                label,
                Outcomes(
                    hits[:, class_slice],
                    misses[:, class_slice],
                    self.images[class_slice],
                    tie_ids[class_slice],
                ),
            )


def compute_nanmean(values: Floats) -> Floats:
    """Return the mean over the last axis without NaNs; NaN, with no warning, if all are NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=-1) / (~np.isnan(values)).sum(axis=-1)


def match_records(
    truth: Split, detections: Detections, protocol: str, *, per_image: int = 500
) -> MatchRecords:
    """Match `detections` to the ground truth `truth` under `protocol`.

    `per_image` is VisDrone's detection limit, which differs between its recall metrics.
    """
    check_protocol(protocol)
    parameters = PROTOCOL_PARAMETERS[protocol]
    if protocol == "visdrone":
        unignored = visdrone.drop_ignored_detections(truth, detections)
        detections = visdrone.limit_detections_per_image(unignored, per_image)
        truth = visdrone.drop_ignored_objects(truth)
        # VisDrone's recall also counts the unscored objects, which cannot be true positives.
        is_counted = np.ones((1, len(truth.labels)), bool)
    else:
        is_counted = np.stack([get_counted_mask(truth, size) for size in parameters.sizes])
    ranked = rank_detections(truth, detections, parameters)
    pairs = find_candidate_pairs(
        truth, ranked, min(parameters.iou_thresholds), match_next_best=parameters.match_next_best
    )
    size_outcomes = [
        classify_detections(truth, ranked, pairs, parameters.iou_thresholds, size)
        for size in parameters.sizes
    ]
    return MatchRecords(
        protocol=protocol,
        groups=truth.groups,
        class_offsets=np.searchsorted(ranked.labels, np.arange(len(truth.classes) + 1)),
        images=ranked.images.astype(np.int32),
        new_tie=mark_run_starts(ranked.images) | mark_run_starts(ranked.scores),
        hits=np.stack([hits for hits, _ in size_outcomes]),
        misses=np.stack([misses for _, misses in size_outcomes]),
        object_images=truth.owners().astype(np.int32),
        object_labels=truth.labels,
        object_counted=is_counted,
    )
