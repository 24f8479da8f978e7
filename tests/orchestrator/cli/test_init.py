"""The `init` command."""

import pytest

from detectors.config.data import DataConfig
from detectors.data.dataset import open_dataset
from orchestrator.study.loader import load_study
from tests.detectors.data.dataset_writers import TRAIN, VAL, get_annotations, write_voc, write_yolo


@pytest.mark.parametrize(("write_dataset", "metric"), [(write_voc, "mAP"), (write_yolo, "AP")])
def test_init_writes_study_that_loads_from_any_directory(
    cli, tmp_path, monkeypatch, write_dataset, metric
):
    name = 'mes "données": #1 {x}'
    write_dataset(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert cli("init", name, "--out", "studies/pets.yaml").returncode == 0
    monkeypatch.chdir(tmp_path / name)
    file = tmp_path / "studies/pets.yaml"
    study = load_study(file)
    data = {
        setting.key[5:]: setting.value
        for setting in study.common_settings
        if setting.key.startswith("data.")
    }
    dataset = open_dataset(DataConfig(**data))
    assert (get_annotations(dataset.train), get_annotations(dataset.eval)) == (TRAIN, VAL)
    assert f"[{metric}]" in file.read_text()


def test_init_does_not_overwrite_existing_file(cli, tmp_path):
    (output_file := tmp_path / "study.yaml").write_text("mine")
    result = cli("init", write_voc(tmp_path / "set"), "--out", output_file)
    assert (result.returncode, output_file.read_text()) == (2, "mine")


def test_init_reports_bad_images_without_enabling_skip_bad(cli, tmp_path):
    (write_voc(tmp_path / "set") / "JPEGImages/b.jpg").unlink()
    result = cli("init", tmp_path / "set", "--out", tmp_path / "study.yaml")
    assert result.returncode == 0 and "b.jpg" in result.stderr
    assert "data.skip_bad" not in load_study(tmp_path / "study.yaml").spec.set


def test_init_uses_requested_splits_and_lists_unused_data(cli, tmp_path):
    root = write_voc(tmp_path / "set", day=TRAIN, night=VAL, dusk={"f": VAL["d"]})
    (root / "README.md").write_text("Pets")
    result = cli("init", root, "--train", "day", "--eval", "night", "--out", tmp_path / "s.yaml")
    assert "trains on 'day' (3 images) and scores on 'night' (2 images)" in result.stdout
    assert "split 'dusk' not used" in result.stdout and "README.md" in result.stdout
