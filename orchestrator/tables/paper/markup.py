"""Rendering of subtables as LaTeX floats.

User text is escaped, except for the requested TeX math.
"""

import re
from collections.abc import Iterator

from orchestrator.study.table_spec import TableSpec
from orchestrator.study.tex import TEX_MARKER, find_tex_fragments
from orchestrator.tables import escaping
from orchestrator.tables.layout_model import Cell, Column, Subtable
from orchestrator.tables.paper import page_layout

_EMPHASIS = {"best": "textbf", "second": "underline", "quoted": "textit", "absent": "textit"}


class LatexMarkup:
    """Generates LaTeX, and preserves the TeX fragments in the caption and names of a table spec."""

    def __init__(self, spec: TableSpec) -> None:
        fragments = {
            fragment
            for text in (spec.caption, *spec.names.values())
            for fragment in find_tex_fragments(text)
        }
        longest_first = map(re.escape, sorted(fragments, key=len, reverse=True))
        self._tex_pattern = re.compile(f"{TEX_MARKER}({'|'.join(longest_first) or '(?!)'})")

    def escape_text(self, text: str) -> str:
        """Return `text` escaped for LaTeX, except for its marked TeX fragments."""
        fragments = enumerate(self._tex_pattern.split(text))
        return "".join(
            fragment if index % 2 else escaping.escape_latex(fragment)
            for index, fragment in fragments
        )

    def render_floats(self, subtable: Subtable, caption: str, label: str) -> str:
        """Return the floats of `subtable`. `caption` is LaTeX.

        If the layout depends on the page width, return both variants in a TeX conditional.
        """
        two_column_latex, one_column_latex = (
            "\n".join(
                self._render_float_lines(
                    page_layout.split_into_floats(subtable, page_width), caption, label
                )
            )
            for page_width in (page_layout.TWO_COLUMN_PAGE_WIDTH, page_layout.ONE_COLUMN_PAGE_WIDTH)
        )
        if one_column_latex == two_column_latex:
            return two_column_latex
        return "\n".join(
            [
                rf"\ifdim\textwidth<{page_layout.TWO_COLUMN_PAGE_WIDTH}pt",
                one_column_latex,
                r"\else",
                two_column_latex,
                r"\fi",
            ]
        )

    def _render_float_lines(
        self, floats: list[page_layout.TableFloat], caption: str, label: str
    ) -> Iterator[str]:
        for index, table_float in enumerate(floats):
            environment = "table*" if table_float.is_wide else "table"
            yield rf"\begin{{{environment}}}[tp]"
            if index:
                yield rf"\caption{{Table~\ref{{{label}}}, continued.}}"
            else:
                yield rf"\caption{{{caption}}}\label{{{label}}}"
            font_size = table_float.font_size
            yield rf"\centering\fontsize{{{font_size}}}{{{font_size + 2}}}\selectfont"
            yield rf"\setlength{{\tabcolsep}}{{{page_layout.CELL_PADDING}pt}}"
            for subtable in table_float.subtables:
                yield r"\par\medskip"
                yield from self._render_tabular(subtable, table_float.font_size)
            yield rf"\end{{{environment}}}"

    def _render_tabular(self, subtable: Subtable, font_size: int) -> Iterator[str]:
        columns = subtable.columns
        spans = [
            2 if column.align == "right" and any(cell.suffix for cell in column.cells) else 1
            for column in columns
        ]
        column_specs = (
            "r@{}l" if span > 1 else column.align[0]
            for column, span in zip(columns, spans, strict=True)
        )
        yield rf"\begin{{tabular}}{{{' '.join(column_specs)}}}"
        yield r"\toprule"
        groups, rules, column_count = [], [], 0
        for name, count in subtable.group_spans:
            first_column, column_count = sum(spans[:column_count]) + 1, column_count + count
            groups.append(
                _render_multicolumn(
                    sum(spans[:column_count]) - first_column + 1, self.escape_text(name)
                )
            )
            if name:
                rules.append(rf"\cmidrule(lr){{{first_column}-{sum(spans[:column_count])}}}")
        if groups:
            yield " & ".join(groups) + r" \\ " + "".join(rules)
        headings = (
            self._render_heading(column, span, font_size)
            for column, span in zip(columns, spans, strict=True)
        )
        yield " & ".join(headings) + r" \\"
        for row_index, row in enumerate(subtable.rows):
            if row_index in (0, subtable.rule_after):
                yield r"\midrule"
            cells = (
                self._render_cell(cell, span, font_size)
                for cell, span in zip(row, spans, strict=True)
            )
            yield " & ".join(cells) + r" \\"
        yield r"\bottomrule"
        yield r"\end{tabular}"

    def _render_heading(self, column: Column, span: int, font_size: int) -> str:
        lines = list(map(self.escape_text, page_layout.wrap_heading(column, font_size)))
        text = r" \\ ".join(lines)
        if len(lines) > 1:
            alignment = "l" if column.align == "left" else "c"
            text = rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{text}\end{{tabular}}"
        return _render_multicolumn(span, text) if column.align == "right" else text

    def _render_cell(self, cell: Cell, span: int, font_size: int) -> str:
        text, suffix = (
            self.escape_text(cell.text),
            self.escape_text(cell.suffix).replace(" ", r"\,"),
        )
        if page_layout.estimate_text_width(cell.text, font_size) > page_layout.MAX_TEXT_WIDTH:
            if not self._tex_pattern.search(cell.text):
                text = re.sub(r"([,=/]|\\_|[a-z]\.)", r"\1\\allowbreak{}", text)
            text = rf"\parbox[t]{{{page_layout.MAX_TEXT_WIDTH}pt}}{{\raggedright {text}\strut}}"
        if text and cell.style in _EMPHASIS:
            text = rf"\{_EMPHASIS[cell.style]}{{{text}}}"
        return f"{text} & {suffix}" if span > 1 else text + suffix


def _render_multicolumn(column_count: int, text: str) -> str:
    return rf"\multicolumn{{{column_count}}}{{c}}{{{text}}}"
