"""Ray Tune, Ray Train, Optuna and MLflow, combined as their documentation shows.

A Tune function starts a TorchTrainer for each trial, and a callback forwards its reports.
"""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib
import ray.train
import ray.train.torch
import ray.tune
import torch
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.integration.ray_train import TuneReportCallback
from ray.tune.search.optuna import OptunaSearch


def _start_ray(core_count: int, directory: Path) -> None:
    """Start Ray with its defaults. The bootstrap file in HOME prevents its external requests."""
    os.environ["HOME"] = str(directory)
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    # The spare CPU is for the trials' drivers, which would otherwise starve their workers.
    ray.init(address="local", num_cpus=core_count + 1, _temp_dir=str(directory))


def _run_minimal_loop(config: dict[str, Any]) -> None:
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    for _ in range(config["steps"]):
        loss = model(torch.randn(2, 8)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    ray.train.report({"loss": loss.item()})


def _run_trial(config: dict[str, Any], loop: Callable, storage: str) -> None:
    ray.train.torch.TorchTrainer(
        loop,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=1),
        run_config=ray.train.RunConfig(
            name=f"train-{ray.tune.get_context().get_trial_id()}",
            storage_path=storage,
            callbacks=[TuneReportCallback()],  # type: ignore[list-item]
        ),
    ).fit()


def run_sweep(loop: Callable, space: dict[str, Any], sample_count: int | None = None) -> list[dict]:
    """Return each trial's last report, for `sample_count` Optuna trials or the grid `space`."""
    core_count, directory = joblib.cpu_count(), Path(tempfile.gettempdir())
    os.chdir(directory)
    _start_ray(core_count, directory)
    trial = ray.tune.with_parameters(_run_trial, loop=loop, storage=str(directory / "train"))
    mlflow = MLflowLoggerCallback(f"sqlite:///{directory}/mlflow.db", experiment_name="peer")
    results = ray.tune.Tuner(
        ray.tune.with_resources(trial, {"cpu": 0.01}),
        param_space=space,
        tune_config=ray.tune.TuneConfig(
            search_alg=OptunaSearch(seed=0) if sample_count else None,
            metric="loss",
            mode="min",
            num_samples=sample_count or 1,
            max_concurrent_trials=core_count,
        ),
        run_config=ray.tune.RunConfig(storage_path=str(directory / "tune"), callbacks=[mlflow]),
    ).fit()
    if results.num_errors:
        raise RuntimeError(f"{results.num_errors} of the peer's {len(results)} trials failed")
    return [results[index].metrics or {} for index in range(len(results))]


class RayBaseline:
    """The baseline's entry points, which run in a managed subprocess."""

    def run_empty_trials(self, trial_count: int, steps: int) -> list[dict]:
        """Run `trial_count` trials that each train a linear layer for `steps` steps."""
        return run_sweep(
            _run_minimal_loop, {"lr": ray.tune.loguniform(1e-4, 1e-2), "steps": steps}, trial_count
        )

    def run_torchvision_trials(self, configs: list[str]) -> list[dict]:
        """Run one trial for each of `configs`, which are run configs as JSON."""
        from benchmarks.peers.torchvision_run import train_and_score

        space = {"run": ray.tune.grid_search(list(range(len(configs))))}
        return run_sweep(
            lambda trial: ray.train.report(train_and_score(configs[trial["run"]])), space
        )
