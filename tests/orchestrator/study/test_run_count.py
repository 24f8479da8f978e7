"""The limit on runs applies before a study is expanded, whatever multiplies its runs."""

import pytest
import yaml

import detsweep
from orchestrator.planning.planner import make_plan
from orchestrator.study import designs
from orchestrator.study.loader import count_runs, load_study
from tests.studies import write_study

FACTORS = {
    "rate": {"train.lr": [0.01, 0.02, 0.03]},
    "validation": {"split": {}, "folds": {"data.folds": 3, "data.eval": None}},
    "length": {"short": {}, "untrained": {"train.steps": 0}},
}
SEARCH = {"space": {"train.lr": [0.1, 0.2]}, "trials": 10_000}


def make_grid(factor_count):
    """Return `factor_count` factors of two empty levels each."""
    return {f"f{index}": {"a": {}, "b": {}} for index in range(factor_count)}


@pytest.mark.parametrize(
    "design",
    [
        *("grid", "one_at_a_time", "leave_one_out", "cumulative"),
        {"rows": {"a": {}, "b": {"validation": "folds"}}},
    ],
)
def test_count_equals_the_number_of_planned_runs(tmp_path, design):
    keys = {"factors": FACTORS, "design": design, "seeds": {"first": 2, "most": 4}}
    keys |= {"exclude": [{"rate": "0.02", "validation": "folds"}], "datasets": {"x": {}, "y": {}}}
    study = load_study(write_study(tmp_path, **keys))
    assert count_runs(study) == sum(map(len, make_plan(study, "fp32").rows))


@pytest.mark.parametrize(
    "keys",
    [
        {"factors": make_grid(15), "datasets": {f"d{index}": {} for index in range(300)}},
        {"factors": make_grid(11), "seeds": {"most": 50}},
        {"factors": make_grid(13), "set": {"data.folds": 13}},
        {"factors": make_grid(13), "set": {"data": {"folds": "13"}}},
        {"factors": make_grid(13), "datasets": {"x": {"data.folds": 13}}},
        {"factors": make_grid(13) | {"folds": {"data.folds": [2, 11]}}},
        {"factors": make_grid(13), "base": "folds.yaml"},
        {"factors": make_grid(13) | {"recipe": {"a": {}, "b": {"base": "folds.yaml"}}}},
        {"factors": make_grid(2), "seeds": [0, 1, 2], "search": SEARCH},
        {"factors": make_grid(10), "search": SEARCH | {"trials": 2, "retrain": 100}},
    ],
)
def test_too_many_runs_are_rejected_before_expansion(tmp_path, cli, monkeypatch, keys):
    monkeypatch.setattr(designs, "Row", None)  # building a row would raise TypeError
    (tmp_path / "folds.yaml").write_text("base: tiny\ndata.folds: 13\n")
    (study := tmp_path / "study.yaml").write_text(yaml.safe_dump({"base": "tiny"} | keys))
    for command in ("plan", "run", "status"):
        result = cli(command, study, "--store", tmp_path / "store")
        assert result.returncode == 2 and "over the limit of 100,000" in result.stderr
    with pytest.raises(detsweep.InputError, match="over the limit"):
        detsweep.load_study(study)


def test_a_study_at_the_limit_is_accepted(tmp_path):
    keys = {"factors": make_grid(2), "seeds": [0, 1, 2, 3, 4], "search": SEARCH | {"trials": 5000}}
    assert count_runs(load_study(write_study(tmp_path, **keys))) == 100_000


def test_searched_factors_do_not_multiply_rows(tmp_path):
    search = {"space": dict.fromkeys(make_grid(30), "all"), "trials": 7}
    assert count_runs(load_study(write_study(tmp_path, factors=make_grid(30), search=search))) == 7
