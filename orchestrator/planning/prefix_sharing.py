"""Pure functions that select each run's start step, so that no step is trained twice."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from detectors.config.train import TrainConfig
from detectors.engine.run_ids import CheckpointChain
from detectors.engine.schedules import build_phases


@dataclass
class ResumePlan:
    """A run trains the steps after `start`, once the run `parent_id` has reached that step."""

    start: int = 0
    parent_id: str | None = None
    branch_steps: set[int] = field(default_factory=set)  # where later runs start from this one


def count_shared_steps(first: CheckpointChain, second: CheckpointChain) -> int:
    """Return the number of initial steps that are identical in two runs."""
    pairs = zip(first.segments, second.segments, strict=False)
    return max((min(a.end, b.end) for a, b in pairs if a.segment_id == b.segment_id), default=0)


def compute_extension_step(train: TrainConfig) -> int:
    """Return the last step that a run shares with the same run at twice the length."""
    longer = train.model_copy(update={"steps": 2 * train.length})
    return count_shared_steps(
        *(CheckpointChain.from_phases("", 0, build_phases(t), t.length) for t in (train, longer))
    )


def build_resume_plans(
    chains: Sequence[CheckpointChain], stored_steps: Mapping[str, Sequence[int]]
) -> dict[str, ResumePlan]:
    """Return the resume plan of each of `chains`, by run id. Earlier runs train shared steps.

    `stored_steps` has the checkpointed steps of each schedule segment.
    """
    plans: dict[str, ResumePlan] = {}
    planned: dict[str, list[tuple[int, int, str]]] = defaultdict(list)  # (start, end, run id)
    for chain in chains:
        run_id = chain.run_id
        if run_id in plans:
            continue
        plan = plans[run_id] = ResumePlan()
        for name, start, end in reversed(chain.segments):
            plan.start = max(
                (step for step in stored_steps.get(name, ()) if step <= end), default=0
            )
            # The spans of a segment never overlap, so only the last one before `end` matters.
            if span_count := bisect_left(planned[name], (end,)):
                low, high, parent_id = planned[name][span_count - 1]
                if max(low, plan.start) < min(high, end):
                    plan.start, plan.parent_id = min(high, end), parent_id
            if plan.start < end:
                insort(planned[name], (max(plan.start, start), end, run_id))
            if plan.start:
                break
        if plan.parent_id:
            plans[plan.parent_id].branch_steps.add(plan.start)
    return plans
