"""`redo` reproduces every kind of run that a study can produce."""

import pytest

from orchestrator.execution import redo
from orchestrator.runners.local_executor import LocalExecutor
from tests.orchestrator.search_helpers import LEARNING_RATE_SPACE
from tests.studies import count_trained_steps, read_weights_by_run, run_locally, write_study

SEARCH = {
    "space": LEARNING_RATE_SPACE,
    "objective": "AP50",
    "trials": 2,
    "length": 0.5,
    "retrain": {"seeds": 1},
}
STUDIES = {
    "folds": {"set": {"data.folds": 2, "data.eval": None}},
    "datasets": {"datasets": {"a": {"data.train": "val"}, "b": {"data.limit": 8}}},
    "search": {"search": SEARCH},
    "untrained": {"set": {"train.steps": 0}},
}


@pytest.mark.parametrize("kind", STUDIES)
def test_redo_reproduces_each_run(tmp_path, kind):
    store_directory, keys = tmp_path / "store", dict(STUDIES[kind])
    settings = {"train.steps": 4} | keys.pop("set", {})
    if kind == "untrained":
        parent = write_study(tmp_path, "parent", set={"train.steps": 2})
        settings["init"] = run_locally(parent, store_directory)[0].runs[0].id
    plan, store = run_locally(write_study(tmp_path, set=settings, **keys), store_directory)
    expected_weights = read_weights_by_run(store_directory)
    for run in plan.load_manifest(store).runs:
        expected_metrics, step_count = (
            store.get_status(run).metrics,
            count_trained_steps(store_directory),
        )
        assert redo.redo_run(run.id, store, None, tmp_path, LocalExecutor())[1].state == "done"
        assert count_trained_steps(store_directory) == step_count + run.steps
        assert store.get_status(run).metrics == expected_metrics
        assert store.get_run_directory(run.id).has_intact_weights()
    assert read_weights_by_run(store_directory) == expected_weights
