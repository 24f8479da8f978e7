"""The LaTeX files for a paper: the table, its appendix, its macros and its methods paragraph."""

from collections.abc import Iterator
from dataclasses import replace

from orchestrator.study.slugs import make_slug
from orchestrator.study.tex import mark_tex
from orchestrator.tables.labels import build_label_columns
from orchestrator.tables.layout_model import Subtable
from orchestrator.tables.layouts import build_layout, get_common_seed_count
from orchestrator.tables.notes import build_context_notes, build_row_notes
from orchestrator.tables.paper import page_layout
from orchestrator.tables.paper.characters import add_character_definitions
from orchestrator.tables.paper.keys import make_default_label
from orchestrator.tables.paper.macros import render_macros
from orchestrator.tables.paper.markup import LatexMarkup
from orchestrator.tables.paper.methods import build_methods_sentences
from orchestrator.tables.table import Table
from orchestrator.tables.trials import build_trial_notes
from orchestrator.tables.verdict_notes import build_reference_notes, build_verdict_notes, join_names
from orchestrator.tables.verdicts import OUTCOME_MARKS, get_outcome

TABLE_HEADER = r"% Needs \usepackage{booktabs}."
_APPENDIX_FILES = {
    "intervals": "intervals",
    "gains": "intervals",
    "effects": "effects",
}  # kind -> file
_SHORT_METRIC_NAMES = {"AP_small": "AP-S", "AP_medium": "AP-M", "AP_large": "AP-L"}
_OUTCOME_DESCRIPTIONS = {
    "better": "better",
    "worse": "worse",
    "negligible": "within ±{margin:g}",
    "unclear": "not told from noise",
    "one seed": "one seed, so nothing is concluded",
    "unstable": "unstable",
    "identical": "the same weights, so nothing was tested",
}


class PaperRenderer:
    """Renders one table as LaTeX files."""

    def __init__(self, table: Table) -> None:
        spec = table.manifest.table
        user_names = {
            name
            for row in table.manifest.rows
            for name in (row.method, row.dataset, *row.levels, *row.levels.values())
        }
        names = {
            metric: short_name
            for metric, short_name in _SHORT_METRIC_NAMES.items()
            if metric not in user_names
        }
        names |= {name: mark_tex(alias) for name, alias in spec.names.items()}
        table = table.replace_options(names=names, caption=mark_tex(spec.caption))
        table = replace(table, keeps_tex=True)
        dataset_table = next(iter(table.by_dataset.values()))
        if table.rows and not spec.transpose:
            is_too_wide = (
                page_layout.estimate_total_width(build_label_columns(dataset_table))
                > page_layout.ONE_COLUMN_PAGE_WIDTH * 2 / 3
            )
            table = table.replace_options(layout="names") if is_too_wide else table
        self._table, self._layout, self._markup = (
            table,
            build_layout(table, compact=True),
            LatexMarkup(spec),
        )
        self._label = spec.label or make_default_label(table.manifest.name)

    def render_table(self) -> str:
        """Return the main table's floats, followed by its run ids as comments."""
        lines = [f"{row}: {', '.join(runs)}" for row, runs in self._layout.runs.items()]
        lines += [] if self._layout.subtables else self._layout.notes
        return "\n".join(
            [
                self._render_floats("table"),
                *(f"% {self._markup.escape_text(line)}" for line in lines),
            ]
        )

    def render_files(self) -> dict[str, str]:
        """Return the content of all LaTeX files, keyed by file suffix."""
        paragraph = "\n".join(map(self._markup.escape_text, build_methods_sentences(self._table)))
        paragraph = f"\\begin{{sloppypar}}\n{paragraph}\n\\end{{sloppypar}}"
        warnings = "".join(
            f"% {self._markup.escape_text(text)}\n" for text in self._layout.warnings
        )
        files = {
            "tex": self.render_table(),
            **{f"{name}.tex": self._render_floats(name) for name in ("intervals", "effects")},
            "numbers.tex": render_macros(self._table),
            "methods.tex": add_character_definitions(paragraph),
        }
        return {
            suffix: text if suffix == "tex" else warnings + text for suffix, text in files.items()
        }

    def _render_floats(self, file_kind: str) -> str:
        blocks = []
        for index, subtable in enumerate(self._layout.subtables):
            if _APPENDIX_FILES.get(subtable.kind, "table") == file_kind:
                scope = f":{make_slug(subtable.scope)}" if subtable.scope else ""
                label = f"{self._label}-{subtable.kind}{scope}" if index else self._label
                blocks.append(
                    self._markup.render_floats(
                        subtable, " ".join(self._build_caption(subtable)), label
                    )
                )
        body = [add_character_definitions("\n".join(blocks))] if blocks else []
        return "\n".join([TABLE_HEADER, *body])

    def _build_caption(self, subtable: Subtable) -> Iterator[str]:
        table, layout, escape = (
            self._table,
            replace(self._layout, subtables=[subtable]),
            self._markup.escape_text,
        )
        subject = table.manifest.table.caption or self._make_default_subject()
        if not subject.endswith((".", "?", "!")):
            subject += "."
        if subtable is self._layout.subtables[0]:
            yield escape(f"{subject} {subtable.title}." if subtable.title else subject)
        else:
            yield escape(f"{subtable.title}, for ") + rf"Table~\ref{{{self._label}}}."
        yield from (rf"\textbf{{{escape(warning)}}}" for warning in layout.warnings)
        if subtable.kind == "main":
            notes = [
                *build_context_notes(table, get_common_seed_count(table)),
                *build_reference_notes(table),
            ]
            yield from map(
                escape,
                [*notes, *self._describe_verdict_marks(), *build_row_notes(table, [subtable])],
            )
        elif subtable.kind == "gains":
            yield escape("Δ is the difference from the baseline under the same conditions.")
        elif subtable.kind in _APPENDIX_FILES:
            row_comparisons = table.list_comparisons("difference", "overall")
            yield from map(
                escape,
                build_verdict_notes(
                    table, table.effects if subtable.kind == "effects" else row_comparisons
                ),
            )
        elif subtable.kind == "trials" and table.manifest.search:
            yield from map(escape, build_trial_notes(table.manifest.search))
        if layout.legend:
            yield layout.legend.format(best="Bold", second="underlined")

    def _make_default_subject(self) -> str:
        table, manifest = self._table, self._table.manifest
        if manifest.factors and manifest.design != "rows":
            return f"The effect of {join_names(map(table.get_display_name, manifest.factors))}"
        if table.published_table:
            return f"Our runs of {table.published_table.source}"
        names = dict.fromkeys(table.display_names.format_row(row.ref.method) for row in table.rows)
        return f"Comparison of {join_names(names, 4)}" if names else f"The search {manifest.name}"

    def _describe_verdict_marks(self) -> Iterator[str]:
        items = self._table.list_comparisons("difference", "overall")
        outcomes, margin = set(map(get_outcome, items)), self._table.manifest.table.margin or 0
        entries = (
            f"{OUTCOME_MARKS[name]} {text}"
            for name, text in _OUTCOME_DESCRIPTIONS.items()
            if name in outcomes
        )
        if legend := ", ".join(dict.fromkeys(entries)).format(margin=margin):
            is_tested = outcomes & {"better", "worse", "negligible", "unclear"}
            qualifier = " over seed and test-set noise, at a 5% error rate" if is_tested else ""
            yield f"Verdicts{qualifier}: {legend}."
