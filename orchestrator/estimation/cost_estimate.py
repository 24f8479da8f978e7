"""The cost of running a study, given the contents of the store."""

import random
from collections import defaultdict
from math import inf
from typing import Any

from detectors.base.errors import InputError
from orchestrator.estimation.throughput import ThroughputEstimator, estimate_disk_bytes
from orchestrator.planning.pending_runs import plan_run_resumption, select_unfinished_runs
from orchestrator.planning.plan import Plan
from orchestrator.planning.preflight import Preflight, get_model_key
from orchestrator.planning.search_plan import SearchPlan
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.store import Store
from orchestrator.store.trials import count_remaining_trials
from orchestrator.study.loader import disable_garbage_collection
from orchestrator.study.resources import Hardware, ResourceRequest, Resources

# A smaller step is dominated by Python overhead, and the GPU idles. `small` has a third of this.
_SMALL_STEP_MACS, _SMALL_RUN_GPU_FRACTION = 50e9, 0.25
_MAX_MODELS_BUILT = 50
_MODEL_SAMPLE_SIZE = 12


class _CostAccumulator:
    """The remaining steps, weights files and checkpoints, each with a representative run."""

    def __init__(self) -> None:
        self.items: list[tuple[TrainingSpec, float, float, float]] = []

    def add(
        self, run: TrainingSpec, steps: float, run_count: float, checkpoint_count: float
    ) -> None:
        self.items.append((run, steps, run_count, checkpoint_count))

    def compute_totals(
        self, preflight: Preflight, throughput: ThroughputEstimator
    ) -> dict[str, Any]:
        """Return disk and time totals.

        Many models are sampled, since building all takes minutes.
        """
        by_model = defaultdict(list)
        for item in self.items:
            by_model[get_model_key(item[0])].append(item)
        models = list(by_model.values())
        if len(models) > _MAX_MODELS_BUILT:
            models = random.Random(0).sample(models, _MODEL_SAMPLE_SIZE)
        sample_scale = len(by_model) / len(models) if models else 1
        work, weight_bytes, checkpoint_bytes = [], 0.0, 0.0
        for run, steps, run_count, checkpoint_count in (item for items in models for item in items):
            model_stats = preflight.check_run(run)
            sizes = estimate_disk_bytes(run, model_stats)
            work.append((run, model_stats, sample_scale * steps))
            weight_bytes += sample_scale * run_count * sizes[0]
            checkpoint_bytes += sample_scale * checkpoint_count * sizes[1]
        hours, basis = throughput.estimate_device_hours(work)
        return {
            "disk_bytes": {"weights": round(weight_bytes), "checkpoints": round(checkpoint_bytes)},
            "device_hours": hours,
            "device_hours_basis": basis,
            "models_unchecked": len(by_model) - len(models),
        }


@disable_garbage_collection()
def estimate_cost(plan: Plan, store: Store, *, measure: bool = False) -> dict[str, Any]:
    """Return the runs and costs that `detsweep plan` reports.

    With `measure`, a model that has no throughput in `store` is trained locally for a few steps.
    Raise InputError for a run that `run` would reject on every machine.
    """
    preflight, costs = Preflight(plan.resolver), _CostAccumulator()
    if isinstance(plan, SearchPlan):
        preflight.check_runs(plan.sample_runs)
        summary = _estimate_search(plan, store, costs)
    else:
        summary = _estimate_design(plan, store, costs)
    summary["imported"] = {run.row.name: run.row_label.files for run in plan.runs if run.row_label}
    summary["steps_saved"] = summary["steps_total"] - summary["steps_to_run"]
    summary |= costs.compute_totals(preflight, ThroughputEstimator(store, plan, measure=measure))
    summary["warnings"] = [*plan.warnings, *preflight.warnings]
    summary["gpu_share_advised"] = _suggest_gpu_fraction(plan.study.resources, costs, preflight)
    return {"study": plan.study.spec.name, **summary, **_check_local_capacity(plan.study.resources)}


def _estimate_design(plan: Plan, store: Store, costs: _CostAccumulator) -> dict[str, Any]:
    resume_plans = plan_run_resumption(select_unfinished_runs(plan.runs, store), store)
    statuses = store.get_statuses([run.ref for run in plan.runs])
    runs: list[dict[str, Any]] = []
    for run in (run for row in plan.rows for run in row if run.needs_worker):
        resume_plan = resume_plans.pop(run.id, None)  # a run that two rows share is trained once
        steps = run.steps - resume_plan.start if resume_plan else 0
        if isinstance(run, TrainingSpec):
            if resume_plan:
                ends = {end for *_, end in run.chain.segments if end > resume_plan.start}
                costs.add(run, steps, bool(steps), len(ends | resume_plan.branch_steps))
            elif statuses[run.ref].state == "pending":
                costs.add(run, 0, 0, 0)  # still validated, since a key may have no effect
        runs.append(
            {
                "id": run.id,
                "row": run.row.name,
                "levels": run.row.levels,
                "seed": run.seed,
                "state": statuses[run.ref].state,
                "steps": run.steps,
                "steps_to_run": steps,
                "branches_from": resume_plan.parent_id if resume_plan else None,
            }
            | ({} if run.ref.fold is None else {"fold": run.ref.fold + 1})
        )
    return _sum_runs(runs)


def _sum_runs(runs: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "runs": runs,
        "runs_reused": sum(
            not run["steps_to_run"] and (run["steps"] > 0 or run["state"] == "done") for run in runs
        ),
        "steps_total": sum(run["steps"] for run in runs),
        "steps_to_run": sum(run["steps_to_run"] for run in runs),
    }


def _estimate_search(plan: SearchPlan, store: Store, costs: _CostAccumulator) -> dict[str, Any]:
    """Estimate the cost of a search.

    Count future trials in full, since their shared steps and pruning are unknown.
    """
    progress, search, seeds = plan.load_progress(store), plan.ref, plan.study.spec.all_seeds
    statuses = store.get_statuses(plan.build_progress_manifest(progress).runs)
    runs, future_steps, remaining_trials = [], 0, 0
    for row, row_search in zip(plan.row_plans, progress, strict=True):
        longest = max((probe[0] for probe in row.probe_runs), key=lambda run: run.chain.steps)
        checkpoints = len(longest.chain.segments) + len(row.rungs)
        for trial in row_search.trials:
            for ref in trial.runs:
                is_unfinished = trial.state in ("running", "failed")
                remaining_steps = ref.steps - statuses[ref].step if is_unfinished else 0
                costs.add(longest, remaining_steps, is_unfinished, is_unfinished * checkpoints)
                metadata = {"id": ref.id, "row": trial.row, "trial": trial.number, "seed": ref.seed}
                runs.append(
                    metadata
                    | {"state": trial.state, "steps": ref.steps, "steps_to_run": remaining_steps}
                )
        new_trial_count = (
            count_remaining_trials(row_search.trials, search) if search.trials_wanted else 0
        )
        remaining_trials += new_trial_count
        future_steps += new_trial_count * len(seeds) * longest.chain.steps
        runs_per_probe = (
            new_trial_count * len(seeds) / len(row.probe_runs)
        )  # an even mix of the space's samples
        for probe in row.probe_runs if runs_per_probe else ():
            costs.add(
                probe[0],
                runs_per_probe * longest.chain.steps,
                runs_per_probe,
                runs_per_probe * checkpoints,
            )

    if incomplete_best_runs := select_unfinished_runs(plan.list_best_runs(progress), store):
        retrained_entries = _estimate_design(
            Plan(plan.resolver, [[run] for run in incomplete_best_runs]), store, costs
        )["runs"]
        steps = {entry["id"]: entry["steps_to_run"] for entry in retrained_entries}
        for entry in runs:
            entry["steps_to_run"] = steps.get(entry["id"], entry["steps_to_run"])
    if winners := [runs for row in plan.plan_retraining(progress) for runs in row]:
        runs += _estimate_design(Plan(plan.resolver, winners), store, costs)["runs"]
    elif retrain := plan.search.retrain:
        count = ((retrain.top or 1) + retrain.base) * len(plan.retrain_seeds)
        for run in plan.retrain_sample_runs:
            future_steps += count * run.chain.steps
            costs.add(run, count * run.chain.steps, count, count * len(run.chain.segments))
    totals = _sum_runs(runs)
    totals |= {key: totals[key] + future_steps for key in ("steps_total", "steps_to_run")}
    metadata = {
        "trials": search.trials_wanted,
        "trials_so_far": sum(len(row_search.trials) for row_search in progress),
        "trials_to_run": remaining_trials if search.trials_wanted else None,
        "device_hours": search.device_hours,
        "objectives": [objective.model_dump() for objective in search.objectives],
        "retrain_seeds": search.retrain_seeds,
        "rows": [
            {"row": row_search.row, "split": row_search.data.split, "rungs": row.rungs}
            | {"optuna_study": row_search.optuna_study}
            for row, row_search in zip(plan.row_plans, progress, strict=True)
        ],
    }
    return totals | {"search": metadata}


def _suggest_gpu_fraction(
    resources: Resources, costs: _CostAccumulator, preflight: Preflight
) -> float | None:
    """Return a GPU fraction if runs would queue locally for GPUs that each underuses."""
    if resources.gpus_per_worker is not None or resources.workers > 1:
        return None
    gpus = Hardware.detect_local().nodes[0].gpus
    to_train = [(run, run_count) for run, steps, run_count, _ in costs.items if steps]
    if (
        not gpus
        or min(sum(run_count for _, run_count in to_train), resources.max_concurrent or inf) <= gpus
    ):
        return None
    loads = [
        preflight.macs_per_step[run.id] for run, _ in to_train if run.id in preflight.macs_per_step
    ]
    return _SMALL_RUN_GPU_FRACTION if max(loads, default=inf) < _SMALL_STEP_MACS else None


def _check_local_capacity(resources: Resources) -> dict[str, Any]:
    hardware = Hardware.detect_local()
    try:
        run_slots = ResourceRequest.from_resources(resources, hardware).count_run_slots(
            hardware.nodes
        )
    except InputError as error:
        return {"runs_at_once_here": 0, "unmet_here": str(error)}
    concurrent_runs = min(run_slots, resources.max_concurrent or run_slots)
    return {"runs_at_once_here": concurrent_runs, "unmet_here": None}
