"""Settings that would make a score misleading are rejected, or stated with the score."""

import json

import pytest

from detectors.base.errors import InputError
from orchestrator.execution.publish import publish_table
from orchestrator.planning.planner import make_plan
from orchestrator.study.loader import load_study
from orchestrator.tracking import run_records
from tests.studies import run_locally, write_study

SEARCH = {"space": {"train.lr": [0.01, 0.02]}, "trials": 1}


def publish_tables(tmp_path, *overrides, **keys):
    """Run a study, and return the content of its saved tables by file name."""
    plan, store = run_locally(write_study(tmp_path, **keys), tmp_path / "store", *overrides)
    publish_table(plan.load_manifest(store), store)
    return {file.name: file.read_text() for file in (tmp_path / "store/tables").iterdir()}


def test_data_limit_marks_tables_as_reduced_run(tmp_path):
    tables = publish_tables(tmp_path, "data.limit=6")
    assert set(tables) > {f"trial-rehearsal.{extension}" for extension in ("csv", "md", "tex")}
    assert all(name.startswith("trial-rehearsal.") for name in tables)
    assert all("rehearsal, on at most 6 images" in text for text in tables.values())


def test_train_test_overlap_is_stated_in_every_format(tmp_path):
    for text in publish_tables(tmp_path, "data.train=train+test").values():
        assert "were also trained on" in text


def test_selection_on_test_split_is_stated_in_every_format(tmp_path):
    for text in publish_tables(tmp_path, search=SEARCH | {"split": "test", "retrain": 1}).values():
        assert "chosen on the split that is reported" in text


def test_search_rejects_split_that_overlaps_training_images(tmp_path):
    study = write_study(tmp_path, set={"data.train": "train+val"}, search=SEARCH | {"split": "val"})
    with pytest.raises(InputError, match=r"search\.split: trials would train on 100%"):
        make_plan(load_study(study), "fp32")


def test_editing_search_choice_changes_search_id(tmp_path):
    def get_search_id(milestone):
        space = {
            "train.steps": [4, 12],
            "train.schedule": ["constant", {"type": "step", "at": [milestone]}],
        }
        return (
            make_plan(load_study(write_study(tmp_path, search={"space": space})), "fp32")
            .row_plans[0]
            .id
        )

    assert get_search_id(5) == get_search_id(5) != get_search_id(10)


def test_reduced_run_in_other_precision_does_not_hide_results(cli, tmp_path):
    study = write_study(tmp_path)
    _, store = run_locally(study, tmp_path / "store")
    reduced_plan = make_plan(load_study(study, scale=0.5), "bf16")
    store.write_manifest(reduced_plan.manifest, reduced_plan.key)
    (run,) = json.loads(cli("status", study, "--store", store.uri, "--json").stdout)["runs"]
    assert run["state"] == "done"


def test_first_finished_evaluation_has_unprefixed_mlflow_metrics(tmp_path):
    study = write_study(tmp_path)
    plan, store = run_locally(study, tmp_path / "store")
    run_directory = store.get_run_directory(plan.runs[0].id)
    run_directory.get_evaluation_directory(
        plan.runs[0].evaluation
    ).result.file.remove()  # as if it had been interrupted
    key = run_locally(study, store.uri, "eval.nms_iou=0.6")[0].runs[0].evaluation
    records = (
        run_directory.config.read_json(),
        run_directory.provenance.read(),
        run_directory.read_state(),
    )
    entry = run_records.build_training_record(*records, None, run_directory.read_results())
    assert entry.curves["mAP"] == {12: run_directory.read_results()[key].metrics["mAP"]}
