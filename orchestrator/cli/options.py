"""Arguments and options that several commands share."""

import json
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from orchestrator import DEFAULT_STORE as DEFAULT_STORE

StudyName = Annotated[
    str, typer.Argument(metavar="STUDY", help="A study or recipe: a YAML file or a built-in name.")
]
StudyOrArchive = Annotated[
    str,
    typer.Argument(
        metavar="STUDY", help="A study file, a built-in name, or an archive from `detsweep pack`."
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a dotted config key with a YAML value, as in train.lr=0.01. Repeatable.",
    ),
]
Scale = Annotated[
    float,
    typer.Option(
        metavar="FACTOR",
        help="Multiply training steps, warm-up, milestones and evaluation intervals by this"
        " factor, for a reduced run.",
    ),
]
StoreLocation = Annotated[
    str,
    typer.Option("--store", metavar="DIR", help="The directory or s3:// URI that stores the runs."),
]
Address = Annotated[
    str | None,
    typer.Option(
        metavar="auto|HOST:PORT",
        help="Connect to an existing Ray cluster from one of its nodes. Default: use only this"
        " machine.",
    ),
]
TrackingUri = Annotated[
    str | None,
    typer.Option(
        metavar="URI",
        envvar="MLFLOW_TRACKING_URI",
        help="The MLflow tracking server. Default: the store's own SQLite database.",
    ),
]
MinScore = Annotated[
    float | None,
    typer.Option(
        metavar="SCORE",
        min=0,
        max=1,
        help="Drop detections below this score. Default: the run's eval.score_threshold.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


def _hide_flag_types(parameters: list[Any]) -> None:
    """Clear the metavar of each flag, for which Typer would otherwise print `<bool>`."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""


class HelpCommand(TyperCommand):
    """A command whose help shows no value type for flags."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Write the command's help."""
        _hide_flag_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


class HelpGroup(TyperGroup):
    """A command group whose help shows no value type for flags."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Write the group's help."""
        _hide_flag_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


def print_json(value: object) -> None:
    """Print `value` as indented JSON on standard output."""
    print(json.dumps(value, indent=2, allow_nan=False))
