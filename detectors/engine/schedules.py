"""Learning rate schedules, represented as phases.

A phase is a formula that applies from its first step on. Two runs train identically as long as
their phases are equal, so checkpoints are shared without comparing floats step by step.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from detectors.base.errors import InputError
from detectors.config.components import Component, annotate_component_errors
from detectors.config.train import MAX_LEARNING_RATE, TrainConfig

UnitInterval = Annotated[float, Field(ge=0, le=1)]

_CURVE_SEGMENT_COUNT = 16


@dataclass(frozen=True)
class Phase:
    """From step `start`: the rate `start_lr`, changing to `end_lr` over `length` steps if not 0.

    The field values are hashed into run ids in this order.
    """

    start: int
    start_lr: float
    end_lr: float = 0.0
    length: int = 0
    curve: Literal["cosine"] | float = 1.0  # a number is a polynomial's power

    def compute_lr(self, step: int) -> float:
        """Return the learning rate at `step`."""
        if not self.length:
            return self.start_lr
        progress = (step - self.start) / self.length
        if self.curve == "cosine":
            remaining_fraction = (1 + math.cos(math.pi * progress)) / 2
        else:
            remaining_fraction = (1 - progress) ** self.curve
        return self.end_lr + (self.start_lr - self.end_lr) * remaining_fraction


# Each schedule returns the phases from step `start`, the end of the warm-up, to step `steps`.


def build_constant_schedule(lr: float, start: int) -> list[Phase]:
    """Keep the learning rate at `train.lr`."""
    return [Phase(start, lr)]


def build_step_schedule(
    lr: float,
    start: int,
    steps: int,
    *,
    at: tuple[NonNegativeFloat, ...] = (),
    at_fraction: tuple[UnitInterval, ...] = (),
    factor: Annotated[float, Field(gt=0, le=10)] = 0.1,
) -> list[Phase]:
    """Multiply the learning rate by `factor` at each milestone.

    Options:
    - `at`: the milestones, in steps, or in epochs if the run's length is.
    - `at_fraction`: additional milestones, as fractions of the run's length.
    - `factor`: the multiplier at each milestone.
    """
    milestones = [
        round(milestone) for milestone in (*at, *(fraction * steps for fraction in at_fraction))
    ]
    starts = sorted({start, *(milestone for milestone in milestones if milestone > start)})
    if len(milestones) * math.log(factor) + math.log(lr) > math.log(MAX_LEARNING_RATE):
        raise InputError(
            f"raises the learning rate past {MAX_LEARNING_RATE:g}", "train.schedule.factor"
        )
    return [
        Phase(phase_start, lr * factor ** sum(milestone <= phase_start for milestone in milestones))
        for phase_start in starts
    ]


def build_cosine_schedule(
    lr: float, start: int, steps: int, *, final: UnitInterval = 0.0
) -> list[Phase]:
    """Decay the learning rate along half a cosine period.

    Options:
    - `final`: the final learning rate, as a fraction of `train.lr`.
    """
    return [Phase(start, lr, lr * final, steps - start, "cosine")]


def build_polynomial_schedule(
    lr: float, start: int, steps: int, *, power: PositiveFloat = 0.9, final: UnitInterval = 0.0
) -> list[Phase]:
    """Decay the learning rate as (1 - progress) ** power.

    Options:
    - `power`: the exponent. 1 gives linear decay.
    - `final`: the final learning rate, as a fraction of `train.lr`.
    """
    return [Phase(start, lr, lr * final, steps - start, power)]


def build_wsd_schedule(
    lr: float, start: int, steps: int, *, decay: UnitInterval = 0.2, final: UnitInterval = 0.0
) -> list[Phase]:
    """Warmup-stable-decay: a constant learning rate, then linear decay.

    Options:
    - `decay`: the fraction of the run, at its end, over which the rate decays.
    - `final`: the final learning rate, as a fraction of `train.lr`.
    """
    decay_start = max(start, steps - round(decay * steps))
    return [Phase(start, lr), Phase(decay_start, lr, lr * final, steps - decay_start)]


PARTS = {
    "constant": build_constant_schedule,
    "step": build_step_schedule,
    "cosine": build_cosine_schedule,
    "polynomial": build_polynomial_schedule,
    "wsd": build_wsd_schedule,
}


@dataclass(frozen=True)
class PluginPhase(Phase):
    """A phase whose rate is `start_lr` times the result of a schedule plugin.

    Two such phases are equal only if their plugin config, rate, start and length are.
    """

    component_json: str = ""

    def compute_lr(self, step: int) -> float:
        """Return the learning rate at `step`, or at the last step for any later one."""
        steps = self.start + self.length
        component = Component.model_validate_json(self.component_json)
        function = _build_schedule_function(
            self.component_json, self.start_lr, self.start, steps, component.get_factory("schedule")
        )
        return self.start_lr * float(function(min(step, steps - 1), steps))


@lru_cache(maxsize=16)
def _build_schedule_function(
    component_json: str, lr: float, start: int, steps: int, _factory: object
) -> Any:
    """Build the schedule plugin. `_factory` is only a cache key, for reloaded code."""
    return Component.model_validate_json(component_json).build(
        "schedule", lr=lr, start=start, steps=steps
    )


def _build_plugin_phases(component: Component, lr: float, start: int, steps: int) -> list[Phase]:
    with annotate_component_errors("train.schedule", component):
        if not callable(component.build("schedule", lr=lr, start=start, steps=steps)):
            raise InputError("should be a function of (step, steps)")
    return [PluginPhase(start, lr, 0.0, steps - start, 0.0, component.model_dump_json())]


def build_phases(train: TrainConfig) -> list[Phase]:
    """Return the non-empty phases of a run, warm-up included. `train` must count in steps."""
    warmup, steps = round(train.warmup), train.length
    phases = [Phase(0, train.warmup_lr, train.lr, warmup)]
    if train.schedule.is_plugin:
        phases += _build_plugin_phases(train.schedule, train.lr, warmup, steps)
    else:
        phases += train.schedule.build("schedule", lr=train.lr, start=warmup, steps=steps)
    return [
        phase for phase, end in pair_with_end_steps(phases, steps) if phase.start < min(end, steps)
    ]


def pair_with_end_steps(phases: list[Phase], steps: int) -> Iterator[tuple[Phase, int]]:
    """Pair each phase with its end step: the next phase's start, or `steps` for the last."""
    return zip(phases, [*(phase.start for phase in phases), steps][1:], strict=True)


def get_learning_rate(phases: list[Phase], step: int) -> float:
    """Return the learning rate of the update with the zero-based index `step`."""
    return next(phase for phase in reversed(phases) if phase.start <= step).compute_lr(step)


def sample_schedule(phases: list[Phase], steps: int) -> tuple[tuple[int, float], ...]:
    """Return (step, learning rate) points that approximate the schedule as a polyline."""
    points = []
    for phase, end in pair_with_end_steps(phases, steps):
        is_linear = type(phase) is Phase and phase.curve == 1
        segment_count = 1 if is_linear else _CURVE_SEGMENT_COUNT
        sample_steps = {
            phase.start + (end - phase.start) * n // segment_count for n in range(segment_count + 1)
        }
        points += [
            (sample_step, phase.compute_lr(sample_step if is_linear else min(sample_step, end - 1)))
            for sample_step in sorted(sample_steps)
        ]
    return tuple(points)
