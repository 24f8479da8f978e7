"""The report: a study's table, figures and sample detections, as one self-contained HTML page."""

import base64
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from orchestrator.report import ablation_plots, search_plots
from orchestrator.report.plot_style import COLORS, Plot, escape_missing_glyphs, use_plot_style
from orchestrator.report.published_claims import add_claims_subtable
from orchestrator.report.row_selection import RowSelection
from orchestrator.report.summary import ReportSummary, build_report_summary
from orchestrator.results.model import ClaimTest
from orchestrator.study.slugs import make_caseless_slug
from orchestrator.tables.layout_model import TableLayout
from orchestrator.tables.layouts import build_layout, get_scope
from orchestrator.tables.output_files import render_table, render_text_files
from orchestrator.tables.table import Table
from orchestrator.tables.verdict_notes import join_names
from orchestrator.tables.writers import get_template_environment

_log = logging.getLogger(__name__)

MAX_GROUP_COUNT = 6  # the number of test sets, or searches, that get figures
# By caveat kind. A figure file is used without the page that states the caveats.
_FIGURE_BANNERS = {
    "rehearsal": "Rehearsal: not a result",
    "test_overlap": "Some test images were trained on",
    "selected_on_test": "Settings were chosen on the test images",
}


@dataclass(frozen=True)
class Report:
    """The content of a report. The fields are the variables of the template `report.html`."""

    table: Table
    summary: ReportSummary
    layout: TableLayout
    plots: list[Plot]
    samples: dict[str, bytes]  # caption -> JPEG
    missing_figure_notes: list[str]
    redraw: Callable[[], list[Plot]]

    def render_html(self) -> str:
        """Return the report as an HTML page, with its images embedded."""
        template = get_template_environment().get_template("report.html")
        return template.render(vars(self), base64=lambda data: base64.b64encode(data).decode())

    def render_figure_files(self) -> dict[str, bytes]:
        """Return each plot as SVG and PDF, keyed by file name.

        Log a warning if a glyph is missing.
        """
        plots = self.plots
        if any(plot.has_missing_glyphs() for plot in plots):
            with escape_missing_glyphs() as labels:
                plots = self.redraw()
            # A label that contains another is a sentence about that name.
            names = [
                text
                for text in labels
                if not any(f"{other} " in text or f"{other}: " in text for other in labels)
            ]
            _log.warning(
                "No installed font has every glyph of %s, so the figure files show code points, as"
                " in [U+732B]. Install a font for that script (on Debian: fonts-wqy-microhei for"
                " CJK, fonts-symbola for emoji, fonts-noto-core for others), and run this again.",
                join_names((f"'{text}'" for text in sorted(names)), 20),
            )
        return {
            f"{plot.name}.{output_format}": plot.render_file(output_format)
            for output_format in ("svg", "pdf")
            for plot in plots
        }


def make_report(
    table: Table, selections: list[RowSelection], claim_tests: Sequence[ClaimTest]
) -> Report:
    """Build the report of `table`.

    The first `MAX_GROUP_COUNT` of `selections` must have `data` loaded.
    """
    searches = table.manifest.searches
    draw_plots = partial(_draw_plots, table, selections[:MAX_GROUP_COUNT])
    plots = draw_plots()

    missing_figure_notes = []
    importance_count = sum(plot.name.startswith("search-importance") for plot in plots)
    if importance_count < len(searches[:MAX_GROUP_COUNT]):
        missing_figure_notes.append("Parameter importance needs more finished trials.")
    if max(len(selections), len(searches)) > MAX_GROUP_COUNT:
        missing_figure_notes.append(
            f"Only the first {MAX_GROUP_COUNT} test sets or searches have figures."
        )
    samples = {
        key: content
        for selection in selections[:MAX_GROUP_COUNT]
        for key, content in _collect_samples(selection).items()
    }
    # The figures and sentences refer to rows by name, so the table shows names too.
    layout = build_layout(table.replace_options(layout="names", transpose=False))
    layout = add_claims_subtable(layout, table, claim_tests)
    return Report(
        table, build_report_summary(table), layout, plots, samples, missing_figure_notes, draw_plots
    )


def _draw_plots(table: Table, selections: list[RowSelection]) -> list[Plot]:
    search, plots = table.manifest.search, []
    with use_plot_style():
        for selection in selections:
            scope = get_scope(table, selection.metric)
            plots += [
                _add_scope(drawn_plot, scope)
                for draw in ablation_plots.PLOT_FUNCTIONS
                for drawn_plot in draw(selection)
            ]
        for row in search.rows[:MAX_GROUP_COUNT] if search else ():
            assert search
            scope = row.row if len(search.rows) > 1 else ""
            for plot in (
                drawn_plot
                for draw in search_plots.PLOT_FUNCTIONS
                for drawn_plot in draw(search, row)
            ):
                title = f"{plot.title}: {scope}" if scope else plot.title
                plots.append(_add_scope(replace(plot, title=title), scope))
        kinds = {caveat.kind for caveat in table.caveats}
        if banners := [text for kind, text in _FIGURE_BANNERS.items() if kind in kinds]:
            for plot in plots:
                plot.figure.suptitle("\n".join(banners), color=COLORS[2], fontsize=9)
    return plots


def _add_scope(plot: Plot, scope: str) -> Plot:
    """Append the dataset, test set or row that `plot` shows to its file name."""
    return replace(plot, name=f"{plot.name}-{make_caseless_slug(scope)}") if scope else plot


def _collect_samples(selection: RowSelection) -> dict[str, bytes]:
    first_runs = {row.name: next(iter(row.finished_results)) for row in selection.pair}
    return {
        f"{selection.table.format_row_name(name)}, {run.label} (run "
        f"{run.id})": selection.data.samples[run]
        for name, run in first_runs.items()
        if run in selection.data.samples
    }


def render_study_files(report: Report) -> dict[str, bytes]:
    """Return the report and the table files, keyed by file name."""
    tables = render_text_files(report.table, build_layout(report.table))
    tables["tex"] = f"{render_table(report.table, 'latex')}\n".encode()
    return {"report.html": report.render_html().encode()} | {
        f"table.{extension}": content for extension, content in tables.items()
    }
