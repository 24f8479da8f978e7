"""Verdicts and reference rows in result tables."""

import pytest

from detectors.base.errors import InputError
from orchestrator.store.manifest import StudySummary
from orchestrator.tables.data_export import build_data_frame, build_table_json
from orchestrator.tables.output_files import render_table
from orchestrator.tables.paper.files import PaperRenderer
from tests.fake_stores import (
    create_store,
    load_table,
    make_manifest,
    simulate_detections,
    write_row,
    write_scored_rows,
    write_two_dataset_study,
)
from tests.orchestrator.tables.test_tables import get_cell_texts, get_columns
from tests.studies import run_locally, write_study


@pytest.fixture
def store(tmp_path):
    """An empty store."""
    return create_store(tmp_path)


def make_schedule_manifest(store, cells, **keys):
    """Return a manifest with a row for each (neck, schedule length, mean score) in `cells`."""
    rows = write_scored_rows(
        store, [({"neck": neck, "length": length}, mean) for neck, length, mean in cells]
    )
    outline = StudySummary(recipe="tiny", changes={}, conditions=("length",))
    return make_manifest(rows, **{"design": "grid"} | keys).model_copy(update={"outline": outline})


def test_verdicts_distinguish_better_worse_and_negligible(store):
    means = [({"m": name}, mean) for name, mean in zip("abcd", (0.5, 0.6, 0.4, 0.501), strict=True)]
    manifest = make_manifest(write_scored_rows(store, means), margin=1.5)
    assert get_cell_texts(get_columns(manifest, store)["Verdict"]) == [
        "reference",
        "better",
        "worse",
        "negligible",
    ]
    assert list(build_data_frame(load_table(manifest, store))["verdict"][1:]) == [
        "clear",
        "clear",
        "negligible",
    ]
    assert "up to 63% of a row's runs" in render_table(load_table(manifest, store), "md")


@pytest.mark.parametrize("name", ["first", "alike", "previous"])
def test_row_named_like_reference_keyword_is_not_reference(store, name):
    rows = write_scored_rows(store, [({"m": "a"}, 0.5), ({"m": "b"}, 0.6)])
    rows[1] = rows[1].model_copy(update={"name": name})
    manifest = make_manifest(rows).model_copy(
        update={"design": "cumulative"} if name == "previous" else {}
    )
    assert get_cell_texts(get_columns(manifest, store)["Verdict"]) == ["reference", "better"]


def test_inconclusive_verdict_names_dominant_noise(store):
    means = [({"m": "a"}, 0.5), ({"m": "b"}, 0.52)]
    table = load_table(make_manifest(write_scored_rows(store, means, spread=0.02)), store)
    difference = build_table_json(table)["rows"][1]["difference"]
    assert (difference["verdict"], difference["dominant_noise"]) == ("more_seeds", "seeds")
    assert "Seed noise dominates for 'b'" in render_table(table, "md")


@pytest.mark.parametrize("collapsed_outcomes", [["diverged"] * 3, simulate_detections(0.02, [9])])
def test_row_with_collapsed_seeds_is_unranked_and_unstable(store, collapsed_outcomes):
    rows = [
        write_row(store, "safe", simulate_detections(0.3, [0, 1, 2])),
        write_row(store, "bold", [*simulate_detections(1, [3, 4, 5]), *collapsed_outcomes]),
        write_row(store, "poor", simulate_detections(0.2, [6, 7, 8])),
    ]
    table_columns = get_columns(make_manifest(rows), store)
    assert [cell.style for cell in table_columns["mAP"]] == ["best", "", ""]
    assert (
        get_cell_texts(table_columns["Verdict"])[1],
        get_cell_texts(table_columns["95% interval"])[1],
    ) == ("unstable", "")


def test_row_is_compared_with_baseline_of_same_schedule(store):
    cells = [("a", "short", 0.3), ("a", "long", 0.5), ("b", "short", 0.35), ("b", "long", 0.45)]
    manifest = make_schedule_manifest(store, cells)
    table = load_table(manifest, store)
    assert table.references == {"a-long": "a-short", "b-short": "a-short", "b-long": "a-long"}
    assert table.differences["b-long"].estimate == pytest.approx(-0.05)
    assert get_cell_texts(get_columns(manifest, store, 1)["The gain"]) == ["reverses"]
    assert "mixes a change" not in render_table(table, "md")
    for confounded_manifest in (
        make_schedule_manifest(store, cells, reference="first"),
        make_schedule_manifest(store, cells[::3]),
    ):
        assert "For 'b-long', Δ mixes a change" in render_table(
            load_table(confounded_manifest, store), "md"
        )


def test_datasets_form_column_groups_with_overall_verdict(store):
    table = load_table(write_two_dataset_study(store), store)
    overall = table.overall_differences["fpn"]
    per_dataset = [table.differences[f"{name}: fpn"].test_result for name in ("cells", "cars")]
    assert overall.estimate == pytest.approx(0.01)
    assert overall.test_result.high - overall.test_result.low < min(
        test_result.high - test_result.low for test_result in per_dataset
    )
    text = render_table(table, "md")
    (line, _) = (line for line in text.splitlines() if line.startswith("| fpn"))
    assert "55.00" in line and "47.00" in line and "cells: mAP" in text
    assert "reverses" in text and "says nothing of other datasets" in text
    frame = build_data_frame(table)
    assert list(frame["mAP_mean"]) == pytest.approx([50, 55, 50, 47])
    assert list(frame["overall_delta"].fillna(0)) == pytest.approx([0, 1, 0, 1])


def test_overall_verdict_reports_reversal_between_datasets(store):
    table = load_table(write_two_dataset_study(store, margin=2), store)
    assert "negligible on average" in render_table(table, "md")
    assert "reverses" in render_table(table, "latex")


def test_methods_text_reports_missing_runs(store):
    table = load_table(make_manifest([write_row(store, "a", [0.5, "pending"])]), store)
    text = PaperRenderer(table).render_files()["methods.tex"]
    assert "not finished" in text and "(planned; 1 of the runs has no result)" in text


@pytest.mark.parametrize(
    ("intervals", "fragment"), [([2], ", keeping"), ([0, 2], "in some rows keeping")]
)
def test_methods_text_reports_checkpoint_selection_on_validation(tmp_path, intervals, fragment):
    settings = {"train.steps": 2, "data.val": "val"}
    factors = {"best": {"train.keep_best": intervals}}
    plan, store = run_locally(write_study(tmp_path, set=settings, factors=factors), tmp_path)
    text = PaperRenderer(load_table(plan.manifest, store)).render_files()["methods.tex"]
    assert f"{fragment} the weights that scored best on validation images" in " ".join(text.split())


def test_display_names_are_rendered_and_validated(store):
    names = {"neck": "Neck", "fpn": r"FPN$\times 2$", "cars": "UAVDT"}
    text = render_table(load_table(write_two_dataset_study(store, names=names), store), "terminal")
    assert all(name in text for name in ("Neck", "FPN× 2", "UAVDT: mAP"))
    for invalid_names, message in [
        ({"nek": "x"}, "did you mean 'neck'"),
        ({"fpn": "plain"}, "two rows the same name"),
        ({"fpn": r"$\input{secret}$"}, "not allowed in inline math"),
        ({"fpn": "$^^5cinput$"}, "not allowed in inline math"),
        ({"fpn": "$x_1_2$"}, "double or an empty"),
        ({"fpn": "$}{$"}, "are unbalanced"),
    ]:
        with pytest.raises(InputError, match=message):
            load_table(write_two_dataset_study(store, names=invalid_names), store)
