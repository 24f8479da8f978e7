"""`detsweep ui` and `detsweep sync`."""

import socket
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from detectors.base.errors import InputError
from orchestrator.cli import options

if TYPE_CHECKING:
    from orchestrator.store import Store


def sync_mlflow(
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    tracking_uri: options.TrackingUri = None,
) -> None:
    """Copy to MLflow the runs and models of the store that it lacks, or rebuild an empty MLflow."""
    store = open_existing_store(store_location)
    links = _sync_store(store, tracking_uri)
    print(f"MLflow has the store's {len(store.runs.list_names())} runs")
    _print_links(links if tracking_uri else {})


def serve_ui(
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    port: Annotated[
        int,
        typer.Option(
            "--port", metavar="PORT", min=1, max=65535, help="The port to listen on, at 127.0.0.1."
        ),
    ] = 5000,
) -> None:
    """Serve the MLflow UI for the store until Ctrl-C, and print a link to each study."""
    from orchestrator.tracking import start_ui_server

    store = open_existing_store(store_location)
    if _is_port_listening(port):
        raise InputError(f"{port} is in use; choose another", "--port")
    links = _sync_store(store, None, port)
    with start_ui_server() as server:
        server_call = server.submit(lambda remote: remote.serve(store, port), store.make_log_path())
        while not _is_port_listening(port):
            if server_call.wait(0.2):
                server_call.result()
        latest_link = next(iter(links.values()), f"http://127.0.0.1:{port}")
        print(f"MLflow is at {latest_link} (Ctrl-C ends it)", flush=True)
        _print_links(links if len(links) > 1 else {})
        server_call.result()


def _print_links(links: dict[str, str]) -> None:
    for study, link in links.items():
        print(f"  {study}: {link}", flush=True)


def _is_port_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def open_existing_store(location: str) -> "Store":
    """Return the store at `location`. Raise InputError if there is none."""
    from orchestrator.store import Store

    store = Store(location)
    if not store.exists():
        raise InputError(f"there is no store at {store.root}; run a study first", "--store")
    return store


def _sync_store(store: "Store", tracking_uri: str | None, port: int = 0) -> dict[str, str]:
    """Sync `store` to MLflow. Return a link to each study, with the most recently run first."""
    from orchestrator.tracking import start_sync_service

    store.create()
    with start_sync_service() as service:
        problem, links = service.call(store.make_log_path()).sync_and_link(
            store, tracking_uri, port
        )
    if problem:
        print(f"error: MLflow cannot be written: {problem}", file=sys.stderr)
        raise typer.Exit(1)
    return links
