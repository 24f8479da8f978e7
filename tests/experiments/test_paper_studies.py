import json
from functools import cache
from itertools import product

import pytest

import experiments
from benchmarks.stability import collect_losses, is_stable, list_distinct_runs
from detectors.models.build import validate_detector
from orchestrator.planning.planner import make_plan
from orchestrator.results.published import load_published_table
from orchestrator.study.loader import load_study
from orchestrator.study.published_claims import load_claims
from orchestrator.study.recipes import list_built_in_names, load_config
from orchestrator.study.settings import has_key_overlap
from tests.detectors.small_transformers import SMALL_MODELS

PAPER_STUDIES = [
    *(f"{paper}-table{number}" for paper in ("issd", "lrf") for number in (1, 2, 3, 4)),
    "lrf-text",
    "lrf-errors",
]


@cache
def plan_rows(study, *overrides):
    """Plan `study` and return the first run of each row, keyed by row name."""
    plan = make_plan(load_study(study, overrides), "fp32")
    assert plan.warnings == []  # such as two rows with the same settings
    assert {tuple(run.config.seed for run in runs) for runs in plan.rows} == {(0, 1, 2)}
    return {runs[0].row.name: runs[0] for runs in plan.rows}


@pytest.mark.slow
@pytest.mark.parametrize("study", PAPER_STUDIES)
def test_paper_study_rows_build_at_reduced_size(study):
    for run in plan_rows(
        study, "model.size=64", "model.backbone.weights=null", "train.batch=2"
    ).values():
        model = run.config.model
        assert (model.size, model.backbone.options["weights"]) == (64, None)
        assert validate_detector(model, 3).anchors > 4 * 8 * 8


@pytest.mark.slow
@pytest.mark.parametrize("recipe", list_built_in_names(experiments.RECIPES))
def test_built_in_recipe_builds_at_its_default_size(recipe):
    model = load_config(recipe).model
    if model.detector:  # with a small model in place of the hub's
        model_type = recipe.replace("-", "_")
        overrides = [
            "model.detector.name=null",
            f"model.detector.config={json.dumps(SMALL_MODELS[model_type])}",
        ]
        assert validate_detector(load_config(recipe, overrides).model, 3).macs > 0
    else:
        assert validate_detector(model, 3).anchors > 0


def test_issd_ablation_rows_have_expected_parameter_counts_in_paper_order():
    runs = list(plan_rows("issd-table2").values())[:8]
    assert [validate_detector(run.config.model, 20).parameters for run in runs] == [
        *(30_743_704, 30_006_424, 35_540_120, 31_126_680),
        *(34_231_448, 42_883_224, 34_396_056, 43_047_832),
    ]


@pytest.mark.parametrize(
    "row_by_study",
    [
        {"issd-table1": "ISSD320", "issd-table4": "ISSD320 ResNet-101"},
        {"issd-table1": "ISSD512", "issd-table4": "ISSD512 ResNet-101"},
        {"issd-table2": "TALLER + multi-path + context", "issd-table4": "ISSD320 ResNet-50"},
        {"lrf-table1": "SSD300 VGG-16", "lrf-table2": "SSD", "lrf-text": "SSD"},
        {"lrf-table1": "LRF512 VGG-16", "lrf-errors": "LRF"},
        {"lrf-table2": "LSN", "lrf-text": "LSN"},
        {
            "lrf-table1": "LRF300 VGG-16",
            "lrf-table2": "LSN + bi-directional",
            "lrf-table3": "cascade / dense",
            "lrf-text": "LRF",
        },
    ],
)
def test_model_in_several_tables_has_one_run_id(row_by_study):
    assert len({plan_rows(study)[row].id for study, row in row_by_study.items()}) == 1


@pytest.mark.parametrize(
    ("study", "row", "batch", "learning_rate", "milestones", "steps"),
    [
        ("issd-table1", "SSD512", 32, 1e-3, [80_000, 100_000], 120_000),
        ("issd-table1", "ISSD320", 28, 1e-3, [40_000, 60_000, 70_000], 80_000),
        ("issd-table1", "ISSD512", 24, 1e-3, [60_000, 80_000, 90_000], 100_000),
        ("issd-table2", "baseline", 28, 1e-3, [40_000, 60_000, 70_000], 90_000),
        ("issd-table3", "ISSD", 24, 1e-3, [80_000, 100_000, 110_000], 120_000),
        ("lrf-table2", "SSD", 32, 1e-3, [280_000, 360_000], 400_000),
        ("lrf-table2", "LSN", 32, 2e-3, [90 * 3696.5, 120 * 3696.5], 160 * 3696.5),
        ("lrf-table4", "SSD", 32, 2e-3, [90 * 754.5, 120 * 754.5], 160 * 754.5),
    ],
)
def test_paper_study_schedule_matches_paper(study, row, batch, learning_rate, milestones, steps):
    train = plan_rows(study)[row].config.train
    assert (train.batch, train.lr) == (batch, learning_rate)
    actual = [*train.schedule.options["at"], train.steps]
    assert actual == pytest.approx([*milestones, steps], rel=1e-3)


def get_flat_settings(run):
    """Return the config of `run`, keyed by dotted path."""

    def flatten_settings(value, key):
        if not isinstance(value, dict):
            return {key: value}
        children = (
            flatten_settings(child, f"{key}.{name}".lstrip(".")) for name, child in value.items()
        )
        return {name: leaf for child_settings in children for name, leaf in child_settings.items()}

    return flatten_settings(run.config.model_dump(mode="json"), "")


def find_undeclared_differences(claim, pair):
    """Return the keys that differ between the rows of `pair` and that `claim` does not name."""
    first, second = (get_flat_settings(plan_rows(claim.study)[row]) for row in pair)
    differing_keys = {key for key in first | second if first.get(key) != second.get(key)}
    assert (
        all(any(has_key_overlap(key, name) for key in differing_keys) for name in claim.names)
        or claim.across
    )
    return {
        key for key in differing_keys if not any(has_key_overlap(key, name) for name in claim.names)
    }


@cache
def load_published_spec(study):
    """Return the `table.published` section of `study`."""
    return load_study(study).spec.table.published


@pytest.mark.parametrize("claim", load_claims(), ids=lambda claim: claim.claim)
def test_claim_pair_differs_only_in_declared_keys_and_has_published_gain(claim):
    spec, (row, other) = load_published_spec(claim.study), claim.pair
    assert claim.metric in load_study(claim.study).spec.table.metrics
    lines = spec.read_records()
    (row_line,) = spec.select_records(row, lines)
    if isinstance(other, dict):
        (other_line,) = [line for line in lines if other.items() <= line.items()]
        assert "quoted" in claim.across and row in plan_rows(claim.study)
    else:
        (other_line,) = spec.select_records(other, lines)
        assert bool(find_undeclared_differences(claim, claim.pair)) == bool(claim.across)
        assert bool(claim.like_for_like) == bool(claim.across)
        assert not find_undeclared_differences(claim, claim.like_for_like or claim.pair)
    published_gain = float(row_line[claim.metric.lower()]) - float(other_line[claim.metric.lower()])
    assert claim.gain == pytest.approx(published_gain, abs=0.011)


def test_every_gain_stated_in_papers_has_a_claim():
    stated_gains = {
        ("issd-table2", "mAP", gain) for gain in (2.46, 1.93, 1.22, 1.11, 4.79, 0.72, 1.19)
    }
    stated_gains |= {
        ("issd-table3", "mAP", 3.4),
        ("lrf-table1", "AP", 7.4),
        ("lrf-table4", "AP", 4.2),
    }
    stated_gains |= {("lrf-table2", "AP", 3.6)}
    assert stated_gains <= {(claim.study, claim.metric, claim.gain) for claim in load_claims()}

    row_by_variant = {
        labels["variant"]: row for row, labels in load_published_spec("lrf-text").rows.items()
    }
    claimed_gains = {
        (*c.pair, c.metric, c.gain) for c in load_claims() if c.study.startswith("lrf")
    }
    for line, metric in product(load_published_spec("lrf-text").read_records(), ("AP", "AP_small")):
        if gain := line[f"{metric.lower()}_gain"]:
            pair = row_by_variant[line["variant"]], row_by_variant[line["compared_with"]]
            assert (*pair, metric, float(gain)) in claimed_gains


def test_uavdt_rows_share_augmentation_and_ignore_region_settings():
    configs = [run.config for run in plan_rows("lrf-table4").values()]
    assert all(config.augment == configs[0].augment for config in configs)
    assert configs[0].augment.options["fall_back"] and all(c.eval.black_out for c in configs)


@pytest.mark.parametrize("study", ["issd-table2", "lrf-table2"])
def test_reduced_study_keeps_full_study_rows_and_has_caveat(study):
    full, reduced = plan_rows(study), plan_rows(f"{study}-reduced")
    assert {row: run.config.model for row, run in reduced.items()} == {
        row: run.config.model for row, run in full.items()
    }
    assert all(4 * run.chain.steps <= full[row].chain.steps for row, run in reduced.items())
    manifest = make_plan(load_study(f"{study}-reduced"), "fp32").manifest
    assert "this is a reduced form" in load_published_table(manifest, []).caveat


@pytest.mark.slow
def test_fpn_without_normalisation_has_stable_initial_losses(real_data):
    """A small form of `python -m benchmarks.stability`."""
    overrides = ["model.size=96", "train.steps=12"]
    overrides += ["model.backbone={name: resnet18, weights: timm/resnet18.tv_in1k}"]
    path = real_data / "voc2012_100/VOCdevkit"
    (run,) = (
        r for r in list_distinct_runs(["issd-table2"], path, overrides) if r.row.name == "FPN"
    )
    losses = collect_losses(run.config)
    assert len(losses) == 12 and is_stable(losses)
