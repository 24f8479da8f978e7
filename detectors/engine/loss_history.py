"""A run's losses and learning rate, downsampled for logging."""

import numpy as np

from detectors.engine.schedules import get_learning_rate
from detectors.engine.trainer import Trainer


def build_loss_history(trainer: Trainer, *, has_ended: bool) -> dict[str, list]:
    """Return the columns `step`, `lr`, and the means of `loss` and each term since the last row.

    Rows are at multiples of `train.log_every`, so they do not depend on where a run was resumed.
    `has_ended` adds a row for the current step. Rows stop before the first non-finite loss.
    """
    interval = trainer.config.train.log_every
    steps = list(range(interval, trainer.step + 1, interval))
    if has_ended and trainer.step % interval:
        steps.append(trainer.step)
    if not steps:
        return {"step": []}
    starts = [0, *steps[:-1]]
    means = {
        f"loss_{term}": np.add.reduceat(values[: steps[-1]].cpu().double().numpy(), starts)
        / np.subtract(steps, starts)
        for term, values in sorted(trainer.losses.items())
    }
    means["loss"] = np.sum(list(means.values()), axis=0)
    row_count = int(np.isfinite(means["loss"]).cumprod().sum())
    return {
        "step": steps[:row_count],
        "lr": [get_learning_rate(trainer.phases, step - 1) for step in steps[:row_count]],
        **{name: values[:row_count].tolist() for name, values in means.items()},
    }
