"""Check that the papers' rows do not diverge early, from pretrained weights with no warm-up.

    python -m benchmarks.stability PATH [STUDY ...]    (a VOCdevkit; 100 images suffice)

Each distinct network trains at its recipe's peak learning rate, on one thread. It prints a JSON
line for each, and exits with status 1 if any loss exceeds twice the first.
"""

import argparse
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress

import torch

from detectors.config.run import RunConfig
from detectors.data.dataset import open_dataset
from detectors.engine.trainer import DivergenceError, Trainer
from orchestrator.planning.planner import make_plan
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.study.loader import load_study

MAX_LOSS_RATIO = 2


def list_distinct_runs(
    studies: Iterable[str], path: str, overrides: Iterable[str]
) -> Iterator[TrainingSpec]:
    """Yield each distinct run of `studies` on the dataset at `path`, with one seed."""
    settings = [
        f"data.path={path}",
        "data.train=all",
        "data.eval=holdout",
        "table=null",
        "seeds=[0]",
    ]
    settings += ["train.warmup=0", "train.schedule=constant", "train.batch=4", *overrides]
    seen_ids = set()
    for study in studies:
        for run in make_plan(load_study(study, settings), "fp32").training_runs:
            if run.id not in seen_ids:
                seen_ids.add(run.id)
                yield run


def collect_losses(config: RunConfig) -> list[float]:
    """Train `config` on the CPU, and return the total loss at each step."""
    trainer = Trainer(config, open_dataset(config.data).train, torch.device("cpu"))
    with suppress(DivergenceError):
        list(trainer.train_until(config.train.length))
    return torch.stack(list(trainer.losses.values())).sum(0)[: trainer.step].tolist()


def is_stable(losses: list[float]) -> bool:
    """Return whether no loss exceeds `MAX_LOSS_RATIO` times the first."""
    return all(loss <= MAX_LOSS_RATIO * losses[0] for loss in losses)


def main() -> None:
    """Train each distinct run, print its result, and exit with status 1 if any is unstable."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("studies", nargs="*", default=["issd-table2", "lrf-table2"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--skip", action="append", default=[], metavar="ROW")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    overrides, stable_flags = ["model.size=160", "train.steps=25", *arguments.set], []
    for run in list_distinct_runs(arguments.studies, arguments.path, overrides):
        if run.row.name in arguments.skip:
            continue
        losses = collect_losses(run.config)
        stable_flags.append(is_stable(losses))
        loss_summary = {"first": losses[0], "highest": max(losses), "last": losses[-1]}
        metadata = {"row": run.row.name, "rate": run.config.train.lr, "stable": stable_flags[-1]}
        print(json.dumps(metadata | {k: round(v, 1) for k, v in loss_summary.items()}), flush=True)
    raise SystemExit(0 if all(stable_flags) else 1)


if __name__ == "__main__":
    main()
