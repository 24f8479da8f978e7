"""An evaluation's match records and bootstrap resamples, so that a table needs no dataset."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from detectors.base.errors import InputError
from detectors.evaluation.protocols import METRICS, RESAMPLED_METRICS, list_reported_protocols
from orchestrator.statistics.resampling import RESAMPLE_COUNT, draw_weights
from orchestrator.store.layout import EvaluationDirectory

if TYPE_CHECKING:
    from detectors.data.split import Split
    from detectors.evaluation.detections import Detections
    from detectors.evaluation.matches import MatchRecords

_draw_weights_cached = lru_cache(maxsize=1)(draw_weights)


@dataclass(frozen=True, eq=False)
class ResampledMetric:
    """A metric's value in each bootstrap resample."""

    groups: int  # the number of resampling units, which are images or sequences
    values: NDArray[np.float64]  # (RESAMPLES,)


def write_matches(
    directory: EvaluationDirectory, ground_truth: "Split", detections: "Detections", protocol: str
) -> None:
    """Write the match records, and cache the headline metric's resamples for the table."""
    from detectors.evaluation.matches import match_records

    for name in list_reported_protocols(protocol):
        records = match_records(ground_truth, detections, name)
        directory.get_matches_file(name).write_bytes(safetensors.numpy.save(records.to_arrays()))
        if name == protocol:
            resample_metric(directory, records, METRICS[protocol][0])


def read_matches(
    directory: EvaluationDirectory, protocol: str, metric: str
) -> "MatchRecords | None":
    """Return the match records for `metric`, or None. On VOC data it may be a COCO metric."""
    from detectors.evaluation.matches import MatchRecords  # loads scipy.sparse

    file = directory.get_matches_file(protocol if metric in RESAMPLED_METRICS[protocol] else "coco")
    try:
        return MatchRecords.from_arrays(safetensors.numpy.load(file.read_bytes()))
    except FileNotFoundError:
        return None
    except safetensors.SafetensorError:
        message = "is damaged; delete its directory and run the study again to rescore"
        raise InputError(message, source=file) from None


def read_resampled(
    directory: EvaluationDirectory, protocol: str, metric: str
) -> ResampledMetric | None:
    """Return the cached resamples of `metric`, or compute them.

    Return None without match records.
    """
    with suppress(FileNotFoundError, safetensors.SafetensorError):
        cached = safetensors.numpy.load(
            directory.get_resampled_file(metric, RESAMPLE_COUNT).read_bytes()
        )
        return ResampledMetric(int(cached["groups"][0]), cached["values"])
    records = read_matches(directory, protocol, metric)
    return resample_metric(directory, records, metric) if records else None


def resample_metric(
    directory: EvaluationDirectory, records: "MatchRecords", metric: str
) -> ResampledMetric:
    """Compute the bootstrap resamples of `metric` from `records`, and cache them in `directory`."""
    group_count = records.group_count
    values = records.resample(_draw_weights_cached(group_count), metric)
    arrays = {"groups": np.array([group_count]), "values": np.ascontiguousarray(values)}
    with suppress(OSError):  # A read-only store only makes the next table slower.
        directory.get_resampled_file(metric, RESAMPLE_COUNT).write_bytes(
            safetensors.numpy.save(arrays)
        )
    return ResampledMetric(group_count, values)
