"""The keys of score and comparison records."""

from typing import NamedTuple, Self

from detectors.evaluation.protocols import ERROR_KINDS, SIZES, make_metric_name
from orchestrator.study.table_spec import COST_METRICS, MINIMISED_METRICS

Levels = tuple[tuple[str, str], ...]  # (factor, level) pairs

# A stored metric name -> its metric, size and error type.
_COMPONENTS: dict[str, tuple[str, str, str | None]] = {
    **{make_metric_name(name, size): (name, size, None) for name in ("AP", "AR") for size in SIZES},
    **{make_metric_name(kind, size): ("AP", size, kind) for kind in ERROR_KINDS for size in SIZES},
}


class RowKey(NamedTuple):
    """The identity of a row: a method, and its dataset if the study has several."""

    method: str
    dataset: str = ""  # its name under `datasets`

    @property
    def name(self) -> str:
        """The row's name in manifests, contrasts, CSV and JSON."""
        return f"{self.dataset}: {self.method}" if self.dataset else self.method


class MetricKey(NamedTuple):
    """One quantity. `context` names the test set and protocol, or the device of a speed."""

    metric: str
    class_name: str | None = None
    size: str = "all"
    error_type: str | None = None
    context: str = ""

    @classmethod
    def from_name(cls, name: str, context: str = "") -> Self:
        """Parse `name` as written in `table.metrics` and `Result.metrics`, such as `AP_small`."""
        metric, size, error_type = _COMPONENTS.get(name, (name, "all", None))
        return cls(metric, None, size, error_type, context)

    @classmethod
    def from_class(cls, class_name: str, context: str) -> Self:
        """Return the key of the AP of class `class_name`."""
        return cls("AP", class_name, context=context)

    @property
    def name(self) -> str:
        """The class name, or else the inverse of `from_name`."""
        if self.class_name is not None:
            return self.class_name
        return make_metric_name(self.error_type or self.metric, self.size)

    @property
    def is_class(self) -> bool:
        """Whether this is the AP of one class."""
        return self.class_name is not None

    @property
    def is_accuracy(self) -> bool:
        """Whether this is an accuracy metric, as opposed to a size or a speed."""
        return self.metric not in COST_METRICS

    @property
    def lower_is_better(self) -> bool:
        """Whether the metric is minimized."""
        return self.metric in MINIMISED_METRICS
