"""Helpers that compare an exported detector with `predict`."""

import os

import cv2
import numpy as np


def create_onnx_session(graph):
    """Return a single-threaded ONNX Runtime CPU session for `graph`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def make_smooth_image(width, height):
    """Return a seeded RGB image of upsampled noise."""
    coarse = np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return cv2.resize(coarse, (width, height))


def assert_same_detections(
    expected, boxes, scores, labels, *, pixel_tolerance=0.05, score_tolerance=1e-4
):
    """Assert that the detections equal `expected`, in any order among nearly equal scores."""
    assert len(scores) == len(expected.scores) > 0
    np.testing.assert_allclose(scores, expected.scores, atol=score_tolerance)
    is_match = np.abs(expected.boxes[:, None] - np.asarray(boxes)).max(2) <= pixel_tolerance
    is_match &= np.abs(expected.scores[:, None] - np.asarray(scores)) <= score_tolerance
    is_match &= expected.labels[:, None] == np.asarray(labels)
    assert is_match.any(0).all() and is_match.any(1).all()
