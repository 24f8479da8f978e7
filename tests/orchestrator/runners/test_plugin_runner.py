"""A runner in one file outside the package gets a table, verdicts, resume and MLflow runs."""

import json
import shutil
import xml.etree.ElementTree as ET
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from detectors.base.errors import InputError
from orchestrator.tracking import get_embedded_uri
from orchestrator.tracking.sync_loop import sync_store
from tests.studies import list_mlflow_runs, run_detsweep, run_locally, write_study

ORACLE = "noisy_oracle:NoisyOracle"
SEEDS = [0, 1, 2]
COVERAGE = {"coverage": {"low": {}, "high": {"runner.image_count": 16}}}


def write_runner_study(directory, runner=ORACLE, settings=None, **keys):
    """Copy the runner plugin to `directory`, and write a study that uses `runner`."""
    shutil.copy(Path(__file__).with_name("noisy_oracle.py"), directory)
    settings = {"runner": runner, "eval.protocol": "voc12"} | (settings or {})
    return write_study(directory, set=settings, **{"seeds": SEEDS} | keys)


def compute_expected_map(directory, image_count):
    """Return the mAP of perfect detections on the first `image_count` images: the mean recall."""
    names = next((directory / "shapes").rglob("test.txt")).read_text().split()
    files = [next((directory / "shapes").rglob(f"{name}.xml")) for name in names]
    labels = [[tag.text for tag in ET.parse(file).iterfind("object/name")] for file in files]
    total = Counter(label for image in labels for label in image)
    detected = Counter(label for image in labels[:image_count] for label in image)
    return np.mean([detected[label] / count for label, count in total.items()])


def count_calls(store_directory):
    """Return the sorted number of runner calls for each run."""
    files = Path(store_directory).glob("outputs/*/calls.txt")
    return sorted(len(file.read_text().splitlines()) for file in files)


def test_table_has_the_known_scores_and_a_verdict(tmp_path, cli):
    file = write_runner_study(tmp_path, factors=COVERAGE)
    run_locally(file, tmp_path / "store")
    low, high = json.loads(cli("table", file, "--store", tmp_path / "store", "--json").stdout)[
        "rows"
    ]
    expected = [[compute_expected_map(tmp_path, n + seed) for seed in SEEDS] for n in (4, 16)]
    for row, scores in zip((low, high), expected, strict=True):
        assert row["metrics"]["mAP"]["mean"] == pytest.approx(np.mean(scores))
        assert row["metrics"]["mAP"]["std"] == pytest.approx(np.std(scores, ddof=1))
    difference = high["difference"]
    assert difference["estimate"] == pytest.approx(np.mean(expected[1]) - np.mean(expected[0]))
    assert (difference["verdict"], difference["test_noise_covered"]) == ("clear", True)


def test_failed_run_resumes_and_finished_run_is_reused(tmp_path):
    file = write_runner_study(tmp_path, {"type": ORACLE, "fail_once": True}, seeds=[0])
    with pytest.raises(RuntimeError, match="out of memory"):
        run_locally(file, tmp_path / "store")
    for _ in range(2):
        plan, store = run_locally(file, tmp_path / "store")
        assert count_calls(tmp_path / "store") == [2]
    result = store.get_evaluation_directory(plan.runs[0].ref).result.read()
    assert result.metrics["mAP"] == pytest.approx(compute_expected_map(tmp_path, 4))


def test_mlflow_has_each_run_with_its_options_and_score(tmp_path):
    file = write_runner_study(tmp_path, factors=COVERAGE)
    _, store = run_locally(file, tmp_path / "store")
    assert sync_store(store, None) is None
    _, runs = list_mlflow_runs(get_embedded_uri(store))
    assert len(runs) == 6
    for run in runs:
        assert (run.info.status, run.data.params["runner.type"]) == ("FINISHED", ORACLE)
        assert "detsweep.trained_elsewhere" not in run.data.tags
        image_count = int(run.data.params["runner.image_count"]) + int(run.info.run_name[5])
        assert run.data.metrics["mAP"] == pytest.approx(compute_expected_map(tmp_path, image_count))


def test_run_id_covers_code_options_and_listed_files(tmp_path):
    file = write_runner_study(tmp_path, "noisy_oracle:ReadsListed", seeds=[0])
    source, run_ids = tmp_path / "noisy_oracle.py", set()
    for image_count, overrides in [(3, ()), (9, ()), (9, ("runner.image_count=5",))]:
        (tmp_path / "count.txt").write_text(str(image_count))
        plan, store = run_locally(file, tmp_path / "store", *overrides)
        result = store.get_evaluation_directory(plan.runs[0].ref).result.read()
        assert result.metrics["mAP"] == pytest.approx(compute_expected_map(tmp_path, image_count))
        run_ids.add(plan.runs[0].id)
    source.write_text(source.read_text().replace("np.ones(", "0.5 * np.ones("))
    run_ids.add(run_locally(file, tmp_path / "store")[0].runs[0].id)
    assert len(run_ids) == 4


def test_plan_diff_pack_and_methods_name_the_runner(tmp_path, cli):
    file, store = write_runner_study(tmp_path, seeds=[0]), ("--store", tmp_path / "store")
    old = run_locally(file, tmp_path / "store")[0].runs[0]
    source = tmp_path / "noisy_oracle.py"
    source.write_text(source.read_text().replace("np.ones(", "0.5 * np.ones("))
    assert "noisy_oracle.py differs" in cli("plan", file, *store).stdout
    new = run_locally(file, tmp_path / "store")[0].runs[0]
    assert "noisy_oracle.py" in cli("diff", old.id, new.id, *store).stdout
    assert cli("pack", file, *store, "--out", tmp_path / "pack.zip").returncode == 0
    with zipfile.ZipFile(tmp_path / "pack.zip") as archive:
        sources = [archive.read(name) for name in archive.namelist() if name.endswith(".py")]
    assert sources == [source.read_bytes()]
    cli("table", file, *store, "--paper", tmp_path / "paper")
    methods = (tmp_path / "paper" / "trial.methods.tex").read_text()
    assert "came from the runner" in methods and "were trained" not in methods


def test_unlisted_input_file_is_rejected(tmp_path):
    file = write_runner_study(tmp_path, "noisy_oracle:ReadsUnlisted", seeds=[0])
    (tmp_path / "count.txt").write_text("3")
    with pytest.raises(InputError, match=r"count\.txt.*input_files"):
        run_locally(file, tmp_path / "store")
    assert not list((tmp_path / "store").rglob("result.json"))


VALID = {"images": [0], "boxes": [[1, 1, 5, 5]], "scores": [0.5], "labels": [0]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (None, "returned list, expected Detections"),
        (VALID | {"images": [20]}, r"image 20 is outside 0\.\.19"),
        (VALID | {"labels": [0.5]}, "labels has dtype float64, expected integers"),
        (VALID | {"boxes": [1, 1, 5, 5]}, r"boxes has shape \(4,\), expected \(1, 4\)"),
        (VALID | {"boxes": [[0.1, 0.1, 0.5, 0.5]]}, "fractions, expected pixels"),
        (VALID | {"boxes": [[5, 5, 1, 1]]}, "negative width"),
    ],
)
def test_invalid_detections_are_rejected(tmp_path, fields, message):
    runner = {"type": "noisy_oracle:ReturnsValue", "fields": fields}
    with pytest.raises(InputError, match=message):
        run_locally(write_runner_study(tmp_path, runner, seeds=[0]), tmp_path / "store")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"factors": {"rate": {"low": {"train.lr": 1e-3}, "high": {}}}},
            "cannot change the runner",
        ),
        ({"settings": {"data.folds": 2, "data.eval": None}}, "only with the built-in trainer"),
        ({"settings": {"runner.image_cont": 2}}, "image_count"),
        ({"search": {"space": {"train.lr": [0.1, 0.2]}, "trials": 2}}, "runner"),
    ],
)
def test_inapplicable_settings_are_rejected(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        run_locally(write_runner_study(tmp_path, **keys), tmp_path / "store")


@pytest.mark.slow
def test_runner_executes_on_ray_alongside_trained_row(tmp_path):
    shutil.copy(Path(__file__).with_name("noisy_oracle.py"), tmp_path)
    levels = {"trained": {}, "oracle": {"runner": {"type": ORACLE, "fail_once": True}}}
    file = write_study(tmp_path, factors={"method": levels}, seeds=[0, 1])
    result = run_detsweep("run", file, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "oracle" in result.stdout
    assert count_calls(tmp_path / "detsweep-store") == [2, 2]
