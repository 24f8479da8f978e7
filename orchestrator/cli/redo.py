"""`detsweep redo`: retraining of a stored run."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.mlflow_commands import sync_mlflow
from orchestrator.cli.predict import PluginDirectory


def redo_stored_run(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run id, or a unique prefix of one.")],
    overrides: options.Overrides = None,
    plugin_directory: PluginDirectory = Path(),
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    address: options.Address = None,
    tracking_uri: options.TrackingUri = None,
    as_json: options.AsJson = False,
) -> None:
    """Retrain a run from step 0. Its previous result is kept until the new one is complete."""
    from orchestrator.cluster.executor import RayExecutor
    from orchestrator.store import Store
    from orchestrator.store.records import format_headline_metric

    with RayExecutor(address) as executor:
        from orchestrator.execution.redo import redo_run  # after the driver has started

        run_id, status = redo_run(run, Store(store_location), overrides, plugin_directory, executor)
    if as_json:
        outcome = {"state": status.state, "reason": status.reason, "metrics": status.metrics}
        options.print_json({"id": run_id} | outcome)
    if status.state != "done":
        print(f"Run {run_id} is unchanged: {status.state}: {status.reason}", file=sys.stderr)
        raise typer.Exit(1)
    print(
        f"Run {run_id} was retrained: {format_headline_metric(status.metrics) or 'done'}",
        file=sys.stderr,
    )
    with redirect_stdout(sys.stderr):
        sync_mlflow(store_location=store_location, tracking_uri=tracking_uri)
