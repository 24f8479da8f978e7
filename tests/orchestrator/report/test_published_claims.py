"""How a report presents a paper's claims and its other methods."""

import torch

from orchestrator.planning.planner import make_plan
from orchestrator.report.loader import load_report
from orchestrator.report.published_claims import add_claims_subtable
from orchestrator.results.published import load_published_table
from orchestrator.results.published_claims import load_claim_tests
from orchestrator.study.loader import load_study
from orchestrator.tables.layouts import build_layout
from tests.fake_stores import create_store, load_table, make_manifest, write_row, write_score

PUBLISHED_SPEC = {
    "source": "ISSD",
    "protocol": "voc07",
    "train_images": 100,
    "test_images": 60,
    "rows": {},
}


def make_study(directory, means, file, labels, metrics=("mAP",), **keys):
    """Return the manifest and store of rows with `means`, compared with the published `file`."""
    store, rows = create_store(directory), []
    for name, mean in means.items():
        values = [mean / 100 + noise for noise in (-0.001, 0, 0.001)]
        rows.append(write_row(store, name, values))
        for run, value in zip(rows[-1].runs, values, strict=True):
            write_score(store, run, value)
    published = PUBLISHED_SPEC | {"file": file, "labels": labels}
    return make_manifest(rows, metrics=metrics, published=published, **keys), store


def load_claim_rows(manifest, store):
    """Return the table, and the cell texts of its claims by claim name."""
    table = load_table(manifest, store)
    rows = (
        add_claims_subtable(build_layout(table), table, load_claim_tests(store, table.results))
        .subtables[-1]
        .rows
    )
    return table, {cells[1].text: [cell.text + cell.suffix for cell in cells[2:]] for cells in rows}


def test_claim_verdict_depends_on_measured_interval(tmp_path):
    means = {"baseline": 70, "FPN": 72.4, "multi-path": 70.2, "FPN + single-path": 70.4}
    arguments = tmp_path, means | {"FPN + multi-path": 80}, "issd_table2_ablation.csv", ["column"]
    manifest, store = make_study(*arguments)
    table, claims = load_claim_rows(manifest, store)
    test_result = table.differences["FPN"].test_result
    measured_text = f"+2.40 [{100 * test_result.low:+.2f}, {100 * test_result.high:+.2f}]"
    assert claims["FPN against baseline."] == ["(+2.46)", measured_text, "agrees"]
    assert claims["multi-path against baseline."][2] == "disagrees: ours is smaller"
    assert claims["FPN + single-path against FPN."][2] == "disagrees: a loss"
    assert claims["FPN + multi-path against baseline."][::2] == [
        "(+4.79)",
        "disagrees: ours is larger",
    ]

    _, claims = load_claim_rows(manifest.model_copy(update={"scale": 0.1}), store)
    assert {cells[2] for cells in claims.values()} == {"not comparable"}


def test_cross_recipe_claim_is_marked_and_has_controlled_pair(tmp_path):
    means = {"SSD300": 77.5, "SSD320 ResNet-101": 79, "ISSD320": 79}
    _, claims = load_claim_rows(*make_study(tmp_path, means, "issd_table1_voc2007.csv", ["method"]))
    cross_recipe_claim = "ISSD320 against SSD300. Also differs in backbone, anchors and schedule."
    assert claims[cross_recipe_claim][2] == "agrees"
    assert claims["ISSD320 against SSD320 ResNet-101. Like for like."][2].startswith("disagrees")


def test_cost_plot_has_separate_axes_for_published_methods(tmp_path):
    arguments = {"ours": 80}, "issd_table4_speed.csv", ["method", "gpu"], ("mAP", "fps")
    (plot,) = (p for p in load_report(*make_study(tmp_path, *arguments)).plots if p.name == "cost")
    _, published_axes = plot.figure.axes
    assert published_axes.get_title() == "Quoted from ISSD; on other hardware"
    assert published_axes.lines[0].get_xydata()[6].tolist() == [1000 / 40, 78.6]
    assert "7: YOLOv2, TITAN X" in plot.caption


def test_caffe_vgg_weights_are_not_a_deviation_from_paper(tmp_path):
    torch.save({"31.weight": torch.zeros(1)}, tmp_path / "vgg.pth")

    def get_caveat(weights):
        study = load_study("lrf-table2", [f"model.backbone.weights={weights}"])
        return load_published_table(make_plan(study, "fp32").manifest, []).caveat

    assert get_caveat(tmp_path / "vgg.pth") is None and "model.backbone.weights" in get_caveat(
        "null"
    )
