"""The format-independent layout of a table. All text is unescaped."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal, Self

CHECK_MARK = "✓"

Style = Literal["", "best", "second", "quoted", "absent", "better", "worse"]


@dataclass(frozen=True)
class Cell:
    """One table cell. `style` applies only to `text`."""

    text: str = ""
    style: Style = ""
    suffix: str = ""  # a standard deviation, an interval or a mark
    run_ids: tuple[str, ...] = ()
    marks: str = ""  # the footnote marks in `suffix`


@dataclass(frozen=True)
class Column:
    """A heading and its cells, one for each row."""

    heading: str
    cells: list[Cell]
    align: Literal["left", "center", "right"] = "right"
    keep_with_previous: bool = False  # a subtable is never split before this column
    group: str = ""  # a heading over several columns

    @property
    def full_heading(self) -> str:
        """The heading, prefixed with the group if there is one."""
        return f"{self.group}: {self.heading}" if self.group else self.heading


def make_text_column(heading: str, texts: Iterable[str]) -> Column:
    """Return a left-aligned column of `texts`."""
    return Column(heading, [Cell(text) for text in texts], "left")


@dataclass(frozen=True)
class Subtable:
    """One rectangular block of a table: label columns, then value columns."""

    title: str
    label_columns: list[Column]  # identify each row
    value_columns: list[Column]
    rule_after: int = 0  # the number of rows above a horizontal rule; 0 for no rule
    kind: str = "main"  # identifies it among the subtables of a table
    scope: str = ""  # the dataset, test set or row, where a table may have several of this kind

    @property
    def columns(self) -> list[Column]:
        """The label columns, then the value columns."""
        return [*self.label_columns, *self.value_columns]

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        """The cells, by row."""
        return list(zip(*(column.cells for column in self.columns), strict=True))

    @property
    def group_spans(self) -> list[tuple[str, int]]:
        """The name and column count of each column group. Empty if no column has a group."""
        spans = [
            (name, len([*members]))
            for name, members in groupby(column.group for column in self.columns)
        ]
        return spans if any(name for name, _ in spans) else []

    def split_columns(
        self, measure_width: Callable[[Column], float], available_width: float
    ) -> list[Self]:
        """Split the value columns into subtables of similar width that fit `available_width`.

        Each subtable repeats the label columns.
        """
        units: list[list[Column]] = []
        for column in self.value_columns:
            if not (column.keep_with_previous and units):
                units.append([])
            units[-1].append(column)
        widths = [sum(map(measure_width, unit)) for unit in units]

        def partition_columns(limit: float) -> list[list[Column]]:
            partitions: list[list[Column]] = [[]]
            used_width = 0.0
            for unit, unit_width in zip(units, widths, strict=True):
                if partitions[-1] and used_width + unit_width > limit:
                    partitions.append([])
                    used_width = 0
                partitions[-1] += unit
                used_width += unit_width
            return partitions

        max_width = int(
            max(available_width - sum(map(measure_width, self.label_columns)), available_width / 4)
        )
        min_part_count = len(partition_columns(max_width))
        balanced_width = bisect_left(
            range(max_width),
            True,
            key=lambda limit: len(partition_columns(limit)) <= min_part_count,
        )
        return [
            replace(self, value_columns=value_columns)
            for value_columns in partition_columns(balanced_width)
        ]

    def transpose(self) -> Self:
        """Return the transposed subtable, in which the first column supplies the headings."""
        first_column, *other_columns = self.columns
        label_column = Column(
            first_column.heading, [Cell(column.full_heading) for column in other_columns], "left"
        )
        value_columns = [
            Column(heading.text, list(cells), "center") for heading, *cells in self.rows
        ]
        return replace(
            self,
            label_columns=[label_column],
            value_columns=value_columns,
            rule_after=len(self.label_columns) - 1,
        )


@dataclass(frozen=True)
class TableLayout:
    """The subtables of one table, with its title, warnings, notes and runs."""

    title: str
    description: str
    warnings: list[str]
    subtables: list[Subtable]
    notes: list[str]
    runs: dict[str, list[str]] = field(default_factory=dict)  # row name -> run descriptions

    @property
    def legend(self) -> str:
        """A format string with fields {best} and {second}. Empty if no cell has either style."""
        styles = {
            cell.style
            for subtable in self.subtables
            for column in subtable.value_columns
            for cell in column.cells
        }
        entries = {"best": "{best}: best", "second": "{second}: second best"}
        legend = "; ".join(text for style, text in entries.items() if style in styles)
        return f"{legend}." if legend else ""
