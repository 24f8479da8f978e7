"""Helpers for tests that depend on the device."""

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def minimize_latency_sampling(monkeypatch):
    """Make each latency measurement time one call, for tests that do not check its value."""
    for name in ("_WARM_UP_CALLS", "_TARGET_SECONDS"):
        monkeypatch.setattr(f"detectors.inference.latency.{name}", 0)
    for name in ("_MIN_CALLS", "_MIN_CALLS_FOR_PERCENTILES"):
        monkeypatch.setattr(f"detectors.inference.latency.{name}", 1)
