"""Building a table from result files alone, in a temporary store."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from detectors import plugins
from detectors.base.errors import InputError, format_suggestion
from detectors.config.evaluation import EvalConfig
from detectors.data.dataset import (
    describe_ground_truth_omissions,
    find_ground_truth_layout,
    read_ground_truth,
)
from detectors.data.duplicate_images import compute_related_groups
from detectors.data.formats import PROTOCOLS
from detectors.evaluation.detections import Detections
from detectors.evaluation.protocols import check_protocol
from detectors.evaluation.ranking import require_labels
from detectors.evaluation.results.common import fill_image_sizes
from orchestrator.planning.evaluation_data import EvaluationData
from orchestrator.planning.result_files import ResultFileSpec, ResultSource, read_result_rows
from orchestrator.planning.run_spec import build_row_ref
from orchestrator.runners.evaluation import store_evaluation
from orchestrator.runners.runner import RunOutput
from orchestrator.store import Store
from orchestrator.store.caveats import merge_caveats
from orchestrator.store.manifest import DataRef, Manifest
from orchestrator.study.designs import Row
from orchestrator.study.results_spec import ResultsSpec
from orchestrator.study.settings import apply_settings, parse_overrides
from orchestrator.study.table_spec import TableSpec, check_metrics


@dataclass(frozen=True)
class GroundTruthSpec:
    """The ground truth and scoring options that `score` and `compare` are given."""

    path: Path
    protocol: str | None = None
    split: str | None = None
    format: str | None = None
    images: Path | None = None
    errors: bool = False
    coco_backend: str = "hotcoco"

    def read_evaluation_data(self) -> EvaluationData:
        """Read the ground truth, and return it with its scoring config."""
        plugins.set_search_path(Path())
        layout = find_ground_truth_layout(self.path, self.format, self.images)
        check_protocol(protocol := self.protocol or PROTOCOLS[layout.format])
        ground_truth = read_ground_truth(self.path, self.split, self.format, self.images)
        require_labels(ground_truth)
        # This protocol clips ignored regions to the image, so it needs every image's size.
        if protocol == "visdrone" and not ground_truth.sizes.all():
            ground_truth = fill_image_sizes(ground_truth)
        ground_truth = replace(
            ground_truth, groups=compute_related_groups(ground_truth, by_pixels=False)
        )
        is_file = self.path.is_file()
        ref = DataRef(
            name=self.path.name if is_file else self.path.resolve().name,
            split="" if is_file and len(layout.readers) == 1 else ground_truth.name,
            digest=ground_truth.digest,
            protocol=protocol,
            labelled=True,
            classes=ground_truth.classes,
        )
        scoring = {"protocol": protocol, "errors": self.errors, "coco_backend": self.coco_backend}
        omissions = describe_ground_truth_omissions(layout, ground_truth)
        return EvaluationData(ground_truth, ground_truth, ref, EvalConfig.parse(scoring), omissions)


@contextmanager
def score_result_files(
    ground_truth_spec: GroundTruthSpec,
    rows: Mapping[str, dict[str, Path]],
    overrides: Iterable[str],
    *,
    skip_unknown_classes: bool,
    trust: bool,
    id_mappings: Mapping[str, Mapping[str | None, str]],
    format_option: Callable[[str, str, str], str],
) -> Iterator[tuple[Manifest, Store]]:
    """Score the files of `rows`, and yield their manifest and a temporary store with the results.

    `rows` has each row's files by display name. `overrides` set keys of `table`. `id_mappings` has
    `class_ids` and `image_ids` by row, where the key None is the default for other rows.
    `format_option` formats a row, an option and its value in the caller's syntax.
    """
    document = apply_settings({"table": {}}, parse_overrides(overrides, "--set"))
    if unknown_keys := document.keys() - {"table"}:
        message = "only keys of the table can be set here, as in table.per_class=true"
        raise InputError(message, next(iter(unknown_keys)))
    table = TableSpec.parse(document["table"], "table")
    table.check_references(rows)
    for key, by_row in id_mappings.items():
        if unknown_names := by_row.keys() - rows.keys() - {None}:
            name = next(iter(unknown_names))
            raise InputError(f"there is no row '{name}'; {format_suggestion(str(name), rows)}", key)
    common_options = {"files": "", "skip_unknown_classes": skip_unknown_classes, "trust": trust}
    specs = {
        name: ResultsSpec.parse(
            common_options
            | {
                key: values_by_row.get(name, values_by_row.get(None))
                for key, values_by_row in id_mappings.items()
            }
        )
        for name in rows
    }
    test_set = ground_truth_spec.read_evaluation_data()
    check_metrics(table.metrics, test_set.scoring)
    sources = [
        ResultSource(
            Row(name, {}), files, specs[name], test_set, format_option=partial(format_option, name)
        )
        for name, files in rows.items()
    ]
    with tempfile.TemporaryDirectory() as temp_directory:
        store = Store(temp_directory)

        def score_file(spec: ResultFileSpec, detections: Detections) -> None:
            store_evaluation(spec, RunOutput(test_set.ground_truth, detections), store)

        hint = "add --trust (in Python, trust=True)"
        row_specs = read_result_rows(sources, hint, on_read=score_file)
        caveats = (caveat for row in row_specs for spec in row for caveat in spec.caveats)
        manifest = Manifest(
            name="comparison",
            description="",
            design="rows",
            factors={},
            table=table,
            scale=1,
            caveats=tuple(merge_caveats(caveats, rows)),
            overridden=(),
            precision="fp32",
            rows=tuple(map(build_row_ref, row_specs)),
            imported={spec.row.name: spec.label for spec, *_ in row_specs if spec.label},
        )
        yield manifest, store
