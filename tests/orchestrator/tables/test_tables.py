"""The content and output formats of result tables."""

import csv
import io
import json
import re
import statistics
import subprocess
import sys
from html import unescape

import pytest
from markdown_it import MarkdownIt

from detectors.base.errors import InputError
from detectors.base.storage import Location
from orchestrator.execution.publish import publish_table
from orchestrator.store.records import Latency
from orchestrator.study.table_spec import TableSpec
from orchestrator.tables.data_export import build_data_frame, build_effects_frame, build_table_json
from orchestrator.tables.layouts import build_layout
from orchestrator.tables.output_files import render_table
from tests.fake_stores import (
    DATA_REF,
    SPECIAL_CHARACTER_NAMES,
    create_store,
    load_table,
    make_manifest,
    simulate_detections,
    write_grid_study,
    write_row,
    write_search_study,
)

FORMATS = ("md", "latex", "csv", "html", "terminal")


@pytest.fixture
def store(tmp_path):
    """An empty store."""
    return create_store(tmp_path)


def get_columns(manifest, store, subtable_index=0):
    """Return the cells of each column of the subtable at `subtable_index`, by heading."""
    subtable = build_layout(load_table(manifest, store)).subtables[subtable_index]
    return {column.heading: column.cells for column in subtable.columns}


def get_cell_texts(cells):
    """Return the text of each of `cells`, with its suffix."""
    return [cell.text + cell.suffix for cell in cells]


def test_cell_shows_mean_and_sample_std_except_for_single_seed(store):
    values = [0.71, 0.745, 0.7]
    manifest = make_manifest([write_row(store, "three", values), write_row(store, "one", [0.5])])
    assert get_cell_texts(get_columns(manifest, store)["mAP"]) == ["71.83 ± 2.36", "50.00"]
    three_seeds, single_seed = csv.DictReader(
        io.StringIO(render_table(load_table(manifest, store), "csv"))
    )
    assert float(three_seeds["mAP_mean"]) == pytest.approx(100 * statistics.mean(values))
    assert float(three_seeds["mAP_std"]) == pytest.approx(100 * statistics.stdev(values))
    assert (three_seeds["mAP_n"], single_seed["mAP_n"], single_seed["mAP_std"]) == ("3", "1", "")
    assert float(single_seed["delta"]) == pytest.approx(50 - 100 * statistics.mean(values))


def test_unfinished_cells_show_run_states(store):
    outcomes = [["pending"] * 2, ["failed"] * 2, ["diverged", "failed"], [0.5, "diverged"]]
    table_columns = get_columns(
        make_manifest([write_row(store, str(o), o) for o in outcomes]), store
    )
    assert get_cell_texts(table_columns["mAP"]) == [
        "pending",
        "failed",
        "diverged, failed",
        "50.00†",
    ]
    assert get_cell_texts(table_columns["n"]) == ["0/2", "0/2", "0/2", "1/2 (1 diverged)"]


def test_undefined_metric_is_shown_as_not_available(store):
    rows = [write_row(store, "a", [0.5], metrics={"mAP": 0.5, "AP_large": None})]
    assert get_cell_texts(
        get_columns(make_manifest(rows, metrics=["AP_large"]), store)["AP_large"]
    ) == ["n/a"]


def test_ranking_uses_rounded_values_and_metric_direction(store):
    pairs = [(0.80001, 4), (0.80004, 3), (0.7, 1), (0.6, 2)]
    rows = [write_row(store, f"r{size}", [ap], parameters=size * 10**6) for ap, size in pairs]
    table_columns = get_columns(make_manifest(rows, metrics=["mAP", "parameters", "macs"]), store)
    assert [cell.style for cell in table_columns["mAP"]] == ["best", "best", "second", ""]
    assert [cell.style for cell in table_columns["Params (M)"]] == ["", "", "best", "second"]
    assert {cell.style for cell in table_columns["MACs (G)"]} == {""}


@pytest.mark.parametrize("change", [{"protocol": "voc12"}, {"digest": "other"}])
def test_each_protocol_and_test_set_has_separate_column(store, change):
    rows = [
        write_row(store, "a", [0.5]),
        write_row(store, "b", [0.9], data=DATA_REF.model_copy(update=change)),
    ]
    table_columns = get_columns(make_manifest(rows), store)
    assert [get_cell_texts(v) for k, v in table_columns.items() if "mAP" in k] == [
        ["50.00", ""],
        ["", "90.00"],
    ]
    assert not load_table(make_manifest(rows), store).comparisons


def test_latencies_of_two_devices_are_not_averaged(store):
    timed_row = write_row(store, "a", [0.5, 0.6, 0.7])
    for run, device, ms in zip(timed_row.runs, ("A100", "A100", "T4"), (10, 12, 50), strict=True):
        timing = Latency(device=device, threads=1, precision="fp32", forward_ms=ms, total_ms=ms)
        store.get_evaluation_directory(run).get_latency_file().write(timing)
    table_columns = get_columns(
        make_manifest([timed_row, write_row(store, "b", [0.5])], metrics=["latency_ms"]), store
    )
    assert get_cell_texts(table_columns["Time (ms) (A100, 1 thread)"]) == ["10.00", "not timed"]
    assert get_cell_texts(table_columns["Time (ms) (T4, 1 thread)"]) == ["50.00", "not timed"]


@pytest.mark.parametrize("metric", ["latency_ms", "fps"])
@pytest.mark.parametrize(
    ("timings", "styles"),
    [
        ([(4, "a"), (6, "b"), (9, "c")], ["best", "second", ""]),
        ([(4, "a"), (6, "b"), (6.5, "c")], ["best", "", ""]),
        ([(4, "a"), (4.5, "b"), (9, "c")], ["", "", ""]),
        ([(4, "a"), (6, "a"), (9, "c")], ["best", "best", ""]),
    ],
)
def test_speeds_are_ranked_only_if_ranges_do_not_overlap(store, metric, timings, styles):
    rows = [write_row(store, name, [0.5, 0.6]) for name in "xyz"]
    for timed_row, (ms, network) in zip(rows, timings, strict=True):
        latency_values = {"forward_ms": 1, "total_ms": ms, "spread_ms": (ms - 0.5, ms + 1)}
        timing = Latency(
            device="T4", threads=1, precision="fp32", network=network, **latency_values
        )
        store.get_evaluation_directory(timed_row.runs[0]).get_latency_file().write(timing)
    table_columns = get_columns(make_manifest(rows, metrics=[metric]), store)
    heading, expected_text = {
        "latency_ms": ("Time (ms)", "4.00 [3.50, 5.00]"),
        "fps": ("FPS", "250.00 [200.00, 285.71]"),
    }[metric]
    assert get_cell_texts(table_columns[heading])[0] == expected_text
    assert [cell.style for cell in table_columns[heading]] == styles


def test_flops_are_twice_macs_with_explanatory_note(store):
    manifest = make_manifest([write_row(store, "a", [0.5, 0.6])], metrics=["macs", "flops"])
    table_columns = get_columns(manifest, store)
    assert (
        get_cell_texts(table_columns["MACs (G)"]),
        get_cell_texts(table_columns["FLOPs (G)"]),
    ) == (["3.00"], ["6.00"])
    for output_format in ("md", "latex"):
        assert "two for each multiply-add" in render_table(
            load_table(manifest, store), output_format
        )


def test_real_gain_is_clear_and_noise_is_not(store):
    table = load_table(write_grid_study(store), store)
    frame = build_data_frame(table).set_index("row")
    means = frame["mAP_mean"]
    assert frame.loc["fpn-off", "delta"] == pytest.approx(means["fpn-off"] - means["none-off"])
    assert frame.loc["fpn-off", "verdict"] == "clear"
    assert frame.loc["none-on", "delta_low"] < 0 < frame.loc["none-on", "delta_high"]
    effects = build_effects_frame(table).set_index("effect")
    interaction = means["fpn-on"] - means["fpn-off"] - means["none-on"] + means["none-off"]
    assert effects.loc["pyramid=fpn × head=on", "delta"] == pytest.approx(interaction)
    assert list(effects["verdict"] == "clear") == [True, False, False]
    assert max(map(len, publish_table(table.manifest, store).splitlines())) <= 104


def test_single_seed_table_notes_missing_seed_noise(store):
    rows = [
        write_row(store, "a", simulate_detections(0.2, [0])),
        write_row(store, "b", simulate_detections(1, [1])),
    ]
    assert "seed noise is not covered" in publish_table(make_manifest(rows), store)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {"b": "a", "c": "a"}),
        ({"design": "cumulative"}, {"b": "a", "c": "b"}),
        ({"reference": "c"}, {"a": "c", "b": "c"}),
        ({"reference": {"c": "b"}}, {"b": "a", "c": "b"}),
    ],
)
def test_reference_rows_follow_design_and_reference_option(store, keys, expected):
    table = load_table(
        make_manifest([write_row(store, name, [0.5]) for name in "abc"], **keys), store
    )
    assert {name: item.reference_name for name, item in table.differences.items()} == expected


def test_resampled_values_are_cached_if_store_is_writable(store, monkeypatch):
    manifest = write_grid_study(store)

    def reject_write(*_):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(Location, "write_bytes", reject_write)
        read_only = build_table_json(load_table(manifest, store))
    assert build_table_json(load_table(manifest, store)) == read_only
    for run in manifest.runs:
        (store.get_evaluation_directory(run).root / "matches-voc07.safetensors").remove()
    assert build_table_json(load_table(manifest, store)) == read_only
    assert read_only["rows"][1]["difference"]["low"] < 0


def test_checks_layout_renders_normal_and_transposed(store):
    table_columns = get_columns(write_grid_study(store, layout="checks"), store)
    assert (
        get_cell_texts(table_columns["pyramid=fpn"]),
        get_cell_texts(table_columns["head"]),
    ) == (
        ["", "", "✓", "✓"],
        ["", "✓"] * 2,
    )
    transposed_columns = get_columns(
        write_grid_study(store, layout="checks", transpose=True), store
    )
    assert get_cell_texts(transposed_columns["#"])[:3] == ["pyramid=fpn", "head", "mAP"]
    assert get_cell_texts(transposed_columns["3"])[:3] == [
        "✓",
        "",
        get_cell_texts(table_columns["mAP"])[2],
    ]


@pytest.mark.parametrize(("class_count", "heading"), [(20, "c7"), (80, "b")])
def test_many_classes_get_separate_subtable(store, class_count, heading):
    data = DATA_REF.model_copy(
        update={"classes": tuple(f"c{index}" for index in range(class_count))}
    )
    rows = [
        write_row(store, "a", [0.5, 0.6], data=data),
        write_row(store, "b", [0.7, 0.8], data=data),
    ]
    table_columns = get_columns(make_manifest(rows, per_class=True), store, 1)
    assert get_cell_texts(table_columns[heading]) == (
        ["55.0", "75.0"] if class_count == 20 else ["75.0"] * 81
    )


@pytest.mark.parametrize("output_format", FORMATS)
def test_every_format_lists_run_ids_and_marks_reduced_run(store, output_format):
    manifest = write_grid_study(store, scale=0.1, per_class=True)
    text = render_table(load_table(manifest, store), output_format)
    assert all(run.id in text for run in manifest.runs)
    assert "rehearsal" in text
    assert "rehearsal" not in render_table(
        load_table(write_grid_study(store), store), output_format
    )


@pytest.mark.parametrize("output_format", ["md", "html"])
def test_names_are_escaped_in_markdown_and_html(store, output_format):
    rows = [write_row(store, name, [0.5]) for name in SPECIAL_CHARACTER_NAMES]
    text = render_table(load_table(make_manifest(rows), store), output_format)
    html = MarkdownIt().enable("table").render(text) if output_format == "md" else text
    first_cells = re.findall(r"<tr>\s*<td[^>]*>([^<]*)</td>", html)
    assert [unescape(name).split() for name in first_cells] == [
        name.split() for name in SPECIAL_CHARACTER_NAMES
    ]
    assert "<b>" not in html and html.count("-->") == (output_format == "md")


def test_names_are_escaped_in_csv_and_terminal(store):
    rows = [
        write_row(store, name, [0.5], {"@f": name})
        for name in (*SPECIAL_CHARACTER_NAMES[:2], "-0.5", "\x1b[2J")
    ]
    table = load_table(make_manifest(rows), store)
    lines = csv.DictReader(io.StringIO(render_table(table, "csv")))
    assert [line["'@f"] for line in lines][:3] == [SPECIAL_CHARACTER_NAMES[0], "'=1+1", "-0.5"]
    assert build_data_frame(table)["row"][1] == "=1+1"
    assert "\x1b" not in render_table(table, "terminal")


@pytest.mark.parametrize("output_format", FORMATS)
def test_search_table_lists_finished_trials_as_selection_scores(store, output_format):
    table = load_table(write_search_study(store), store)
    assert "selection scores, which are optimistic" in render_table(table, output_format)
    assert "99.0" not in render_table(table, output_format)
    assert list(build_data_frame(table)["selection_mAP"]) == pytest.approx([60, 50, 40])
    assert [
        trial["trial"] for trial in json.loads(json.dumps(build_table_json(table)))["trials"]
    ] == [
        1,
        4,
        0,
    ]


@pytest.mark.parametrize("output_format", FORMATS)
def test_search_table_renders_without_trials(store, output_format):
    document = write_search_study(store).model_dump()
    document["search"]["rows"][0].update(trials=(), best=(), finished=False)
    text = render_table(
        load_table(type(write_search_study(store))(**document), store), output_format
    )
    assert text == "row,trial" if output_format == "csv" else "none yet" in text


def test_invalid_table_options_are_rejected():
    with pytest.raises(InputError, match="did you mean 'previous'"):
        TableSpec(reference="previus").check_references(["a"])
    with pytest.raises(InputError, match="compare: has no interval"):
        TableSpec.parse({"metrics": ["fps"], "compare": "fps"})


def test_publishing_imports_no_heavy_library():
    heavy = {"matplotlib", "scipy.stats", "torch", "mlflow"}
    code = f"import sys, orchestrator.execution.publish; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
