"""A view of `StudyResults` for renderers: display names, and the rows of one dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from detectors.base.errors import InputError
from detectors.evaluation.protocols import METRICS, list_reported_protocols
from orchestrator.analysis.comparisons import Comparison
from orchestrator.analysis.keys import Levels, MetricKey
from orchestrator.analysis.metric_selection import list_primary_metrics
from orchestrator.analysis.scores import RowResults
from orchestrator.results.model import StudyResults
from orchestrator.results.published import PublishedTable
from orchestrator.store.caveats import Caveat
from orchestrator.store.manifest import Manifest
from orchestrator.study.table_spec import TUNED_SUFFIX
from orchestrator.tables.caveats import format_caveat
from orchestrator.tables.display_names import DisplayNames

_PROTOCOL_NAMES = {
    "voc07": "VOC2007",
    "voc12": "VOC2012",
    "coco": "COCO",
    "uavdt": "UAVDT",
    "visdrone": "VisDrone",
}


@dataclass(frozen=True, eq=False)
class Table:
    """The rows and metrics to render, with their comparisons and display names."""

    results: StudyResults
    manifest: Manifest  # that of `results`, with any display options applied
    rows: Sequence[RowResults]
    metrics: Sequence[MetricKey]
    compared_metrics: Sequence[MetricKey]
    keeps_tex: bool = False  # in display names; only for LaTeX output

    @cached_property
    def rows_by_name(self) -> dict[str, RowResults]:
        """The rows, keyed by name."""
        return {row.name: row for row in self.rows}

    @property
    def comparisons(self) -> Sequence[Comparison]:
        """All comparisons of the study."""
        assert self.results.comparisons is not None, "load_results needs with_comparisons"
        return self.results.comparisons

    @property
    def references(self) -> Mapping[str, str]:
        """The name of each row's reference, keyed by row name."""
        return self.results.references

    @property
    def published_table(self) -> PublishedTable | None:
        """The paper's table, if `table.published` is set."""
        return self.results.published_table

    @cached_property
    def primary_metrics(self) -> list[MetricKey]:
        """The first compared metric of each context."""
        return list_primary_metrics(self.compared_metrics)

    @property
    def secondary_names(self) -> tuple[str, ...]:
        """The names of the compared metrics after the first."""
        return self.manifest.table.compared_names[1:]

    def is_primary(self, metric: MetricKey) -> bool:
        """Return True unless `metric` is a compared metric after the first."""
        return metric.name not in self.secondary_names

    def list_comparisons(self, *kinds: str) -> list[Comparison]:
        """Return the comparisons of these kinds, in every compared metric."""
        return [item for kind in kinds for item in self.comparisons if item.kind == kind]

    def get_difference(self, row: RowResults, metric_name: str) -> Comparison | None:
        """Return the difference of `row` from its reference in `metric_name`, or None."""
        metric = MetricKey.from_name(metric_name, row.context)
        return self.results.differences.get((row.key, metric))

    def get_overall_difference(self, row: RowResults, metric_name: str) -> Comparison | None:
        """Return the mean difference over datasets of `row` in `metric_name`, or None."""
        key = row.key._replace(dataset="")
        return self.results.differences.get((key, MetricKey.from_name(metric_name)))

    @cached_property
    def differences(self) -> dict[str, Comparison]:
        """The differences in the primary metrics, keyed by row name."""
        items = self.list_comparisons("difference")
        return {item.name: item for item in items if self.is_primary(item.metric)}

    @cached_property
    def overall_differences(self) -> dict[str, Comparison]:
        """The mean differences over datasets in the primary metric, keyed by method."""
        items = self.list_comparisons("overall")
        return {item.name: item for item in items if self.is_primary(item.metric)}

    @property
    def effects(self) -> list[Comparison]:
        """The main effects and interactions."""
        return [item for item in self.comparisons if item.settings]

    def append_metric_name(self, text: str, metric_name: str) -> str:
        """Append `metric_name` to `text` if the table compares several metrics."""
        return f"{text} in {self.get_display_name(metric_name)}" if self.secondary_names else text

    @cached_property
    def by_dataset(self) -> dict[str, Self]:
        """One table for each dataset if all have the same methods, else this table under ""."""
        tables = {}
        for name in self.manifest.datasets:
            rows = [row for row in self.rows if row.ref.dataset == name]
            contexts = {row.context for row in rows}
            metrics = [
                metric
                for metric in self.metrics
                if metric.context in contexts or not metric.is_accuracy
            ]
            compared = [metric for metric in self.compared_metrics if metric.context in contexts]
            tables[name] = replace(self, rows=rows, metrics=metrics, compared_metrics=compared)
        methods = {tuple(row.ref.method for row in table.rows) for table in tables.values()}
        return tables if len(methods) == 1 else {"": self}

    def replace_options(self, **options: object) -> Self:
        """Return a copy with the `table` keys `options`, which must not affect any value."""
        spec = self.manifest.table.model_copy(update=options)
        return replace(self, manifest=self.manifest.model_copy(update={"table": spec}))

    @cached_property
    def display_names(self) -> DisplayNames:
        """The formatter of row, factor and level names."""
        return DisplayNames(self.manifest, keeps_tex=self.keeps_tex)

    def get_display_name(self, name: str) -> str:
        """Return the display name of a factor, level, metric or dataset."""
        return self.display_names.format_name(name)

    def format_row_name(self, row_name: str) -> str:
        """Return the display name of `row_name`, with its dataset if there are several."""
        if not (ref := self.rows_by_name[row_name].ref).dataset:
            return self.display_names.format_row(row_name)
        name = self.display_names.format_row(ref.method)
        has_one_dataset = self.rows[0].ref.dataset == self.rows[-1].ref.dataset
        return name if has_one_dataset else f"{self.get_display_name(ref.dataset)}: {name}"

    def get_effect_settings(self, effect: Comparison) -> Levels:
        """Return the settings of `effect`, in the order of the study's factors."""
        settings = dict(effect.settings)
        return tuple(
            (factor, settings[factor]) for factor in self.manifest.factors if factor in settings
        )

    def format_comparison(self, item: Comparison) -> str:
        """Return the display name of the row or effect that `item` is about."""
        if item.kind == "difference":
            return self.format_row_name(item.name)
        if item.kind == "overall":
            return self.display_names.format_row(item.name)
        return self.display_names.format_settings(self.get_effect_settings(item), " × ")

    def describe_context(self, context: str) -> str:
        """Return a phrase that names the test set and the protocol of `context`."""
        row = next(row for row in self.rows if row.context == context)
        ref, suffix = row.ref, row.context_suffix
        name = self.get_display_name(ref.dataset or ref.data.name)
        split_name = f"{name} {ref.data.split}".strip() or "the test set"
        protocol_text = f"{_PROTOCOL_NAMES[ref.data.protocol]}'s rules"
        names = {metric.name for metric in self.metrics if metric.context == context}
        if "coco" in list_reported_protocols(ref.data.protocol)[1:] and names & {*METRICS["coco"]}:
            protocol_text += " for mAP and each class, and by COCO's for the other metrics"
        return f"{split_name}{suffix} (scored by {protocol_text})"

    @property
    def has_native_rows(self) -> bool:
        """Whether any row is not imported from result files."""
        return len(self.manifest.imported) < len(self.rows)

    @cached_property
    def caveats(self) -> list[Caveat]:
        """The caveats that are shown above the table."""
        return [caveat for caveat in self.results.caveats if caveat.kind != "detection_limits"]

    @property
    def limit_notes(self) -> list[str]:
        """The caveats on detection limits, which are shown among the notes below the table."""
        return [
            caveat.message for caveat in self.results.caveats if caveat.kind == "detection_limits"
        ]

    @property
    def warnings(self) -> list[str]:
        """The caveats as text."""
        names = {row.name: self.format_row_name(row.name) for row in self.rows}
        return [format_caveat(caveat, names) for caveat in self.caveats]

    def has_several_contexts(self, metric: MetricKey) -> bool:
        """Return True if the heading of `metric` must name its test set or device to be unique."""
        is_accuracy = metric.is_accuracy
        return (
            len(
                {
                    other_metric.context
                    for other_metric in self.metrics
                    if other_metric.is_accuracy == is_accuracy
                }
                - {""}
            )
            > 1
        )

    def append_context(self, text: str, metric: MetricKey) -> str:
        """Append the context of `metric` to `text` if it is ambiguous or a user's device."""
        is_user_device = any(metric.context == row.user_device for row in self.results.rows)
        needs_context = is_user_device or (metric.context and self.has_several_contexts(metric))
        return f"{text} ({metric.context})" if needs_context else text


def build_table(results: StudyResults) -> Table:
    """Return the table of `results`.

    Raise InputError if `table.reference` or `table.names` does not match the rows.
    """
    manifest, rows = results.manifest, results.rows
    if rows:  # a row whose search has no result keeps its name without the suffix
        names = [
            row.ref.method + suffix
            for row in rows
            for suffix in ("", "" if row.ref.runs else TUNED_SUFFIX)
        ]
        manifest.table.check_references(names)
        dataset_names = [row.ref.dataset or row.ref.data.name for row in rows]
        manifest.table.check_names([*names, *dataset_names], manifest.factors)
    table = Table(results, manifest, rows, results.metrics, results.compared_metrics)
    has_duplicate_levels = (
        len({*map(table.get_display_name, factor_levels)}) < len(factor_levels)
        for factor_levels in manifest.factors.values()
    )
    if any(has_duplicate_levels) or len({table.format_row_name(row.name) for row in rows}) < len(
        rows
    ):
        raise InputError("would give two rows the same name", "table.names")
    return table
