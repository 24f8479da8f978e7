"""`detsweep run`: training of a study."""

import sys

import typer

from orchestrator.cli import options


def run_study(
    study: options.StudyName,
    overrides: options.Overrides = None,
    scale: options.Scale = 1.0,
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    address: options.Address = None,
    tracking_uri: options.TrackingUri = None,
    as_json: options.AsJson = False,
) -> None:
    """Train the runs that the store lacks, and print the table. Run the command again to resume."""
    from orchestrator.api import train_and_publish
    from orchestrator.store import Store
    from orchestrator.store.status import describe_runs, list_incomplete_runs
    from orchestrator.study.loader import load_study

    loaded_study, store = load_study(study, overrides, scale), Store(store_location)
    try:
        manifest, table_text = train_and_publish(loaded_study, store, address, tracking_uri)
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes.", file=sys.stderr)
        raise
    if as_json:
        options.print_json({"study": manifest.name, "runs": describe_runs(manifest, store)})
    else:
        print(table_text)
    print(f"Saved as {store.get_table_file(manifest, 'md')}, .tex and .csv", file=sys.stderr)
    failure_lines = list_incomplete_runs(manifest, store)
    for line in failure_lines:
        print(line, file=sys.stderr)
    raise typer.Exit(1 if failure_lines else 0)
