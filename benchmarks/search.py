"""Best hold-out score against steps spent on BCCD, for TPE with pruning and random search.

    DETSWEEP_BCCD=path/to/BCCD python -m benchmarks.search

It counts steps, not seconds. Each search has its own store, so none reuses another's runs.
"""

import json
import statistics
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks.command import get_bccd_directory
from orchestrator.execution.pipeline import execute_plan, prepare_study
from orchestrator.runners.local_executor import LocalExecutor
from orchestrator.store import Store
from orchestrator.store.manifest import Manifest, TrialRef
from orchestrator.study.loader import load_study

SEEDS = (0, 1, 2, 3)
STEPS, RANDOM_TRIALS = 135, 16
STEP_BUDGET = STEPS * RANDOM_TRIALS
METHODS = {
    "random": {"sampler": "random", "pruner": "none"},
    "TPE + ASHA": {"sampler": "tpe", "pruner": "asha"},
}
SPACE = {
    "train.lr": {"low": 1e-4, "high": 0.3, "log": True},
    "train.optimizer.momentum": {"low": 0.5, "high": 0.98},
    "train.optimizer.weight_decay": {"low": 1e-5, "high": 1e-2, "log": True},
    "train.schedule": ["cosine", "wsd", "constant"],
    "loss.box_weight": {"low": 0.25, "high": 4, "log": True},
}

Curve = list[tuple[int, float]]  # steps spent when a trial ended, and its score


class _BudgetExhausted(Exception):
    pass


def run_search(data_path: str, method: str, seed: int, directory: Path) -> tuple[Curve, int]:
    """Search until the step budget is spent; return the completed trials' curve and trial count."""
    settings = {"data.path": data_path, "data.train": "trainval", "train.steps": STEPS}
    study = {
        "base": "tiny",
        "set": settings | {"train.batch": 8, "train.warmup": 10, "model.predictor_gain": 1},
        "search": {"space": SPACE, "objective": "mAP", "trials": 1000, "seed": seed}
        | METHODS[method],
    }
    (file := directory / "study.yaml").write_text(json.dumps(study), encoding="utf-8")
    store, executor = (
        Store(directory / "store"),
        LocalExecutor(precision="fp32", thread_count=torch.get_num_threads()),
    )
    curve: Curve = []
    trials: list[TrialRef] = []

    def record_trial(manifest: Manifest, _loads: object) -> None:
        trials[:] = manifest.trials
        steps_spent = sum(trial.steps_spent for trial in trials)
        if trials[-1].values and steps_spent <= STEP_BUDGET:
            curve.append((steps_spent, trials[-1].values[0]))
        if steps_spent >= STEP_BUDGET:
            raise _BudgetExhausted

    with suppress(_BudgetExhausted):
        plan = prepare_study(load_study(file), store, executor)
        execute_plan(plan, store, executor, on_progress=record_trial)
    return curve, len(trials)


def get_best_score(curve: Curve, max_steps: float) -> float:
    """Return the best score in `curve` within `max_steps` steps, or 0."""
    return max((score for steps_spent, score in curve if steps_spent <= max_steps), default=0.0)


def main() -> None:
    """Run each method with each seed, and print a table of the best scores."""
    data_path = get_bccd_directory()
    torch.set_num_threads(1)
    budgets = [STEP_BUDGET * eighths // 8 for eighths in (1, 2, 4, 6, 8)]
    rows: list[list] = []
    for seed in SEEDS:
        target_score = 0.0
        for method in METHODS:
            with tempfile.TemporaryDirectory() as directory:
                curve, trial_count = run_search(data_path, method, seed, Path(directory))
            target_score = target_score or get_best_score(curve, STEP_BUDGET)
            steps_to_target = next(
                (steps_spent for steps_spent, score in curve if score >= target_score), "never"
            )
            rows.append(
                [
                    method,
                    seed,
                    trial_count,
                    *(100 * get_best_score(curve, budget) for budget in budgets),
                    steps_to_target,
                ]
            )
            print(json.dumps({"method": method, "seed": seed, "curve": curve}), file=sys.stderr)
    for method in METHODS:
        columns = zip(*(row[2:-1] for row in rows if row[0] == method), strict=True)
        rows.append([method, "mean", *map(statistics.fmean, columns), ""])
    headers = ["search", "seed", "trials", *map(str, budgets), "steps to random's best"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
