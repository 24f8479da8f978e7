"""The `table` and `report` commands on a trained study, and reports of fake stores."""

import csv
import io
import json
import re
from itertools import product

import pytest
from PIL import Image

from orchestrator.report.loader import load_report
from tests.fake_stores import (
    SPECIAL_CHARACTER_NAMES,
    create_store,
    make_manifest,
    simulate_detections,
    write_row,
    write_search_study,
)
from tests.studies import run_locally, write_study

PLOT_NAMES = {"differences", "training", "cost", "classes", "precision-recall", "errors"}
ROW_NAME = f"rate={SPECIAL_CHARACTER_NAMES[0]}"


@pytest.fixture(scope="module")
def trained_study(tmp_path_factory):
    """The file, plan and store of a finished study with two rows and two seeds."""
    directory = tmp_path_factory.mktemp("trained")
    factors = {"rate": {"low": {"train.lr": 1e-3}, SPECIAL_CHARACTER_NAMES[0]: {}}}
    file = write_study(directory, set={"eval.errors": True}, factors=factors, seeds=[0, 1])
    return file, *run_locally(file, directory / "store")


def test_table_command_matches_run_scores(trained_study, cli):
    file, plan, store = trained_study
    first_row = json.loads(cli("table", file, "--store", store.uri, "--json").stdout)["rows"][0]
    scores = [store.get_status(run).metrics["mAP"] for run in plan.manifest.rows[0].runs]
    assert first_row["metrics"]["mAP"]["mean"] == pytest.approx(sum(scores) / 2)
    options = ["--set", "table.metrics=[AP50]", "--format", "csv"]
    records = list(
        csv.DictReader(io.StringIO(cli("table", file, "--store", store.uri, *options).stdout))
    )
    assert records[1]["compared"] == "AP50" and records[1]["verdict"]


def test_report_is_self_contained_html_with_pdf_figures(trained_study, cli, tmp_path):
    file, _, store = trained_study
    options = ["--out", tmp_path / "new" / "r.html", "--figures", tmp_path / "figures"]
    assert cli("report", file, "--store", store.uri, *options).returncode == 0
    html = options[1].read_text(encoding="utf-8")
    assert set(re.findall(r'<figure id="(.*?)"', html)) == PLOT_NAMES
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="(.*?)"', html))
    assert html.count("data:image/jpeg") == 2 and "<b>" not in html
    pdfs = {file.stem for file in options[3].glob("*.pdf") if file.read_bytes().startswith(b"%PDF")}
    assert pdfs == PLOT_NAMES


def test_report_summary_states_results_and_study_settings(trained_study):
    _, plan, store = trained_study
    report = load_report(plan.manifest, store)
    (summary_item,), details = report.summary.comparisons, report.summary.run_details
    assert summary_item.subject == ROW_NAME
    assert (
        f"baseline: {100 * report.table.differences[ROW_NAME].estimate:+z.2f} mAP"
        in summary_item.details
    )
    assert details["Recipe"] == "tiny" and details["Training"].startswith("12 steps of 4 images")
    assert (
        "24 training images and 20 test images" in details["Data"]
        and "torch" in details["Versions"]
    )
    assert ("rate=low", "train.lr: 0.001") in report.summary.changes


def test_report_rejects_missing_store(trained_study, cli, tmp_path):
    result = cli(
        "report", trained_study[0], "--store", tmp_path / "no", "--out", tmp_path / "r.html"
    )
    assert result.returncode == 2 and "there is no store" in result.stderr


def test_report_rejects_unknown_variant(trained_study, cli, tmp_path):
    file, _, store = trained_study
    options = ["--out", tmp_path / "r.html", "--variants", "baselin", ROW_NAME]
    result = cli("report", file, "--store", store.uri, *options)
    assert result.returncode == 2 and "did you mean 'baseline'" in result.stderr


def test_every_run_has_sample_image(trained_study):
    _, plan, store = trained_study
    for run in plan.manifest.runs:
        image = Image.open(io.BytesIO(store.get_evaluation_directory(run).samples.read_bytes()))
        assert image.size == (800, 600) and image.entropy() > 3


def test_search_report_has_four_plots(tmp_path):
    store = create_store(tmp_path)
    report = load_report(write_search_study(store, ("mAP", "macs")), store)
    kinds = ("history", "schedules", "importance", "pareto")
    assert [plot.name for plot in report.plots] == [f"search-{kind}" for kind in kinds]
    assert report.render_html().count("data:image/svg") == 4


def test_plots_keep_row_names_and_reduced_run_label(tmp_path):
    store = create_store(tmp_path)
    rows = [write_row(store, name, [0.5]) for name in ("_a", r"$\x$", "第一")]
    plots = {plot.name: plot for plot in load_report(make_manifest(rows, scale=0.5), store).plots}
    for text in ("_a", r"$\x$", "第一", "Rehearsal"):
        assert f">{text}" in plots["cost"].svg.decode()


def test_report_states_that_no_run_has_finished(tmp_path):
    store = create_store(tmp_path)
    html = load_report(make_manifest([write_row(store, "a", ["failed"])]), store).render_html()
    assert "No run has finished" in html


@pytest.mark.slow
def test_browser_renders_rows_and_images_without_network_requests(trained_study, tmp_path):
    from tests.browser import open_browser_page

    _, plan, store = trained_study
    file = tmp_path / "report.html"
    file.write_text(load_report(plan.manifest, store).render_html(), encoding="utf-8")
    with open_browser_page() as page:
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(file.as_uri())
        assert page.locator("tbody td:first-child").all_inner_texts() == ["baseline", ROW_NAME]
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == len(PLOT_NAMES) + 2 and all(widths)
        assert [url for url in requested_urls if not url.startswith("data:")] == [file.as_uri()]
        page.screenshot(path=tmp_path / "report.png", full_page=True)


@pytest.mark.slow
def test_report_fits_phone_laptop_and_print_widths(tmp_path):
    from tests.browser import open_browser_page

    store = create_store(tmp_path)
    factors = ("pyramid", "predicting_head", "context_module", "normalization")
    rows = []
    for index, cell in enumerate(product(("switched_off", "switched_on"), repeat=4)):
        levels = dict(zip(factors, cell, strict=True))
        name = ", ".join(map("=".join, levels.items()))
        rows.append(
            write_row(store, name, simulate_detections(1, [2 * index, 2 * index + 1]), levels)
        )
    manifest = make_manifest(rows, "grid", metrics=["mAP", "coco", "cost"], per_class=True)
    report, file = load_report(manifest, store), tmp_path / "report.html"
    assert report.table.effects
    labels = [text.get_text() for text in report.plots[0].figure.axes[0].texts]
    assert len(set(labels)) == len(report.table.comparisons)
    file.write_text(report.render_html(), encoding="utf-8")
    right_edges_script = (
        "[...document.querySelectorAll('td, li, img')].map(e => e.getBoundingClientRect().right)"
    )
    with open_browser_page() as page:
        page.goto(file.as_uri())
        for width, media in ((390, "screen"), (760, "screen"), (1280, "screen"), (718, "print")):
            page.set_viewport_size({"width": width, "height": 900})
            page.emulate_media(media=media)
            assert max(page.evaluate(right_edges_script)) <= width
            assert page.locator("td[data-heading=Verdict]:visible").count() > len(labels)
