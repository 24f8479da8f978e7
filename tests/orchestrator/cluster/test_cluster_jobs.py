"""The `submit` and `jobs` commands, against a real Ray dashboard that requires a token."""

import json

import pytest

from tests.orchestrator.cluster.faults import (
    InstrumentedStudy,
    assert_same_runs,
    assert_synced,
    list_checkpoints_at,
    read_results,
    wait_until,
)
from tests.orchestrator.cluster.hosts import DASHBOARD_URL, MLFLOW_URI, ON_ADA
from tests.studies import COMMAND

pytestmark = pytest.mark.slow


def test_submitted_study_can_be_stopped_resumed_and_followed(cluster, tmp_path):
    instrumented_study = InstrumentedStudy(tmp_path)
    store = instrumented_study.store

    def run_cli(*arguments, status=0, prefix=()):
        command = [*prefix, *COMMAND, *arguments, "--address", DASHBOARD_URL]
        with cluster.start_on_host("head", *command, directory=tmp_path) as process:
            return process.assert_exit_status(status)

    def submit_study():
        options = [
            "--store",
            store,
            "--tracking-uri",
            MLFLOW_URI,
            "--set",
            "train.log_every=2",
            ON_ADA,
        ]
        return run_cli("submit", instrumented_study.study, *options).stdout_text.strip()

    pause = instrumented_study.add_breakpoint(6)
    stopped_job_id = submit_study()
    follow_arguments = ["jobs", "logs", stopped_job_id, "--follow", "--address", DASHBOARD_URL]
    with cluster.start_cli(*follow_arguments, directory=tmp_path) as log_follower:
        pause.wait_until_reached(log_follower)
        wait_until(lambda: list_checkpoints_at(store, 4), log_follower)
        assert run_cli("jobs", "stop", stopped_job_id).stdout_text == f"{stopped_job_id}: stopped\n"
        log_follower.assert_exit_status(1)
    wait_until(lambda: not cluster.list_ray_entities("placement_groups", "CREATED"))
    wait_until(lambda: [run["status"] for run in cluster.list_synced_runs(store)] == ["KILLED"])

    resumed_job_id = submit_study()
    assert "mAP" in run_cli("jobs", "logs", resumed_job_id, "--follow").stdout_text
    assert json.loads(run_cli("jobs", "status", "--json").stdout_text)["jobs"][1] == {
        "id": resumed_job_id,
        "study": "trial",
        "state": "succeeded",
        "exit_status": 0,
    }
    assert instrumented_study.list_repeated_steps() == [4, 5, 6]
    assert_same_runs(store, instrumented_study.train_reference())
    assert_synced(cluster.list_synced_runs(store), dict.fromkeys(read_results(store), "FINISHED"))

    records = cluster.query_dashboard("/api/jobs/")
    assert resumed_job_id in records and not any(
        secret in records for secret in cluster.read_secrets()
    )
    assert (
        f"did you mean '{resumed_job_id}'"
        in run_cli("jobs", "stop", resumed_job_id + "x", status=2).output
    )
    unauthorized = run_cli(
        "jobs", "status", status=2, prefix=["env", "RAY_AUTH_TOKEN=not-the-token"]
    )
    assert "uthentication" in unauthorized.output
