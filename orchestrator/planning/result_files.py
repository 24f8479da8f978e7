"""Run specs for external result files, which are validated and identified by their content."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from joblib import cpu_count

from detectors.base.errors import InputError
from detectors.base.files import compute_json_digest
from detectors.config.evaluation import EvalConfig
from detectors.data.cache import compute_entry_digest
from detectors.evaluation.detections import Detections
from detectors.evaluation.results.fingerprints import Fingerprint, compute_fingerprint, find_copy
from detectors.evaluation.results.mismatch_checks import find_mismatches, find_missed_images
from detectors.evaluation.results.options import ReadOptions
from detectors.evaluation.results.result_warnings import ResultWarning
from orchestrator.planning.detection_limits import ObservedLimits, infer_detection_limits
from orchestrator.planning.evaluation_data import EvaluationData
from orchestrator.planning.run_spec import RunSpec
from orchestrator.store.caveats import Caveat
from orchestrator.store.manifest import (
    DataFingerprint,
    DetectionLimits,
    ImportedRow,
    ResultsFingerprint,
)
from orchestrator.store.records import ImportRecord
from orchestrator.study.designs import Row
from orchestrator.study.results_spec import ResultsSpec

if TYPE_CHECKING:
    from detectors.models.build import ModelStats

MAX_CONCURRENT_FILES = 3  # one of COCO's size takes about 400 MB


def _format_study_key(key: str, value: str) -> str:
    return f"`results: {{files: ..., {key}: {value or 'true'}}}`"


@dataclass(frozen=True)
class ResultSource:
    """A row of result files. `dataset` and `patterns` are None outside a study."""

    row: Row
    files: dict[str, Path]  # by display name, in seed order
    options: ResultsSpec
    data: EvaluationData
    dataset: DataFingerprint | None = None
    patterns: ResultsFingerprint | None = None
    format_option: Callable[[str, str], str] = _format_study_key  # as in `ReadOptions`

    def read_file(self, seed: int, name: str, path: Path) -> tuple["ResultFileSpec", Detections]:
        """Read the file `path` as the seed `seed`. Return its spec and its detections."""
        ground_truth, options = self.data.ground_truth, self.options
        detections, warnings = self.data.read_detections(
            path,
            ReadOptions(
                options.skip_unknown_classes,
                options.class_ids,
                options.image_ids,
                self.format_option,
            ),
        )
        columns = (detections.images, detections.labels, detections.scores, *detections.boxes.T)
        sorted_columns = {str(n): np.sort(column.astype("f4")) for n, column in enumerate(columns)}
        spec = ResultFileSpec(
            row=self.row,
            scored_on=self.data.ref,
            evaluation=self.data.evaluation_key,
            source=self,
            name=name,
            path=path,
            index=seed,
            digest=compute_json_digest(
                [ground_truth.digest, compute_entry_digest(vars(detections))]
            ),
            unordered_digest=compute_entry_digest(sorted_columns),
            fingerprint=compute_fingerprint(ground_truth, detections),
            limits=ObservedLimits.from_detections(detections, ground_truth),
            missed_image_count=int(find_missed_images(ground_truth, detections).sum()),
            warnings=warnings + find_mismatches(ground_truth, detections),
        )
        return spec, detections


@dataclass(frozen=True, kw_only=True)
class ResultFileSpec(RunSpec):
    """One result file, as a seed of its row."""

    needs_worker = False

    source: ResultSource
    name: str
    path: Path
    index: int  # among the row's files
    digest: str
    unordered_digest: str  # the same for the same detections in any order
    fingerprint: Fingerprint
    limits: ObservedLimits
    missed_image_count: int  # of images that have objects and no detection
    warnings: list[ResultWarning]
    label: ImportedRow | None = None  # known once every file has been read

    @property
    def id(self) -> str:
        return self.digest

    @property
    def seed(self) -> int:
        return self.index

    @property
    def scoring(self) -> EvalConfig:
        return self.source.data.scoring

    @property
    def stored_scoring(self) -> dict[str, Any]:
        return self.source.data.settings

    @property
    def data_used(self) -> DataFingerprint | None:
        return self.source.dataset

    @property
    def results_used(self) -> ResultsFingerprint | None:
        return self.source.patterns

    @property
    def row_label(self) -> ImportedRow | None:
        return self.label

    @property
    def caveats(self) -> list[Caveat]:
        rows = (self.row.name,)
        messages = (f"{self.name}: {warning.message.rstrip('.')}." for warning in self.warnings)
        return self.source.data.list_caveats(self.row.name) + [
            Caveat(kind="result_file", message=message, rows=rows) for message in messages
        ]

    def build_origin(
        self, study: str, trial: int | None, model_stats: "ModelStats | None"
    ) -> ImportRecord:
        """Return the record of the file's import."""
        return ImportRecord(
            study=study,
            row=self.row.name,
            levels=self.row.levels,
            seed=self.seed,
            file=self.name,
            evaluation=self.evaluation,
            started=time.time(),
        )


def read_result_rows(
    sources: list[ResultSource],
    trust_hint: str,
    *,
    has_other_rows: bool = False,
    on_read: Callable[[ResultFileSpec, Detections], None] = lambda spec, detections: None,
) -> list[list[ResultFileSpec]]:
    """Return the specs of each source's files, or raise InputError with all blocking warnings.

    `on_read` is called from several threads. `trust_hint` says how the user can accept a warning.
    """

    def read_and_notify(source: ResultSource, seed: int, name: str) -> ResultFileSpec:
        spec, detections = source.read_file(seed, name, source.files[name])
        on_read(spec, detections)
        return spec

    # The first file's error is raised, and only when no thread is still running.
    with ThreadPoolExecutor(min(cpu_count(), MAX_CONCURRENT_FILES)) as threads:
        arguments = [(source, *item) for source in sources for item in enumerate(source.files)]
        specs = list(threads.map(lambda values: read_and_notify(*values), arguments))
    remaining = iter(specs)
    rows = [list(islice(remaining, len(source.files))) for source in sources]
    _reject_repeated_files(specs)
    for row in rows:
        _reject_copied_seeds(row)
    messages = [
        f"{spec.name}: {warning.message}"
        for spec in specs
        for warning in spec.warnings
        if not (spec.source.options.trust or warning.is_informational)
    ]
    if messages:
        hint = f"If these files are right as they are, {trust_hint}; the table will say so."
        raise InputError("\n".join([*messages, hint]))
    return _add_labels(rows, has_other_rows)


def _add_labels(
    rows: list[list[ResultFileSpec]], has_other_rows: bool
) -> list[list[ResultFileSpec]]:
    """Give each row its label. The detection limits on one test set are inferred together."""
    limits_by_dataset: dict[str, Iterator[DetectionLimits]] = {}
    for digest, first in {row[0].scored_on.digest: row[0] for row in rows}.items():
        limits = [spec.limits for row in rows for spec in row if spec.scored_on.digest == digest]
        threshold = first.scoring.score_threshold if has_other_rows else math.inf
        limits_by_dataset[digest] = iter(infer_detection_limits(limits, threshold))
    labelled_rows = []
    for row in rows:
        options = row[0].source.options
        label = ImportedRow(
            files=tuple(spec.name for spec in row),
            cuts=tuple(islice(limits_by_dataset[row[0].scored_on.digest], len(row))),
            images_missed=tuple(spec.missed_image_count for spec in row),
            given=options.supplied_costs,
            device=options.device,
        )
        labelled_rows.append([replace(spec, label=label) for spec in row])
    return labelled_rows


def _reject_copied_seeds(row: list[ResultFileSpec]) -> None:
    """Raise InputError if two files of `row` have nearly the same detections.

    Copies in different rows are allowed: they compare one model's post-processing.
    """
    if indices := find_copy([spec.fingerprint for spec in row]):
        first, second = (row[index].name for index in indices)
        raise InputError(
            f"{first} and {second} in '{row[0].row.name}' hold the same detections apart from "
            "rounding or post-processing, so they are one run and not two seeds; leave one out, "
            "or give each its own row"
        )


def _reject_repeated_files(specs: list[ResultFileSpec]) -> None:
    first_names: dict[tuple[str, str], str] = {}
    for spec in specs:
        key, name = (spec.unordered_digest, spec.evaluation), f"{spec.name} in '{spec.row.name}'"
        if key in first_names:
            problem = "hold the same detections, so they are one run and not two"
            raise InputError(f"{first_names[key]} and {name} {problem}; leave one out")
        first_names[key] = name
