"""`detsweep record`: manual entry of scores from an evaluation server."""

from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.mlflow_commands import sync_mlflow


def record_scores(
    run_id: Annotated[
        str, typer.Argument(metavar="RUN_ID", help="A run id, or a unique prefix of one.")
    ],
    scores: Annotated[
        list[str],
        typer.Argument(metavar="METRIC=PERCENT", help="The scores as percentages, as in mAP=81.0."),
    ],
    evaluation: Annotated[
        str | None,
        typer.Option(
            metavar="KEY", help="The evaluation's key, if the run has several submission files."
        ),
    ] = None,
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    tracking_uri: options.TrackingUri = None,
) -> None:
    """Record the scores that an evaluation server returned for a run's submission file."""
    from orchestrator.results.manual_scores import record_manual_scores
    from orchestrator.store import Store

    full_id, metrics = record_manual_scores(Store(store_location), run_id, scores, evaluation)
    summary = ", ".join(f"{name} {100 * value:g}%" for name, value in metrics.items())
    print(f"Run {full_id} has {summary}, marked as entered by the user")
    sync_mlflow(store_location=store_location, tracking_uri=tracking_uri)
