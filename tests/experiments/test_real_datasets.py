import json

import pytest

from tests.studies import write_study


@pytest.mark.slow
def test_run_trains_and_scores_on_every_real_dataset(cli, real_data, uavdt_with_frames, tmp_path):
    voc = real_data / "voc2012_100"
    image_settings = {"images": str(voc / "VOCdevkit/VOC2012/JPEGImages")}
    datasets = {
        "bccd": ({"path": real_data / "bccd"}, "mAP"),
        "voc": ({"path": voc / "VOCdevkit"}, "mAP"),
        "voc as coco": ({"path": voc / "review/gts/coco_format_v1"} | image_settings, "AP"),
        "voc as yolo": ({"path": voc / "review/gts/yolo_format"} | image_settings, "AP"),
        "coco": ({"path": real_data / "tiny_coco"}, "AP"),
        "yolo": ({"path": real_data / "coco8_yolo"}, "AP"),
        "uavdt": ({"path": uavdt_with_frames}, "AP"),
    }
    levels = {
        n: {"data": {k: str(v) for k, v in data.items()}} for n, (data, _) in datasets.items()
    }
    study = write_study(
        tmp_path, set={"data.train": None, "data.eval": None}, factors={"set": levels}
    )
    result = cli("run", study, "--json", "--store", tmp_path / "store")
    assert result.returncode == 0, result.stderr
    runs = {run["levels"]["set"]: run for run in json.loads(result.stdout)["runs"]}
    assert runs.keys() == datasets.keys()
    for name, (_, primary_metric) in datasets.items():
        assert runs[name]["state"] == "done" and 0 <= runs[name]["metrics"][primary_metric] <= 1
