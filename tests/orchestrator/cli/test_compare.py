"""The `compare` command and `detsweep.compare`, which compare result files."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import detsweep
from benchmarks.compare import write_results
from benchmarks.score import build_pycocotools_scorer
from detectors.data.dataset import read_ground_truth
from tests.result_files import GROUND_TRUTH, make_seeded_detections, write_result_files
from tests.studies import run_locally, write_study

COMPARE_ARGUMENTS = ("truth.json", "base=a/seed*.json", "ours=b/seed*.json")


@pytest.fixture(autouse=True)
def result_files(tmp_path, monkeypatch):
    """Write the ground truth and the result files of two rows to the working directory."""
    monkeypatch.chdir(tmp_path)
    write_result_files(tmp_path)


def get_output(cli, *arguments):
    """Run the command, assert that it succeeds, and return its stdout."""
    result = cli(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def get_compare_error(cli, *arguments):
    """Run `compare`, assert that it rejects `arguments`, and return its stderr."""
    result = cli("compare", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    return result.stderr


def test_compare_matches_pycocotools_and_detects_regression(cli):
    base, candidate = json.loads(get_output(cli, "compare", *COMPARE_ARGUMENTS, "--json"))["rows"]
    expected = [
        build_pycocotools_scorer(GROUND_TRUTH, make_seeded_detections(seed))() for seed in range(3)
    ]
    assert base["metrics"]["AP"]["mean"] == pytest.approx(np.mean(expected))
    assert base["metrics"]["AP"]["std"] == pytest.approx(np.std(expected, ddof=1))
    assert candidate["difference"]["verdict"] == "clear" and candidate["difference"]["high"] < 0


@pytest.mark.slow
def test_compare_writes_every_format_and_report(cli):
    for output_format in ("md", "latex", "csv", "html", "terminal"):
        assert ("clear" if output_format == "csv" else "worse") in get_output(
            cli, "compare", *COMPARE_ARGUMENTS, "--format", output_format
        )
    get_output(
        cli, "compare", *COMPARE_ARGUMENTS, "--report", "r.html", "--figures", "figures", "--errors"
    )
    assert "b/seed2.json" in Path("r.html").read_text()
    assert {"differences", "errors"} <= {file.stem for file in Path("figures").iterdir()}


def test_compare_needs_no_torch_ray_or_mlflow_and_writes_no_files():
    program = "import sys\nfor name in ('torch', 'ray', 'mlflow'): sys.modules[name] = None\n"
    program += "from orchestrator.cli import main; main()"
    files_before = set(Path().rglob("*"))
    assert b"worse" in subprocess.check_output(
        [sys.executable, "-c", program, "compare", *COMPARE_ARGUMENTS]
    )
    assert set(Path().rglob("*")) == files_before


@pytest.mark.parametrize("protocol", ["voc07", "coco"])
def test_compare_on_exported_detections_reproduces_study_table(cli, tmp_path, protocol):
    factors = {"rate": {"low": {"train.lr": 3e-3}, "high": {}}}
    settings = {"train.steps": 40, "eval.protocol": protocol}
    study = write_study(tmp_path, set=settings, factors=factors, seeds=[0, 1])
    run_locally(study, "detsweep-store")
    command = shlex.split(get_output(cli, "detections", study, "--out", "found"))
    tables = [
        json.loads(get_output(cli, *arguments, "--json"))
        for arguments in (["table", study], command[1:])
    ]

    def remove_provenance(value):
        if isinstance(value, dict):
            return {
                key: remove_provenance(item)
                for key, item in value.items()
                if key not in ("runs", "measured_on")
            }
        return [*map(remove_provenance, value)] if isinstance(value, list) else value

    study_rows, compare_rows = (
        [
            remove_provenance({key: row[key] for key in ("name", "metrics", "difference")})
            for row in table["rows"]
        ]
        for table in tables
    )
    assert (
        study_rows == compare_rows
        and study_rows[1]["difference"]["high"] > study_rows[1]["difference"]["low"]
    )


def test_compare_api_accepts_files_and_in_memory_detections():
    expected = detsweep.compare(
        "truth.json", {"base": "a/seed*.json", "ours": sorted(Path("b").iterdir())}
    )
    base, candidate = (
        [json.loads(file.read_text()) for file in sorted(Path(row).iterdir())] for row in "ab"
    )
    base[0] = [record | {"bbox": np.array(record["bbox"])} for record in base[0]]
    rows = {"base": base, "ours": [pd.DataFrame(seed) for seed in candidate]}
    actual = detsweep.compare(json.loads(Path("truth.json").read_text()), rows)
    columns = ["row", "AP_mean", "AP_std", "delta_low", "delta_high", "verdict", "run_ids"]
    pd.testing.assert_frame_equal(actual[columns[:-1]], expected[columns[:-1]])
    with pytest.raises(detsweep.InputError, match=r"ours\[1\]"):
        detsweep.compare("truth.json", {"ours": [candidate[0], [{"image_id": 1}]]})


def test_compare_rejects_duplicate_detections_as_seeds(cli):
    records = json.loads(Path("a/seed0.json").read_text())
    Path("a/seed3.json").write_text(json.dumps(records[::-1], indent=1))
    assert "a/seed0.json in 'base' and a/seed3.json in 'base' hold" in get_compare_error(
        cli, *COMPARE_ARGUMENTS
    )
    table = json.loads(
        get_output(cli, "compare", *COMPARE_ARGUMENTS[::2], "ours=b/seed0.json", "--json")
    )
    assert table["rows"][0]["metrics"]["AP"]["n"] == 3


def test_compare_reports_all_mismatched_files_and_warns_with_trust(cli):
    run = make_seeded_detections(7)
    write_results(run.take(np.flatnonzero(run.images < 30)), Path("a/seed1.json"))
    write_results(replace(run, labels=(run.labels + 1) % 4), Path("b/seed2.json"))
    stderr = get_compare_error(cli, *COMPARE_ARGUMENTS)
    assert "a/seed1.json: has no detection on" in stderr and "b/seed2.json: it takes most" in stderr
    for output_format in ("md", "latex", "csv"):
        assert "seed1.json: has no detection" in get_output(
            cli, "compare", *COMPARE_ARGUMENTS, "--trust", "--format", output_format
        )


@pytest.mark.parametrize("limit_type", ["score", "count"])
def test_compare_notes_different_detection_limits(cli, limit_type):
    assert "cut off" not in get_output(cli, "compare", *COMPARE_ARGUMENTS)
    for seed in range(3):
        run = make_seeded_detections(seed + 10)
        run = run.take(np.lexsort((-run.scores, run.images)))
        ranks = np.arange(len(run)) - np.searchsorted(run.images, run.images)
        keep_mask = run.scores > 0.05 if limit_type == "score" else ranks < 15
        write_results(run.take(np.flatnonzero(keep_mask)), Path(f"b/seed{seed}.json"))
    expected = "'ours': lowest score 0.05," if limit_type == "score" else "at most 15 an image"
    text = get_output(cli, "compare", *COMPARE_ARGUMENTS)
    assert "cut off differently" in text and expected in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a/seed0.json"], "should be NAME=FILES"),
        (["base=c/*.json"], "no file matches 'c/*.json'"),
        (["base=truth.json"], "score"),
        ([*COMPARE_ARGUMENTS[1:], "--set", "train.lr=1"], "only keys of the table"),
        ([*COMPARE_ARGUMENTS[1:], "--set", "table.reference=bsae"], "did you mean 'base'"),
        ([*COMPARE_ARGUMENTS[1:], "--data-format", "cocoa"], "--data-format"),
    ],
)
def test_compare_rejects_invalid_arguments(cli, arguments, message):
    assert message in get_compare_error(cli, "truth.json", *arguments)


def test_compare_always_reports_first_unreadable_file(cli):
    Path("a/seed1.json").write_text("[")
    Path("b/seed0.json").write_text("{")
    assert all(
        "a/seed1.json: is not valid JSON" in get_compare_error(cli, *COMPARE_ARGUMENTS)
        for _ in range(5)
    )


def test_compare_accepts_equals_sign_in_row_names_and_paths(cli):
    shutil.move("b", "lr=0.1")
    table = get_output(cli, "compare", *COMPARE_ARGUMENTS[:2], "lr=0.1=lr=0.1/*.json", "--json")
    assert [row["name"] for row in json.loads(table)["rows"]] == ["base", "lr=0.1"]


def test_compare_accepts_one_based_ultralytics_class_ids(cli, real_data):
    ground_truth = read_ground_truth(real_data / "coco8_yolo", "val")
    names = [Path(name.decode()) for name in ground_truth.files[ground_truth.owners()]]
    records = [
        {"image_id": int(name.stem), "file_name": name.name, "category_id": int(label) + 1}
        | {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": 0.9}
        for name, label, (x1, y1, x2, y2) in zip(
            names, ground_truth.labels, ground_truth.boxes.tolist(), strict=True
        )
    ]
    Path("predictions.json").write_text(json.dumps(records))
    arguments = (real_data / "coco8_yolo", "yolo=predictions.json", "--split", "val", "--json")
    (row,) = json.loads(get_output(cli, "compare", *arguments))["rows"]
    assert row["metrics"]["AP"]["mean"] == pytest.approx(1)


def test_score_interval_width_matches_spread_across_test_sets(cli):
    result = json.loads(get_output(cli, "score", "truth.json", "a/seed0.json", "--json"))
    low, high = result["interval"]["low"], result["interval"]["high"]
    assert low < result["metrics"]["AP"] < high
    sampled_scores = [
        build_pycocotools_scorer(GROUND_TRUTH, make_seeded_detections(seed))() for seed in range(12)
    ]
    assert (high - low) / 4 == pytest.approx(np.std(sampled_scores, ddof=1), rel=0.5)


def test_compare_suggests_class_ids_option_for_mismatched_row(cli):
    expected = get_output(cli, "compare", *COMPARE_ARGUMENTS)
    frame = detsweep.compare("truth.json", {"base": "a/*.json", "ours": "b/*.json"})
    for file in Path("b").iterdir():
        records = json.loads(file.read_text())
        file.write_text(
            json.dumps([record | {"category_id": record["category_id"] - 1} for record in records])
        )
    assert "give --class-ids ours=from-0" in get_compare_error(
        cli, *COMPARE_ARGUMENTS, "--skip-unknown-classes", "--trust"
    )
    assert get_output(cli, "compare", *COMPARE_ARGUMENTS, "--class-ids", "ours=from-0") == expected
    rows, class_ids = {"base": "a/*.json", "ours": "b/*.json"}, {"ours": "from-0"}
    pd.testing.assert_frame_equal(detsweep.compare("truth.json", rows, class_ids=class_ids), frame)


@pytest.mark.parametrize("offset", [-1, 1])
def test_score_and_compare_reject_partly_shifted_image_ids(cli, offset):
    """With `offset` +1, the last image id is not in the ground truth."""
    run = make_seeded_detections(7)
    write_results(
        replace(run, images=run.images + offset * (run.images >= 40)), Path("b/seed1.json")
    )
    score_result = cli("score", "truth.json", "b/seed1.json")
    assert (score_result.returncode, score_result.stdout) == (2, "")
    for message in (score_result.stderr, get_compare_error(cli, *COMPARE_ARGUMENTS)):
        assert "b/seed1.json" in message and "fit images 41 to " in message
        assert f"a shift of {-offset:+}" in message
    if offset < 0:
        result = json.loads(
            get_output(cli, "score", "truth.json", "b/seed1.json", "--trust", "--json")
        )
        assert "misnumbered" in result["warnings"][0]


def test_postprocessed_copy_is_rejected_as_a_seed_and_accepted_as_a_row(cli):
    run = make_seeded_detections(0)
    run = replace(run, boxes=run.boxes.round(1)).take(np.flatnonzero(run.scores > 0.05))
    write_results(run, Path("copy.json"))
    message = get_compare_error(cli, *COMPARE_ARGUMENTS, "base=copy.json", "--trust")
    assert "a/seed0.json and copy.json in 'base' hold the same detections" in message
    assert "thresholded" in get_output(
        cli, "compare", *COMPARE_ARGUMENTS[:2], "thresholded=copy.json"
    )
