"""A LaTeX macro for each value of a table, so that a paper's text stays consistent with it."""

from collections.abc import Iterator
from functools import partial

from orchestrator.analysis.comparisons import Comparison
from orchestrator.study.slugs import DIGEST_SEPARATOR, make_digest_slug, make_slug
from orchestrator.tables.cells import build_score_column, format_stds
from orchestrator.tables.escaping import escape_plain_text
from orchestrator.tables.layouts import get_scope
from orchestrator.tables.paper.keys import SD_SUFFIX, Subject, make_class_key, make_subject_key
from orchestrator.tables.table import Table
from orchestrator.tables.verdicts import (
    format_interval,
    format_magnitude,
    format_signed,
    get_outcome,
)

FORMAT_MARKER = "% Key format 2."
_PREAMBLE = r"""% Input this in the preamble. Then \detsweep{KEY} gives a number.
\providecommand{\detsweep}[1]{\ifcsname detsweep/\detokenize{#1}\endcsname
  \csname detsweep/\detokenize{#1}\endcsname
  \else\PackageError{detsweep}{There is no number \detokenize{#1}}{See the numbers file.}\fi}
\providecommand{\setdetsweep}[2]{\expandafter\gdef\csname detsweep/\detokenize{#1}\endcsname{#2}}"""


def render_macros(table: Table) -> str:
    """Return the content of the numbers file, which defines a macro for each value of `table`."""
    lines, study_key = [FORMAT_MARKER, _PREAMBLE], make_slug(table.manifest.name)
    for key, name, values in _iterate_subjects(table):
        if DIGEST_SEPARATOR in key:
            lines.append(f"% {key} is {escape_plain_text(name)}")
        lines += [
            rf"\setdetsweep{{{study_key}/{key}/{quantity}}}{{{_escape_minus(value)}}}"
            for quantity, value in values.items()
        ]
    return "\n".join(lines)


def _escape_minus(value: str) -> str:
    """Replace each hyphen in `value` with a minus sign that is valid in text and math mode."""
    return value.replace("-", r"\ensuremath{-}")


def _iterate_subjects(table: Table) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yield the key, the name and the values of each row, overall difference and effect."""
    make_key = partial(make_subject_key, has_search=table.manifest.search is not None)
    for dataset_table in table.by_dataset.values():
        columns = {
            metric: build_score_column(dataset_table, metric).cells
            for metric in dataset_table.metrics
        }
        stds = {metric: format_stds(dataset_table, metric) for metric in dataset_table.metrics}
        for index, row in enumerate(dataset_table.rows):
            values = {}
            for metric in (metric for metric in columns if metric in row.scores):
                cell = columns[metric][index]
                key = make_class_key(metric.name) if metric.is_class else metric.name
                values[key] = cell.text
                if std := stds[metric][index]:
                    values[key + SD_SUFFIX] = std
                if metric in dataset_table.primary_metrics:
                    values["seeds"] = str(row.scores[metric].n)
            for metric in dataset_table.compared_metrics:
                if item := table.results.differences.get((row.key, metric)):
                    values |= _format_comparison_values(table, item)
            dataset = row.ref.dataset
            key = make_key(Subject("", dataset, row.ref.method if dataset else row.name))
            yield key, row.name, values
    for item in table.list_comparisons("overall"):
        key = make_key(Subject("overall", "", item.name))
        yield key, f"the overall difference of {item.name}", _format_comparison_values(table, item)
    for item in table.effects:
        scope, settings = get_scope(table, item.metric), table.get_effect_settings(item)
        dataset = table.rows_by_name[next(iter(item.contrast))].ref.dataset
        key = make_key(Subject("effect", dataset, item.name))
        # `item.name` does not identify the test set, nor where a factor or a level ends.
        if scope != dataset or any(
            "=" in factor or " × " in factor + level for factor, level in settings
        ):
            key = make_digest_slug(f"effect {scope} {item.name}", "effect", scope, settings)
        name = f"the effect of {item.name}" + (f" on {scope}" if scope else "")
        yield key, name, _format_comparison_values(table, item)


def _format_comparison_values(table: Table, item: Comparison) -> dict[str, str]:
    """Return the values of `item` by macro name. For a secondary metric, its name is the prefix."""
    values = {
        "delta": format_signed(table, item.estimate),
        "abs-delta": format_magnitude(table, item.estimate),
        "verdict": get_outcome(item),
    } | dict(zip(("low", "high"), format_interval(table, item) or (), strict=False))
    prefix = "" if table.is_primary(item.metric) else f"{item.metric.name}-"
    return {prefix + name: value for name, value in values.items()}
