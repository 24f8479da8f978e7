"""The workflow of examples/own-neck, from its study to an exported model."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from PIL import ExifTags, Image

import detsweep
from detectors import plugins
from detectors.data.synthetic import write_synthetic_dataset
from detectors.evaluation.detections import Detections
from tests.detectors.export_helpers import assert_same_detections, create_onnx_session
from tests.studies import SMALL_SETTINGS, count_trained_steps, run_locally, write_study

ROOT = Path(__file__).parents[3]
QUICK_SETTINGS = SMALL_SETTINGS | {"seeds": [0], "train.steps": 4}


def load_example_study(directory, **overrides):
    """Copy the example and a synthetic dataset to `directory`, and return its study."""
    if not (directory / "shapes").exists():
        shutil.copytree(ROOT / "examples" / "own-neck", directory, dirs_exist_ok=True)
        write_synthetic_dataset(directory / "shapes", {"train": 24, "test": 4})
    settings = QUICK_SETTINGS | {"data.path": directory / "shapes"} | overrides
    return detsweep.load_study(directory / "study.yaml", settings)


def train_study(study, store):
    """Run `study` locally and return its plan."""
    return run_locally(study.source, store, *study.overrides)[0]


@pytest.fixture(autouse=True)
def plugin_path_cleanup():
    """Reset the plugin search path after the test."""
    yield
    plugins.set_search_path(None)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """The example's directory, and its finished run with a gate on c3."""
    directory = tmp_path_factory.mktemp("idea")
    factors = {"train.steps": 100, "exclude": [{"gate": "none"}, {"gate": "c4"}]}
    settings = factors | {"train.lr": 2e-2, "eval.per_image": 5}
    [run] = train_study(
        load_example_study(directory, **settings), directory / "detsweep-store"
    ).runs
    return directory, run


def get_first_test_image(directory, run):
    """Return the path of the first image in the evaluation split of `run`."""
    from detectors.data.dataset import open_dataset

    return open_dataset(run.config.data).eval.path(0)


def test_plugin_edit_retrains_only_rows_that_use_it(tmp_path, caplog):
    study, store = load_example_study(tmp_path), tmp_path / "store"
    train_study(study, store)
    runs_before = detsweep.runs(study, store)
    assert list(runs_before.state) == ["done"] * 3 and count_trained_steps(store) == 12
    table = detsweep.table(study, store)
    assert list(table.row) == ["baseline", "gate=c3", "gate=c4"]
    assert list(table.mAP_mean) == pytest.approx(list(100 * runs_before.mAP))

    plugin_file = tmp_path / "gate.py"
    plugin_file.write_text(plugin_file.read_text().replace("2 * gate", "3 * gate"))
    assert list(detsweep.runs(study, store).id) == list(runs_before.id)
    assert "gate.py changed since" in caplog.text
    train_study(study, store)
    assert list(detsweep.runs(study, store).id == runs_before.id) == [True, False, False]
    assert count_trained_steps(store) == 12 + 8
    with pytest.raises(detsweep.InputError, match="another version of 'gate:ChannelGate'"):
        detsweep.load_detector(runs_before.id[1], store, parts=tmp_path)


def test_plan_rejects_plugin_with_wrong_output_shape(tmp_path, cli):
    study = load_example_study(tmp_path)
    plugin_file = tmp_path / "gate.py"
    plugin_file.write_text(
        plugin_file.read_text().replace("2 * gate * features", "features.flatten(2)")
    )
    options = [argument for override in study.overrides for argument in ("--set", override)]
    result = cli("plan", study.source, *options, "--store", tmp_path / "store")
    assert result.returncode == 2
    assert re.search(r"model.neck.context: map 'c3' should be .*gate:ChannelGate", result.stderr)


def test_run_initializes_from_finished_run(finished_run):
    directory, source_run = finished_run
    store, row_filter = (
        directory / "detsweep-store",
        {"exclude": [{"gate": "none"}, {"gate": "c4"}]},
    )
    frozen_settings = {
        "init": source_run.id[:6],
        "train.lr": 1e-9,
        "train.freeze_bn": "all",
        "eval.per_image": 5,
    }
    [run] = train_study(load_example_study(directory, **row_filter, **frozen_settings), store).runs
    image = get_first_test_image(directory, source_run)
    old, new = (
        detsweep.load_detector(planned_run.id, store, parts=directory).predict(image)[0]
        for planned_run in (source_run, run)
    )
    assert run.id != source_run.id
    assert_same_detections(old, new.boxes, new.scores, new.labels)


def test_predict_matches_scored_detections_and_keeps_input_files(finished_run, cli, monkeypatch):
    directory, run = finished_run
    monkeypatch.chdir(directory)
    upright = Image.open(get_first_test_image(directory, run))
    for name in ("in/a", "in/b"):
        Path(name).mkdir(parents=True)
    upright.save("in/a/x.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save("in/b/x.png", exif=exif)
    inputs = {file: file.read_bytes() for file in Path("in").rglob("*.png")}

    for _ in range(2):  # on the second pass, the annotated images are in the input directory
        result = cli("predict", run.id[:6], "in", "in/a/x.png", "--out", "in", "--json")
        assert result.returncode == 0, result.stderr
        report = json.loads(result.stdout)
        upright_entry, rotated_entry = report["images"]
    assert report == json.loads(Path("in/detections.json").read_text())
    assert upright_entry["detections"] == rotated_entry["detections"]
    assert (
        upright_entry["drawn"] != rotated_entry["drawn"]
        and Image.open(rotated_entry["drawn"]).size == upright.size
    )
    assert all(file.read_bytes() == content for file, content in inputs.items())
    [detections_file] = Path("detsweep-store/runs", run.id).rglob("detections.safetensors")
    scored_detections = Detections(**safetensors.numpy.load(detections_file.read_bytes()))
    boxes = [detection["box"] for detection in upright_entry["detections"]]
    np.testing.assert_allclose(
        boxes, scored_detections.boxes[scored_detections.images == 0], atol=0.01
    )


def test_predict_returns_detections_for_each_video_frame(finished_run, cli, monkeypatch, tmp_path):
    directory, run = finished_run
    monkeypatch.chdir(directory)
    images = sorted((directory / "shapes/JPEGImages").iterdir())[:11]
    frames = [cv2.resize(cv2.imread(str(file)), (96, 64)) for file in images]
    lossless_codec = cv2.VideoWriter.fourcc(*"FFV1")
    writer = cv2.VideoWriter(str(video := tmp_path / "clip.avi"), lossless_codec, 5, (96, 64))
    for frame in frames:
        writer.write(frame)
    writer.release()
    (tmp_path / "text.mp4").write_text("no video")
    result = cli("predict", run.id, video, tmp_path / "text.mp4", "--out", tmp_path, "--json")
    assert result.returncode == 2 and "text.mp4: is damaged" in result.stderr
    (video_entry,) = json.loads(result.stdout)["videos"]
    lines = [json.loads(line) for line in Path(video_entry["detections"]).read_text().splitlines()]
    expected = detsweep.load_detector(run.id).predict([frame[..., ::-1] for frame in frames])
    assert [line["detections"] for line in lines] == [
        prediction.records() for prediction in expected
    ]
    assert [line["seconds"] for line in lines] == [index / 5 for index in range(11)]
    assert (
        cv2.VideoCapture(video_entry["drawn"]).get(cv2.CAP_PROP_FRAME_COUNT)
        == video_entry["frames"]
        == 11
    )


def test_prediction_is_independent_of_batch(finished_run):
    directory, run = finished_run
    detector = detsweep.load_detector(run.id, directory / "detsweep-store", parts=directory)
    files = sorted((directory / "shapes/JPEGImages").iterdir())[:11]
    for file, batched in zip(files, detector.predict(iter(files)), strict=True):
        [single] = detector.predict(file)
        assert batched.size == Image.open(file).size
        assert_same_detections(single, batched.boxes, batched.scores, batched.labels)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_top_score_is_close_to_fp32(finished_run, precision):
    directory, run = finished_run
    full, half = (
        detsweep.load_detector(
            run.id, directory / "detsweep-store", precision=p, parts=directory
        ).predict(sorted((directory / "shapes/JPEGImages").iterdir()))
        for p in ("fp32", precision)
    )
    score_differences = [abs(a.scores[0] - b.scores[0]) for a, b in zip(full, half, strict=True)]
    assert 0 < max(score_differences) < 0.02


def test_predict_reports_invalid_input(finished_run, cli, monkeypatch):
    directory, run = finished_run
    monkeypatch.chdir(directory)
    image = get_first_test_image(directory, run)
    Path("cut.jpg").write_bytes(image.read_bytes()[:900])
    for arguments, message in [
        (("zzz", image), "no run in"),
        (("gate.py", image), "is not a run's weights file"),
        ((run.id, "absent.jpg"), "does not exist"),
        ((run.id, image, "--parts", "shapes"), "No module named 'gate'; name the directory"),
        ((run.id, image, "cut.jpg"), "cut.jpg: the image is truncated"),
    ]:
        result = cli("predict", *arguments, "--out", "out")
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert len(json.loads(Path("out/detections.json").read_text())["images"]) == 1


# Resizing in the ONNX graph differs from OpenCV's by one intensity level in some pixels.
TOLERANCE = {"pixel_tolerance": 0.5, "score_tolerance": 0.01}


def test_onnx_export_matches_predict(finished_run, cli, monkeypatch):
    directory, run = finished_run
    monkeypatch.chdir(directory)
    assert cli("export", run.id, "--out", "model.onnx").returncode == 0
    image = np.asarray(Image.open(get_first_test_image(directory, run)).resize((211, 140)))
    [expected] = detsweep.load_detector(run.id).predict(image)
    outputs = create_onnx_session("model.onnx").run(None, {"image": image})
    assert_same_detections(expected, *outputs, **TOLERANCE)


LOAD_MODEL_SCRIPT = """
import sys, mlflow, pandas
for name in ("detectors", "orchestrator", "torch"):
    sys.modules[name] = None
model = mlflow.pyfunc.load_model("models:/cells/1")
assert model.metadata.signature.inputs.input_names() == ["image"]
images = pandas.DataFrame({"image": [open(sys.argv[1], "rb").read()] * 2})
model.predict(images).to_json(sys.argv[2])
"""


@pytest.mark.slow
def test_registered_mlflow_model_matches_predict_in_new_process(
    finished_run, cli, monkeypatch, tmp_path
):
    directory, run = finished_run
    monkeypatch.chdir(directory)
    result = cli("export", run.id, "--out", tmp_path / "model", "--register", "cells", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["registered"] == "models:/cells/1"
    assert (tmp_path / "model" / "MLmodel").exists()
    image, uri = (
        get_first_test_image(directory, run),
        f"sqlite:///{directory}/detsweep-store/mlflow.db",
    )
    program = [sys.executable, "-c", LOAD_MODEL_SCRIPT, image, "found.json"]
    subprocess.run(program, cwd=tmp_path, env=os.environ | {"MLFLOW_TRACKING_URI": uri}, check=True)
    detections = pd.read_json(tmp_path / "found.json").query("image == 1")
    detector = detsweep.load_detector(run.id)
    boxes, labels = (
        detections[["x1", "y1", "x2", "y2"]],
        detections["class"].map(detector.classes.index),
    )
    assert_same_detections(detector.predict(image)[0], boxes, detections.score, labels, **TOLERANCE)


@pytest.mark.slow
def test_run_api_detects_plugin_edit_within_one_process(tmp_path):
    study, store = load_example_study(tmp_path), tmp_path / "store"
    first = detsweep.run(study, store)
    with (tmp_path / "gate.py").open("a") as plugin_file:
        plugin_file.write("EDITED = True\n")
    second = detsweep.run(study, store)
    assert {*first.state, *second.state} == {"done"}
    assert list(first.id == second.id) == [True, False, False]
    assert count_trained_steps(store) == 12 + 8


def test_importing_api_loads_no_torch_pandas_or_ray():
    program = "import sys, detsweep; assert not {'torch', 'pandas', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_torchvision_detector_trains_as_study_row(tmp_path):
    lite = {
        "model.torchvision": {"type": "ssdlite", "widths": [8]},
        "model.anchors": "default_boxes",
    }
    factors, metrics = {"net": {"ssd": {}, "lite": lite}}, ["mAP", "parameters", "macs"]
    file = write_study(
        tmp_path, set={"train.steps": 2}, factors=factors, table={"metrics": metrics}
    )
    run_locally(file, tmp_path / "store")
    table = detsweep.table(file, tmp_path / "store")
    assert list(table.states) == ["done", "done"]
    assert table.parameters_mean.nunique() == table.macs_mean.nunique() == 2
