"""The time and disk estimates of `plan`."""

import json

import pytest

from orchestrator.study.resources import Hardware, Node
from tests.studies import run_locally, write_study


def get_plan_summary(cli, file, *options):
    """Run `plan --json` on `file` and return the parsed output."""
    result = cli("plan", file, "--json", "--store", file.parent / "store", *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_time_and_disk_estimates_match_recorded_run(tmp_path, cli):
    file = write_study(tmp_path, set={"train.precision": "fp32"})
    initial_summary = get_plan_summary(cli, file)
    assert initial_summary["device_hours_basis"].startswith("a lower bound")
    assert (
        get_plan_summary(cli, file, "--measure")["device_hours"]
        > initial_summary["device_hours"]
        > 0
    )
    assert not (tmp_path / "store").exists()

    plan, store = run_locally(file, tmp_path / "store")
    for kind, pattern in {"weights": "runs/*/weights*", "checkpoints": "checkpoints/*/*"}.items():
        size = sum(path.stat().st_size for path in (tmp_path / "store").glob(pattern))
        assert initial_summary["disk_bytes"][kind] == pytest.approx(size, rel=0.1)
    assert get_plan_summary(cli, file)["runs_reused"] == 1

    (attempt,) = store.get_run_directory(plan.runs[0].id).provenance.read().attempts
    assert 0 < attempt.seconds_starting < attempt.seconds
    seconds_per_step = (attempt.seconds - attempt.seconds_starting) / 11
    longer_summary = get_plan_summary(cli, file, "--set", "train.steps=36")
    assert (longer_summary["steps_to_run"], longer_summary["steps_saved"]) == (24, 12)
    assert longer_summary["device_hours"] * 3600 == pytest.approx(24 * seconds_per_step)
    assert get_plan_summary(cli, file, "--set", "train.batch=8")["device_hours_basis"].startswith(
        "roughly"
    )


def test_plan_reports_but_accepts_request_too_large_for_machine(tmp_path, cli):
    summary = get_plan_summary(
        cli, write_study(tmp_path, set={"resources.cpus_per_worker": 100_000})
    )
    assert "CPUs" in summary["unmet_here"] and summary["runs_at_once_here"] == 0


def test_plan_recommends_gpu_sharing_only_for_small_queued_runs(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(Hardware, "detect_local", lambda: Hardware((Node(16, 1, 2**36),)))
    default_resources = {"resources.gpus_per_worker": None, "resources.max_concurrent": None}
    file = write_study(tmp_path, set=default_resources, seeds=[0, 1])
    assert "resources.gpus_per_worker=0.25" in cli("plan", file, "--store", tmp_path / "s").stdout
    for override in (
        "resources.gpus_per_worker=0.5",
        "resources.max_concurrent=1",
        "train.batch=65536",
    ):
        size_options = ["--set", "model.size=256"] if "batch" in override else []
        assert (
            get_plan_summary(cli, file, "--set", override, *size_options)["gpu_share_advised"]
            is None
        )


def test_plan_builds_only_sample_of_many_models(tmp_path, cli):
    widths = {str(width): {"model.backbone.width": width} for width in range(1, 101)}
    summary = get_plan_summary(cli, write_study(tmp_path, factors={"width": widths}))
    assert (len(summary["runs"]), summary["models_unchecked"]) == (100, 88)
