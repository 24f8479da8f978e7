"""`detsweep export`: a trained run as an ONNX or MLflow model."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from detectors.base.errors import InputError
from orchestrator.cli import options
from orchestrator.cli.predict import PluginDirectory, RunName

if TYPE_CHECKING:
    from orchestrator.store import Store


def export_model(
    run: RunName,
    out: Annotated[
        Path,
        typer.Option(
            metavar="PATH", help="The .onnx file, or a new or empty directory for an MLflow model."
        ),
    ],
    output_format: Annotated[
        Literal["onnx", "mlflow"] | None,
        typer.Option(
            "--format", help="The model format. Default: onnx if --out ends in .onnx, else mlflow."
        ),
    ] = None,
    min_score: options.MinScore = None,
    register: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Also add the MLflow model to the registry as NAME."),
    ] = None,
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    tracking_uri: options.TrackingUri = None,
    plugin_directory: PluginDirectory = Path(),
    as_json: options.AsJson = False,
) -> None:
    """Export a trained run, with resizing, decoding and NMS, as an ONNX or MLflow model."""
    output_format = output_format or ("onnx" if out.suffix.lower() == ".onnx" else "mlflow")
    if output_format == "onnx" and register:
        raise InputError("needs --format mlflow", "--register")
    if (
        output_format == "onnx"
        and out.exists()
        and not (out.is_file() and out.suffix.lower() == ".onnx")
    ):
        raise InputError("exists, and is not an .onnx file", "--out", out)
    if output_format == "mlflow" and out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError("should be a new or empty directory for an MLflow model", "--out", out)

    from detectors.base.files import replace_atomically
    from detectors.inference.export import export_onnx
    from orchestrator.api import load_detector
    from orchestrator.store import Store

    detector = load_detector(run, store_location, device="cpu", parts=plugin_directory)
    graph, version = export_onnx(detector, min_score), None
    if output_format == "onnx":
        with replace_atomically(out) as temp_path:
            temp_path.write_bytes(graph)
    else:
        version = _export_to_mlflow(
            graph, run, out.resolve(), register, Store(store_location), tracking_uri
        )
    model_uri = f"models:/{register}/{version}" if version else None
    if as_json:
        options.print_json({"format": output_format, "out": str(out), "registered": model_uri})
    print(f"Saved as {out}" + (f", and as {model_uri}" if model_uri else ""), file=sys.stderr)


def _export_to_mlflow(
    graph: bytes, run: str, directory: Path, name: str | None, store: "Store", uri: str | None
) -> int | None:
    """Save `graph` as an MLflow model. With `name`, register it and return its version."""
    from orchestrator.managed_subprocess import reset_cached_log
    from orchestrator.store.weights import locate_weights
    from orchestrator.tracking import start_model_exporter
    from orchestrator.tracking.embedded import prepare_database

    tags, log = {"detsweep.weights": locate_weights(run, store)}, reset_cached_log("export")
    with start_model_exporter() as exporter:
        exporter.call(log).save_model(graph, directory, tags)
        if not name:
            return None
        if not uri:
            store.create()
            prepare_database(store)
        return exporter.call(log).register_model(directory, name, store, uri, tags)
