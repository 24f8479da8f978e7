"""End-to-end comparison of pretrained DETR with transformers' pipeline and pycocotools."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.studies import run_locally

MODEL_NAME = "facebook/detr-resnet-50"


def run_reference_pipeline(ground_truth, image_entries, directory):
    """Yield the COCO result records of transformers' own pipeline for `image_entries`."""
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(MODEL_NAME)
    model = transformers.AutoModelForObjectDetection.from_pretrained(MODEL_NAME).eval()
    id_by_name = {
        category["name"]: category_id for category_id, category in ground_truth.cats.items()
    }
    for entry in image_entries:
        image = Image.open(directory / entry["file_name"]).convert("RGB")
        with torch.no_grad():
            output = model(**processor(image, return_tensors="pt"))
        [detections] = processor.post_process_object_detection(output, 0, [image.size[::-1]])
        columns = (detections[key].tolist() for key in ("boxes", "scores", "labels"))
        for (x1, y1, x2, y2), score, label in zip(*columns, strict=True):
            if (name := model.config.id2label[label]) in id_by_name:
                record = {"image_id": entry["id"], "category_id": id_by_name[name], "score": score}
                yield record | {"bbox": [x1, y1, x2 - x1, y2 - y1]}


def compute_coco_ap(ground_truth, image_entries, results):
    """Return pycocotools' AP of `results` on `image_entries`."""
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.params.imgIds = [entry["id"] for entry in image_entries]
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


@pytest.mark.slow
def test_pretrained_detr_with_zero_steps_matches_transformers_pipeline(real_data, tmp_path, cli):
    coco = real_data / "tiny_coco"
    data = {"data.path": str(coco), "data.train": "train2017", "data.eval": "val2017"}
    zero_step_settings = {"data.limit": 4, "train.steps": 0, "train.precision": "fp32"}
    (study := tmp_path / "detr.yaml").write_text(
        json.dumps({"base": "detr", "set": data | zero_step_settings, "seeds": [0, 1]})
    )
    plan, store = run_locally(study, tmp_path / "store")
    (run,) = plan.manifest.rows[0].runs
    result = cli("detections", study, "--store", tmp_path / "store", "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    actual = json.loads(next(tmp_path.glob("out/*/seed0.json")).read_text())
    files = {image["id"]: image["file_name"].split("/")[-1] for image in actual["images"]}
    classes = {category["id"]: category["name"] for category in actual["categories"]}

    ground_truth = COCO(coco / "annotations/instances_val2017.json")
    scored_images = [
        image for image in ground_truth.imgs.values() if image["file_name"] in files.values()
    ]
    expected_records = list(run_reference_pipeline(ground_truth, scored_images, coco / "val2017"))
    # A class that occurs nowhere in the dataset is left out, and has no AP.
    expected_records = [
        record
        for record in expected_records
        if ground_truth.cats[record["category_id"]]["name"] in classes.values()
    ]
    assert len(expected_records) == len(actual["annotations"]) > 350
    for expected in expected_records:
        image_and_class = (
            ground_truth.imgs[expected["image_id"]]["file_name"],
            ground_truth.cats[expected["category_id"]]["name"],
        )
        assert any(
            (files[record["image_id"]], classes[record["category_id"]]) == image_and_class
            and abs(record["score"] - expected["score"]) < 1e-3
            and np.allclose(record["bbox"], expected["bbox"], atol=0.1)
            for record in actual["annotations"]
        ), expected
    average_precision = store.get_evaluation_directory(run).result.read().metrics["AP"]
    assert (
        average_precision
        == pytest.approx(compute_coco_ap(ground_truth, scored_images, expected_records), abs=1e-4)
        and average_precision > 0.3
    )
