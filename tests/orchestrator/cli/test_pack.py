"""The `pack`, `show`, `diff` and `data check` commands on a small study with a plugin."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import detsweep
from detectors import plugins
from orchestrator.store import Store, archive
from tests.studies import run_locally, write_study

PLUGIN_SOURCE = """
from torch import nn

MODEL = "hf_rtdetr-r50vd-coco-o365"  # see https://arxiv.org/abs/2304.08069


class Same(nn.Module):
    def __init__(self, shapes, *, classes="", mirror="", files=None):
        super().__init__()

    def forward(self, maps):
        return maps
"""
PRIVATE_LOCATIONS = {
    "classes": "/home/ada/names.txt",
    "files": {"/home/ada/a.txt": 1},
    "mirror": "https://ada:open-sesame@nas.lab/a.pth",
}
PLUGIN_SETTINGS = {
    "model.neck.context": {"type": "packed_part:Same", **PRIVATE_LOCATIONS},
    "train.lr": 0.02,
}


@pytest.fixture(scope="module")
def home_directory(tmp_path_factory, fork_server):
    """A directory with the study, its plugin and its finished store."""
    directory = tmp_path_factory.mktemp("ada")
    (directory / "packed_part.py").write_text(PLUGIN_SOURCE)
    file = write_study(
        directory, factors={"idea": {"none": {}, "own": PLUGIN_SETTINGS}}, seeds=[0, 1]
    )
    run_locally(file, directory / "detsweep-store")
    yield directory
    plugins.set_search_path(None)


@pytest.fixture
def command_runner(home_directory, cli, monkeypatch):
    """A function that runs a command in `home_directory`, asserts success and returns stdout."""
    monkeypatch.chdir(home_directory)

    def get_output(*arguments):
        result = cli(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return get_output


@pytest.fixture
def archive_file(command_runner, home_directory, tmp_path, monkeypatch):
    """The path of the study's archive, written by `pack`."""
    monkeypatch.setenv("HOME", str(home_directory))
    command_runner("pack", "study.yaml", "--out", tmp_path / "study.zip")
    return tmp_path / "study.zip"


def read_entries(file):
    """Return the content of each entry of the zip archive `file`, by name."""
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_archive_reproduces_table_in_empty_directory(command_runner, archive_file, monkeypatch):
    options = [("--format", "latex"), ("--json",), ("--set", "table.metrics=[AP50, macs]")]
    expected = [command_runner("table", "study.yaml", *option) for option in options]
    monkeypatch.chdir(archive_file.parent)
    assert [command_runner("table", "study.zip", *option) for option in options] == expected
    assert list(detsweep.table("study.zip").row) == ["baseline", "idea=own"]
    assert list(archive_file.parent.iterdir()) == [archive_file]


@pytest.mark.slow
def test_archive_reproduces_report_without_importing_plugin(command_runner, archive_file, tmp_path):
    from tests.studies import run_detsweep as command

    command_runner("report", "study.yaml", "--out", tmp_path / "ours.html")
    profile = {"PYTHONPROFILEIMPORTTIME": "1"}
    result = command("report", archive_file, "--out", "theirs.html", cwd=tmp_path, env=profile)
    assert (
        result.returncode == 0
        and "matplotlib" in result.stderr
        and "packed_part" not in result.stderr
    )
    assert (tmp_path / "theirs.html").read_text() == (tmp_path / "ours.html").read_text()


def test_archive_has_plugin_source_but_no_weights_credentials_or_paths(
    archive_file, home_directory
):
    files = read_entries(archive_file)
    (source,) = (content for name, content in files.items() if name.endswith("packed_part.py"))
    assert source == PLUGIN_SOURCE.encode() and b"packed_part:Same" in files["source/study.yaml"]
    assert not [name for name in files if "weights" in name or "detections" in name]
    assert_has_no_location(archive_file, home_directory)


def assert_has_no_location(archive_path, home_path):
    """Assert that no entry of the archive contains a private path, host or password."""
    files = read_entries(archive_path)
    for text in ("open-sesame", "nas.lab", "/home/ada", str(home_path), home_path.name):
        assert not [name for name, content in files.items() if text.encode() in content]


def test_archive_with_weights_extracts_to_usable_store(command_runner, home_directory, tmp_path):
    command_runner("pack", "study.yaml", "--weights", "--out", tmp_path / "all.zip")
    shutil.unpack_archive(tmp_path / "all.zip", tmp_path / "store")
    assert_has_no_location(tmp_path / "all.zip", home_directory)
    image = next(home_directory.rglob("JPEGImages/*"))
    for run_id in detsweep.runs(tmp_path / "all.zip").id:
        assert Store(tmp_path / "store").get_run_directory(run_id).has_intact_weights()
        expected, actual = (
            detsweep.load_detector(run_id, store).predict(image)[0]
            for store in (home_directory / "detsweep-store", tmp_path / "store")
        )
        assert len(expected.boxes) and np.array_equal(expected.boxes, actual.boxes)


def test_table_rejects_invalid_archive(cli, archive_file, tmp_path, monkeypatch):
    files = read_entries(archive_file)
    (name,) = (name for name in files if name.startswith("studies/"))
    run_id = json.loads(files[name])["rows"][0]["runs"][0]["id"].encode()
    for modified_entries, message in [
        (files | {"runs/../../escaped": b""}, "outside the archive root"),
        (files | {name: files[name].replace(run_id, b"../../elsewhere")}, "not a safe file name"),
        (files | {"store.json": b"[1]"}, "is not an archive"),
        ({n: c for n, c in files.items() if not n.endswith("result.json")}, "is incomplete"),
        ({"photo.jpg": b""}, "is not an archive"),
    ]:
        with zipfile.ZipFile(tmp_path / "bad.zip", "w") as zip_file:
            for entry in modified_entries.items():
                zip_file.writestr(*entry)
        assert message in cli("table", tmp_path / "bad.zip").stderr
    (tmp_path / "cut.zip").write_bytes(archive_file.read_bytes()[:5000])
    assert "is damaged" in cli("table", tmp_path / "cut.zip").stderr
    assert "only keys of table" in cli("table", archive_file, "--set", "seeds=[0]").stderr
    monkeypatch.setattr(archive, "MAX_TOTAL_BYTES", 1000)
    assert "over the limit of 1,000" in cli("table", archive_file).stderr


def test_show_and_diff_report_settings_and_scores(command_runner, cli, archive_file):
    row = yaml.safe_load(command_runner("show", "study.yaml", "idea=own"))
    first, second = (run["run"] for run in row["runs"])
    run = yaml.safe_load(command_runner("show", first[:8]))
    stored_config = json.loads(Path("detsweep-store/runs", first, "config.json").read_text())
    assert run["settings"].items() >= stored_config.items() and run["row"] == "idea=own"
    assert next(iter(run["scores"].values()))["mAP"] == row["runs"][0]["mAP"]
    assert yaml.safe_load(command_runner("diff", first, second)) == {"seed": {first: 0, second: 1}}
    for study in (["study.yaml"], [archive_file], ["study.yaml", "--store", "none"]):
        differences = yaml.safe_load(command_runner("diff", *study, "baseline", "idea=own"))
        assert differences["train.lr"] == {"baseline": 0.01, "idea=own": 0.02}
        assert differences.keys() - {"content.parts"} == PLUGIN_SETTINGS.keys()
    assert "did you mean 'idea=own'" in cli("show", "study.yaml", "idea=owm").stderr


def test_data_check_applies_augmentation_of_study(command_runner, tmp_path):
    def has_identical_samples(*options):
        output = command_runner(
            "data", "check", "study.yaml", "--sheet", tmp_path / "s.png", *options
        )
        assert "A run trains on 'train' and scores on 'test'" in output
        tiles = np.asarray(Image.open(tmp_path / "s.png"))[:324]
        return np.array_equal(tiles[:, 324:648], tiles[:, 648:972])

    probability_keys = ("mirror_probability", "colour_probability", "expand_probability")
    augment = {"type": "ssd", "crop_ious": [], "interpolations": ["linear"]}
    augment |= dict.fromkeys(probability_keys, 0)
    assert not has_identical_samples("--row", "idea=own") and has_identical_samples(
        "--set", f"augment={json.dumps(augment)}"
    )
