"""The figures of one row's search."""

from collections.abc import Iterator
from itertools import accumulate

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from orchestrator.analysis.keys import MetricKey
from orchestrator.report.importance import compute_importances
from orchestrator.report.plot_style import (
    COLORS,
    GRAY,
    Plot,
    add_legend,
    create_panels,
    format_label,
)
from orchestrator.store.manifest import RowSearch, SearchRef, TrialRef
from orchestrator.tables.cells import get_heading_and_scale
from orchestrator.tables.trials import SELECTION_NOTE, list_best_trials

_MAX_SCHEDULE_COUNT = 100


def _get_objective_values(
    search: SearchRef, objective_index: int, done_trials: list[TrialRef]
) -> tuple[str, float, list]:
    """Return the axis label and scale of an objective, and the scaled values of `done_trials`."""
    metric = MetricKey.from_name(search.objectives[objective_index].metric)
    values = [trial.values[objective_index] for trial in done_trials if trial.values]
    heading, scale = get_heading_and_scale(metric, values)
    heading = f"selection {heading} (%)" if metric.is_accuracy else heading
    return heading, scale, [value * scale for value in values]


def plot_history(search: SearchRef, row: RowSearch) -> Iterator[Plot]:
    """Yield a plot of the first objective by trial number, with the running best value."""
    if not row.trials:
        return
    done_trials = [trial for trial in row.trials if trial.state == "done"]
    heading, scale, values = _get_objective_values(search, 0, done_trials)
    numbers = [trial.number for trial in done_trials]
    figure, (axes,) = create_panels()
    select_best = max if search.objectives[0].direction == "maximize" else min
    legend_handles = {
        "done": axes.plot(numbers, values, "o", color=COLORS[1], markersize=4)[0],
        "best so far": axes.step(numbers, list(accumulate(values, select_best)), where="post")[0],
    }
    if pruned := [trial for trial in row.trials if trial.state == "pruned" and trial.scores]:
        last_scores = [trial.scores[max(trial.scores)] * scale for trial in pruned]
        (legend_handles["pruned, at its last look"],) = axes.plot(
            [trial.number for trial in pruned], last_scores, "x", color=GRAY, markersize=4
        )
    for state, marker in (("diverged", "v"), ("failed", "s")):
        if unscored_numbers := [trial.number for trial in row.trials if trial.state == state]:
            axis_transform = axes.get_xaxis_transform()
            (legend_handles[f"{state}: no score"],) = axes.plot(
                unscored_numbers,
                [0] * len(unscored_numbers),
                marker,
                color=COLORS[2],
                transform=axis_transform,
                clip_on=False,
            )
    axes.set(xlabel="trial", ylabel=heading, xlim=(-0.5, len(row.trials) - 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, legend_handles)
    yield Plot("search-history", "Search history", f"These are {SELECTION_NOTE}.", figure)


def plot_schedules(search: SearchRef, row: RowSearch) -> Iterator[Plot]:
    """Yield a plot of the learning rate schedule of each trial."""
    trials = [trial for trial in row.trials if trial.schedule]
    trials = sorted(trials, key=lambda trial: trial.number in row.best)[-_MAX_SCHEDULE_COUNT:]
    if not trials:
        return
    figure, (axes,) = create_panels()
    legend_handles = {
        _draw_schedule(axes, trial, trial.number in row.best): axes.lines[-1] for trial in trials
    }
    axes.set(xlabel="step", ylabel="learning rate")
    axes.set_ylim(bottom=0)
    add_legend(figure, legend_handles)
    caption = "Each trial's schedule as planned; a pruned trial ran only its beginning."
    yield Plot("search-schedules", "Schedules tried", caption, figure)


def _draw_schedule(axes: Axes, trial: TrialRef, is_best: bool) -> str:
    """Draw the schedule of `trial` on `axes`, and return its legend label."""
    colors = {"done": COLORS[6], "diverged": COLORS[2], "failed": COLORS[4]}
    color = COLORS[0] if is_best else colors.get(trial.state, GRAY)
    axes.plot(*zip(*trial.schedule, strict=True), color=color, linewidth=1.8 if is_best else 0.7)
    return "chosen" if is_best else trial.state


def plot_importance(search: SearchRef, row: RowSearch) -> Iterator[Plot]:
    """Yield a bar chart of the parameter importances, if there are enough trials."""
    if not (fractions := compute_importances(row.trials, search.objectives[0])):
        return
    names = sorted(fractions, key=fractions.__getitem__)
    figure, (axes,) = create_panels(0.9 + 0.27 * len(names))
    axes.barh(range(len(names)), [fractions[name] for name in names], 0.6, color=COLORS[1])
    axes.set_yticks(range(len(names)), [format_label(name, 24) for name in names])
    axes.set(xlabel=f"share of importance for {search.objectives[0].metric}")
    caption = "fANOVA's estimate, with stopped trials as the worst. With few trials it is rough."
    yield Plot("search-importance", "Parameter importance", caption, figure)


def plot_pareto_front(search: SearchRef, row: RowSearch) -> Iterator[Plot]:
    """Yield a plot of the first two objectives with the Pareto front, if there are at least two."""
    done_trials = list_best_trials(search, row)
    if len(search.objectives) < 2 or not done_trials:
        return
    (y_label, _, ys), (x_label, _, xs) = (
        _get_objective_values(search, objective_index, done_trials) for objective_index in (0, 1)
    )
    points = zip(xs, ys, (trial.number for trial in done_trials), strict=True)
    front = sorted(point for point in points if point[2] in row.best)
    figure, (axes,) = create_panels()
    legend_handles = {"other trials": axes.plot(xs, ys, "o", color=GRAY, markersize=4)[0]}
    (legend_handles["Pareto front"],) = axes.plot(
        [point[0] for point in front], [point[1] for point in front], "o-", color=COLORS[1]
    )
    for x, y, number in front:
        axes.annotate(str(number), (x, y), (0, 5), textcoords="offset points", ha="center")
    axes.set(xlabel=x_label, ylabel=y_label)
    add_legend(figure, legend_handles)
    caption = (
        f"Trials that no other beats on both objectives, by number. These are {SELECTION_NOTE}."
    )
    yield Plot("search-pareto", "Pareto front", caption, figure)


PLOT_FUNCTIONS = (plot_history, plot_schedules, plot_importance, plot_pareto_front)
