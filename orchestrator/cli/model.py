"""`detsweep model`: a recipe's size and speed."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.options import AsJson, Overrides, print_json

if TYPE_CHECKING:
    from detectors.config.run import RunConfig

MAX_CLASSES = 100_000


def describe_model(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="A recipe file or a built-in recipe's name.")
    ],
    classes: Annotated[
        int,
        typer.Option(
            metavar="COUNT",
            min=1,
            max=MAX_CLASSES,
            help="The number of object classes, without the background.",
        ),
    ],
    overrides: Overrides = None,
    latency: Annotated[
        bool, typer.Option(help="Also measure the latency on one image, with random weights.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Count a recipe's parameters, multiply-adds and anchors, and measure its latency."""
    from detectors import plugins
    from detectors.config.components import activate_config_plugins
    from detectors.models.build import validate_detector
    from orchestrator.study.recipes import load_config
    from orchestrator.study.settings import annotate_error_source

    plugins.set_search_path(Path(recipe).parent if Path(recipe).is_file() else Path(), Path())
    config = load_config(recipe, overrides)
    with annotate_error_source([], recipe), activate_config_plugins(config):
        model_stats = validate_detector(config.model, classes)
        timing = _measure_model_latency(config, classes) if latency else {}
    report = {
        "parameters": model_stats.parameters,
        "macs": model_stats.macs,
        "anchors": model_stats.anchors,
    }
    if as_json:
        print_json(report | timing)
        return
    print(f"parameters     {model_stats.parameters:,}")
    print(f"multiply-adds  {model_stats.macs:,}")
    if model_stats.anchors:
        print(f"anchors        {model_stats.anchors:,}")
    if timing:
        caveat = "  (busy device)" if timing["device_busy"] else ""
        print(f"device         {timing['device']}, {timing['precision']}, batch 1")
        print(f"without NMS    {timing['forward_ms']:.1f} ms{caveat}")
        print(f"with NMS       {timing['total_ms']:.1f} ms{caveat}")
        print("The weights are random, and the time of NMS depends on the weights.")
        if caveat:
            print("Something else was using the device: measure again before quoting these times.")


def _measure_model_latency(config: "RunConfig", class_count: int) -> dict[str, Any]:
    import numpy as np
    import torch

    from detectors.config.model import get_height_and_width
    from detectors.inference.latency import is_device_busy, measure_latency
    from detectors.models.build import build_detector
    from detectors.ops.devices import get_native_precision, select_device

    device, size = select_device(), get_height_and_width(config.model.size)
    precision = config.train.precision
    if precision == "auto":
        precision = get_native_precision(device)
    torch.manual_seed(config.seed)
    detector = build_detector(config.model, class_count, pretrained=False)
    image = np.random.default_rng(config.seed).integers(256, size=(*size, 3), dtype=np.uint8)
    was_busy = is_device_busy(device)
    times = measure_latency(detector, image, config.eval, device, precision)
    return {**times, "precision": precision, "device_busy": was_busy or is_device_busy(device)}
