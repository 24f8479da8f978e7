"""Valid edge-case input is accepted, and invalid input is rejected with a message."""

import json
import shutil
from pathlib import Path

import pytest

import detsweep
from detectors import plugins
from orchestrator.planning.planner import make_plan
from orchestrator.study.loader import load_study
from tests.studies import write_study

SCHEDULE_FACTOR = {"schedule": {"1x": {}, "1.5x": {"train.steps": 18}}}


def test_model_builds_smallest_fcos(cli):
    overrides = ["model.size=96", "model.backbone=tiny", "model.torchvision.width=32"]
    result = cli(
        "model", "fcos", "--classes", 3, "--json", *(f"--set={override}" for override in overrides)
    )
    assert json.loads(result.stdout)["total_ms"] > 0


def test_model_finds_plugin_in_working_directory(cli, tmp_path, monkeypatch):
    shutil.copy(Path(__file__).parents[3] / "examples/own-neck/gate.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    result = cli("model", "tiny", "--classes", 3, "--set", "model.neck.context=gate:ChannelGate")
    plugins.set_search_path(None)
    assert result.returncode == 0, result.stderr


def test_level_recipe_does_not_apply_its_splits_to_another_dataset(tmp_path):
    study = write_study(tmp_path, factors={"net": {"ssd": {}, "fcos": {"base": "fcos"}}})
    study.write_text(study.read_text().replace("data.train: train", "model.backbone: tiny"))
    study.write_text(study.read_text().replace("data.eval: test", "data.limit: 9"))
    ssd, fcos = make_plan(load_study(study), "fp32").runs
    assert (fcos.training_data, fcos.scored_on) == (ssd.training_data, ssd.scored_on)


@pytest.mark.parametrize(
    ("override", "expected_steps"),
    [
        ("design={rows: {schedule=1.5x: {schedule: 1.5x}}}", {"schedule=1.5x": 18}),
        ("design.rows.long={schedule: 1.5x}", {"long": 18}),
        ("factors.schedule.1.5x.train.steps=20", {"baseline": 12, "schedule=1.5x": 20}),
        (
            "factors={schedule: {2.5x: {train.steps: 30}}}",
            {"baseline": 12, "schedule=1.5x": 18, "schedule=2.5x": 30},
        ),
        ("table.reference={schedule=1.5x: baseline}", {"baseline": 12, "schedule=1.5x": 18}),
    ],
)
def test_override_preserves_dots_in_names(tmp_path, override, expected_steps):
    study = write_study(
        tmp_path, factors=SCHEDULE_FACTOR, design="grid", table={"reference": "first"}
    )
    plan = make_plan(load_study(study, [override]), "fp32")
    assert {run.row.name: run.chain.steps for run in plan.runs} == expected_steps


@pytest.mark.parametrize("keys", [{"base": "smal"}, {"factors": {"f": {"x": {"base": "smal"}}}}])
def test_load_study_rejects_unknown_recipe(tmp_path, keys):
    with pytest.raises(detsweep.InputError, match="did you mean 'small'"):
        detsweep.load_study(write_study(tmp_path, **keys))


def test_plan_rejects_yaml_aliases_nested_beyond_limit(cli, tmp_path):
    chain = "".join(f"  a{n}: &a{n} {{x: *a{n - 1}}}\n" for n in range(1, 1200))
    (tmp_path / "s.yaml").write_text("set:\n  a0: &a0 {x: 1}\n" + chain)
    result = cli("plan", tmp_path / "s.yaml")
    assert result.returncode == 2 and "nests over the limit" in result.stderr


def test_plan_rejects_learning_rate_overflow(cli, tmp_path):
    schedule = {"type": "step", "factor": 10, "at": list(range(1, 400))}
    result = cli(
        "plan", write_study(tmp_path, set={"train.steps": 500, "train.schedule": schedule})
    )
    assert (
        result.returncode == 2
        and "train.schedule.factor: raises the learning rate" in result.stderr
    )
