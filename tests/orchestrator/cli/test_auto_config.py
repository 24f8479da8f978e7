"""The settings that `init` selects, and `plan`'s warnings about unsuitable recipes."""

import json
from dataclasses import replace

import numpy as np
import pytest

from orchestrator.cli.auto_config import choose_settings
from orchestrator.study.loader import load_study
from tests.detectors.data.dataset_writers import VAL, open_dataset_at, write_voc


@pytest.fixture
def settings_selector(tmp_path):
    """A function that returns the settings selected for a synthetic training split."""
    template = open_dataset_at(write_voc(tmp_path)).train

    def select_settings(size, sides, image_count=200, has_gpu=False):
        """Return the settings for images of `size` with square objects of `sides`."""
        box_count = image_count * len(sides)
        split = replace(
            template,
            files=np.zeros(image_count, "S1"),
            sizes=np.tile(np.int32(size), (image_count, 1)),
            offsets=np.arange(image_count + 1) * len(sides),
            boxes=np.tile([[0.0, 0, side, side] for side in sides], (image_count, 1)),
            labels=np.zeros(box_count, np.int32),
            crowd=np.zeros(box_count, bool),
        )
        return {choice.key: choice.value for choice in choose_settings(split, has_gpu=has_gpu)}

    return select_settings


def test_input_size_follows_image_aspect_ratio_and_object_size(settings_selector):
    assert settings_selector((1280, 640), [60, 200])["model.size"] == [
        256,
        512,
    ]  # 60 pixels become 24
    assert settings_selector((640, 1280), [60, 200])["model.size"] == [512, 256]
    assert settings_selector((640, 640), [300])["model.size"] == [192, 192]
    assert settings_selector((128, 128), [4])["model.size"] == [
        192,
        192,
    ]  # limited by the image size


def test_tiny_objects_get_finer_level_on_cpu_and_larger_input_on_gpu(settings_selector):
    cpu, gpu = (
        settings_selector((2000, 2000), [20, 900], has_gpu=has_gpu) for has_gpu in (False, True)
    )
    assert (cpu["model.size"], cpu["model.backbone.levels"]) == ([416] * 2, ["c2", "c3", "c4"])
    assert (gpu["model.size"], gpu["model.backbone.levels"]) == ([1024] * 2, ["c3", "c4", "c5"])


def test_large_objects_get_deeper_backbone(settings_selector):
    large, typical = settings_selector((640, 480), [300]), settings_selector((640, 480), [40])
    assert large["model.backbone"]["name"] == "mobilenetv3_large_100"
    assert large["model.backbone.levels"][-1] == "c5" and "model.backbone" not in typical
    assert (large["model.size"], large["train.steps"]) == ([160, 224], 1550)


def test_deeper_backbone_is_selected_when_small_input_suffices(settings_selector):
    assert ["model.backbone" in settings_selector((640, 640), [side]) for side in (56, 64)] == [
        False,
        True,
    ]


def test_steps_and_detection_limits_scale_with_image_and_object_counts(settings_selector):
    small, medium, large = (
        settings_selector((640, 480), [40], image_count) for image_count in (20, 400, 100_000)
    )
    assert [settings["train.steps"] for settings in (small, medium, large)] == [1400, 2000, 3400]
    crowded = settings_selector((640, 480), [40] * 300, 20)
    assert (crowded["eval.per_image"], crowded["eval.candidates"]) == (600, 3000)


def test_plan_warns_when_anchors_do_not_cover_objects(cli, tmp_path):
    objects = [("dog", (10, 10, 13, 13)), ("dog", (20, 20, 23, 23)), ("dog", (16, 12, 48, 36))]
    root = write_voc(tmp_path / "set", train={"a": objects, "b": objects}, val=VAL)

    def get_coverage_warnings(*settings):
        options = (f"--set={text}" for text in (f"data.path={root}", *settings))
        result = cli("plan", "tiny", *options, "--json", "--store", tmp_path / "store")
        return [text for text in json.loads(result.stdout)["warnings"] if "cannot match" in text]

    assert "about 67% of the training objects: no anchor overlaps" in get_coverage_warnings()[0]
    assert "smaller than its finest cell" in get_coverage_warnings("model.assigner=atss")[0]
    assert get_coverage_warnings("model.assigner=atss", "model.size=256") == []


def test_recipe_loads_as_single_row_study(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("base: tiny\nmodel.size: 64\nseed: 7\n")
    custom, built_in = load_study(file), load_study("fast")
    assert (custom.spec.name, custom.spec.seeds, custom.common_settings[0].value) == (
        "mine",
        (7,),
        str(file),
    )
    assert (built_in.spec.base, built_in.spec.seeds, built_in.levels) == ("fast", (0,), {})
