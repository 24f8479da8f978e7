"""Parsing and validation of search spaces."""

import json

import pytest

from detectors.base.errors import InputError
from orchestrator.planning.planner import make_plan
from orchestrator.study.loader import load_study
from orchestrator.study.search_spec import SearchSpec
from tests.orchestrator.search_helpers import LEARNING_RATE_SPACE, write_search

HEAD_FACTOR_KEYS = {
    "factors": {"head": {"plain": {}, "deep": {"model.head": {"type": "multi_path"}}}}
}
STEP_SCHEDULE = {"train.steps": 100, "train.schedule": {"type": "step", "at": [40, 60]}}


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """A directory that the tests of this module share, so that the dataset is copied once."""
    return tmp_path_factory.mktemp("spaces")


def plan_first_search(file, *overrides, scale=1):
    """Plan the study in `file` and return the search of its first row."""
    return make_plan(load_study(file, overrides, scale), "fp32").row_plans[0]


def test_integer_bounds_give_integer_axis_only_for_count_keys(study_directory):
    space = {
        "train.batch": {"low": 2, "high": 8},
        "train.warmup": {"low": 0, "high": 4},
        "loss.box_weight": {"low": 1, "high": 3},
        "loss.beta": {"low": 1, "high": 3, "type": "int"},
    }
    axes = plan_first_search(write_search(study_directory, space)).space.axes
    assert {axis.key for axis in axes if not axis.is_integer} == {"loss.box_weight"}


@pytest.mark.parametrize(
    "schedules",
    [
        {"train.schedule": ["cosine", "step"]},
        {"train.schedule.type": {"choices": ["cosine", "step"]}},
        {"train": {"schedule": [{"type": "cosine"}, {"type": "step", "at": [1]}]}},
    ],
)
def test_milestones_are_sampled_only_for_step_schedule(study_directory, schedules):
    space = {
        "train.schedule.at.1": {"choices": [10, 20], "plus": "train.schedule.at.0"},
        "train.schedule.at.0": {
            **{"low": 40, "high": 70, "step": 10},
            "when": {"train.schedule.type": "step"},
        },
    }
    row = plan_first_search(
        write_search(study_directory, space | schedules, STEP_SCHEDULE), scale=0.5
    )
    probed_schedules = [runs[0].config.train.schedule.model_dump() for runs in row.probe_runs]
    assert [(s["type"], s.get("at")) for s in probed_schedules] == [
        ("cosine", None),
        *(("step", at) for at in ([20, 25], [35, 40], [20, 30])),
    ]


def test_factor_is_either_searched_or_expanded_to_rows(study_directory):
    plan = make_plan(
        load_study(write_search(study_directory, LEARNING_RATE_SPACE, keys=HEAD_FACTOR_KEYS)),
        "fp32",
    )
    assert [row.row.name for row in plan.row_plans] == ["baseline", "head=deep"]
    plan = make_plan(
        load_study(write_search(study_directory, {"head": "all"}, keys=HEAD_FACTOR_KEYS)), "fp32"
    )
    assert [run.config.model.head.type for run in plan.sample_runs] == ["plain", "multi_path"]
    assert len(plan.row_plans) == 1


@pytest.mark.parametrize(
    ("space", "search", "message"),
    [
        (
            {"train.lrr": [0.1]},
            {},
            "(search.space): train.lrr: unknown key; did you mean 'train.lr'",
        ),
        (
            {"train.lr": {"low": 1, "hihg": 2}},
            {},
            "train.lr.hihg: unknown key; did you mean 'high'",
        ),
        ({"train.lr": {"low": 1}}, {}, "search.space.train.lr.high: is required"),
        ({"train.lr": {"low": 2, "high": 1}}, {}, "should be below high"),
        ({"train.lr": {"low": 0, "high": 1, "log": True}}, {}, "above 0 on a log scale"),
        ({"train.lr": {"low": -1.0, "high": 1.0}}, {}, "train.lr: should be greater than 0"),
        ({"train.batch": {"low": 2, "high": 9, "step": 2}}, {}, "should divide high - low"),
        ({"train.lr": 0.1}, {}, "should be {low, high} or a list"),
        ({"train.lr": []}, {}, "has no choices"),
        ({"train.lr": [0.1, 0.1]}, {}, "lists a choice twice"),
        ({"train.schedule": ["step", "cosin"]}, {}, "did you mean 'cosine'"),
        ({"train.schedule.at.3": [5]}, {}, "has no such index"),
        ({"haed": "all"}, {}, "unknown factor; did you mean 'head'"),
        ({"head": ["plain", "deeep"]}, {}, "did you mean 'deep'"),
        ({"model.head": ["plain"]}, {}, "would undo what the factor 'head' sets"),
        ({"train.lr": {"choices": [1], "when": {"head": "dep"}}}, {}, "did you mean 'deep'"),
        ({"train.lr": {"choices": [1], "when": {"train.lr": 1}}}, {}, "depends on itself"),
        ({"seed": [1, 2]}, {}, "cannot be searched"),
        ({"data.eval": ["val", "test"]}, {}, "cannot be searched"),
        (
            LEARNING_RATE_SPACE,
            {"objective": "map"},
            "search.objective: protocol voc07 has no metric 'map'",
        ),
        (
            LEARNING_RATE_SPACE,
            {"objective": ["AP", "macs"], "pruner": "asha"},
            "needs one objective",
        ),
        (LEARNING_RATE_SPACE, {"pruner": "medain"}, "did you mean 'median'"),
        (LEARNING_RATE_SPACE, {"sampler": {"type": "tpee"}}, "did you mean 'tpe'"),
        (LEARNING_RATE_SPACE, {"trails": 3}, "did you mean 'search.trials'"),
        (LEARNING_RATE_SPACE, {"split": "vall"}, "did you mean 'val'"),
        ({"train.lr": [0.5]}, {"first": "base"}, "the base has train.lr 0.01, which is not in"),
    ],
)
def test_invalid_search_is_rejected_with_file_and_key(study_directory, cli, space, search, message):
    file = write_search(study_directory, space, keys=HEAD_FACTOR_KEYS, **search)
    result = cli("plan", file, "--store", study_directory / "store")
    assert result.returncode == 2
    assert message in result.stderr
    assert str(file) in result.stderr


def test_search_id_depends_on_definition_but_not_budget(study_directory):
    file = write_search(
        study_directory, LEARNING_RATE_SPACE | {"head": "all"}, keys=HEAD_FACTOR_KEYS
    )
    neutral_overrides = [
        "search.trials=99",
        "search.device_hours=1",
        "search.retrain=2",
        "train.lr=0.3",
    ]
    assert {plan_first_search(file, override).id for override in neutral_overrides} == {
        plan_first_search(file).id
    }
    overrides = [
        *("search.seed=1", "search.sampler=random", "search.pruner=asha", "search.objective=AP"),
        *("search.split=val", "search.length=0.5", "search.space.train.lr.high=0.1"),
        *("search.space.train.lr.log=false", "seeds=[0,1]", "train.batch=2", "eval.nms_iou=0.6"),
        *("data.holdout_seed=1", "factors.head.deep={model.head: {type: single_path}}"),
    ]
    ids = {
        plan_first_search(file).id,
        *(plan_first_search(file, override).id for override in overrides),
    }
    assert len(ids) == len(overrides) + 1


def test_trials_never_use_reported_test_split(study_directory):
    # With `data.train` unset, the default for a hold-out would be train and val together.
    row = plan_first_search(
        write_search(study_directory, set={"data.train": None, "data.eval": "val"})
    )
    data = row.probe_runs[0][0].config.data
    assert (data.train, data.eval) == ("train", "holdout")
    with pytest.raises(InputError, match="needs a test split apart"):
        plan_first_search(write_search(study_directory, set={"data.eval": "holdout"}, retrain=True))


@pytest.mark.parametrize(
    ("study", "milestones"),
    [("issd-schedules", [40_000, 60_000, 70_000]), ("lrf-schedules", [90, 120])],
)
def test_first_trial_uses_published_schedule(study, milestones):
    row = plan_first_search(study)
    assert [
        row.space.resolve_value(f"train.schedule.at.{n}", row.first_params)
        for n in range(len(milestones))
    ] == milestones


def test_plan_reports_search_step_bound_and_writes_nothing(tmp_path, cli):
    result = cli("plan", "quickstart-search", "--json", "--scale", 0.1, "--store", tmp_path / "s")
    summary = json.loads(result.stdout)
    assert summary["steps_to_run"] == (summary["search"]["trials"] + 2) * 27
    assert summary["search"]["rows"][0]["rungs"] == [9]
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    "objective", [{"AP": "minimize"}, {"AP": "min"}, {"metric": "AP", "direction": "minimize"}]
)
def test_objective_direction_accepts_three_notations(objective):
    search = SearchSpec.parse({"space": {"train.lr": [1, 2]}, "objective": objective})
    assert search.objective == {"AP": "minimize"}
