"""`detsweep predict`: inference on images and videos."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from detectors.base.errors import InputError
from detectors.base.text import pluralize
from orchestrator.cli import options

RunName = Annotated[
    str, typer.Argument(metavar="RUN", help="A run id, a unique prefix of one, or a weights file.")
]
PluginDirectory = Annotated[
    Path,
    typer.Option("--parts", metavar="DIR", help="The directory that contains the run's plugins."),
]
_RESULTS_FILE = "detections.json"
_ANNOTATED_IMAGE_SUFFIX = ".boxes.jpg"
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")


def predict_objects(
    run: RunName,
    images: Annotated[
        list[Path],
        typer.Argument(metavar="PATH", help="Image files, directories of images, or video files."),
    ],
    out: Annotated[
        Path,
        typer.Option(
            metavar="DIR", help="The output directory for detections.json and the annotated copies."
        ),
    ],
    min_score: options.MinScore = None,
    draw_score: Annotated[
        float,
        typer.Option(metavar="SCORE", min=0, max=1, help="Draw only the boxes above this score."),
    ] = 0.3,
    draw: Annotated[
        bool, typer.Option(help="Write a copy of each image and video with its boxes drawn.")
    ] = True,
    precision: Annotated[
        Literal["fp32", "auto", "bf16", "fp16"],
        typer.Option(
            help="The inference precision. auto selects a half precision if the device supports"
            " one natively."
        ),
    ] = "fp32",
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    plugin_directory: PluginDirectory = Path(),
    as_json: options.AsJson = False,
) -> None:
    """Detect objects in images and videos with a trained run."""
    output_stems = _map_output_stems(images, out)
    videos = {file: output_stem for file, output_stem in output_stems.items() if _is_video(file)}
    annotated_paths = {
        file: _list_output_files(file, output_stem)[0]
        for file, output_stem in output_stems.items()
        if file not in videos
    }

    from detectors.base.files import write_json
    from orchestrator.api import load_detector

    detector = load_detector(run, store_location, precision=precision, parts=plugin_directory)
    image_results, video_results, errors = [], [], []

    def record_error(file: Path, error: InputError) -> None:
        errors.append({"file": str(file), "error": error.message})
        print(f"error: {error}", file=sys.stderr)

    for file, prediction in detector.predict_files(
        annotated_paths, min_score, draw_score if draw else None
    ):
        if isinstance(prediction, InputError):
            record_error(file, prediction)
            continue
        width, height = prediction.size
        metadata = {"file": str(file), "width": width, "height": height}
        annotation_entry = {"drawn": str(annotated_paths[file])} if draw else {}
        image_results.append(metadata | annotation_entry | {"detections": prediction.records()})
    for file, output_stem in videos.items():
        from detectors.inference.video import predict_video  # loads FFmpeg

        annotated_video, detections_file = _list_output_files(file, output_stem)
        try:
            metadata = predict_video(
                detector,
                file,
                detections_file,
                annotated_video if draw else None,
                min_score,
                draw_score,
            )
        except InputError as error:
            record_error(file, error)
            continue
        annotation_entry = {"drawn": str(annotated_video)} if draw else {}
        video_results.append(
            {"file": str(file)} | metadata | annotation_entry | {"detections": str(detections_file)}
        )
        print(
            f"Saved the boxes of {metadata['frames']:,} frames as {detections_file}",
            file=sys.stderr,
        )
    report = {
        "run": run,
        "classes": detector.classes,
        "images": image_results,
        "unreadable": errors,
    }
    report |= {"videos": video_results} if videos else {}
    write_json(out / _RESULTS_FILE, report)
    if as_json:
        options.print_json(report)
    if annotated_paths:
        print(
            f"Saved the boxes of {pluralize(len(image_results), 'image')} as {out / _RESULTS_FILE}",
            file=sys.stderr,
        )
    raise typer.Exit(2 if errors else 0)


def _is_video(file: Path) -> bool:
    return file.suffix.lower() in _VIDEO_SUFFIXES


def _list_output_files(file: Path, output_stem: Path) -> list[Path]:
    """Return the output paths for the input `file`, with the annotated copy first."""
    suffixes = (
        (".boxes.mp4", ".detections.jsonl") if _is_video(file) else (_ANNOTATED_IMAGE_SUFFIX,)
    )
    return [Path(f"{output_stem}{suffix}") for suffix in suffixes]


def _map_output_stems(input_paths: list[Path], out: Path) -> dict[Path, Path]:
    """Map each input file to a path in `out`, relative to the inputs' common directory."""
    from detectors.data.directory_scan import IMAGE_SUFFIXES, FileTracker

    if out.exists() and not out.is_dir():
        raise InputError("should be a directory", "--out", out)
    files: list[Path] = []
    for path in (Path(os.path.abspath(path)) for path in input_paths):  # noqa: PTH100  links keep names
        if not path.exists():
            raise InputError("does not exist", source=path)
        names = FileTracker().find_files(path, IMAGE_SUFFIXES) if path.is_dir() else [""]
        # Skip the annotated images that an earlier call wrote.
        names = [name for name in names if not name.endswith(_ANNOTATED_IMAGE_SUFFIX)]
        if not names:
            raise InputError("contains no images; pass each video as a file", source=path)
        files += [path / name for name in names]
    common_directory = os.path.commonpath([file.parent for file in files])
    output_stems = {file: out / file.relative_to(common_directory) for file in files}
    outputs = [
        output
        for file, output_stem in output_stems.items()
        for output in _list_output_files(file, output_stem)
    ]
    inputs = {file.resolve() for file in files}
    for target in (*outputs, out / _RESULTS_FILE):
        if target.resolve() in inputs:
            message = f"would overwrite the input {target}; name another directory"
            raise InputError(message, "--out")
    return output_stems
