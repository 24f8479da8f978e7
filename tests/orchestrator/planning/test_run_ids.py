"""Which changes affect a run id, and how `plan` explains them."""

import json
import pickle
import re
from textwrap import dedent
from typing import Annotated

import numpy as np
import pytest
from PIL import Image, ImageOps

import detsweep
from detectors import plugins
from detectors.base.files import compute_json_digest
from detectors.config.components import (
    COMPONENT_KINDS,
    build_options_schema,
    get_built_in_components,
)
from detectors.config.run import RunConfig
from detectors.config.schema import Added, Schema, get_added_options
from detectors.config.train import TrainConfig
from detectors.engine.run_ids import build_hashed_config
from detectors.models.necks import PARTS, TopDown
from orchestrator.cluster.code_packaging import list_plugin_files
from orchestrator.planning.planner import make_plan
from orchestrator.store import Store
from orchestrator.study.loader import load_study
from orchestrator.study.recipes import load_config
from tests.orchestrator.search_helpers import open_scheduler, run_stage
from tests.studies import run_locally, write_study


@pytest.fixture(autouse=True)
def plugin_path_cleanup(fork_server):
    """Start the fork server before the test, and reset the plugin search path after it."""
    yield
    plugins.set_search_path(None)


def test_added_option_at_its_old_value_keeps_run_id(monkeypatch):
    class Train(TrainConfig):
        smoothing: Annotated[float, Added(0.0)] = 0.0

    class Config(RunConfig):
        train: Train

    def build_top_down(shapes, *, width=256, skip=0, steps: Annotated[tuple, Added((1,))] = (1,)):
        return TopDown(shapes, width=width, skip=skip)

    def compute_config_digest(schema, **train):
        raw_config = load_config("tiny").model_dump(mode="json")
        raw_config["model"]["neck"]["pyramid"] = train.pop("pyramid", "top_down")
        raw_config["train"] |= train
        return compute_json_digest(build_hashed_config(schema.parse(raw_config), "data"))

    original_digest = compute_config_digest(RunConfig)
    monkeypatch.setitem(PARTS, "top_down", build_top_down)
    assert (
        compute_config_digest(Config)
        == original_digest
        != compute_config_digest(Config, smoothing=0.1)
    )
    assert (
        compute_config_digest(Config, pyramid={"type": "top_down", "steps": [2]}) != original_digest
    )


def test_added_option_defaults_to_its_old_value():
    """Older stored configs lack the option, so they are read with its default."""
    schemas = [
        build_options_schema(kind, component)
        for kind in COMPONENT_KINDS
        for component in get_built_in_components(kind).values()
    ]
    schemas += [
        schema
        for schema in Schema.__subclasses__()
        if schema.__module__.startswith(("detectors", "orch"))
    ]
    pairs = [
        (schema.model_fields[name].default, old)
        for schema in schemas
        for name, old in get_added_options(schema).items()
    ]
    assert pairs and all(default == old for default, old in pairs)


PLUGIN_TEMPLATE = """
import importlib.util, pathlib, runpy, sys
from torch import nn
HERE = pathlib.Path(__file__).parent
{top}
class Gain(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        {init}
        self.gain = GAIN
    def forward(self, maps):
        return {{**maps, "c3": maps["c3"] * self.gain}}
"""
SYS_PATH_IMPORT = "sys.path.insert(0, str(HERE / 'lib')); from helper import GAIN"
LOADING_METHODS = {
    "import": {"top": "from lib.helper import GAIN"},
    "sys.path": {"top": SYS_PATH_IMPORT},
    "sys.path when built": {"init": SYS_PATH_IMPORT},
    "file": {
        "top": "spec = importlib.util.spec_from_file_location('x', HERE / 'lib/helper.py')\n"
        "x = importlib.util.module_from_spec(spec); spec.loader.exec_module(x); GAIN = x.GAIN"
    },
    "runpy": {"init": "GAIN = runpy.run_path(HERE / 'lib/helper.py')['GAIN']"},
    "exec": {"top": "exec((HERE / 'lib/helper.py').read_text())"},
}


def write_plugin_study(directory, top="", init=""):
    """Write a study whose plugin runs the code `top` on import and `init` on construction."""
    (directory / "lib").mkdir()
    (directory / "lib/helper.py").write_text("GAIN = 1.0\n")
    (directory / "part.py").write_text(PLUGIN_TEMPLATE.format(top=top, init=init))
    factors = {"neck": {"none": {}, "mine": {"model.neck.context": "part:Gain"}}}
    return write_study(
        directory, set={"train.steps": 2, "train.precision": "fp32"}, factors=factors
    )


def get_plan_summary(cli, study, *options):
    """Run `plan --json` on `study` and return the parsed output."""
    result = cli("plan", study, "--store", study.parent / "store", "--json", *options)
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("loading_method", LOADING_METHODS)
def test_helper_code_is_hashed_and_stored_for_every_loading_method(
    cli, fork_server, tmp_path, loading_method
):
    study, helper = (
        write_plugin_study(tmp_path, **LOADING_METHODS[loading_method]),
        tmp_path / "lib/helper.py",
    )
    plan, store = run_locally(study, tmp_path / "store", fork_server=fork_server)
    assert helper in list_plugin_files(load_study(study))
    helper.write_text('"""Why."""\n\nGAIN = (  # one\n    1.0\n)\n')
    assert get_plan_summary(cli, study)["runs_reused"] == 2

    helper.write_text("GAIN = 0.0\n")
    summary = get_plan_summary(cli, study)
    assert summary["runs_reused"] == 1
    assert summary["not_reused"] == {"neck=mine": ["lib/helper.py differs"]}
    with pytest.raises(detsweep.InputError, match="another version") as raised:
        detsweep.load_detector(plan.runs[1].id, store.uri, parts=tmp_path)
    snapshot_directory = re.search(r"what was trained, in (.*)", str(raised.value))[1]
    assert (
        detsweep.load_detector(plan.runs[1].id, store.uri, parts=snapshot_directory)
        .network.neck[0]
        .gain
        == 1
    )


def test_file_read_in_plugin_constructor_changes_run_id(cli, fork_server, tmp_path):
    study = write_plugin_study(tmp_path, init="GAIN = float((HERE / 'gain.txt').read_text())")
    (tmp_path / "gain.txt").write_text("1")
    run_locally(study, tmp_path / "store", fork_server=fork_server)
    (tmp_path / "gain.txt").write_text("2")
    assert get_plan_summary(cli, study)["not_reused"] == {"neck=mine": ["gain.txt differs"]}


def test_comments_docstrings_and_formatting_keep_run_id(tmp_path):
    study, plugin_file = (
        write_plugin_study(tmp_path, top="GAIN = 'a' 'b' and 1"),
        tmp_path / "part.py",
    )

    def get_run_id():
        return make_plan(load_study(study), "fp32").runs[1].id

    original_id = get_run_id()
    text = plugin_file.read_text().replace("'a' 'b'", '"ab"').replace("    ", "\t")
    plugin_file.write_text(
        dedent(text).replace("(nn.Module):", '(\nnn.Module,\n):  # new\n\t"""Doc."""')
    )
    assert get_run_id() == original_id
    plugin_file.write_text(text.replace("and 1", "and 1.0"))
    assert get_run_id() != original_id


def test_plan_reports_changed_setting_and_changed_data(cli, tmp_path):
    study = write_study(tmp_path, set={"train.precision": "fp32"})
    run_locally(study, tmp_path / "store")
    options = ["--set", "train.lr=0.02", "--set", "data.train=val"]
    assert get_plan_summary(cli, study, *options)["not_reused"] == {
        "baseline": ["train.lr was 0.01, and is 0.02", "the training images or labels differ"]
    }


def test_plan_reuses_no_runs_when_native_precision_differs(cli, tmp_path, monkeypatch):
    study = write_study(tmp_path)
    run_locally(study, tmp_path / "store")
    monkeypatch.setattr("detectors.ops.devices.get_native_precision", lambda device: "bf16")
    summary = get_plan_summary(cli, study)
    assert summary["runs_reused"] == 0
    assert summary["not_reused"] == {"baseline": ["train.precision was fp32, and is bf16"]}


@pytest.mark.parametrize("split", ["train", "test"])
def test_image_edit_during_study_fails_run_without_result(tmp_path, split):
    with open_scheduler(write_study(tmp_path, seeds=[0, 1])) as (plan, scheduler, store):
        first_task = scheduler.start_next_task()
        scheduler.complete_stage(first_task, 0, run_stage(first_task.stages[0], store))
        for file in tmp_path.glob(f"shapes/JPEGImages/{split}_*"):
            ImageOps.flip(Image.open(file)).save(file)
        with pytest.raises(detsweep.InputError, match="has changed since the study was planned"):
            run_stage(scheduler.start_next_task().stages[0], store)
    assert Store(tmp_path / "store").get_run_directory(plan.runs[1].id).read_results() == {}


def test_load_detector_uses_nms_settings_of_its_row(tmp_path):
    factors = {"nms": {str(iou): {"eval.nms_iou": iou} for iou in (0.9, 0.3)}}
    study, store = write_study(tmp_path, factors=factors), tmp_path / "store"
    run_locally(study, store)
    runs = detsweep.runs(study, store)
    loaded = [detsweep.load_detector(name, store) for name in runs.detector]
    assert [detector.config.eval.nms_iou for detector in loaded] == [0.9, 0.3]
    with pytest.raises(detsweep.InputError, match=f"{runs.detector[1]} for nms_iou 0.3"):
        detsweep.load_detector(runs.id[1], store)

    frames = np.random.default_rng(0).integers(256, size=(10, 48, 48, 3), dtype=np.uint8)
    buffer = np.empty_like(frames[0])
    video = (np.copyto(buffer, frame) or buffer for frame in frames)
    for streamed, expected in zip(loaded[0].predict(video), loaded[0].predict(frames), strict=True):
        assert np.array_equal(streamed.scores, expected.scores)


LAZY_PLUGIN_SOURCE = """
import json, pathlib
from torch import nn
class Lazy(nn.Module):
    gain = None
    def forward(self, maps):
        if self.training and self.gain is None:
            self.gain = json.loads(pathlib.Path(__file__).with_name("gain.json").read_text())
        return {**maps, "c3": maps["c3"] * (self.gain or 1)}
"""


def test_file_first_read_during_training_changes_run_id(tmp_path, fork_server):
    (tmp_path / "lazy.py").write_text(LAZY_PLUGIN_SOURCE)
    (gain_file := tmp_path / "gain.json").write_text("1.0")
    study = write_study(tmp_path, set={"model.neck.context": "lazy:Lazy", "train.steps": 2})
    plan, store = run_locally(study, tmp_path / "store", fork_server=fork_server)
    assert store.get_status(plan.runs[0].ref).state == "done"
    with open_scheduler(study, store="other") as (_, scheduler, other_store):
        job = pickle.dumps(scheduler.start_next_task().stages[0][0])
        gain_file.write_text("3.0")
        outcome = fork_server.call().run_job(
            job, other_store, other_store.locks.open_lease(), 1, []
        )
    assert outcome.state == "failed" and "gain.json" in outcome.reason
    assert run_locally(study, store.uri, fork_server=fork_server)[0].runs[0].id != plan.runs[0].id
