"""Fixtures for the tests of the training engine."""

import pytest
import torch

from detectors.data.synthetic import write_synthetic_dataset
from orchestrator.study.recipes import load_config


@pytest.fixture(scope="module")
def make_config(tmp_path_factory):
    """A function that returns a small resolved config with the given overrides."""
    directory = tmp_path_factory.mktemp("shapes")
    write_synthetic_dataset(directory, {"train": 10, "test": 35})
    base_overrides = [
        f"data.path={directory}",
        "data.train=train",
        "data.eval=test",
        "model.size=48",
    ]
    base_overrides += ["model.backbone.width=4", "train.steps=8", "train.batch=4", "train.warmup=2"]
    return lambda *overrides: load_config("tiny", [*base_overrides, *overrides]).resolve_defaults(
        10, "fp32", "voc07"
    )


@pytest.fixture(autouse=True)
def single_thread():
    """A torch thread count of 1 for the duration of the test."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)
