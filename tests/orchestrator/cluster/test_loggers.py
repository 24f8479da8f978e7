"""Tune's logger callbacks, attached from the study file."""

import csv
import json
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

from detectors.base.errors import InputError
from orchestrator.planning.planner import make_plan
from orchestrator.store.packing.record_filter import RecordFilter
from orchestrator.study.loader import StudySpec, load_study
from tests.studies import write_study

FAILING_LOGGER = """
from ray.tune.logger import LoggerCallback

class Failing(LoggerCallback):
    def __init__(self, message):
        self.message = message

    def log_trial_result(self, iteration, trial, result):
        raise RuntimeError(self.message)
"""


def read_scalars(directory):
    """Return the last (step, value) of each tag in the directory's TensorBoard event file."""
    (file,) = directory.glob("events.out.tfevents.*")
    data, scalars = file.read_bytes(), {}
    while data:
        (length,) = struct.unpack_from("<Q", data)
        event = Event.FromString(data[12 : 12 + length])  # after the length and its checksum
        scalars |= {value.tag: (event.step, value.simple_value) for value in event.summary.value}
        data = data[16 + length :]
    return scalars


@pytest.mark.slow
def test_loggers_receive_parameters_and_scores_despite_a_failing_logger(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING_LOGGER)
    loggers = {"failing:Failing": {"message": "quota"}, "tensorboard": {}, "csv": {}, "json": None}
    study = write_study(
        tmp_path,
        set={"train.steps": 4, "resources.max_concurrent": 1},
        factors={"rate": {"low": {"train.lr": 0.001}, "high": {"train.lr": 0.002}}},
        seeds=[0],
        loggers=loggers,
    )
    executable = Path(sys.executable).with_name("detsweep")
    command = [executable, "run", study, "--store", tmp_path / "store", "--json"]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    assert completed.stderr.count("logger 'failing:Failing' failed") == 1
    assert "RuntimeError: quota" in completed.stderr

    runs = {run["id"]: run for run in json.loads(completed.stdout)["runs"]}
    directories = list(tmp_path.glob("store/tune/*/*"))
    assert len(directories) == len(runs) == 2
    for directory in directories:
        config = json.loads((directory / "params.json").read_text())
        assert set(config) == {"row", "levels.rate", "seed", "run_id"}
        assert directory.name.startswith(config["row"])
        expected, scalars = runs.pop(config["run_id"])["metrics"], read_scalars(directory)
        assert "mAP" in expected
        for metric, score in expected.items():
            if score is not None:
                assert scalars[f"ray/tune/{metric}"] == (4, pytest.approx(score))
        assert scalars["ray/tune/loss"][1] > 0
        (line,) = csv.DictReader((directory / "progress.csv").read_text().splitlines())
        assert float(line["mAP"]) == expected["mAP"]


def test_loggers_do_not_change_run_id(tmp_path):
    without_loggers = load_study(write_study(tmp_path))
    with_loggers = load_study(write_study(tmp_path, loggers={"wandb": {"project": "paper"}}))
    assert with_loggers.file_digest == without_loggers.file_digest
    assert (
        make_plan(with_loggers, "fp32").runs[0].id == make_plan(without_loggers, "fp32").runs[0].id
    )


def test_unknown_logger_is_rejected(tmp_path):
    with pytest.raises(InputError, match="tensorboard"):
        load_study(write_study(tmp_path, loggers=["tensorbord"]))


def test_pack_omits_logger_options():
    document = {"name": "paper", "loggers": {"wandb": {"api_key": "secret"}}}
    packed = RecordFilter(None, []).filter_record(document, StudySpec, "source/study.yaml")
    assert packed == {"name": "paper", "loggers": {}}
