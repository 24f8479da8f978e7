"""Errors and warnings of `run` and `submit` that need no cluster."""

import logging
import socket
from types import SimpleNamespace

import pytest

from detectors.base.errors import InputError
from orchestrator.execution.pipeline import prepare_study, warn_of_slow_input
from orchestrator.store import Store
from orchestrator.study.loader import load_study
from tests.studies import run_detsweep, run_locally, write_study

MIXED_PRECISION_NODES = {"bf16": "new (10.0.0.1)", "fp16": "old (10.0.0.2)"}


def test_mixed_precision_devices_require_explicit_precision(tmp_path):
    file = write_study(tmp_path, set={"train.precision": "auto"})
    store, executor = (
        Store(tmp_path / "store"),
        SimpleNamespace(connect=lambda *_: MIXED_PRECISION_NODES),
    )
    with pytest.raises(InputError, match=r"train.precision: .*bf16 on new .* and fp16 on old"):
        prepare_study(load_study(file), store, executor)
    plan = prepare_study(load_study(file, ["train.precision=fp32"]), store, executor)
    assert {run.config.train.precision for run in plan.runs} == {"fp32"}


@pytest.mark.parametrize(("wait_fraction", "warning_count"), [(0.1, 0), (0.5, 1)])
def test_slow_input_warning_depends_on_wait_fraction(
    tmp_path, caplog, monkeypatch, wait_fraction, warning_count
):
    monkeypatch.setattr("orchestrator.execution.pipeline._log", logging.getLogger("seen"))
    plan, store = run_locally(write_study(tmp_path), tmp_path / "store")
    file = store.get_run_directory(plan.runs[0].id).provenance.file
    provenance = file.read_json()
    (attempt,) = provenance["attempts"]
    assert attempt["images_per_second"] > 0 and 0 < attempt["input_wait_share"] < 1
    attempt |= {"input_wait_share": wait_fraction, "placement": [{"host": "node", "gpus": ["0"]}]}
    file.write_json(provenance)
    warn_of_slow_input(plan.manifest, store)
    assert caplog.text.count("waited for input 50% of the time") == warning_count


@pytest.mark.slow
def test_run_rejects_unreachable_cluster_address(tmp_path):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        result = run_detsweep("run", write_study(tmp_path), "--address", address, cwd=tmp_path)
    assert result.returncode == 2 and f"--address: cannot connect to {address}" in result.stderr
    assert not (tmp_path / "detsweep-store").exists()


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--store", "here", "full path"),
        ("--store", "s3://key:hunter2@bucket/store", "credentials in the environment"),
        ("--tracking-uri", "https://me:hunter2@127.0.0.1", "job records"),
        ("--tracking-uri", "postgresql://127.0.0.1/db?password=hunter2", "job records"),
        ("--address", "http://me:hunter2@127.0.0.1:1", "RAY_AUTH_TOKEN"),
        ("--address", "127.0.0.1:6379", "dashboard"),
    ],
)
def test_submit_rejects_invalid_option_without_leaking_password(
    cli, tmp_path, option, value, message
):
    options = {"--address": "http://127.0.0.1:1", "--store": "/shared", option: value}
    result = cli(
        "submit",
        write_study(tmp_path),
        *(argument for pair in options.items() for argument in pair),
    )
    assert result.returncode == 2 and message in result.stderr and "hunter2" not in result.stderr


def test_mlflow_password_is_absent_from_output_and_logs(tmp_path):
    Store(tmp_path / "detsweep-store").create()
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        uri = f"http://me:hunter%402@127.0.0.1:{unused_socket.getsockname()[1]}"
        result = run_detsweep("sync", cwd=tmp_path, env={"MLFLOW_TRACKING_URI": uri})
    (log,) = tmp_path.glob("detsweep-store/logs/*")
    assert result.returncode == 1 and "MLflow cannot be written" in result.stderr
    assert "hunter" not in result.stdout + result.stderr + log.read_text()
