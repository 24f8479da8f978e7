"""`detsweep data`: validating and downloading datasets."""

import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from detectors.base.errors import InputError
from orchestrator.cli.options import AsJson, HelpCommand, HelpGroup, Overrides, print_json

if TYPE_CHECKING:
    from detectors.config.data import DataConfig
    from detectors.config.run import RunConfig
    from detectors.data.report import DatasetReport

app = typer.Typer(cls=HelpGroup, help="Validate or download a dataset.", no_args_is_help=True)

DatasetPath = Annotated[
    str, typer.Argument(metavar="PATH", help="The dataset's directory or annotation file.")
]
DatasetFormat = Annotated[
    str | None,
    typer.Option(
        "--format",
        metavar="FORMAT",
        help="The dataset's format: voc, coco, yolo, csv, uavdt, visdrone or module:Class."
        " Default: detected from the layout.",
    ),
]
ImageDirectory = Annotated[
    str | None,
    typer.Option("--images", metavar="DIR", help="The image directory, if it is not detected."),
]
TrainSplit = Annotated[
    str | None, typer.Option(metavar="SPLIT", help="The training split (data.train).")
]
EvalSplit = Annotated[
    str | None, typer.Option("--eval", metavar="SPLIT", help="The evaluation split (data.eval).")
]

_STUDY_KEYS = {"base", "set", "factors", "search", "datasets"}
_MAX_LINES_PER_KIND = 20  # applies to warnings; every error is printed


def parse_data_config(**fields: object) -> "DataConfig":
    """Return the `DataConfig` of `fields`. A format plugin is found in the working directory."""
    from detectors import plugins
    from detectors.config.data import DataConfig

    plugins.set_search_path(Path())
    return DataConfig.parse(fields)


@app.command("check", cls=HelpCommand)
def check_data(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH",
            help="A dataset's directory or annotation file, or a study that has one.",
        ),
    ],
    format: DatasetFormat = None,
    images: ImageDirectory = None,
    train: TrainSplit = None,
    evaluation: EvalSplit = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE",
            help="Report the fraction of objects that this recipe's anchors can match.",
        ),
    ] = None,
    contact_sheet: Annotated[
        Path | None,
        typer.Option(
            "--sheet",
            metavar="FILE",
            help="Save a contact sheet of samples, before and after augmentation, as this image.",
        ),
    ] = None,
    row: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="If PATH is a study, the row to use. Default: the first."
        ),
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Count a dataset's images and boxes, and list its problems. Exit with status 2 on an error."""
    from detectors.data.report import check_dataset

    data_options = {"format": format, "images": images, "train": train, "eval": evaluation}
    config = None
    if _is_study(path):
        if recipe:
            raise InputError("applies only to a dataset; a study has its own recipe", "--recipe")
        data_overrides = [f"data.{key}={value}" for key, value in data_options.items() if value]
        config = _load_row_config(path, row, [*data_overrides, *(overrides or ())])
    elif row or overrides:
        raise InputError("--row and --set need a study in place of the dataset", source=path)
    report = check_dataset(config.data if config else parse_data_config(path=path, **data_options))
    summary = report.build_summary()
    if config:
        _apply_recipe(report, summary, row or path, config, contact_sheet)
    elif recipe or contact_sheet:
        from orchestrator.study.recipes import load_config

        _apply_recipe(
            report, summary, recipe or "small", load_config(recipe or "small"), contact_sheet
        )
    if as_json:
        print_json(summary)
    else:
        print("\n\n".join(_format_summary(summary)))
    if any(problem.is_fatal for problem in report.problems):
        raise typer.Exit(2)


def _is_study(path: str) -> bool:
    """Return True if `path` is a study. A YOLO dataset is YAML too, but has no `_STUDY_KEYS`."""
    import experiments
    from detectors.config.yaml_reader import read_yaml

    if not (file := Path(path)).exists():
        return (experiments.STUDIES / f"{path}.yaml").is_file()
    if not (file.is_file() and file.suffix.lower() in (".yaml", ".yml")):
        return False
    with suppress(InputError):  # the dataset reader is more lenient, and reports its own errors
        document = read_yaml(file)
        return isinstance(document, dict) and bool(document.keys() & _STUDY_KEYS)
    return False


def _load_row_config(path: str, row: str | None, overrides: list[str]) -> "RunConfig":
    from orchestrator.planning.row_settings import resolve_row_config
    from orchestrator.study.loader import load_study, make_missing_dataset_error

    config = resolve_row_config(study := load_study(path, overrides), row)
    if not config.data.path:
        raise make_missing_dataset_error(study)
    return config


def _apply_recipe(
    report: "DatasetReport",
    summary: dict[str, Any],
    recipe: str,
    config: "RunConfig",
    contact_sheet: Path | None,
) -> None:
    from detectors.data.preview import write_contact_sheet
    from detectors.engine.batches import TrainingBatches
    from detectors.models.anchor_coverage import AnchorCoverage
    from detectors.models.build import build_detector

    detector = build_detector(config.model, max(len(report.classes), 1), pretrained=False)
    if coverage := AnchorCoverage.from_detector(config.model, detector):
        summary["recipe"] = recipe
        for name, split in report.splits.items():
            summary["splits"][name]["anchor_match"] = coverage.compute_covered_fraction(
                split, config.match_iou
            )
    if contact_sheet:
        if not (samples := report.select_readable_images()):
            raise InputError("the dataset has no readable image to draw", "--sheet")
        if contact_sheet.exists() and contact_sheet.resolve() in report.collect_image_paths():
            raise InputError(
                "is one of the dataset's images; name another file", "--sheet", contact_sheet
            )
        step_config = config.model_copy(
            update={"train": config.train.convert_to_steps(len(samples))}
        )
        write_contact_sheet(
            samples, TrainingBatches(samples, step_config, detector).augment_sample, contact_sheet
        )


def _format_summary(summary: dict[str, Any]) -> Iterator[str]:
    from tabulate import tabulate

    from detectors.data.split_expressions import is_generated_holdout

    def format_table(corner: str, rows: dict[str, list[Any]]) -> str:
        cells = [[name, *map(_format_cell, values)] for name, values in rows.items()]
        align = ["left"] + ["right"] * len(splits) if cells else None
        return tabulate(cells, [corner, *splits], disable_numparse=True, colalign=align)

    def get_split_values(key: str) -> list[Any]:
        return [split[key] for split in splits.values()]

    splits = summary["splits"]
    yield f"{summary['root']}: {summary['format']} format, {len(summary['classes'])} classes"
    counts = {"images": get_split_values("images"), "usable boxes": get_split_values("boxes")}
    for key in ("empty_images", "difficult", "crowd", "zero_size", "ignore_regions"):
        if any(get_split_values(key)):
            counts[key.replace("_", " ")] = get_split_values(key)
    if not all(get_split_values("labelled")):
        counts["labelled"] = [
            "yes" if labelled else "no" for labelled in get_split_values("labelled")
        ]
    counts["box size in pixels (5%, median, 95%)"] = get_split_values("box_size")
    counts["width / height (5%, median, 95%)"] = get_split_values("aspect_ratio")
    if "recipe" in summary:
        counts[f"matched by the anchors of {summary['recipe']}"] = get_split_values("anchor_match")
    yield format_table("", counts)
    per_class = get_split_values("per_class")
    yield format_table(
        "class",
        {name: [class_counts[name] for class_counts in per_class] for name in summary["classes"]},
    )
    if is_generated_holdout(splits, summary["eval"]):
        yield f"A run holds out a part of '{summary['train']}' to score on, and trains on the rest."
    elif summary["train"]:
        yield f"A run trains on '{summary['train']}' and scores on '{summary['eval']}'."
    if summary["unused"]:
        yield format_unused_files(summary["unused"], summary["root"])
    yield "\n".join(_format_problems(summary["problems"])) or "No problems."


def format_unused_files(unused: list[str], root: object) -> str:
    """Return a list of the files and splits below `root` that are unused but need no warning."""
    lines = [f"  {line.removeprefix(f'{root}/').removeprefix(f'{root}: ')}" for line in unused]
    if len(lines) > _MAX_LINES_PER_KIND:
        lines[_MAX_LINES_PER_KIND:] = ["  and more; `detsweep data check --json` lists all"]
    return "\n".join(["Not used:", *lines])


def _format_cell(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{value[key]:.4g}" for key in ("p5", "p50", "p95"))
    if isinstance(value, float):
        return f"{value:.1%}"
    return f"{value:,}" if isinstance(value, int) else str(value or "-")


def _format_problems(problems: list[dict[str, Any]]) -> Iterator[str]:
    warning_counts: Counter[str] = Counter()
    for problem in problems:
        warning_counts[problem["kind"]] += not problem["fatal"]
        if warning_counts[problem["kind"]] <= _MAX_LINES_PER_KIND:
            level = "error" if problem["fatal"] else "warning"
            yield f"{level}: {problem['file']}: {problem['message']}"
    for kind, count in warning_counts.items():
        if count > _MAX_LINES_PER_KIND:
            yield (
                f"{count - _MAX_LINES_PER_KIND:,} more warnings of the kind {kind}; --json lists "
                f"all"
            )


@app.command("download", cls=HelpCommand)
def download_dataset(
    name: Annotated[
        str,
        typer.Argument(
            metavar="DATASET",
            help="The dataset: voc2007, voc2012, coco2017, bccd, or uavdt (prints manual steps).",
        ),
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The parent directory of the downloaded dataset.")
    ] = Path("datasets"),
    mirror: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Download the same archives from this base URL instead."),
    ] = None,
) -> None:
    """Download a public dataset. Run the command again to resume."""
    from rich import progress
    from rich.console import Console

    from detectors.data import download as downloads

    if name.lower() == "uavdt":
        print(downloads.UAVDT_INSTRUCTIONS)
        return
    columns = (*progress.Progress.get_default_columns(), progress.DownloadColumn())
    with progress.Progress(*columns, console=Console(stderr=True)) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def update_progress(archive: str, downloaded_bytes: int, total: int | None) -> None:
            if archive not in tasks:
                tasks[archive] = bars.add_task(archive, total=total)
            bars.update(tasks[archive], completed=downloaded_bytes)

        directory = downloads.download_dataset(name, out, mirror, update_progress)
    print(f"{name} is in {directory}. Next: detsweep init {shlex.quote(str(directory))}")
