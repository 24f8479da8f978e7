"""Editing a file that a plugin reads never gives a stale result, and never loses a result."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import detsweep
from detectors import plugins
from detectors.base import LOADER_COUNT_VARIABLE
from orchestrator.execution.pipeline import execute_plan
from orchestrator.planning.input_versions import VersionSelector
from orchestrator.planning.planner import make_plan
from orchestrator.runners.fork_server import start_fork_server
from orchestrator.runners.local_executor import LocalExecutor
from orchestrator.store import Store
from orchestrator.store.plugin_inputs import InputVersion
from orchestrator.study.loader import load_study
from tests.orchestrator.search_helpers import write_search
from tests.studies import count_trained_steps, read_weights_by_run, run_locally, write_study

COMMON = {"train.precision": "fp32", "train.steps": 8}
LATE_NECK = COMMON | {"model.neck.context": "late_readers:LateNeck"}


def write_image(file, shade):
    """Write a 4 x 4 grayscale image of the value `shade`."""
    cv2.imwrite(str(file), np.full((4, 4), shade, np.uint8))


@pytest.fixture(scope="module")
def module_directory(tmp_path_factory):
    """One directory for all tests, so that they share the cached dry runs."""
    return tmp_path_factory.mktemp("late_readers")


@pytest.fixture
def project(module_directory):
    """The shared directory, reset to contain only the plugin module and its input files."""
    shutil.rmtree(module_directory)
    (module_directory / "inputs/images").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("late_readers.py"), module_directory)
    for name in ("gain", "scoring", "shade", "literal"):
        (module_directory / f"inputs/{name}.txt").write_text("1")
    write_image(module_directory / "inputs/images/a.png", 10)
    yield module_directory
    plugins.set_search_path(None)


def plan_run_id(study, store=None):
    """Plan `study` and return the id of its first run."""
    return make_plan(load_study(study), "fp32", store).runs[0].id


def read_weights(plan, store):
    """Return the bytes of the weights of the first run of `plan`."""
    return store.get_run_directory(plan.runs[0].id).weights.read_bytes()


def test_input_edit_changes_run_id_and_reverting_restores_it(project, fork_server, cli, caplog):
    study = write_study(project, set=LATE_NECK)
    plan, store = run_locally(study, project / "store", fork_server=fork_server)
    original_id, inputs = plan.runs[0].id, project / "inputs"
    assert store.get_status(plan.runs[0].ref).state == "done"
    shutil.copytree(inputs, project / "backup")
    edits = {
        "inputs/gain.txt": lambda: (inputs / "gain.txt").write_text("2"),
        "inputs/scoring.txt": lambda: (inputs / "scoring.txt").unlink(),
        "inputs/optional.txt": lambda: (inputs / "optional.txt").write_text("2"),
        "inputs/images/a.png": lambda: write_image(inputs / "images/a.png", 20),
        "inputs/images/*": lambda: write_image(inputs / "images/b.png", 10),
    }
    for name, edit in edits.items():
        edit()
        assert plan_run_id(study, store) != original_id, name
        for command in ("plan", "status", "table"):
            caplog.clear()
            result = cli(command, study, "--store", store.uri)
            assert name in result.stdout + result.stderr + caplog.text, command
        shutil.rmtree(inputs)
        shutil.copytree(project / "backup", inputs)
        assert plan_run_id(study, store) == original_id, name

    (project / "train.log").write_text("another log")
    write_image(project / "debug/other.png", 0)
    moved = shutil.copytree(project, project.with_name("moved"))
    assert plan_run_id(moved / "study.yaml", store) == original_id
    (moved / "inputs/gain.txt").write_text("2")
    assert plan_run_id(moved / "study.yaml", store) != original_id
    assert plan_run_id(study, store) == original_id


def test_longer_run_does_not_resume_from_stale_checkpoint(project, fork_server, tmp_path, caplog):
    study, gain_file = write_study(project, set=LATE_NECK), project / "inputs/gain.txt"
    original_plan, store = run_locally(study, tmp_path / "store", fork_server=fork_server)
    original_weights = read_weights(original_plan, store)
    gain_file.write_text("2")
    detsweep.load_detector(original_plan.runs[0].id, store.uri, parts=project)
    assert "inputs/gain.txt changed" in caplog.text
    longer = run_locally(study, store.uri, "train.steps=10", fork_server=fork_server)
    expected = run_locally(study, tmp_path / "empty", "train.steps=10", fork_server=fork_server)
    assert read_weights(*longer) == read_weights(*expected)
    assert read_weights(*run_locally(study, store.uri, fork_server=fork_server)) != original_weights

    step_count = count_trained_steps(store.uri)
    gain_file.write_text("1")
    assert list(detsweep.runs(study, store.uri).id) == [original_plan.runs[0].id]
    assert read_weights(*run_locally(study, store.uri, fork_server=fork_server)) == original_weights
    assert count_trained_steps(store.uri) == step_count


def test_input_edit_after_planning_fails_run_before_checkpoint(project, fork_server, tmp_path):
    study = write_study(project, set=LATE_NECK)
    store = run_locally(study, tmp_path, fork_server=fork_server)[1]
    checkpoint_names = store.checkpoints.list_files()
    plan = make_plan(load_study(study, ["train.steps=10"]), "fp32", store)
    (project / "inputs/gain.txt").write_text("2")
    execute_plan(plan, store, LocalExecutor(fork_server=fork_server))
    status = store.get_status(plan.runs[0].ref)
    assert status.state == "failed" and "inputs/gain.txt" in status.reason
    assert store.checkpoints.list_files() == checkpoint_names


def test_input_edit_starts_new_search(project, fork_server, tmp_path):
    space = {"model.bn_momentum": {"low": 0.05, "high": 0.5}}  # each trial has its own config
    study = write_search(project, space, set=LATE_NECK, trials=1)

    def run_search(name):
        plan, store = run_locally(study, tmp_path / name, fork_server=fork_server)
        (trial,) = plan.load_manifest(store).trials
        return store.get_run_directory(trial.runs[0].id).weights.read_bytes()

    original_weights = run_search("store")
    (project / "inputs/gain.txt").write_text("2")
    assert run_search("store") == run_search("empty") != original_weights
    (project / "inputs/gain.txt").write_text("1")
    assert (
        run_search("store") == original_weights and count_trained_steps(tmp_path / "store") == 2 * 8
    )


def test_loader_process_reads_are_recorded_except_dataset_images(project, tmp_path):
    augment = {"type": "late_readers:Background", "probability": 1, "only_in_loader": True}
    study = write_study(project, set=COMMON | {"augment": augment, "mix": "late_readers:mix_first"})
    with start_fork_server(env={LOADER_COUNT_VARIABLE: "1"}) as forks:
        plan, store = run_locally(study, tmp_path, fork_server=forks)
    records = [json.loads(file.read_text()) for file in tmp_path.glob("inputs/*/*/*.json")]
    assert [key for record in records for key in record["digests"]] == ["inputs/shade.txt"]
    (project / "inputs/shade.txt").write_text("200")
    assert plan_run_id(study, store) != plan.runs[0].id


@pytest.mark.slow
def test_reads_of_the_second_rank_are_recorded(project, cli, tmp_path):
    neck = {"type": "late_readers:LateNeck", "rank": 1}
    study = write_study(project, set=COMMON | {"model.neck.context": neck, "resources.workers": 2})
    result = cli("run", study, "--store", tmp_path)
    assert result.returncode == 0, result.stderr
    assert [plan_run_id(study, Store(tmp_path))] == list(read_weights_by_run(tmp_path))
    (project / "inputs/gain.txt").write_text("2")
    assert plan_run_id(study, Store(tmp_path)) not in read_weights_by_run(tmp_path)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"augment": "late_readers:Background"}, "shade.txt"),
        ({"model.neck.context": "late_readers:LiteralNeck"}, "literal.txt"),
    ],
)
def test_planning_finds_late_reads_without_a_store(project, settings, name):
    study = write_study(project, set=COMMON | settings)
    original_id = plan_run_id(study)
    (project / "train.log").write_text("an output")
    assert plan_run_id(study) == original_id
    (project / "inputs" / name).write_text("2")
    assert plan_run_id(study) != original_id


def test_run_without_input_records_keeps_its_id(project, fork_server, tmp_path, monkeypatch):
    study = write_study(project, set=COMMON | {"model.neck.context": "late_readers:LiteralNeck"})
    with monkeypatch.context() as patch:  # as in a store that predates `inputs/`
        patch.setattr(VersionSelector, "select_version", lambda _, n, *__: InputVersion(n, n))
        stored_id = run_locally(study, tmp_path, fork_server=fork_server)[0].runs[0].id
    shutil.rmtree(tmp_path / "inputs")
    plan, store = run_locally(study, tmp_path, fork_server=fork_server)
    assert plan.runs[0].id == stored_id and count_trained_steps(tmp_path) == 8
    (project / "inputs/literal.txt").write_text("2")
    assert plan_run_id(study, store) != stored_id
