"""An evaluation split with its scoring settings, and reading detections against it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from detectors.base.files import compute_json_digest
from detectors.config.evaluation import EvalConfig
from detectors.data.annotations import compute_offsets
from detectors.data.split import Split
from detectors.data.subsets import OBJECT_FIELDS
from detectors.evaluation import visdrone
from detectors.evaluation.detections import Detections
from detectors.evaluation.results.common import build_name_index
from detectors.evaluation.results.options import ReadOptions
from detectors.evaluation.results.reader import read_detections
from detectors.evaluation.results.result_warnings import ResultWarning, WarningKind
from detectors.evaluation.scoring import SCORING_VERSION
from orchestrator.store.caveats import Caveat
from orchestrator.store.manifest import DataRef

_SCORING_KEYS = {"protocol", "coco_backend", "errors"}


@dataclass(frozen=True)
class EvaluationData:
    """The ground truth and scoring settings for detections from outside the built-in trainer."""

    ground_truth: Split
    # Files are parsed against this split. It has the dataset's ids, and may have more entries.
    numbered_split: Split
    ref: DataRef
    scoring: EvalConfig
    omissions: tuple[str, ...] = ()  # see `Dataset`

    @property
    def settings(self) -> dict[str, object]:
        """The scoring settings that apply to external detections, as JSON values."""
        return self.scoring.model_dump(mode="json", include=_SCORING_KEYS)

    @property
    def evaluation_key(self) -> str:
        """A digest of the scoring version, `settings` and the ground truth."""
        return compute_json_digest([SCORING_VERSION, self.settings, self.ground_truth.digest])

    def list_caveats(self, row: str) -> list[Caveat]:
        """Return a caveat of `row` for each omission from the test data."""
        return [
            Caveat(kind="omitted_test_data", message=text, rows=(row,)) for text in self.omissions
        ]

    def read_detections(
        self, path: Path, options: ReadOptions
    ) -> tuple[Detections, list[ResultWarning]]:
        """Read the result file `path`, dropping detections of images or classes that are not
        scored.
        """
        detections, warnings = self._read_and_reindex(path, options)
        if self.scoring.protocol == "visdrone" and not visdrone.is_sorted_by_score(detections):
            message = "VisDrone's limits go by the file's order, so sort it by score"
            warnings.append(ResultWarning(WarningKind.UNSORTED, message))
        return detections, warnings

    def _read_and_reindex(
        self, path: Path, options: ReadOptions
    ) -> tuple[Detections, list[ResultWarning]]:
        ground_truth, numbered_split = self.ground_truth, self.numbered_split
        if numbered_split is ground_truth:
            return read_detections(path, ground_truth, options)
        detections, warnings = read_detections(
            path, _copy_objects(ground_truth, numbered_split), options
        )
        images = _find_indices(numbered_split.files.tolist(), ground_truth.files.tolist())[
            detections.images
        ]
        labels = _find_indices(list(numbered_split.classes), list(ground_truth.classes))[
            detections.labels
        ]
        indices = np.flatnonzero((images >= 0) & (labels >= 0))
        return replace(detections, images=images, labels=labels).take(indices), warnings


def _copy_objects(ground_truth: Split, numbered_split: Split) -> Split:
    """Return `numbered_split` with the objects of `ground_truth`.

    Id mappings are tested against boxes, and only those of `ground_truth` are sure to be in pixels.
    """
    images = _find_indices(ground_truth.files.tolist(), numbered_split.files.tolist())
    labels = _find_indices(list(ground_truth.classes), list(numbered_split.classes))[
        ground_truth.labels
    ]
    image_indices, sizes = images[ground_truth.owners()], numbered_split.sizes.copy()
    sizes[images[images >= 0]] = ground_truth.sizes[images >= 0]
    rows = np.flatnonzero((image_indices >= 0) & (labels >= 0))
    rows = rows[np.argsort(image_indices[rows], kind="stable")]
    objects = {name: getattr(ground_truth, name)[rows] for name in OBJECT_FIELDS}
    objects["labels"] = labels[rows]
    offsets = compute_offsets(np.bincount(image_indices[rows], minlength=len(numbered_split)))
    return replace(numbered_split, sizes=sizes, offsets=offsets, **objects)


def _find_indices(names: list, candidates: list) -> np.ndarray:
    index = build_name_index(candidates)
    return np.array([index.get(name, -1) for name in names], np.int32)
