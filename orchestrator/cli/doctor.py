"""`detsweep doctor`: diagnostics of this machine or of a cluster."""

from typing import Annotated

import typer

from orchestrator.cli import options


def run_diagnostics(
    address: options.Address = None,
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    tracking_uri: options.TrackingUri = None,
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="Also measure the training throughput.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Check devices, network, data loaders, store and MLflow, locally or on every cluster node."""
    from tabulate import tabulate

    from orchestrator.execution.doctor import run_doctor_checks

    check_results, speeds = run_doctor_checks(
        store_location, address, tracking_uri, benchmark=benchmark
    )
    failure_count = sum(not check_result.passed for check_result in check_results)
    if as_json:
        rows: dict[str, list] = {"checks": check_results, "speeds": speeds}
        options.print_json({key: [row._asdict() for row in rows[key]] for key in rows})
    else:
        lines = [("ok" if f.passed else "FAILED", f.check, f.where, f.found) for f in check_results]
        print(tabulate(lines, tablefmt="plain"))
        if speeds:
            headers = ("node", "device", "cores", "recipe", "batch", "precision", "images/s")
            print(f"\n{tabulate(speeds, headers, floatfmt=',.1f')}")
        print(f"\n{len(check_results) - failure_count} of {len(check_results)} checks passed")
    raise typer.Exit(1 if failure_count else 0)
