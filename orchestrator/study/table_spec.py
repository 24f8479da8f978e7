"""The `table` key of a study file. Planning imports it, so it has no slow imports."""

import csv
import re
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, field_validator, model_validator

from detectors.base.errors import InputError, format_suggestion
from detectors.config.evaluation import EvalConfig
from detectors.config.schema import Schema, make_validation_error, omit_if_default
from detectors.evaluation.protocols import (
    ERROR_METRICS,
    METRICS,
    RESAMPLED_METRICS,
    list_reported_protocols,
)
from experiments import PUBLISHED
from orchestrator.study.tex import validate_tex_math

FLOPS_PER_MAC = 2  # a multiplication and an addition
SIZE_METRICS = ("parameters", "macs", "flops")
SPEED_METRICS = ("latency_ms", "fps")
COST_METRICS = (*SIZE_METRICS, *SPEED_METRICS)
MINIMISED_METRICS = (*SIZE_METRICS, "latency_ms")
ALL_METRICS = frozenset((*chain(*METRICS.values()), *ERROR_METRICS, *COST_METRICS))

TUNED_SUFFIX = " (tuned)"  # ends the name of a row with the best settings of its search
RETRAINED_SUFFIX = re.compile(r" \((tuned|trial \d+)\)\Z")  # `TUNED_SUFFIX`, or a trial number

_METRIC_GROUPS = {"coco": RESAMPLED_METRICS["coco"], "cost": ("parameters", "macs", "latency_ms")}
_COMPARABLE_METRICS = tuple(
    dict.fromkeys(name for names in RESAMPLED_METRICS.values() for name in names)
)


def _validate_tex(text: str) -> str:
    validate_tex_math(text)
    return text


TexText = Annotated[str, Field(max_length=2000), AfterValidator(_validate_tex)]


class PublishedSpec(Schema):
    """A table from a paper, and the data on which the paper measured it."""

    file: str
    """The name of the table's CSV file in `experiments/published`."""
    source: str
    """The citation of the paper's table."""
    protocol: str
    """The evaluation protocol that the paper used."""
    train_images: PositiveInt
    """The number of images that the paper trained on."""
    test_images: PositiveInt
    """The number of images that the paper evaluated on."""
    labels: tuple[str, ...]
    """The CSV columns that label a published row."""
    rows: dict[str, dict[str, str]]
    """For each study row, the column values that select exactly one published row."""
    note: str = ""
    """A note to print with the published values."""
    reduced: str = Field("", exclude_if=lambda text: not text)
    """How the study is reduced relative to the paper's, if it is."""

    def read_records(self) -> list[dict[str, str]]:
        """Return the rows of the CSV file, each as a mapping from column to value."""
        with (PUBLISHED / self.file).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def select_records(self, row: str, records: list[dict[str, str]]) -> list[dict[str, str]]:
        """Return those of `records` that match the selector of the study row `row`."""
        selector = self.rows.get(row)
        return [record for record in records if selector and selector.items() <= record.items()]

    @model_validator(mode="after")
    def _check_row_selectors(self) -> Self:
        valid_names = sorted(file.name for file in PUBLISHED.glob("*.csv"))
        if self.file not in valid_names:
            raise make_validation_error(
                "file", f"unknown file; {format_suggestion(self.file, valid_names)}"
            )
        records = self.read_records()
        for label in self.labels:
            if label not in records[0]:
                raise make_validation_error(
                    "labels", f"unknown column '{label}'; {format_suggestion(label, records[0])}"
                )
        for row in self.rows:
            if (count := len(self.select_records(row, records))) != 1:
                raise make_validation_error(
                    f"rows.{row}", f"picks {count} lines of {self.file}, not one"
                )
        return self


class TableSpec(Schema):
    """The content and layout of a study's table. No key changes a run's id."""

    metrics: tuple[str, ...] = ()
    """The metric columns; `coco` and `cost` name groups. Default: the protocol's main metrics."""
    per_class: bool = False
    """Whether to show the AP of each class."""
    layout: Literal["auto", "names", "levels", "checks"] = "auto"
    """How rows are labelled: by name, by a column of levels for each factor, or by check marks."""
    transpose: bool = False
    """Whether the study's rows are shown as columns."""
    decimals: Annotated[int, Field(ge=0, le=6)] = 2
    """The number of digits after the decimal point."""
    differences: bool = True
    """Whether to show each row's difference from its reference, with interval and verdict."""
    reference: str | dict[str, str] = "auto"
    """The row to compare with: `auto`, `first`, `previous`, a row's name, or a mapping by row."""
    compare: str | tuple[str, ...] | None = None
    """The metric or metrics in which differences are tested. Default: the first AP metric."""
    effects: bool | None = None
    """Whether to show main effects and interactions. Default: only for a grid design."""
    published: PublishedSpec | None = None
    """A paper's table, whose values are shown with the measured ones."""
    margin: Annotated[float, Field(gt=0, lt=100)] | None = omit_if_default(None)
    """The smallest difference that matters, in percentage points."""
    label: Annotated[str, Field(pattern=r"^[A-Za-z0-9:._-]*$")] = omit_if_default("")
    """The LaTeX label of the table. Default: `tab:` followed by the study's name."""
    caption: TexText = omit_if_default("")
    """The start of the LaTeX caption, which may have inline math. Default: names the factors."""
    names: dict[str, TexText] = omit_if_default({})
    """Display names for rows, factors, levels, metrics and datasets. They may have inline math."""

    @field_validator("metrics")
    @classmethod
    def _expand_metric_groups(cls, metrics: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(name for item in metrics for name in _METRIC_GROUPS.get(item, (item,)))
        )

    @model_validator(mode="after")
    def _check_compared_metrics(self) -> Self:
        for name in self.compared_names:
            if name not in _COMPARABLE_METRICS:
                raise make_validation_error(
                    "compare",
                    f"has no interval for '{name}'; {format_suggestion(name, _COMPARABLE_METRICS)}",
                )
            if name not in self.metrics:
                raise make_validation_error(
                    "compare", f"should be one of table.metrics, not '{name}'"
                )
        return self

    @property
    def compared_names(self) -> tuple[str, ...]:
        names = (self.compare,) if isinstance(self.compare, str) else self.compare or ()
        return tuple(dict.fromkeys(filter(None, names)))

    @property
    def shows_speed(self) -> bool:
        return any(name in SPEED_METRICS for name in self.metrics)

    def resolve_retrained_rows(self, rows: Iterable[str]) -> Self:
        """Return a copy in which a row's untuned name refers to its retrained row in `rows`."""
        row_names = list(rows)
        names = {row.removesuffix(TUNED_SUFFIX): row for row in row_names} | {
            row: row for row in row_names
        }
        original, published = self.reference, self.published
        reference: str | dict[str, str] = (
            (original if original == "auto" else names.get(original, original))
            if isinstance(original, str)
            else {
                names.get(row, row): names.get(reference_row, reference_row)
                for row, reference_row in original.items()
            }
        )
        if published:
            rows = {names.get(row, row): selector for row, selector in published.rows.items()}
            published = published.model_copy(update={"rows": rows})
        return self.model_copy(update={"reference": reference, "published": published})

    def check_references(self, rows: Iterable[str]) -> None:
        """Raise InputError if `reference` names a row that is not in `rows`."""
        valid_names = list(rows)
        if isinstance(self.reference, dict):
            referenced_names = [*self.reference, *self.reference.values()]
        else:
            referenced_names, valid_names = (
                [self.reference],
                [*valid_names, "auto", "first", "previous"],
            )
        for name in referenced_names:
            if name not in valid_names:
                raise InputError(
                    f"unknown row '{name}'; {format_suggestion(name, valid_names)}",
                    "table.reference",
                )

    def check_names(self, rows: Iterable[str], factors: Mapping[str, Iterable[str]]) -> None:
        """Raise InputError if `names` has an unknown key. `rows` includes dataset names."""
        valid_names = [name for row in rows for name in (row, row.removesuffix(TUNED_SUFFIX))]
        valid_names += [
            n for f, levels in factors.items() for v in levels for n in (f, v, f"{f}={v}")
        ]
        valid_names += [*self.metrics, *(name for names in METRICS.values() for name in names)]
        if unknown_names := self.names.keys() - set(valid_names):
            name = unknown_names.pop()
            message = f"'{name}' is no row, factor, level, metric or dataset"
            raise InputError(
                f"{message}; {format_suggestion(name, dict.fromkeys(valid_names))}", "table.names"
            )


def check_metrics(metrics: Iterable[str], config: EvalConfig) -> None:
    """Raise InputError if an evaluation with `config` does not produce all of `metrics`."""
    valid_names = [
        name for p in list_reported_protocols(str(config.protocol)) for name in METRICS[p]
    ]
    valid_names += [*COST_METRICS, *(ERROR_METRICS if config.errors else ())]
    for name in metrics:
        if name not in valid_names:
            hint = (
                "set eval.errors: true"
                if name in ERROR_METRICS
                else format_suggestion(name, valid_names)
            )
            message = f"protocol {config.protocol} has no metric '{name}'; {hint}"
            raise InputError(message, "table.metrics")
