"""`load_results`, several compared metrics, and rows whose runs record only a result."""

import json
import shutil

import pytest

from detectors.base.errors import InputError
from detectors.evaluation.protocols import ERROR_METRICS, METRICS
from orchestrator.analysis.keys import MetricKey, RowKey
from orchestrator.report.loader import load_report
from orchestrator.results.loader import load_results
from orchestrator.results.seed_rounds import compute_seed_counts
from orchestrator.store.manifest import DetectionLimits, ImportedRow
from orchestrator.study.seeds import SeedRule
from orchestrator.study.table_spec import TableSpec
from orchestrator.tables.data_export import build_data_frame, build_table_json
from orchestrator.tables.output_files import render_latex_files, render_table
from orchestrator.tables.table import build_table
from orchestrator.tracking.run_hierarchy import build_run_groups
from tests import fake_stores as fake

FORMATS = ("md", "latex", "csv", "html", "terminal")
COCO_DATA = fake.DATA_REF.model_copy(update={"protocol": "coco"})
TWO_METRICS = {"metrics": ["AP75", "AP50"], "compare": ["AP50", "AP75"]}


@pytest.fixture
def store(tmp_path):
    """An empty store."""
    return fake.create_store(tmp_path)


def replace_table_options(manifest, **options):
    """Return a copy of `manifest` whose table has `options`."""
    return manifest.model_copy(update={"table": TableSpec.parse(options)})


def test_metric_keys_round_trip_and_have_components():
    names = {*ERROR_METRICS, *(name for names in METRICS.values() for name in names)}
    assert all(MetricKey.from_name(name).name == name for name in names)
    assert MetricKey.from_name("Loc_small", "x") == ("AP", None, "small", "Loc", "x")
    assert MetricKey.from_class("fps", "x").is_accuracy


def test_results_load_by_name_and_render_without_the_store(store, tmp_path):
    store.write_manifest(fake.write_two_dataset_study(store), "0" * 16)
    with pytest.raises(InputError, match="did you mean 'toy'"):
        load_results(store, "toys")
    results = load_results(store, "toy", with_trial_outcomes=True)
    shutil.rmtree(tmp_path / "store")
    key = RowKey("fpn", "cars"), MetricKey("mAP", context="cars test, voc07")
    assert results.scores[key].mean == pytest.approx(0.47)
    assert results.differences[key].estimate == pytest.approx(-0.03)
    with pytest.raises(TypeError):
        results.rows[0].scores[key[1]] = None
    table = build_table(results)
    assert all("47" in render_table(table, output_format) for output_format in FORMATS)
    assert b"We used 3 seeds" in render_latex_files(table)["methods.tex"]
    assert len(build_run_groups(results, is_final=True)) == 4


def test_compared_metrics_share_one_multiple_testing_correction(store):
    cells = [{"neck": neck, "head": head} for neck in ("none", "fpn") for head in ("off", "on")]
    row_refs = []
    for index, levels in enumerate(cells):
        detections = fake.simulate_detections(
            0.2 if index < 2 else 1, range(3 * index, 3 * index + 3)
        )
        row_refs.append(
            fake.write_row(store, "-".join(levels.values()), detections, levels, COCO_DATA)
        )
    manifest = fake.make_manifest(row_refs, "grid", **TWO_METRICS)
    table = fake.load_table(manifest, store)
    frame, rows = build_data_frame(table), build_table_json(table)["rows"]
    for index, (name, prefix) in enumerate([("AP50", ""), ("AP75", "AP75_")]):
        single = fake.load_table(replace_table_options(manifest, metrics=[name]), store)
        expected = build_data_frame(single)
        for column in ("delta", "delta_low", "delta_high"):
            assert frame[prefix + column][1:].tolist() == expected[column][1:].tolist()
        ratios = (frame[f"{prefix}p_adjusted"] / expected["p_adjusted"])[1:]
        assert ratios.min() >= 1
        assert name != "AP50" or ratios.max() > 1
        assert rows[2]["differences"][index]["metric"] == name
        assert len(table.comparisons) == 2 * len(single.comparisons)
    assert rows[2]["difference"] == rows[2]["differences"][0]
    assert all(f"Δ {name}" in render_table(table, "md") for name in ("AP50", "AP75"))
    files = render_latex_files(table)
    assert all(key in files["numbers.tex"] for key in (b"on/delta}", b"on/AP75-delta}"))
    assert b"correction for 12 comparisons" in files["methods.tex"]
    assert files["effects.tex"].count(rb"\label{tab:toy-effects}") == 1
    plot_names = {plot.name for plot in load_report(manifest, store).plots}
    assert plot_names >= {"differences", "differences-AP75"}


def test_each_metric_has_overall_difference(store):
    rows = []
    for dataset in ("cells", "cars"):
        data = COCO_DATA.model_copy(update={"name": dataset, "digest": dataset})
        for method, fraction in (("a", 0.3), ("b", 1)):
            row = fake.write_row(
                store, f"{dataset}: {method}", fake.simulate_detections(fraction, [0, 1]), data=data
            )
            rows.append(row.model_copy(update={"dataset": dataset}))
    table = fake.load_table(fake.make_manifest(rows, **TWO_METRICS), store)
    assert [item["metric"] for item in build_table_json(table)["overall"]] == ["AP50", "AP75"]
    frame = build_data_frame(table)
    assert frame["AP75_overall_delta"][1] == pytest.approx(frame["AP75_delta"].mean())
    assert "Mean Δ in AP75" in render_table(table, "md")
    assert b"overall-b/AP75-delta}" in render_latex_files(table)["numbers.tex"]


def test_every_compared_metric_is_validated():
    with pytest.raises(InputError, match=r"one of table\.metrics"):
        TableSpec.parse({"metrics": ["mAP"], "compare": ["mAP", "AP75"]})


def make_result_only_row(store, name, outcomes):
    """Return a row whose runs have a result but no steps or model statistics."""
    row = fake.write_row(
        store, name, outcomes, data=COCO_DATA, parameters=None, macs=None, train_images=None
    )
    runs = tuple(run.model_copy(update={"steps": 0}) for run in row.runs)
    return row.model_copy(update={"runs": runs})


def add_result_file_row(store, manifest):
    """Return `manifest` with an added row of two external result files."""
    row = make_result_only_row(store, "files", fake.simulate_detections(0.5, [7, 8]))
    limits = DetectionLimits(lowest_score=0.3, most_per_image=100)
    record = ImportedRow(files=("0.json", "1.json"), cuts=(limits,) * 2, images_missed=(0, 0))
    return manifest.model_copy(
        update={"rows": (*manifest.rows, row), "imported": {"files": record}}
    )


def test_rows_with_only_results_render_in_every_output(store):
    rows = [make_result_only_row(store, name, fake.simulate_detections(1, [0, 1])) for name in "ab"]
    manifest = add_result_file_row(store, fake.make_manifest(rows, metrics=["AP", "cost"]))
    results = load_results(store, manifest, with_trial_outcomes=True)
    table = build_table(results)
    outputs = [render_table(table, output_format) for output_format in FORMATS]
    outputs += [json.dumps(build_table_json(table)), load_report(manifest, store).render_html()]
    outputs += [content.decode() for content in render_latex_files(table).values()]
    assert not any(text in "".join(outputs) for text in ("not timed", "were trained", "cut off"))
    assert build_data_frame(table)["source"].tolist() == [
        "measured",
        "measured",
        "trained elsewhere",
    ]
    assert [run_group.parent.status for run_group in build_run_groups(results, is_final=True)] == [
        "FINISHED"
    ] * 3


@pytest.mark.parametrize("options", [{}, TWO_METRICS])
def test_seed_rule_extends_all_rows_but_those_with_fixed_seeds(store, options):
    rows = [
        make_result_only_row(
            store, name, [*fake.simulate_detections(0.5, seeds), "pending", "pending"]
        )
        for name, seeds in (("a", [0, 1]), ("b", [2, 3]))
    ]
    manifest = add_result_file_row(store, fake.make_manifest(rows, **options))
    manifest = manifest.model_copy(update={"seed_rule": SeedRule(first=2, most=4)})
    assert compute_seed_counts(manifest, store) == ({"a": 3, "b": 3}, False)
