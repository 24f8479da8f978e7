"""Each row's initial losses and final score, under each initialisation.

    python -m benchmarks.start quickstart
    python -m benchmarks.start bccd PATH    (BCCD's directory)
    python -m benchmarks.start issd PATH    (a VOCdevkit; 100 images suffice)

It prints a JSON line as each run ends. Each run has one thread.
"""

import argparse
import json
from itertools import product
from typing import Any

import torch

from detectors.data.dataset import open_dataset
from detectors.engine.detect import detect_split
from detectors.engine.trainer import DivergenceError, Trainer
from detectors.evaluation.scoring import score
from orchestrator.planning.planner import make_plan
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.study.loader import load_study

# The built-in study, its overrides, and the rows to train (None: all).
CASES: dict[str, tuple[str, list[str], tuple[str, ...] | None]] = {
    "quickstart": ("quickstart", ["data.eval=val"], None),
    "bccd": (
        "finetune",
        ["data.train=train", "data.eval=val", "train.steps=60", "train.warmup=10"],
        ("baseline", "pyramid=fpn", "pyramid=fpn, head=multi_path"),
    ),
    "issd": (
        "issd-table2",
        ["data.train=all", "data.eval=holdout", "train.steps=25", "train.batch=4"],
        ("baseline", "FPN"),
    ),
}


def measure_run(run: TrainingSpec) -> dict[str, Any]:
    """Train `run`, and return its mAP (None if it diverges) and a summary of its losses."""
    dataset = open_dataset(run.config.data)
    trainer = Trainer(run.config, dataset.train, torch.device("cpu"))
    try:
        list(trainer.train_until(run.chain.steps))
        detections = detect_split(trainer.detector, dataset.eval, run.config)
        accuracy = score(dataset.eval, detections, "voc07").metrics["mAP"]
    except DivergenceError:
        accuracy = None
    losses = torch.stack(list(trainer.losses.values())).sum(0)[: trainer.step]
    losses = losses[losses.isfinite()]
    summary = {
        "first_loss": losses[0],
        "highest_loss": losses.max(),
        "last_loss": losses[-5:].mean(),
    }
    return {"mAP": accuracy} | {name: round(value.item(), 2) for name, value in summary.items()}


def main() -> None:
    """Train the selected rows with each seed and predictor gain, and print the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("path", nargs="?", default="drawn")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--gains", nargs="+", default=["null", "1"], help="model.predictor_gain")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    study, overrides, rows = CASES[arguments.case]
    for seed, gain in product(arguments.seeds, arguments.gains):
        run_overrides = [
            f"data.path={arguments.path}",
            f"seeds=[{seed}]",
            f"model.predictor_gain={gain}",
        ]
        for run in make_plan(load_study(study, overrides + run_overrides), "fp32").training_runs:
            if rows is None or run.row.name in rows:
                metadata = {"case": arguments.case, "gain": gain, "row": run.row.name, "seed": seed}
                print(json.dumps(metadata | measure_run(run)), flush=True)


if __name__ == "__main__":
    main()
