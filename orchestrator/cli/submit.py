"""`detsweep submit` and `detsweep jobs`: studies as Ray jobs."""

import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from detectors.base.errors import InputError
from orchestrator.cli import options

if TYPE_CHECKING:
    from orchestrator.cluster.ray_jobs import JobsClient

_POLL_INTERVAL_SECONDS = 2
_ACTIVE_STATES = ("pending", "running")

DashboardUrl = Annotated[
    str,
    typer.Option(
        "--address",
        metavar="URL",
        envvar="RAY_API_SERVER_ADDRESS",
        help="The URL of the Ray dashboard, as in http://127.0.0.1:8265.",
    ),
]
JobName = Annotated[
    str, typer.Argument(metavar="JOB", help="The job id that `detsweep submit` printed.")
]

app = typer.Typer(
    cls=options.HelpGroup,
    help="Monitor or stop the jobs that `detsweep submit` started.",
    no_args_is_help=True,
)


def submit_study(
    study: options.StudyName,
    address: DashboardUrl,
    store: Annotated[
        str,
        typer.Option(
            metavar="DIR",
            help="The store for the runs: an s3:// URI, or an absolute path that all nodes share.",
        ),
    ],
    overrides: options.Overrides = None,
    scale: options.Scale = 1.0,
    tracking_uri: Annotated[
        str | None,
        typer.Option(
            metavar="URI",
            help="The MLflow tracking server, as the cluster reaches it.",
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Start `detsweep run` on a cluster, as a Ray job that continues after this command exits."""
    from detectors.base.storage import reject_uri_credentials
    from orchestrator.study.designs import build_rows
    from orchestrator.study.loader import load_study
    from orchestrator.study.settings import annotate_error_source
    from orchestrator.tracking import find_uri_secrets

    loaded_study = load_study(study, overrides, scale)
    with annotate_error_source([], loaded_study.source):
        build_rows(loaded_study.spec)
    reject_uri_credentials(store)
    if "://" not in store and not Path(store).is_absolute():
        message = "should be a full path or a URI, since a job's working directory is deleted"
        raise InputError(message, "--store")
    if tracking_uri and find_uri_secrets(tracking_uri):
        message = "would put a password in Ray's job records; set it in the cluster's environment"
        raise InputError(message, "--tracking-uri")
    run_arguments = [
        f"--store={store}",
        *([f"--tracking-uri={tracking_uri}"] if tracking_uri else []),
    ]
    with _start_client(address) as client:
        job = client.submit_study(address, loaded_study, run_arguments)
    if as_json:
        options.print_json({"id": job})
        return
    print(job)
    follow_command = shlex.join(["detsweep", "jobs", "logs", job, "--follow", "--address", address])
    print(f"Submitted. To watch it: {follow_command}", file=sys.stderr)


@app.command("status", cls=options.HelpCommand)
def show_job_status(
    address: DashboardUrl,
    job: Annotated[
        str | None, typer.Argument(metavar="JOB", help="The job id. Default: all jobs.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show the state and exit status of jobs. `detsweep status` shows a study's runs."""
    from tabulate import tabulate

    with _start_client(address) as client:
        jobs = client.describe_jobs(address, job)
    if as_json:
        options.print_json({"jobs": jobs})
    else:
        lines = [list(job_info.values()) for job_info in jobs]
        print(
            tabulate(lines, ["job", "study", "state", "exit status"], disable_numparse=bool(lines))
        )


@app.command("logs", cls=options.HelpCommand)
def print_job_logs(
    job: JobName,
    address: DashboardUrl,
    follow: Annotated[
        bool,
        typer.Option(
            "--follow", help="Stream the output until the job ends, and exit with its status."
        ),
    ] = False,
) -> None:
    """Print a job's output: its progress, followed by the table."""
    printed_length = 0
    with _start_client(address) as client:
        while True:
            (job_info,) = client.describe_jobs(address, job)
            text = client.get_logs(address, job)
            print(text[printed_length:], end="", flush=True)
            printed_length = len(text)
            if not follow or job_info["state"] not in _ACTIVE_STATES:
                break
            time.sleep(_POLL_INTERVAL_SECONDS)
    if follow and job_info["state"] != "succeeded":
        raise typer.Exit(2 if job_info["exit_status"] == 2 else 1)


@app.command("stop", cls=options.HelpCommand)
def stop_job(job: JobName, address: DashboardUrl) -> None:
    """Stop a job. Submitting the study again resumes it."""
    with _start_client(address) as client:
        state = client.stop_job(address, job)
    print(f"{job}: {state}")
    raise typer.Exit(1 if state in _ACTIVE_STATES else 0)


@contextmanager
def _start_client(address: str) -> "Iterator[JobsClient]":
    from orchestrator.cluster import start_jobs_client
    from orchestrator.managed_subprocess import reset_cached_log

    if not address.startswith(("http://", "https://")) or "@" in address:
        example = "like http://127.0.0.1:8265, with any token in RAY_AUTH_TOKEN"
        raise InputError(f"should be the URL of Ray's dashboard, {example}", "--address")
    with start_jobs_client() as client:
        yield client.call(reset_cached_log("jobs"))
