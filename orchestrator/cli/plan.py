"""`detsweep plan`: a study's runs and their estimated cost."""

import logging
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from orchestrator.cli import options
from orchestrator.cli.status import format_run_label, print_rows

_COST_KEYS = ("steps_to_run", "device_hours", "disk_bytes")
_log = logging.getLogger(__name__)


def plan_study(
    study: options.StudyName,
    overrides: options.Overrides = None,
    scale: options.Scale = 1.0,
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    measure: Annotated[
        bool,
        typer.Option(
            "--measure",
            help="Time a few training steps locally for each model that has no timing in the "
            "store.",
        ),
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Validate a study, and show its runs, which of them are reused, and the estimated cost."""
    from orchestrator.estimation.cost_estimate import estimate_cost
    from orchestrator.planning.config_diff import find_changes_since_last_run, format_changes
    from orchestrator.planning.planner import plan_for_local_hardware
    from orchestrator.planning.sequential_plan import SequentialPlan
    from orchestrator.store import Store
    from orchestrator.study.loader import load_study

    store = Store(store_location)
    full_plan = plan_for_local_hardware(load_study(study, overrides, scale), store)
    current_plan, has_ended = (
        full_plan.get_current_plan(store)
        if isinstance(full_plan, SequentialPlan)
        else (full_plan, True)
    )
    summary = estimate_cost(current_plan, store, measure=measure)
    if not has_ended:
        max_cost = estimate_cost(full_plan, store, measure=measure)
        summary["at_most"] = {key: max_cost[key] for key in _COST_KEYS} | {
            "runs": len(max_cost["runs"])
        }
    summary["not_reused"] = find_changes_since_last_run(full_plan, store)
    for warning in dict.fromkeys([*full_plan.warnings, *summary["warnings"]]):
        _log.warning(warning)
    if full_plan.lacks_data:
        _log.warning("no data.path is given, so these are not the real run ids")
    if unchecked_count := summary["models_unchecked"]:
        _log.warning(
            "the costs are estimated from a sample of the models; "
            f"`run` checks the other {unchecked_count:,} models"
        )
    if summary["unmet_here"]:
        _log.warning(f"this machine alone cannot run the study: {summary['unmet_here']}")
    if as_json:
        options.print_json(summary)
        return
    columns = ("seed", "state", "steps", "steps_to_run")
    if lines := [
        [run["id"], format_run_label(run), *map(run.get, columns)] for run in summary["runs"]
    ]:
        print_rows(lines, ["run", "row", "seed", "state", "steps", "to run"])
    print(
        *(_format_search_summary if "search" in summary else _format_design_summary)(summary),
        sep="\n",
    )
    for sentence in format_changes(summary["not_reused"]):
        print(sentence)
    print(*_format_cost_summary(summary, full_plan.study.spec.keep_gb), sep="\n")


def _format_design_summary(summary: dict[str, Any]) -> Iterator[str]:
    for row, files in summary["imported"].items():
        yield f"{row}: trained elsewhere, in {', '.join(files)}"
    trained = (run for run in summary["runs"] if run["steps"] and not run["steps_to_run"])
    rescored = sum(run["state"] == "pending" for run in trained)
    rescored_note = f" ({rescored:,} only to be scored)" if rescored else ""
    yield (
        f"{len(summary['runs']):,} runs, {summary['runs_reused']:,} reused{rescored_note}; "
        "{steps_to_run:,} of {steps_total:,} steps to run, {steps_saved:,} saved".format(**summary)
    )


def _format_search_summary(summary: dict[str, Any]) -> Iterator[str]:
    search = summary["search"]
    objectives = " and ".join(
        "{direction} {metric}".format(**objective) for objective in search["objectives"]
    )
    for row in search["rows"]:
        rungs = (
            f"; may prune at steps {', '.join(map(str, row['rungs'][:8]))}" if row["rungs"] else ""
        )
        yield f"{row['row']}: {objectives} on '{row['split']}'{rungs}"
    limits = [f"{search['trials']:,} trials"] if search["trials"] else []
    limits += [f"{search['device_hours']:g} device hours"] if search["device_hours"] else []
    yield f"Budget for each row: {' or '.join(limits)}; {search['trials_so_far']:,} trials so far"
    if seeds := search["retrain_seeds"]:
        yield f"Then the best settings are retrained over seeds {', '.join(map(str, seeds))}"
    if search["trials"]:
        yield f"Up to {summary['steps_to_run']:,} steps to run, less what is shared or pruned"
    else:
        yield "The estimates below exclude future trials"


def _format_cost_summary(summary: dict[str, Any], keep_gb: float) -> Iterator[str]:
    from rich.filesize import decimal

    weights, checkpoints = summary["disk_bytes"]["weights"], summary["disk_bytes"]["checkpoints"]
    exceeds_limit = max(weights, checkpoints) > keep_gb * 1e9
    limit_note = (
        f"; files that no study needs are trimmed to {keep_gb:g} GB (keep_gb)"
        if exceeds_limit
        else ""
    )
    checkpoint_text = f"{decimal(checkpoints)} of checkpoints{limit_note}"
    yield f"Disk: about {decimal(weights)} of weights, {checkpoint_text}"
    hours = summary["device_hours"]
    hours_text = "under 0.01" if 0 < hours < 0.01 else f"{hours:,.{0 if hours >= 100 else 2}f}"
    yield f"Device hours: {hours_text} ({summary['device_hours_basis']})"
    if max_cost := summary.get("at_most"):
        cost = "{runs:,} runs, {steps_to_run:,} steps to run and {device_hours:,.2f} device hours"
        yield (
            f"That is the minimum. If no comparison is conclusive early: {cost.format(**max_cost)}"
        )
    if hours and (concurrent_runs := summary["runs_at_once_here"]):
        yield f"Runs that this machine trains at once: {concurrent_runs}"
    if gpu_fraction := summary["gpu_share_advised"]:
        yield (
            f"These runs are too small to fill a GPU; try --set "
            f"resources.gpus_per_worker={gpu_fraction}"
        )
