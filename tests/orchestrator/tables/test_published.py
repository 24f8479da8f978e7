"""Published values alongside measured ones in a table."""

import json

import pytest

import experiments
from detectors.base.errors import InputError
from orchestrator.planning.planner import make_plan
from orchestrator.store import Store
from orchestrator.study.loader import load_study
from orchestrator.study.recipes import read_yaml_mapping
from orchestrator.study.table_spec import TableSpec
from orchestrator.tables.data_export import build_data_frame
from orchestrator.tables.layouts import build_layout
from orchestrator.tables.output_files import render_table
from tests.fake_stores import DATA_REF, create_store, load_table, make_manifest, write_row

# Each study's main metric, and its published value for each row (0 if there is none).
PUBLISHED_VALUES = {
    "issd-table1": ("mAP", [77.5, 79.5, 77.1, 78.8, 79.0, 80.6, 81.6, 82.0]),
    "issd-table2": ("mAP", [71.98, 74.44, 73.91, 75.66, 76.77, 77.49, 78.03, 78.68, 0]),
    "issd-table3": ("mAP", [81.0]),
    "issd-table4": ("fps", [31.3, 20.5, 15.1]),
    "lrf-table1": ("AP", [25.3, 0, 32.0, 28.0, 0, 34.3, 28.8, 0, 36.2, 31.2, 0, 37.3]),
    "lrf-table2": ("AP", [25.3, 0, 0, 28.9, 31.9]),
    "lrf-table3": ("AP", [31.0, 31.3, 29.6, 31.9, 0, 0, 0, 0]),
    "lrf-table4": ("AP", [33.62, 33.95, 0, 37.81]),
    "lrf-text": ("AP", [25.3, 0, 27.5, 0, 28.9, 26.8, 29.9, 31.9, 27.3, 0, 29.3]),
    "lrf-errors": ("C50", [48.2, 0, 56.0]),
}
PUBLISHED_SPEC = {
    "file": "issd_table4_speed.csv",
    "source": "a paper",
    "protocol": "voc07",
    "train_images": 100,
    "test_images": 60,
    "labels": ["method"],
    "rows": {"ours": {"method": "ISSD512"}},
}


def make_table(directory, published=None, data=DATA_REF, **keys):
    """Return a two-row table with `PUBLISHED_SPEC`, updated with `published`."""
    store = create_store(directory)
    rows = [write_row(store, "ours", [0.5], data=data), write_row(store, "other", [0.4], data=data)]
    published_spec = PUBLISHED_SPEC | (published or {})
    return load_table(make_manifest(rows, metrics=["mAP"], published=published_spec, **keys), store)


@pytest.mark.parametrize("study", PUBLISHED_VALUES)
def test_published_values_align_with_their_rows(study, tmp_path):
    metric, values = PUBLISHED_VALUES[study]
    table = load_table(make_plan(load_study(study), "fp32").manifest, create_store(tmp_path))
    measured = build_data_frame(table).query("source == 'measured'")
    assert list(measured[f"{metric}_published"].fillna(0)) == values
    assert not table.warnings


def test_published_values_have_separate_columns_and_are_never_best(tmp_path):
    table = make_table(tmp_path)
    for column in (
        column for subtable in build_layout(table).subtables for column in subtable.value_columns
    ):
        published = {cell.style == "quoted" for cell in column.cells if cell.text}
        assert len(published) == 1
    assert "**50.00**" in render_table(table, "md") and "*(82.0)*" in render_table(table, "md")
    published = build_data_frame(table).query("source == 'quoted'")
    assert len(published) == 9 and published["mAP_mean"].isna().all()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"scale": 0.5}, "scaled by 0.5"),
        ({"overridden": ("data.path", "train.lr")}, "settings differ (train.lr)"),
        ({"data": DATA_REF.model_copy(update={"protocol": "voc12"})}, "protocol is voc12"),
        ({"published": {"test_images": 4952}}, "tested on 60 images"),
        ({"published": {"train_images": 5011}}, "trained on 100 images"),
    ],
)
def test_deviation_from_paper_is_stated_in_every_format(tmp_path, keys, reason):
    table = make_table(tmp_path, **keys)
    assert reason in table.published_table.caveat
    for output_format in ("md", "latex", "csv", "html", "terminal"):
        assert "Not comparable" in render_table(table, output_format)


def test_paths_seeds_and_resources_are_not_deviations(tmp_path):
    assert not make_table(tmp_path, overridden=("data.path", "seeds", "resources.workers")).warnings


def test_row_selector_must_match_exactly_one_published_row():
    with pytest.raises(InputError, match="picks 2 lines"):
        TableSpec.parse({"published": PUBLISHED_SPEC | {"rows": {"ours": {"method": "ISSD320"}}}})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, None),
        ({"resources.workers": 2}, None),
        ({"train.lr": 0.5}, "settings differ (train.lr)"),
    ],
)
def test_edited_copy_of_paper_study_is_not_comparable(tmp_path, settings, expected):
    document = read_yaml_mapping(experiments.STUDIES / "issd-table2.yaml")
    (tmp_path / "copy.yaml").write_text(json.dumps(document | {"set": settings}))
    manifest = make_plan(load_study(tmp_path / "copy.yaml"), "fp32").manifest
    caveat = load_table(manifest, Store(tmp_path / "store")).published_table.caveat
    assert caveat == (expected and f"Not comparable with the published figures: {expected}.")
