"""A detector plugin, from training to export."""

import re
import shutil
from pathlib import Path

import pytest

import detsweep
from detectors.data.synthetic import write_synthetic_dataset
from tests.detectors.export_helpers import (
    assert_same_detections,
    create_onnx_session,
    make_smooth_image,
)
from tests.studies import count_trained_steps, read_weights_by_run, run_locally, write_study
from tests.studies import run_detsweep as run_command

EXAMPLE = Path(__file__).parents[3] / "examples/own-detector"
PLUGIN_SETTINGS = {
    "model.detector": {"type": "centres:Centres", "width": 16},
    "train.optimizer": "adamw",
}


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    """The working directory, with a copy of the example plugin."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE / "centres.py", tmp_path)
    return tmp_path


@pytest.mark.slow
def test_example_plugin_learns_shares_steps_predicts_and_exports(
    plugin_directory, fork_server, cli
):
    write_synthetic_dataset(plugin_directory / "shapes", {"train": 200, "test": 20})
    lengths = {"length": {"short": {"train.steps": 300}, "long": {"train.steps": 320}}}
    study = write_study(
        plugin_directory,
        set=PLUGIN_SETTINGS | {"train.batch": 8, "augment": "flip"},
        factors=lengths,
    )
    plan, store = run_locally(study, "detsweep-store", fork_server=fork_server)
    run = plan.manifest.rows[1].runs[0]
    assert count_trained_steps("detsweep-store") == 320
    assert store.get_evaluation_directory(run).result.read().metrics["mAP"] > 0.3
    run_locally(study, "alone", "design={rows: {long: {length: long}}}", fork_server=fork_server)
    assert read_weights_by_run("alone").items() <= read_weights_by_run("detsweep-store").items()

    assert cli("export", run.id, "--out", "model.onnx").returncode == 0
    image = make_smooth_image(48, 48)
    outputs = create_onnx_session(Path("model.onnx").read_bytes()).run(None, {"image": image})
    assert_same_detections(detsweep.load_detector(run.id).predict(image)[0], *outputs)


@pytest.mark.slow
def test_plugin_without_torchvision_import_exports_in_new_process(plugin_directory, fork_server):
    text = (plugin_directory / "centres.py").read_text()
    (import_line,) = re.findall("from torchvision.*\n", text)
    marker = "        wanted, box_loss ="
    (plugin_directory / "centres.py").write_text(
        text.replace(import_line, "").replace(marker, f"        {import_line}{marker}")
    )
    plan, _ = run_locally(
        write_study(plugin_directory, set=PLUGIN_SETTINGS),
        "detsweep-store",
        fork_server=fork_server,
    )
    result = run_command("export", plan.runs[0].id, "--out", "model.onnx", cwd=plugin_directory)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("logits.sigmoid()", "logits", "scores from 0 to 1, not logits"),
        ("return boxes, logits.sigmoid()", "return boxes * 48, logits.sigmoid()", "not pixels"),
        ("logits.sigmoid()", "logits.sigmoid().amax(2)", "scores (B, N, 3)"),
        ("def candidates", "def detections", "should have a method `candidates"),
        ("return terms, torch", "return terms  # torch", "a dict of summed terms"),
        ('"lr_scale": 2', '"lr": 2', "not `lr`"),
    ],
)
def test_plugin_contract_violation_is_reported_at_planning(
    plugin_directory, fork_server, cli, original, replacement, message
):
    file = plugin_directory / "centres.py"
    file.write_text(file.read_text().replace(original, replacement))
    result = cli("plan", write_study(plugin_directory, set=PLUGIN_SETTINGS))
    assert result.returncode == 2 and message in result.stderr


def test_factor_ignored_by_plugin_is_rejected(plugin_directory, fork_server, cli):
    heads = {"head": {"plain": {}, "multi_path": {"model.head": "multi_path"}}}
    result = cli("plan", write_study(plugin_directory, set=PLUGIN_SETTINGS, factors=heads))
    assert result.returncode == 2 and "model.head: has no effect on the detector" in result.stderr
