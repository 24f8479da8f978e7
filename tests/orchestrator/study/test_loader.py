"""Loading of study files, tested through `detsweep plan`."""

import json

import pytest

from tests.studies import write_study

FACTORS = {
    "rate": {"low": {}, "mid": {"train.lr": 0.02}, "high": {"train.lr": 0.03}},
    "head": {"plain": {}, "deep": {"model.head": {"type": "single_path", "width": 4}}},
}


@pytest.fixture
def plan_command(cli, tmp_path):
    """A function that writes a study, appends `text`, and runs `plan --json` on it."""

    def run_plan(*arguments, text=None, **keys):
        file = write_study(tmp_path, **keys)
        if text:
            file.write_text(file.read_text() + text)
        return cli("plan", file, "--store", tmp_path / "store", "--json", *arguments)

    return run_plan


@pytest.fixture
def planned_runs(plan_command):
    """Like `plan_command`, but the function asserts success and returns the runs."""

    def list_runs(*arguments, **keys):
        result = plan_command(*arguments, **keys)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["runs"]

    return list_runs


@pytest.mark.parametrize(
    ("keys", "expected_levels"),
    [
        ({}, "low plain, low deep, mid plain, mid deep, high plain, high deep"),
        ({"design": "one_at_a_time"}, "low plain, mid plain, high plain, low deep"),
        ({"design": "leave_one_out"}, "high deep, low deep, high plain"),
        ({"design": "cumulative"}, "low plain, mid plain, high plain, high deep"),
        ({"design": {"rows": {"A": {}, "B": {"head": "deep"}}}}, "low plain, low deep"),
        (
            {"exclude": [{"rate": "mid"}, {"rate": "low", "head": "deep"}]},
            "low plain, high plain, high deep",
        ),
    ],
)
def test_design_expands_to_expected_rows(planned_runs, keys, expected_levels):
    run_records = planned_runs(factors=FACTORS, **keys)
    assert ", ".join(" ".join(run["levels"].values()) for run in run_records) == expected_levels
    assert len({run["id"] for run in run_records}) == len(run_records)


def test_on_and_off_parse_as_level_names_and_1e_3_as_number(planned_runs):
    text = "factors:\n  slow:\n    off:\n    on: {train.lr: 1e-3}\nexclude: [{slow: off}]\n"
    (run,) = planned_runs(text=text)
    assert run["levels"] == {"slow": "on"}
    assert run["id"] == planned_runs(set={"train.lr": 0.001})[0]["id"]


@pytest.mark.parametrize(
    "override",
    [
        "name=other",
        "train.steps=12.0",
        "train.log_every=5",
        "train.checkpoint_every=3",
        "resources.workers=2",
        "eval.nms_iou=0.6",
        "data.eval=val",
        "train.schedule={type: step, at: [12, 99]}",
        "model.head=plain",
        "loss={type: multibox, match_iou: 0.5}",
        "train={batch: 4}",
    ],
)
def test_setting_that_does_not_affect_weights_keeps_run_id(planned_runs, override):
    assert planned_runs("--set", override)[0]["id"] == planned_runs()[0]["id"]


def test_setting_that_affects_weights_changes_run_id(planned_runs):
    overrides = ["seeds=[1]", "train.steps=13", "train.batch=5", "train.lr=0.011", "train.warmup=1"]
    overrides += ["train.ema=0.9", "train.clip_norm=1", "train.freeze_bn=all", "train.accumulate=2"]
    overrides += ["train.optimizer.weight_decay=0.123", "train.schedule=cosine", "model.size=64"]
    overrides += ["loss.match_iou=0.4", "augment.hue=3", "data.train=val", "model.backbone.depth=2"]
    overrides += ["model.neck.pyramid=top_down", "train.precision=bf16"]
    run_ids = [
        planned_runs("--set", "train.precision=fp32", "--set", override)[0]["id"]
        for override in overrides
    ]
    assert (
        len({*run_ids, planned_runs("--set", "train.precision=fp32")[0]["id"]})
        == len(overrides) + 1
    )


def test_blank_key_keeps_default(planned_runs):
    assert planned_runs(text="description:\nfactors:\nexclude:\ntable:\n") == planned_runs()


def test_numbers_are_valid_level_names(planned_runs):
    text = "factors:\n  lr: {1e-3: {train.lr: 1e-3}, 1e-2: {}}\nexclude: [{lr: 1e-2}]\n"
    assert [run["levels"] for run in planned_runs(text=text)] == [{"lr": "1e-3"}]


def test_overriding_length_unit_keeps_warmup_and_milestone_units(planned_runs):
    def make_settings(warmup, milestone, **length):
        return {
            "train": {"warmup": warmup, "schedule": {"type": "step", "at": [milestone]}, **length}
        }

    # An epoch is 6 steps.
    (expected,) = planned_runs(set=make_settings(6, 12, steps=18))
    assert planned_runs("--set", "train.epochs=3", set=make_settings(6, 12, steps=5)) == [expected]
    assert planned_runs("--set", "train.steps=18", set=make_settings(1, 2, epochs=9)) == [expected]
    options = ("--set", "train.warmup=1", "--set", "train.epochs=3")
    assert planned_runs(*options, set=make_settings(4, 12, steps=5)) == [expected]


def test_mapping_with_type_replaces_and_mapping_without_type_merges(planned_runs):
    wide = {"model.head": {"type": "single_path", "width": 4, "outputs": 8}}
    replaced = planned_runs("--set", "model.head={type: single_path, width: 6}", set=wide)
    merged = planned_runs("--set", "model.head={width: 6}", set=wide)
    assert (
        replaced[0]["id"]
        == planned_runs(set={"model.head": {"type": "single_path", "width": 6}})[0]["id"]
    )
    assert (
        merged[0]["id"]
        == planned_runs(set=wide | {"model.head.width": 6})[0]["id"]
        != replaced[0]["id"]
    )


def test_scale_multiplies_steps_warmup_and_milestones(planned_runs):
    def make_settings(steps, warmup, milestone):
        schedule = {"type": "step", "at": [milestone]}
        return {"train.steps": steps, "train.warmup": warmup, "train.schedule": schedule}

    scaled = planned_runs("--scale", "0.1", set=make_settings(200, 30, 150))
    assert scaled[0]["id"] == planned_runs(set=make_settings(20, 3, 15))[0]["id"]


def test_local_recipe_can_extend_built_in_recipe(planned_runs, tmp_path):
    (tmp_path / "mine.yaml").write_text("base: tiny\nset: {train.ema: 0.9}\n")
    assert planned_runs(base="mine.yaml")[0]["id"] == planned_runs(set={"train.ema": 0.9})[0]["id"]


@pytest.mark.parametrize(
    ("keys", "key", "hint"),
    [
        ({"set": {"train.stpes": 5}}, "train.stpes", "did you mean 'train.steps'?"),
        ({"set": {"trian.steps": 5}}, "trian", "did you mean 'train'?"),
        ({"seed": [1]}, "seed", "did you mean 'seeds'?"),
        ({"set": {"resources.wokers": 2}}, "resources.wokers", "'resources.workers'"),
        ({"set": {"model.neck.pyramd": "top_down"}}, "model.neck.pyramd", "'model.neck.pyramid'"),
        ({"set": {"model.head": {"type": "multipath"}}}, "model.head.type", "'multi_path'"),
        ({"set": {"model.head": {"type": "multi_path", "pats": 2}}}, "model.head.pats", "paths'"),
        ({"set": {"train.steps": "many"}}, "train.steps", "integer, not 'many'"),
        ({"set": {"train.steps": True}}, "train.steps", "number, not true"),
        ({"set": {"train.lr": -1}}, "train.lr", "greater than 0"),
        ({"set": {"train.lr.peak": 1}}, "train.lr.peak", "no such key"),
        ({"set": {"train.precision": "bf61"}}, "train.precision", "'bf16'"),
        ({"set": {"train.batch": 1, "model.size": 32}}, "train.batch", "1x1 feature map"),
        ({"set": {"train.batch": 2, "resources.workers": 3}}, "train.batch", "3 workers"),
        ({"set": {"data.path": "nowhere"}}, "data.path", "nowhere"),
        ({"set": {"data.train": "trian"}}, "data.train", "'train'"),
        ({"set": {"data.path": "~nobody-here/x"}}, "data.path", "nobody-here"),
        ({"set": {"train.warmup": 1e300}}, "train.warmup", "limit of 100,000,000"),
        ({"set": {"seed": 3}}, "seed", "'seeds'"),
        ({"seeds": [1, 1]}, "seeds", "twice"),
        ({"seeds": 3}, "seeds", "should be a list"),
        ({"base": "tinny"}, "base", "did you mean 'tiny'?"),
        ({"design": "cumulativ"}, "design", "did you mean 'cumulative'?"),
        ({"table": {"metrics": ["map"]}}, "table.metrics", "did you mean 'mAP'?"),
        ({"factors": FACTORS, "exclude": [{"head": "dep"}]}, "exclude.0.head", "'deep'"),
        ({"factors": FACTORS | {"again": {"a": {"train": {"lr": 1}}}}}, "train.lr", "two factors"),
        ({"factors": {"f": {"a": {"train.lrr": 1}}}}, "(factors.f.a): train.lrr", "'train.lr'"),
        (
            {"factors": {f"f{n}": {"a": {}, "b": {}} for n in range(40)}},
            "design",
            "limit of 100,000",
        ),
        ({"text": "seeds: [0]\nseeds: [1]\n"}, "seeds", "duplicate key"),
    ],
)
def test_invalid_study_gives_one_line_error_with_file_and_key(
    plan_command, tmp_path, keys, key, hint
):
    result = plan_command(**keys)
    assert (result.returncode, result.stdout) == (2, "")
    (message,) = result.stderr.splitlines()
    assert "study.yaml" in message and f"{key}: " in message and hint in message
    assert not (tmp_path / "store").exists()


def test_invalid_override_error_names_set_option(plan_command):
    assert (
        "study.yaml (--set): train.step: unknown key"
        in plan_command("--set", "train.step=1").stderr
    )
    assert "expected KEY=VALUE" in plan_command("--set", "train.steps").stderr


def test_misspelled_study_name_gets_suggestion(cli):
    result = cli("plan", "quikstart")
    assert result.returncode == 2 and "did you mean 'quickstart'?" in result.stderr
