"""The `detsweep` command. Each subcommand imports its dependencies lazily, so `--help` is fast."""

import io
import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from detectors.base.errors import InputError
from orchestrator.cli import data, submit
from orchestrator.cli.catalogue import list_built_in, print_schema
from orchestrator.cli.compare import compare_results
from orchestrator.cli.detections import export_detections
from orchestrator.cli.doctor import run_diagnostics
from orchestrator.cli.export import export_model
from orchestrator.cli.gc import collect_garbage
from orchestrator.cli.init import init_study
from orchestrator.cli.mlflow_commands import serve_ui, sync_mlflow
from orchestrator.cli.model import describe_model
from orchestrator.cli.options import HelpCommand, HelpGroup
from orchestrator.cli.pack import pack_study
from orchestrator.cli.plan import plan_study
from orchestrator.cli.predict import predict_objects
from orchestrator.cli.record import record_scores
from orchestrator.cli.redo import redo_stored_run
from orchestrator.cli.report import create_report
from orchestrator.cli.run import run_study
from orchestrator.cli.score import score_detections
from orchestrator.cli.show import diff_settings, show_settings
from orchestrator.cli.status import show_status
from orchestrator.cli.table import show_table
from orchestrator.managed_subprocess import SubprocessError, reduce_full_collections

app = typer.Typer(
    cls=HelpGroup,
    help="Train the object detectors that a study file defines, and print their ablation table.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_COMMANDS_BY_PANEL: dict[str, dict[str, Callable[..., None]]] = {
    "Studies": {
        "init": init_study,
        "plan": plan_study,
        "run": run_study,
        "status": show_status,
        "table": show_table,
        "report": create_report,
        "pack": pack_study,
        "detections": export_detections,
        "record": record_scores,
        "schema": print_schema,
    },
    "Store": {
        "ui": serve_ui,
        "show": show_settings,
        "diff": diff_settings,
        "sync": sync_mlflow,
        "redo": redo_stored_run,
        "gc": collect_garbage,
    },
    "Detectors": {
        "compare": compare_results,
        "score": score_detections,
        "model": describe_model,
        "predict": predict_objects,
        "export": export_model,
    },
    "Clusters": {"doctor": run_diagnostics, "submit": submit.submit_study},
}
for panel, commands in _COMMANDS_BY_PANEL.items():
    for name, command in commands.items():
        app.command(name, cls=HelpCommand, rich_help_panel=panel)(command)
app.command("list", cls=HelpCommand, rich_help_panel="Studies")(list_built_in)
app.add_typer(data.app, name="data", rich_help_panel="Detectors")
app.add_typer(submit.app, name="jobs", rich_help_panel="Clusters")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"detsweep {version('detsweep')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Print the version and exit."),
    ] = False,
) -> None:
    pass


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def main() -> None:
    """Run the command line. Exit with status 2 on invalid input, and 1 on other errors."""
    reduce_full_collections()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tables contain ± in any locale, and a file name may not be valid in any encoding.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    for logger in map(logging.getLogger, ("orchestrator", "detectors")):
        logger.handlers, logger.propagate = [_StderrHandler()], False
        logger.setLevel(logging.INFO)
    try:
        app()
    except (InputError, SubprocessError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
