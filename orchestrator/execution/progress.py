"""Live progress, read from the store: bars on a terminal, and plain lines otherwise."""

import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from math import inf
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from orchestrator.store import RunStatus, Store
from orchestrator.store.manifest import Manifest, RunRef
from orchestrator.store.records import format_headline_metric

_LINE_INTERVAL_SECONDS = 30
_MAX_RUN_BARS = 12
_FINAL_STATES = ("done", "diverged", "pruned", "failed")


class LiveProgress:
    """A progress callback for `execute_plan` that writes to stderr. Use it as a context manager."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            transient=True,
            auto_refresh=False,
            disable=not self._console.is_terminal,
        )
        self._study_bar = self._bars.add_task("study", visible=False, note="")
        self._run_bars: dict[RunRef, TaskID] = {}
        self._statuses: dict[RunRef, RunStatus] = {}
        self._eta_baseline: tuple[float, float] | None = (
            None  # time and remaining work at first step
        )
        self._max_remaining, self._is_retraining = 0, False
        self._next_line_time = time.monotonic() + _LINE_INTERVAL_SECONDS

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def __call__(self, manifest: Manifest, step_costs: Mapping[str, int]) -> None:
        run_groups = [(f"{t.row}, trial {t.number}", t.runs) for t in reversed(manifest.trials)]
        run_groups += [(row.name, row.runs) for row in manifest.rows]
        names = {run: f"{name}, {run.label}" for name, runs in run_groups for run in runs}
        cached_statuses = self._statuses
        unfinished_runs = [
            run
            for run in names
            if run not in cached_statuses or cached_statuses[run].state != "done"
        ]
        for run, status in self._store.get_statuses(unfinished_runs).items():
            if (
                run in cached_statuses
                and status.state in _FINAL_STATES
                and status.state != cached_statuses[run].state
            ):
                details = filter(
                    None, [status.state, status.reason, format_headline_metric(status.metrics)]
                )
                self._console.print(f"{names[run]}: {', '.join(details)}", soft_wrap=True)
            cached_statuses[run] = status
            self._show_run(run, names[run], status)
        self._show_study(manifest, step_costs)

    def _show_run(self, run: RunRef, name: str, status: RunStatus) -> None:
        if status.state != "running":
            if run in self._run_bars:
                self._bars.remove_task(self._run_bars.pop(run))
            return
        if run not in self._run_bars and len(self._run_bars) < _MAX_RUN_BARS:
            self._run_bars[run] = self._bars.add_task(name, total=run.steps, note="")
        if run in self._run_bars:
            note = f"step {status.step:,} of {run.steps:,}"
            self._bars.update(self._run_bars[run], completed=status.step, note=note)

    def _measure_work(
        self, manifest: Manifest, step_costs: Mapping[str, int]
    ) -> tuple[float, float, str]:
        """Return the total work, the remaining work and a note.

        Work is measured in row budgets during a search, and otherwise in weighted steps.
        """
        search = manifest.search
        if search and not all(row.finished for row in search.rows):
            ended_count = sum(trial.state != "running" for trial in manifest.trials)
            fractions = [
                max(
                    sum(t.state != "running" for t in row.trials) / (search.trials_wanted or inf),
                    sum(t.device_hours for t in row.trials) / (search.device_hours or inf),
                )
                for row in search.rows
            ]
            total_text = (
                f" of {search.trials_wanted * len(fractions)}" if search.trials_wanted else ""
            )
            return (
                len(fractions),
                sum(max(0, 1 - s) for s in fractions),
                f"{ended_count}{total_text} trials ended",
            )
        runs = {run: self._statuses[run] for row in manifest.rows for run in row.runs}
        ended_count = sum(status.state in _FINAL_STATES for status in runs.values())
        remaining = _compute_remaining_work(runs, {} if search else step_costs)
        if search and not self._is_retraining:
            self._is_retraining, self._eta_baseline = True, None
        self._max_remaining = max(self._max_remaining, remaining)
        return self._max_remaining, remaining, f"{ended_count} of {len(runs)} runs ended"

    def _show_study(self, manifest: Manifest, step_costs: Mapping[str, int]) -> None:
        (total, remaining, note), now = self._measure_work(manifest, step_costs), time.monotonic()
        if self._eta_baseline is None:
            if any(status.state == "running" and status.step for status in self._statuses.values()):
                self._eta_baseline = (now, remaining)
        elif (completed_work := self._eta_baseline[1] - remaining) > 0:
            seconds = remaining * (now - self._eta_baseline[0]) / completed_work
            note += f", about {timedelta(seconds=round(seconds))} left"
        self._bars.update(
            self._study_bar, total=total, completed=total - remaining, note=note, visible=True
        )
        self._bars.refresh()
        if self._bars.disable and now > self._next_line_time:
            # The total is 0 if only scoring remains.
            percent_text = f"{1 - remaining / total:.0%} done, " if total else ""
            self._console.print(percent_text + note, soft_wrap=True)
            self._next_line_time = now + _LINE_INTERVAL_SECONDS


def _compute_remaining_work(runs: dict[RunRef, RunStatus], step_costs: Mapping[str, int]) -> int:
    """Return the remaining steps, weighted by `step_costs` by run id. A shared step counts once."""
    completed_steps: dict[str, int] = defaultdict(int)
    target_steps: dict[str, int] = defaultdict(int)
    weights: dict[str, int] = {}
    for run, status in runs.items():
        for segment, start, end in run.stretches or [(run.id, 0, run.steps)]:
            completed_steps[segment] = max(completed_steps[segment], start, min(end, status.step))
            if status.state not in _FINAL_STATES:
                target_steps[segment] = max(target_steps[segment], end)
                weights[segment] = step_costs.get(run.id, 1)
    return sum(
        weights[segment] * max(0, end - completed_steps[segment])
        for segment, end in target_steps.items()
    )
