"""Smoke tests of the network and input benchmarks. The measured times are not checked."""

import pytest

from benchmarks import compare, gpu, gpu_sweep, head, infer, train, workers
from benchmarks import input as input_benchmark
from benchmarks.synthetic import VOC_LIKE, create_temp_dataset
from tests.devices import minimize_latency_sampling

# Batch norm needs two images.
parametrize_networks = pytest.mark.parametrize(("recipe", "batch"), [("small", 2), ("ssd300", 1)])


@pytest.fixture(autouse=True)
def minimal_benchmark_scale(monkeypatch):
    """Settings that reduce each benchmark to its minimum number of calls."""
    monkeypatch.setenv("DETSWEEP_BENCHMARK_SCALE", "0.01")
    minimize_latency_sampling(monkeypatch)


def assert_measured(cases, min_count):
    """Assert that `cases` has at least `min_count` distinct names, all with positive results."""
    summaries = [case.summarize_results() for case in cases]
    assert len({summary["name"] for summary in summaries}) >= min_count
    assert all(summary["ours"] > 0 and summary["peer"] > 0 for summary in summaries)


def test_component_benchmarks_report_timings():
    cases = [
        train.measure_loss(VOC_LIKE, 1),
        *infer.measure_postprocessing(VOC_LIKE, 1, training_steps=1),
    ]
    cases += [
        *head.measure_head(side=2, batch_size=2),
        *input_benchmark.measure_input_pipeline(VOC_LIKE, 2),
    ]
    assert_measured(cases, 9)


@pytest.mark.slow
@parametrize_networks
def test_full_network_benchmarks_report_timings(recipe, batch):
    cases = [
        *train.measure_training_steps(recipe, batch_size=batch, steps=1),
        *infer.measure_prediction(recipe, 1),
    ]
    assert_measured(cases, 2)


@pytest.mark.slow
@parametrize_networks
def test_gpu_benchmark_runs_on_available_device(recipe, batch):
    with create_temp_dataset(VOC_LIKE, 4) as root:
        cases = list(gpu.measure_recipe(recipe, root, batch, 1))
    assert [case.unit for case in cases if case.unit != "GiB"] == ["images/s", "ms"]
    assert all(case.summarize_results()["ratio"] > 0 for case in cases)


@pytest.mark.slow
def test_sweep_benchmark_runs_on_available_device():
    with create_temp_dataset(VOC_LIKE, 4) as root:
        assert_measured([gpu_sweep.measure_sweep(root, worker_count=2, batch_size=2, steps=1)], 1)


@pytest.mark.slow
def test_two_worker_benchmark_reports_timings():
    with create_temp_dataset(VOC_LIKE, 4) as root:
        assert_measured(
            [workers.measure_workers("small", root, batch_size=4, steps=1, repeats=1)], 1
        )


@pytest.mark.slow
def test_compare_benchmark_reports_timings():
    assert_measured(compare.measure_compare_command(image_count=30, repeats=1), 2)
