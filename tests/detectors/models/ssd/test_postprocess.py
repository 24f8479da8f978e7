import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection import ssd
from torchvision.ops import box_iou

from benchmarks.peers.torchvision_ssd import SsdReference, build_ssd300_anchors
from benchmarks.synthetic import (
    COCO_LIKE,
    VOC_LIKE,
    generate_trained_outputs,
    generate_untrained_outputs,
)
from detectors.config.evaluation import PostprocessConfig
from detectors.models.ssd.postprocess import postprocess_outputs
from detectors.ops.boxes import decode_boxes

ANCHORS = build_ssd300_anchors()


def compute_reference_detections(offsets, logits, anchors, size, config):
    """Return the (score, label, box) rows of one image, computed with plain loops."""
    boxes, scores = decode_boxes(offsets, anchors), logits.softmax(-1)[:, 1:].numpy()
    overlapping = (box_iou(boxes.double(), boxes.double()) > config.nms_iou).numpy()
    finite = np.flatnonzero(boxes.isfinite().all(1))
    detections = []
    for label, column in enumerate(scores.T):
        above_threshold = [anchor for anchor in finite if column[anchor] > config.score_threshold]
        retained = []
        for anchor in sorted(above_threshold, key=lambda a: -column[a])[: config.candidates]:
            if not overlapping[anchor, retained].any():
                retained.append(anchor)
        detections += [(-column[anchor], anchor, label) for anchor in retained[: config.per_class]]
    pixel_boxes = (boxes.clamp(0, 1) if config.clip else boxes) * size.repeat(2)
    return [
        [-s, label, *pixel_boxes[a].tolist()]
        for s, a, label in sorted(detections)[: config.per_image]
    ]


def assert_matches_reference(offsets, logits, anchors, config):
    """Assert that postprocessing equals the reference, and return its detections."""
    sizes = torch.tensor([[640, 480], [200, 333]])
    detections = postprocess_outputs(offsets, logits, anchors, sizes, config)
    rows = np.column_stack([detections.scores, detections.labels, detections.boxes])
    for image, size in enumerate(sizes):
        expected = np.reshape(
            compute_reference_detections(offsets[image], logits[image], anchors, size, config),
            (-1, 6),
        )
        np.testing.assert_allclose(rows[detections.images == image], expected, rtol=1e-5, atol=1e-4)
    return detections


def make_random_outputs(anchors, class_count, seed=0):
    """Return random offsets and logits for two images."""
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.randn(2, len(anchors), width, generator=generator) for width in (4, class_count + 1)
    )


@given(
    seed=st.integers(0, 1000),
    classes=st.integers(1, 4),
    tied=st.booleans(),
    bias=st.sampled_from([0, 4]),
    config=st.builds(
        PostprocessConfig,
        score_threshold=st.sampled_from([0, 0.01, 0.3, 0.9]),
        candidates=st.sampled_from([3, 40, 400]),
        nms_iou=st.sampled_from([0, 0.1, 0.45, 1]),
        per_class=st.sampled_from([None, 1, 8]),
        per_image=st.sampled_from([1, 7, 30, 200]),
        clip=st.booleans(),
    ),
)
def test_postprocess_matches_reference_implementation(seed, classes, tied, bias, config):
    anchors = ANCHORS[-200:]
    offsets, logits = make_random_outputs(anchors, classes, seed)
    logits[..., 1] += bias
    assert_matches_reference(offsets, logits.round() if tied else logits, anchors, config)


@pytest.mark.parametrize("logit_scale", [0, 0.3])
def test_postprocess_matches_reference_with_one_dominant_class(logit_scale):
    anchors = ANCHORS[-900:]
    offsets, logits = make_random_outputs(anchors, 15)
    logits *= logit_scale
    logits[..., 3] += 2
    detections = assert_matches_reference(
        offsets, logits, anchors, PostprocessConfig(candidates=30)
    )
    assert len(set(detections.labels)) > 3


@pytest.mark.parametrize("dataset_profile", [VOC_LIKE, COCO_LIKE])
@pytest.mark.parametrize("make_outputs", [generate_untrained_outputs, generate_trained_outputs])
def test_postprocess_matches_torchvision_without_clipping_before_nms(
    monkeypatch, dataset_profile, make_outputs
):
    monkeypatch.setattr(ssd.box_ops, "clip_boxes_to_image", lambda boxes, size: boxes)
    offsets, logits = make_outputs(dataset_profile, ANCHORS, 2)
    detections = postprocess_outputs(
        offsets, logits, ANCHORS, torch.ones(2, 2), PostprocessConfig(clip=False)
    )
    for image, expected in enumerate(SsdReference(ANCHORS).compute_detections(offsets, logits)):
        image_mask = detections.images == image
        assert image_mask.sum() == 200
        np.testing.assert_array_equal(detections.scores[image_mask], expected["scores"])
        np.testing.assert_array_equal(detections.labels[image_mask] + 1, expected["labels"])
        np.testing.assert_allclose(detections.boxes[image_mask], expected["boxes"], atol=1e-5)


def test_postprocess_drops_non_finite_outputs():
    anchors = ANCHORS[-200:]
    offsets, logits = make_random_outputs(anchors, 3)
    logits[0, ::3, 1], logits[0, 1::7, 2], logits[1] = torch.nan, torch.inf, torch.nan
    offsets[0, ::4, 0], offsets[0, 1::5, 1], offsets[0, 2::9, 2] = torch.nan, torch.inf, 1e30
    detections = assert_matches_reference(
        offsets, logits, anchors, PostprocessConfig(per_image=20, clip=False)
    )
    assert detections.images.tolist() == [0] * 20
    assert np.isfinite(detections.boxes).all() and np.isfinite(detections.scores).all()


def test_empty_detections_keep_shapes_and_dtypes():
    offsets, logits = (t.bfloat16() for t in make_random_outputs(ANCHORS, 3))
    logits[..., 0] = 50
    detections = postprocess_outputs(
        offsets, logits, ANCHORS, torch.ones(2, 2), PostprocessConfig()
    )
    assert detections.boxes.shape == (0, 4)
    assert (detections.images.dtype, detections.labels.dtype, detections.scores.dtype) == (
        "i4",
        "i4",
        "f4",
    )
