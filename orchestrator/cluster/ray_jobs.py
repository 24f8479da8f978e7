"""Submitting studies as Ray jobs, which keep running after the local command exits."""

import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray.exceptions import RayError
from ray.job_submission import JobDetails, JobSubmissionClient

from detectors.base.errors import InputError, format_suggestion
from orchestrator.managed_subprocess import FINAL_SYNC_TIMEOUT_SECONDS
from orchestrator.study.loader import Study

_STUDY_KEY = "detsweep.study"
_STOP_TIMEOUT_SECONDS = 2 * FINAL_SYNC_TIMEOUT_SECONDS
# Gives a stopped job time for its final MLflow sync.
_STOP_GRACE_ENVIRONMENT = {"RAY_JOB_STOP_WAIT_TIME_S": str(FINAL_SYNC_TIMEOUT_SECONDS)}


@contextmanager
def _open_client(address: str) -> Iterator[JobSubmissionClient]:
    try:
        yield JobSubmissionClient(address)
    except (OSError, RuntimeError, RayError) as error:
        raise InputError(str(error).strip().splitlines()[0][:300], "--address") from None


class JobsClient:
    """A client of the Ray Jobs API. Each `address` is the URL of a Ray dashboard."""

    def submit_study(self, address: str, study: Study, options: list[str]) -> str:
        """Submit a job that runs `study` with the command-line `options`, and return its id."""
        from orchestrator.cluster.job_working_directory import (
            write_job_directory,
        )  # which imports torch

        working_directory = Path(tempfile.gettempdir()) / "job"
        command = write_job_directory(study, working_directory, options)
        with _open_client(address) as client:
            return client.submit_job(
                entrypoint=command,
                submission_id=f"detsweep-{uuid.uuid4().hex[:10]}",
                # No other variables, since Ray stores them. The cluster has its own credentials.
                runtime_env={
                    "working_dir": str(working_directory),
                    "env_vars": _STOP_GRACE_ENVIRONMENT,
                },
                metadata={_STUDY_KEY: study.spec.name},
            )

    def describe_jobs(self, address: str, job_id: str | None) -> list[dict[str, Any]]:
        """Return a record of the job `job_id`, or with None of every detsweep job, oldest first."""
        with _open_client(address) as client:
            jobs = _list_detsweep_jobs(client)
            selected_jobs = [jobs[_check_job_id(job_id, jobs)]] if job_id else jobs.values()
        return [
            {
                "id": details.submission_id,
                "study": (details.metadata or {})[_STUDY_KEY],
                "state": details.status.value.lower(),
                "exit_status": details.driver_exit_code,
            }
            for details in sorted(selected_jobs, key=lambda details: details.start_time or 0)
        ]

    def get_logs(self, address: str, job_id: str) -> str:
        """Return the output of the job `job_id`."""
        with _open_client(address) as client:
            return client.get_job_logs(_check_job_id(job_id, _list_detsweep_jobs(client)))

    def stop_job(self, address: str, job_id: str) -> str:
        """Stop the job `job_id`, wait a limited time for it to end, and return its state."""
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        with _open_client(address) as client:
            client.stop_job(_check_job_id(job_id, _list_detsweep_jobs(client)))
            while not client.get_job_status(job_id).is_terminal() and time.monotonic() < deadline:
                time.sleep(0.5)
            return client.get_job_status(job_id).value.lower()


def _list_detsweep_jobs(client: JobSubmissionClient) -> dict[str, JobDetails]:
    return {
        details.submission_id: details
        for details in client.list_jobs()
        if details.submission_id and _STUDY_KEY in (details.metadata or {})
    }


def _check_job_id(job_id: str, jobs: dict[str, JobDetails]) -> str:
    if job_id not in jobs:
        raise InputError(f"the cluster has no job '{job_id}'; {format_suggestion(job_id, jobs)}")
    return job_id
