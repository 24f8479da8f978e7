"""The JSON files of a run, as typed values. A field with a default may be absent in format 1."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from detectors.base.errors import InputError
from detectors.base.storage import Location
from detectors.base.text import pluralize
from detectors.config.schema import omit_if_default
from orchestrator.store.manifest import DataRef
from orchestrator.study.table_spec import FLOPS_PER_MAC

State = Literal["pending", "running", "done", "pruned", "diverged", "failed"]
CLASS_PREFIX = "class."  # of a class name in manually recorded scores
Metrics = dict[str, float | None]
FileVersion = tuple[int, int, int]  # size, mtime_ns and ctime_ns


@dataclass(frozen=True)
class RecordFile[Record: BaseModel]:
    """A JSON file that holds one `record_type`."""

    file: Location
    record_type: type[Record]

    def exists(self) -> bool:
        """Return whether the file exists."""
        return self.file.exists()

    def read(self) -> Record | None:
        """Return the record, or None if the file is missing. Raise InputError if it is corrupt."""
        try:
            return self.record_type.model_validate_json(self.file.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError as error:
            message = f"is damaged ({error.errors()[0]['msg']}); delete it to have it recomputed"
            raise InputError(message, source=self.file) from None

    def write(self, record: Record) -> None:
        """Replace the file's content with `record`."""
        self.file.write_json(record.model_dump(mode="json"))

    def update(self, **changes: Any) -> None:
        """Set the fields `changes` in the stored record. Do nothing if the file is missing."""
        if record := self.read():
            self.write(record.model_copy(update=changes))


class RunState(BaseModel):
    """A run's state and step, and the Unix `time` at which they were written."""

    state: State = "pending"
    step: int = 0
    reason: str | None = None
    time: float | None = None


def format_headline_metric(metrics: Metrics) -> str:
    """Return the name and percentage of the first of `metrics`, or "" if there is none."""
    if not metrics:
        return ""
    name, value = next(iter(metrics.items()))
    return f"{name} undefined" if value is None else f"{name} {100 * value:.2f}"


class Attempt(BaseModel):
    """One job's training of a run."""

    started: float
    from_step: int
    workers: int
    threads: int
    device: str
    host: str
    placement: list[dict[str, Any]]  # each rank's host and GPUs
    versions: dict[str, str]
    steps_trained: int = 0
    seconds: float = 0.0
    seconds_starting: float = 0.0  # the duration of the first step, which may include compilation
    compiling: str | None = None  # the outcome of compilation, if it was attempted
    images_per_second: float | None = None
    input_wait_share: float | None = None


class Provenance(BaseModel):
    """The origin, identity and training attempts of a run that detsweep trains."""

    study: str  # the first study that requested the run
    row: str
    levels: dict[str, str]
    trial: int | None = None
    training_version: int
    data_digest: str | None
    setup: dict[str, Any] | None = None  # the inputs of the run id, except seed and schedule
    files: dict[str, str] = {}  # the digests of the plugins' files, by name
    trunk: str
    stretches: tuple[tuple[str, int, int], ...]
    extends_from: int  # the last step that it shares with a longer run
    load: tuple[int, int]  # multiply-adds and batch size, by which `plan` looks up throughput
    evaluation: str  # the evaluation whose MLflow metric names have no prefix
    started: float
    attempts: list[Attempt] = []
    weights_checksum: int | None = None
    weights_sha256: str | None = None  # of the whole file, including its header
    weights_version: FileVersion | None = None  # of the file when it was written
    best_step: int | None = None  # the step of the weights, with `train.keep_best`


class ImportRecord(BaseModel):
    """The counterpart of `Provenance` for a result file or a run of a runner plugin."""

    study: str  # the first study that requested the run
    row: str
    levels: dict[str, str]
    seed: int  # for a result file, its index in the row
    file: str  # its name, or the runner's type
    runner: dict[str, Any] | None = omit_if_default(None)  # its type and options
    snapshot_key: str | None = omit_if_default(None)  # of the snapshot of the runner's code
    files: dict[str, str] = omit_if_default({})  # digests of its source and input files, by name
    data_digest: str | None = omit_if_default(None)  # of the training split
    evaluation: str
    started: float

    @property
    def settings(self) -> dict[str, Any]:
        """The keys of the study file that made the run."""
        return {"runner": self.runner} if self.runner else {"results": self.file}


class MetricHistory(BaseModel):
    """A run's training curve and interim scores."""

    curve: dict[str, list[int | float]] = {"step": []}  # columns
    scores: dict[str, dict[int, Metrics]] = {}  # by evaluation and step


class ScoredData(DataRef, frozen=True):
    """The split that a result was scored on, with its image count."""

    images: int

    @classmethod
    def from_data_ref(cls, data: DataRef, image_count: int) -> "ScoredData":
        """Return `data` with `image_count`, and without its class names."""
        return cls(**data.model_dump(exclude={"classes"}), images=image_count)


class Result(BaseModel):
    """The scores of one evaluation of a run, and the size of its model."""

    metrics: Metrics = {}
    per_class: Metrics = {}
    error_curves: dict[str, Any] | None = None
    submission: str | None = None  # a file name; an unlabelled split has this instead of metrics
    classes: tuple[str, ...] = ()  # of the submission
    parameters: int | None = None  # None, like `macs`, if the model was trained elsewhere
    macs: int | None = None
    macs_version: int = 1
    data: ScoredData
    train_images: int | None = None
    settings: dict[str, Any]  # the run's `eval`
    time: float

    @property
    def flops(self) -> int | None:
        """The floating-point operations derived from `macs`, or None if that is unknown."""
        return None if self.macs is None else FLOPS_PER_MAC * self.macs


class Latency(BaseModel):
    """A latency measurement at batch size 1."""

    device: str
    threads: int
    precision: str
    forward_ms: float
    total_ms: float
    spread_ms: tuple[float, float] | None = None  # the 10th and 90th percentile of single calls
    network: str = ""  # rows with the same network share one measurement in a table

    @property
    def timed_on(self) -> str:
        """The label of the device and thread count of this measurement."""
        return format_timing_device(self.device, self.threads)

    def get_value(self, metric: str) -> float:
        """Return images per second if `metric` is "fps", and otherwise milliseconds per image."""
        return 1000 / self.total_ms if metric == "fps" else self.total_ms

    def get_spread(self, metric: str) -> tuple[float, float] | None:
        """Return the 10th and 90th percentiles in the unit of `metric`, or None if not recorded."""
        if not self.spread_ms:
            return None
        low, high = self.spread_ms
        return (1000 / high, 1000 / low) if metric == "fps" else (low, high)


def format_timing_device(device: str, thread_count: int) -> str:
    """Return the label of `device` and `thread_count`.

    Only latencies with one label are comparable.
    """
    return f"{device}, {pluralize(thread_count, 'thread')}"
