"""A run with plugins has the same result when unshared, branched, resumed, or after another run."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import detsweep
from detectors import plugins
from detectors.data.dataset import open_dataset
from detectors.engine.trainer import Trainer
from detectors.evaluation.detections import Detections
from orchestrator.managed_subprocess import ManagedSubprocess
from orchestrator.planning.planner import make_plan
from orchestrator.study.loader import load_study
from tests.devices import needs_cuda
from tests.studies import (
    count_trained_steps,
    read_weights_by_run,
    run_locally,
    wait_until,
    write_study,
)

STATE_KINDS = ["attribute", "buffer", "growing", "hidden", "global", "class", "closure", "array"]
STATE_KINDS += ["containers", "object", "activation", "freezing"]
STEPS = 8


@pytest.fixture(scope="module")
def plugin_directory(tmp_path_factory, fork_server):
    """A directory that contains the `stateful` plugin module."""
    directory = tmp_path_factory.mktemp("parts")
    shutil.copy(Path(__file__).with_name("stateful.py"), directory)
    yield directory
    plugins.set_search_path(None)


def make_milestone_factor(*milestones):
    """Return a factor with one step schedule per value in `milestones`."""
    return {
        "drop": {
            str(milestone): {"train.schedule": {"type": "step", "at": [milestone]}}
            for milestone in milestones
        }
    }


def read_detections(store, run):
    """Return the bytes of the stored detections of `run`."""
    return store.get_evaluation_directory(run.ref).detections.read_bytes()


@pytest.mark.slow
@settings(max_examples=6)
@given(
    state=st.lists(st.sampled_from(STATE_KINDS), unique=True, max_size=4),
    noise=st.sampled_from(["none", "numpy", "python", "torch", "own"]),
    optimizer=st.sampled_from(["sgd", "stateful:adan", "stateful:lookahead", "stateful:groups"]),
    loss=st.sampled_from(["multibox", "stateful:Normalised"]),
    augment=st.sampled_from(["flip", "stateful:jitter"]),
    ema=st.sampled_from([None, 0.5]),
    at=st.integers(1, STEPS - 2),
)
@example(STATE_KINDS, "own", "stateful:lookahead", "stateful:Normalised", "stateful:jitter", 0.5, 4)
@example(STATE_KINDS, "numpy", "stateful:adan", "multibox", "flip", None, 3)
def test_unshared_branched_and_resumed_runs_are_equal(
    plugin_directory, fork_server, tmp_path_factory, state, noise, optimizer, loss, augment, ema, at
):
    plugin_settings = {
        "model.neck.context": {"type": "stateful:Neck", "state": state, "noise": noise}
    }
    plugin_settings |= {
        "train.optimizer": optimizer,
        "loss": loss,
        "augment": augment,
        "train.ema": ema,
    }
    plugin_settings |= {"train.steps": STEPS, "train.lr": 1e-3}
    stores_directory = tmp_path_factory.mktemp("stores")

    def train_last_run(store, milestones, *overrides):
        study = write_study(
            plugin_directory, set=plugin_settings, factors=make_milestone_factor(*milestones)
        )
        plan, store = run_locally(
            study, stores_directory / store, *overrides, fork_server=fork_server
        )
        run = plan.runs[-1]
        assert store.get_status(run.ref).state == "done", store.get_status(run.ref).reason
        return store.get_run_directory(run.id).weights.read_bytes(), read_detections(store, run)

    unshared = train_last_run("alone", [at], "eval.every=3")
    unshared = unshared[0].replace(b'every\\": 3', b'every\\": 0'), unshared[1]
    assert train_last_run("branched", [STEPS - 1, at]) == unshared
    assert count_trained_steps(stores_directory / "branched") == 2 * STEPS - at
    train_last_run("resumed", [at], f"train.steps={at + 1}")
    assert train_last_run("resumed", [at]) == unshared
    assert count_trained_steps(stores_directory / "resumed") == STEPS
    # Evaluate again from the weights file, with no state in memory.
    for result_file in (stores_directory / "resumed").rglob("result.json"):
        result_file.unlink()
    assert train_last_run("resumed", [at]) == unshared


@needs_cuda
def test_branched_run_keeps_plugin_state_on_gpu(plugin_directory, tmp_path):
    state = [
        kind for kind in STATE_KINDS if kind not in ("global", "class")
    ]  # they need a new process
    plugin_settings = {
        "model.neck.context": {"type": "stateful:Neck", "state": state, "noise": "torch"}
    }
    plugin_settings |= {"train.optimizer": "stateful:lookahead", "loss": "stateful:Normalised"}
    plugin_settings |= {"train.steps": STEPS, "train.lr": 1e-3, "train.ema": 0.5}

    def train_last_run(store, *milestones):
        study = write_study(
            plugin_directory, set=plugin_settings, factors=make_milestone_factor(*milestones)
        )
        plan, store = run_locally(study, tmp_path / store, device="cuda")
        assert store.get_status(plan.runs[-1].ref).state == "done"
        return safetensors.torch.load(
            store.get_run_directory(plan.runs[-1].id).weights.read_bytes()
        )

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        branched, unshared = train_last_run("branched", STEPS - 1, 4), train_last_run("alone", 4)
    assert count_trained_steps(tmp_path / "branched") == 2 * STEPS - 4
    torch.testing.assert_close(branched, unshared)


def test_parameter_groups_keep_relative_learning_rates(plugin_directory):
    study = write_study(
        plugin_directory, set={"train.optimizer": "stateful:groups", "train.lr": 0.02}
    )
    (run,) = make_plan(load_study(study), "fp32").runs
    trainer = Trainer(run.config, open_dataset(run.config.data).train, torch.device("cpu"))
    initial_parameters = [parameter.detach().clone() for parameter in trainer.parameters[:2]]
    list(trainer.train_until(1))
    for old, new, learning_rate in zip(
        initial_parameters, trainer.parameters, (0.005, 0.02), strict=False
    ):
        torch.testing.assert_close(new.detach(), old - learning_rate * new.grad)


def test_ema_weights_keep_integer_and_infinite_buffers(plugin_directory, fork_server, tmp_path):
    neck = {"type": "stateful:Neck", "state": ["buffer"]}
    study = write_study(plugin_directory, set={"model.neck.context": neck, "train.ema": 0.9})
    run_locally(study, tmp_path, fork_server=fork_server)
    weights = safetensors.torch.load(*read_weights_by_run(tmp_path).values())
    assert weights["neck.0.count"] == 12 and weights["neck.0.mask"].tolist() == [0, -torch.inf]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("defect: iterator", "'model.neck.0.ticks' is not restored from a checkpoint"),
        ("defect: unseeded", "two runs of one seed differ"),
        ("defect: global layer", "outputs of a copy of the model differ"),
        ("defect: exit", "SystemExit"),
        ("defect: late exit", "a dry run of 4 steps with 'stateful:Faulty': SystemExit"),
        ("augment=stateful:Counting", "changes 'augment' at every call"),
    ],
)
def test_plan_rejects_nondeterministic_or_exiting_plugin(cli, plugin_directory, setting, message):
    if "defect" in setting:
        setting = f"model.neck.context={{type: stateful:Faulty, {setting}}}"
    result = cli("plan", write_study(plugin_directory), "--set", setting)
    assert result.returncode == 2 and message in result.stderr


def test_plugin_stdout_is_redirected_out_of_json_output(cli, plugin_directory):
    override = "model.neck.context={type: stateful:Faulty, defect: none}"
    result = cli("plan", write_study(plugin_directory), "--set", override, "--json")
    assert json.loads(result.stdout)["runs"] and "=> building" in result.stderr


PATCHING_PLUGIN_SOURCE = """
import functools, torch
from torch import nn
nn.BatchNorm2d.__init__ = functools.partialmethod(nn.BatchNorm2d.__init__, eps=0.5)
CALLS = 0
class Meddling(nn.Module):
    def forward(self, maps):
        global CALLS
        CALLS += self.training
        if self.training and CALLS == 11:  # too late for a dry run to see
            nn.modules.module.register_module_forward_hook(
                lambda layer, _, out: out * 0.9 if isinstance(layer, nn.ReLU) else None
            )
        return {**maps, "c3": maps["c3"] * (1 + CALLS / 100)}
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_plugin_side_effects_do_not_affect_other_runs(cli, tmp_path, fork_server, workers):
    if workers > os.cpu_count():
        pytest.skip("each worker needs a core")
    (tmp_path / "meddling.py").write_text(PATCHING_PLUGIN_SOURCE)
    shutil.copy(Path(__file__).with_name("stateful.py"), tmp_path)
    plugin_settings = {"model.neck.context": "meddling:Meddling", "loss": "stateful:Normalised"}
    factors = {"neck": {"mine": plugin_settings, "none": {}}} | make_milestone_factor(9, 6)
    common = {"resources.workers": workers, "train.precision": "fp32"}
    study = write_study(tmp_path, set=common, factors=factors)
    result = cli("run", study, "--store", tmp_path / "together")
    assert result.returncode == 0, result.stderr
    full_study_weights = read_weights_by_run(tmp_path / "together")
    # In this order, neither run follows a run with a plugin or branches from another run.
    design_override = "design={rows: {x: {neck: none, drop: 6}, y: {neck: mine, drop: 6}}}"
    if workers == 1:
        run_locally(study, tmp_path / "alone", design_override, fork_server=fork_server)
    else:
        cli("run", study, "--set", design_override, "--store", tmp_path / "alone")
    isolated_weights = read_weights_by_run(tmp_path / "alone")
    assert len(isolated_weights) == 2 and isolated_weights.items() < full_study_weights.items()


def test_plugin_patches_apply_only_to_their_own_detector(tmp_path, fork_server):
    (tmp_path / "meddling.py").write_text(PATCHING_PLUGIN_SOURCE)
    factors = {"neck": {"mine": {"model.neck.context": "meddling:Meddling"}, "none": {}}}
    study = write_study(tmp_path, set={"train.steps": 4}, factors=factors)
    plan, store = run_locally(study, tmp_path / "store", fork_server=fork_server)
    image = open_dataset(plan.runs[0].config.data).eval.path(0)
    detectors = [detsweep.load_detector(run.id, store.uri, parts=tmp_path) for run in plan.runs]
    for run, detector in zip(plan.runs, detectors, strict=True):
        stored = Detections(**safetensors.numpy.load(read_detections(store, run)))
        (prediction,) = detector.predict(image)
        np.testing.assert_allclose(prediction.scores[:5], stored.scores[:5], rtol=1e-4)
    assert torch.nn.BatchNorm2d(1).eps == 1e-5


def test_forked_job_exits_with_its_fork_server():
    """Ray kills a lost worker's children, and a surviving job would still write to the store."""
    with ManagedSubprocess("threading:Event", forking=True) as fork_server:
        fork_server.submit(lambda event: event.wait(600))
        parent = psutil.Process(fork_server._process.pid)
        (job,) = wait_until(parent.children)
        parent.kill()
        wait_until(lambda: not job.is_running() or job.status() == psutil.STATUS_ZOMBIE, 30)
