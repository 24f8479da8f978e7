"""`detsweep compare`: a comparison table from the result files of any framework."""

import shlex
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from detectors.base.errors import InputError
from detectors.evaluation.results.options import format_flag
from orchestrator.cli import options
from orchestrator.cli.report import FigureDirectory, write_report
from orchestrator.cli.score import (
    CocoBackend,
    ErrorAnalysis,
    GroundTruthPath,
    ImagesPath,
    ProtocolName,
    SkipUnknownClasses,
    SplitName,
)
from orchestrator.cli.table import PaperDirectory, TableFormat, print_table, write_latex_files

_FLAG_BY_ERROR_KEY: dict[str | None, str] = {
    "--format": "--data-format",
    "class_ids": "--class-ids",
    "image_ids": "--image-ids",
}


def compare_results(
    ground_truth_path: GroundTruthPath,
    rows: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME=FILES",
            help="A row's name and a glob pattern with one result file for each seed, as in"
            " ours='runs/seed*.json'. The first row is the reference.",
        ),
    ],
    output_format: TableFormat = "md",
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Also write an HTML report to FILE."),
    ] = None,
    figure_directory: FigureDirectory = None,
    paper: PaperDirectory = None,
    margin: Annotated[
        float | None,
        typer.Option(
            metavar="POINTS", help="The smallest difference that matters, in percentage points."
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="table.KEY=VALUE",
            help="Set a table option, as in table.per_class=true. Repeatable.",
        ),
    ] = None,
    protocol: ProtocolName = None,
    split: SplitName = None,
    data_format: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            help="The ground truth's format: voc, coco, yolo, csv, uavdt, visdrone or"
            " module:Class. Default: detected from the layout.",
        ),
    ] = None,
    images: ImagesPath = None,
    errors: ErrorAnalysis = False,
    skip_unknown_classes: SkipUnknownClasses = False,
    class_ids: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]MAPPING",
            help="How the files of row NAME, or of all rows, number classes: ids (the ground"
            " truth's), ids+1, ids-1, or from-0 or from-1 (indices in id order). Repeatable.",
        ),
    ] = None,
    image_ids: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]MAPPING",
            help="How the files of row NAME, or of all rows, number images: ids (the ground"
            " truth's), ids+1, ids-1, from-0 or from-1 (indices in id order), names-from-0 or"
            " names-from-1 (indices in file name order), or file-names (the number in each file"
            " name). Repeatable.",
        ),
    ] = None,
    trust: Annotated[
        bool,
        typer.Option(
            "--trust",
            help="Accept, with a warning, files that appear not to match the ground truth.",
        ),
    ] = False,
    coco_backend: CocoBackend = "hotcoco",
    as_json: options.AsJson = False,
) -> None:
    """Score result files from any framework, and test which differences are significant."""
    from orchestrator.execution.compare import GroundTruthSpec, score_result_files
    from orchestrator.results.loader import load_results
    from orchestrator.study.results_spec import find_result_files
    from orchestrator.tables.table import build_table

    if figure_directory and not report:
        raise InputError("needs --report FILE too", "--figures")
    files = {
        name: find_result_files((*patterns,), Path())
        for name, patterns in _parse_row_patterns(rows).items()
    }
    truth_source = GroundTruthSpec(
        ground_truth_path, protocol, split, data_format, images, errors, coco_backend
    )
    try:
        with score_result_files(
            truth_source,
            files,
            [*(overrides or ()), *([] if margin is None else [f"table.margin={margin}"])],
            skip_unknown_classes=skip_unknown_classes,
            trust=trust,
            id_mappings={
                "class_ids": _parse_id_mappings(class_ids),
                "image_ids": _parse_id_mappings(image_ids),
            },
            format_option=_format_row_option,
        ) as (manifest, store):
            if report:
                write_report(manifest, store, report, figure_directory)
            table = build_table(load_results(store, manifest))
            if paper:
                write_latex_files(table, paper)
            print_table(table, output_format, as_json)
    except InputError as error:
        error.key = _FLAG_BY_ERROR_KEY.get(error.key, error.key)
        raise


def _parse_id_mappings(arguments: list[str] | None) -> dict[str | None, str]:
    return {
        row or None: mapping
        for row, _, mapping in (text.rpartition("=") for text in arguments or ())
    }


def _format_row_option(row: str, key: str, value: str) -> str:
    """Return the option for `row` only, since other rows may come from another framework."""
    return format_flag(key, value and shlex.quote(f"{row}={value}"))


def _parse_row_patterns(rows: list[str]) -> dict[str, list[str]]:
    patterns = defaultdict(list)
    for row in rows:
        # Both names and paths may contain "=", as in `lr=0.1=runs/lr=0.1/*.json`.
        splits = [
            (row[:index], row[index + 1 :])
            for index, character in enumerate(row)
            if character == "=" and index
        ]
        if not splits or not splits[0][1]:
            example = "base='runs/base/seed*.json', in quotes"
            raise InputError(f"should be NAME=FILES, as in {example}", row)
        name, pattern = next((pair for pair in splits if _has_matching_files(pair[1])), splits[0])
        patterns[name].append(pattern)
    return patterns


def _has_matching_files(pattern: str) -> bool:
    from orchestrator.study.results_spec import find_result_files

    try:
        return bool(pattern and find_result_files((pattern,), Path()))
    except (InputError, OSError):  # OSError: part of a row's name, too long for a file name
        return False
