"""`detsweep score`: evaluation of any detector's output against a ground truth."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from detectors.base.errors import InputError
from detectors.evaluation.results.options import ClassIds, ImageIds, ReadOptions
from detectors.evaluation.results.result_warnings import WarningKind
from orchestrator.cli.data import DatasetFormat
from orchestrator.cli.options import AsJson, print_json

GroundTruthPath = Annotated[
    Path,
    typer.Argument(
        metavar="GROUND_TRUTH", help="The ground truth: a COCO JSON file or a dataset's directory."
    ),
]
ProtocolName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The evaluation protocol: voc07, voc12, coco, uavdt or visdrone. Default: that of"
        " the ground truth's format.",
    ),
]
SplitName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The ground truth's split, if it has several.")
]
ImagesPath = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="The image directory, if it is not detected. YOLO files need the image sizes.",
    ),
]
ErrorAnalysis = Annotated[bool, typer.Option("--errors", help="Add COCO's error analysis.")]
SkipUnknownClasses = Annotated[
    bool,
    typer.Option(
        "--skip-unknown-classes",
        help="Drop detections of classes that the ground truth lacks, instead of failing.",
    ),
]
CocoBackend = Annotated[
    Literal["hotcoco", "pycocotools"], typer.Option(help="The library that computes COCO metrics.")
]


def score_detections(
    ground_truth_path: GroundTruthPath,
    detections_path: Annotated[
        Path,
        typer.Argument(
            metavar="DETECTIONS",
            help="A COCO results file, the JSON of `detsweep predict`, or a directory of text "
            "files.",
        ),
    ],
    protocol: ProtocolName = None,
    split: SplitName = None,
    format: DatasetFormat = None,
    images: ImagesPath = None,
    errors: ErrorAnalysis = False,
    skip_unknown_classes: SkipUnknownClasses = False,
    class_ids: Annotated[
        ClassIds | None,
        typer.Option(
            metavar="MAPPING",
            help="How the file numbers classes: ids (the ground truth's), ids+1, ids-1, or from-0"
            " or from-1 (indices in id order).",
        ),
    ] = None,
    image_ids: Annotated[
        ImageIds | None,
        typer.Option(
            metavar="MAPPING",
            help="How the file numbers images: ids (the ground truth's), ids+1, ids-1, from-0 or"
            " from-1 (indices in id order), names-from-0 or names-from-1 (indices in file name"
            " order), or file-names (the number in each file name).",
        ),
    ] = None,
    trust: Annotated[
        bool,
        typer.Option(
            "--trust", help="Score, with a warning, a file whose images appear to be misnumbered."
        ),
    ] = False,
    coco_backend: CocoBackend = "hotcoco",
    interval: Annotated[
        bool,
        typer.Option(help="Report the main metric's 95% interval, by resampling the test images."),
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Score a detector's result file against the ground truth."""
    from detectors.evaluation import scoring
    from detectors.evaluation.error_analysis import analyze_errors
    from detectors.evaluation.matches import match_records
    from detectors.evaluation.protocols import METRICS
    from detectors.evaluation.results.mismatch_checks import find_mismatches
    from orchestrator.execution.compare import GroundTruthSpec
    from orchestrator.statistics.inference import compute_score_interval
    from orchestrator.statistics.resampling import draw_weights

    with _capture_warnings() as ground_truth_warnings:
        evaluation_data = GroundTruthSpec(
            ground_truth_path, protocol, split, format, images
        ).read_evaluation_data()
    ground_truth, protocol = evaluation_data.ground_truth, evaluation_data.ref.protocol
    options = ReadOptions(skip_unknown_classes, class_ids, image_ids)
    detections, warnings = evaluation_data.read_detections(detections_path, options)
    for warning in warnings:
        if warning.kind is WarningKind.MISNUMBERED_IMAGES and not trust:
            hint = "If the file is right as it is, add --trust."
            raise InputError(f"{warning.message}\n{hint}", source=detections_path)
    scores = scoring.score(ground_truth, detections, protocol, coco_backend=coco_backend)
    metrics = scores.metrics | (analyze_errors(ground_truth, detections).metrics if errors else {})
    headline, bounds = METRICS[protocol][0], None
    if interval and (observed := metrics[headline]) is not None:
        records = match_records(ground_truth, detections, protocol)
        resampled = records.resample(draw_weights(records.group_count))
        bounds = compute_score_interval(observed, resampled, records.group_count)

    warnings += find_mismatches(ground_truth, detections)
    for warning in warnings:
        print(f"warning: {warning.message}", file=sys.stderr)
    if as_json:
        result = {
            "metrics": metrics,
            "per_class": scores.per_class,
            "warnings": ground_truth_warnings + [warning.message for warning in warnings],
        }
        interval_record = bounds and {"metric": headline, "low": bounds[0], "high": bounds[1]}
        print_json({"protocol": protocol, **result, "interval": interval_record})
        return
    print(f"{len(detections):,} detections on {len(ground_truth):,} images, scored as {protocol}")
    _print_percentages(("Class", "AP"), scores.per_class)
    _print_percentages(("Metric", "%"), metrics)
    if bounds:
        low, high = (100 * bound for bound in bounds)
        print(f"\n95% interval of {headline}: [{low:.2f}, {high:.2f}], for test-set noise only")


@contextmanager
def _capture_warnings() -> Iterator[list[str]]:
    """Collect the warnings that `detectors` logs in the block. They are still printed."""
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    log, collector = logging.getLogger("detectors"), Collector(logging.WARNING)
    log.addHandler(collector)
    try:
        yield messages
    finally:
        log.removeHandler(collector)


def _print_percentages(headers: tuple[str, str], values: Mapping[str, float | None]) -> None:
    from tabulate import tabulate

    rows = [
        (
            name if name.isprintable() else repr(name),
            "no objects" if value is None else f"{value * 100:.2f}",
        )
        for name, value in values.items()
    ]
    print(f"\n{tabulate(rows, headers, disable_numparse=True, colalign=('left', 'right'))}")
