"""The options that LRF-Net's study on UAVDT enables."""

from dataclasses import replace

import numpy as np

from detectors.config.data import DataConfig
from detectors.data.dataset import open_dataset
from detectors.data.samples import load_image, load_training_sample
from detectors.data.synthetic import write_synthetic_dataset
from detectors.engine.detect import detect_split
from orchestrator.study.recipes import load_config
from tests.detectors.data.test_augment import build_augmentation
from tests.detectors.model_helpers import build_seeded_detector


def test_augmentation_that_drops_all_boxes_falls_back_to_original_frame():
    image = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    boxes, labels = np.array([[40.0, 60, 44, 64]]), np.array([7])
    without_fallback, with_fallback = (
        build_augmentation("lrf", 200),
        build_augmentation("lrf", 200, fall_back=True),
    )
    fallback_count = 0
    for seed in range(20):
        baseline_sample, fallback_sample = (
            augment(image, boxes, labels, np.random.default_rng(seed))
            for augment in (without_fallback, with_fallback)
        )
        fallback_count += not len(baseline_sample[1])
        expected_sample = (
            baseline_sample if len(baseline_sample[1]) else (image, boxes / 200, labels)
        )
        for actual, expected in zip(fallback_sample, expected_sample, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert 0 < fallback_count < 20


def test_black_out_masks_ignore_regions_in_evaluation_as_in_training(tmp_path):
    write_synthetic_dataset(tmp_path, {"train": 1, "test": 1})
    split = open_dataset(DataConfig(path=str(tmp_path), train="train", eval="test")).eval
    split = replace(split, ignore_boxes=np.array([[2.0, 4, 30, 20]]), ignore_offsets=np.arange(2))
    detector, captured_images = build_seeded_detector("tiny", "model.size=32"), []
    detector.resize = lambda image: captured_images.append(image) or image[:32, :32]
    for black_out, expected in (
        (True, load_training_sample(split, 0)[0]),
        (False, load_image(split, 0)),
    ):
        overrides = [f"eval.black_out={black_out}".lower(), "train.precision=fp32"]
        detect_split(detector, split, load_config("tiny", overrides))
        np.testing.assert_array_equal(captured_images[-1], expected)
        assert captured_images[-1][4:20, 2:30].any() != black_out
