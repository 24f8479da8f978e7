"""Commands that take no study find a dataset plugin in the working directory."""

import json

import pytest

from detectors import plugins
from tests.detectors.data.dataset_writers import TRAIN, VAL, write_images

PLUGIN_SOURCE = f"""
class Listed:
    splits = ["train", "val"]
    def __init__(self, path): pass
    def read(self, split):
        for name, objects in {{"train": {TRAIN}, "val": {VAL}}}[split].items():
            yield name + ".jpg", [box for _, box in objects], [kind for kind, _ in objects]
"""
DATASET_ARGUMENTS = ("photos", "--format", "listing:Listed")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a directory that contains the dataset plugin and its images."""
    (tmp_path / "listing.py").write_text(PLUGIN_SOURCE)
    write_images(tmp_path / "photos", TRAIN | VAL)
    monkeypatch.chdir(tmp_path)
    yield
    plugins.set_search_path(None)


def test_data_check_counts_plugin_dataset(cli):
    splits = json.loads(cli("data", "check", *DATASET_ARGUMENTS, "--json").stdout)["splits"]
    assert {name: (split["images"], split["boxes"]) for name, split in splits.items()} == {
        "train": (3, 3),
        "val": (2, 3),
    }


def test_init_writes_valid_study_for_plugin_dataset(cli):
    assert cli("init", *DATASET_ARGUMENTS).returncode == 0
    result = cli("plan", "study.yaml", "--set", "model.backbone.weights=null", "--json")
    assert len(json.loads(result.stdout)["runs"]) == 12


def test_score_accepts_plugin_dataset_as_ground_truth(cli, tmp_path):
    detections = [{"image_id": "e", "category_id": "cat", "bbox": [32, 12, 32, 36], "score": 0.9}]
    (tmp_path / "found.json").write_text(json.dumps(detections))
    result = cli(
        "score",
        DATASET_ARGUMENTS[0],
        "found.json",
        *DATASET_ARGUMENTS[1:],
        "--split",
        "val",
        "--json",
    )
    assert json.loads(result.stdout)["per_class"] == {"cat": pytest.approx(1), "dog": 0}
