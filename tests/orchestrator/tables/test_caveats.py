"""Every caveat reaches the table, as a typed record and in every output format."""

import json

import pytest
from PIL import Image

from orchestrator.planning.planner import make_plan
from orchestrator.store.caveats import Caveat, merge_caveats
from orchestrator.store.manifest import Manifest
from orchestrator.study.loader import load_study
from orchestrator.tables import data_export
from orchestrator.tables.output_files import render_latex_files, render_table
from tests import fake_stores as fake
from tests.fake_stores import load_table
from tests.studies import run_locally, write_study


def run_table(directory, *overrides, **keys):
    """Run a study in `directory` and return its table."""
    plan, store = run_locally(write_study(directory, **keys), directory / "store", *overrides)
    return load_table(plan.load_manifest(store), store)


def assert_stated_everywhere(table, kind, text):
    """Assert that every output of `table` contains `text`, and so does a JSON caveat of `kind`."""
    outputs = [
        render_table(table, output_format)
        for output_format in ("md", "latex", "csv", "html", "terminal")
    ]
    outputs += [content.decode() for content in render_latex_files(table).values()]
    for output in outputs:
        assert text in " ".join(output.split())
    messages = [
        item["message"]
        for item in data_export.build_table_json(table)["caveats"]
        if item["kind"] == kind
    ]
    assert any(text in message for message in messages)


def list_verdicts(table):
    """Return the verdict of each comparison of `table`."""
    return [item.test_result.verdict for item in table.comparisons]


def test_warmup_as_long_as_the_run_gives_identical_rows(tmp_path):
    factors = {"schedule": {"constant": {}, "cosine": {"train.schedule": "cosine"}}}
    settings = {"train.steps": 3, "train.warmup": 3}
    table = run_table(tmp_path, set=settings, factors=factors, seeds=[0, 1], table={"margin": 0.5})
    assert list_verdicts(table) == ["identical"]
    assert_stated_everywhere(table, "identical_rows", "have the same weights")
    assert_stated_everywhere(table, "warmup_only", "schedule never starts")


def test_setting_without_effect_gets_no_verdict_but_other_factors_do(tmp_path):
    factors = {"clip": {"train.clip_norm": [1e8, 1e9]}, "rate": {"train.lr": [0.01, 0.02]}}
    table = run_table(tmp_path, set={"train.steps": 2}, factors=factors, seeds=[0, 1])
    assert len({run.id for row in table.rows for run in row.ref.runs}) == 8
    identical = [item for item in table.comparisons if item.test_result.verdict == "identical"]
    assert [(item.kind, "rate" in item.name) for item in identical] == [
        ("difference", False),
        ("difference", True),  # against the baseline with the same rate
        ("main effect", False),
        ("interaction", True),
    ]


def test_same_weights_under_other_postprocessing_are_compared(tmp_path):
    factors = {"nms": {"eval.nms_iou": [0.5, 0.51]}}
    table = run_table(tmp_path, set={"train.steps": 2}, factors=factors, seeds=[0, 1])
    assert table.caveats == []
    assert list_verdicts(table) != ["identical"]


def test_keep_best_is_stated_for_its_rows(tmp_path):
    factors = {"weights": {"last": {}, "best": {"train.keep_best": 1}}}
    table = run_table(tmp_path, set={"train.steps": 2, "data.val": "val"}, factors=factors)
    assert_stated_everywhere(table, "best_checkpoint", "best of those scored every 1 steps")
    assert table.caveats[0].rows == ("weights=best",)


def test_freezing_a_random_backbone_is_stated(tmp_path):
    factors = {"weights": {"imagenet": {}, "none": {"model.backbone.weights": None}}}
    (tmp_path / "study.yaml").write_text(json.dumps({"base": "fast", "factors": factors}))
    caveats = make_plan(load_study(tmp_path / "study.yaml"), "fp32").manifest.caveats
    assert [(item.kind, item.rows) for item in caveats] == [
        ("frozen_random_weights", ("weights=none",))
    ]


def write_csv_dataset(directory):
    """Write a CSV dataset in which images 4 to 6 of each split have no object, and so no row."""
    for green, split in enumerate(("train", "test")):
        (directory / split).mkdir(parents=True)
        for index in range(7):
            image = Image.new("RGB", (64, 64), (30 * index, 100 * green, 0))
            image.save(directory / split / f"{index}.png")
        rows = "".join(f"{index}.png,cat,10,10,50,50\n" for index in range(4))
        (directory / split / "labels.csv").write_text(f"filename,class,xmin,ymin,xmax,ymax\n{rows}")
    return directory


def test_test_images_without_a_csv_row_are_stated(tmp_path):
    dataset = write_csv_dataset(tmp_path / "dataset")
    settings = {"data.path": "dataset", "train.steps": 2}
    table = run_table(tmp_path, set=settings)
    assert_stated_everywhere(table, "omitted_test_data", "3 images in the")
    assert str(tmp_path) not in render_table(table, "md")
    with (dataset / "test/labels.csv").open("a") as file:
        file.writelines(f"{index}.png\n" for index in range(4, 7))
    assert run_table(tmp_path, set=settings).caveats == []


def test_compare_states_test_images_without_a_csv_row(tmp_path, cli):
    dataset = write_csv_dataset(tmp_path / "dataset")
    box = {"category_id": "cat", "bbox": [10, 10, 40, 41]}
    detections = [box | {"image_id": f"{index}", "score": 0.01 + index / 9} for index in range(4)]
    (tmp_path / "result.json").write_text(json.dumps(detections))
    result = cli("compare", dataset, f"a={tmp_path / 'result.json'}", "--split", "test")
    assert "3 images in the" in result.stdout, result.stderr


def test_skipped_test_images_are_stated(tmp_path):
    write_study(tmp_path)
    (tmp_path / "shapes/JPEGImages/test_0003.jpg").write_bytes(b"")
    table = run_table(tmp_path, set={"data.skip_bad": True, "train.steps": 2})
    assert_stated_everywhere(table, "omitted_test_data", "1 missing or damaged test images")


def store_two_versions(store, outcome, **changes):
    """Store a manifest whose row `ours` has a fourth seed with `outcome`; return one without it."""
    rows = [
        fake.write_row(store, "base", [0.40, 0.401, 0.402]),
        fake.write_row(store, "ours", [0.60, 0.601, 0.602, outcome]),
    ]
    for row in rows:
        for run in row.runs:
            if result := store.get_evaluation_directory(run).result.read():
                fake.write_score(store, run, result.metrics["mAP"])
    store.write_manifest(fake.make_manifest(rows), "0" * 16)
    rows[1] = rows[1].model_copy(update={"runs": rows[1].runs[:3]} | changes)
    return fake.make_manifest(rows)


@pytest.mark.parametrize(
    ("outcome", "verdict", "text"),
    [
        (0.05, "unstable", "seed 3 (5.00)"),
        ("diverged", "unstable", "seed 3 (diverged)"),
        (0.55, "clear", "seed 3 (55.00)"),
    ],
)
@pytest.mark.parametrize("changes", [{}, {"name": "renamed"}])
def test_removed_seed_is_stated_and_still_makes_a_row_unstable(
    tmp_path, outcome, verdict, text, changes
):
    store = fake.create_store(tmp_path)
    table = load_table(store_two_versions(store, outcome, **changes), store)
    assert list_verdicts(table) == [verdict]
    assert_stated_everywhere(table, "removed_seeds", text)


@pytest.mark.parametrize("outcome", ["pending", "failed"])
def test_removed_seed_without_an_outcome_is_not_stated(tmp_path, outcome):
    store = fake.create_store(tmp_path)
    assert load_table(store_two_versions(store, outcome), store).caveats == []


def test_archive_states_replaced_seeds_but_not_other_settings(tmp_path, cli):
    settings = {"train.steps": 2}
    run_table(tmp_path, set=settings, seeds=[0])
    assert run_table(tmp_path, "train.lr=0.5", set=settings, seeds=[2]).caveats == []
    table = run_table(tmp_path, set=settings, seeds=[1])
    assert [(caveat.kind, caveat.message.count("seed ")) for caveat in table.caveats] == [
        ("removed_seeds", 1)
    ]
    archive_file = tmp_path / "study.zip"
    cli("pack", tmp_path / "study.yaml", "--store", tmp_path / "store", "--out", archive_file)
    assert table.warnings == json.loads(cli("table", archive_file, "--json").stdout)["warnings"]


def test_removed_seed_is_stated_after_the_evaluation_changes(tmp_path):
    settings = {"train.steps": 2}
    run_table(tmp_path, set=settings, seeds=[0, 1])
    table = run_table(tmp_path, "eval.per_image=11", set=settings, seeds=[1])
    assert_stated_everywhere(table, "removed_seeds", "as it was scored then")


def test_replaced_result_file_stays_unstable_after_the_labels_change(tmp_path):
    settings = {"data.path": "dataset", "data.eval": "valid"}
    for split in ("train", "valid"):
        (tmp_path / "dataset" / split).mkdir(parents=True)
        for index in range(10):
            color = (20 * index, 40 * len(split), 200 * (split == "train"))
            Image.new("RGB", (64, 64), color).save(tmp_path / "dataset" / split / f"{index}.png")

    def write_labels(shift):
        images = [{"id": i, "file_name": f"{i}.png", "width": 64, "height": 64} for i in range(10)]
        objects = [
            {"id": i + 1, "image_id": i, "category_id": 1, "bbox": [10 + shift, 10, 30, 30]}
            for i in range(10)
        ]
        labels = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "a"}]}
        for split in ("train", "valid"):
            (tmp_path / "dataset" / split / "_annotations.coco.json").write_text(json.dumps(labels))

    def write_results(seed, hit_count):
        boxes = [[10, 10 + seed / 4, 30, 30]] * hit_count + [[45, 45, 9, 9]] * (10 - hit_count)
        results = [
            {"image_id": i, "category_id": 1, "bbox": box, "score": 0.9 - i / 20 - seed / 90}
            for i, box in enumerate(boxes)
        ]
        (tmp_path / f"seed{seed}.json").write_text(json.dumps(results))

    def count_lost_seeds():
        factors = {"method": {"ours": {"results": {"files": "seed*.json", "trust": True}}}}
        return run_table(tmp_path, set=settings, factors=factors).rows[0].unstable_seed_count

    write_labels(0)
    for seed, hit_count in enumerate([9, 8, 9, 1]):
        write_results(seed, hit_count)
    assert count_lost_seeds() == 1
    write_results(3, 8)
    assert count_lost_seeds() == 1
    write_labels(1)
    assert count_lost_seeds() == 1


def test_coco_metrics_of_a_voc_evaluation_are_attributed_to_coco(tmp_path):
    table = run_table(tmp_path, set={"train.steps": 2}, seeds=[0], table={"metrics": ["coco"]})
    assert "by COCO's for the other metrics" in " ".join(render_table(table, "md").split())


def test_output_options_do_not_overwrite_user_files(tmp_path, cli):
    run_table(tmp_path, set={"train.steps": 2}, seeds=[0])
    study, manuscript = tmp_path / "study.yaml", tmp_path / "trial.tex"
    manuscript.write_text("\\documentclass{article}")
    for command, option, path, file in [
        ("report", "--out", study, study),
        ("table", "--paper", tmp_path, manuscript),
    ]:
        content = file.read_bytes()
        result = cli(command, study, "--store", tmp_path / "store", option, path)
        assert (result.returncode, "exists, and is not" in result.stderr) == (2, True)
        assert file.read_bytes() == content


def test_caveat_stored_as_text_is_read(tmp_path):
    stored = fake.make_manifest(
        [fake.write_row(fake.create_store(tmp_path), "a", [0.5])]
    ).model_dump()
    manifest = Manifest.model_validate(stored | {"caveats": ["Text."]})
    assert manifest.caveats == (Caveat(kind="other", message="Text."),)


def test_merged_caveat_names_rows_unless_it_covers_all():
    caveats = [Caveat(kind="other", message="Text.", rows=(row,)) for row in "aab"]
    assert [caveat.rows for caveat in merge_caveats(caveats, "abc")] == [("a", "b")]
    assert [caveat.rows for caveat in merge_caveats(caveats, "ab")] == [()]
