"""A study's references to its runs. Tables, status and MLflow need only this and the store."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from detectors.config.schema import omit_if_default
from detectors.config.train import Precision
from orchestrator.store.caveats import Caveat
from orchestrator.study.seeds import SeedRule
from orchestrator.study.table_spec import TableSpec

EVALUATION_SEPARATOR = "@"  # RUN@EVALUATION identifies weights and the NMS settings of their scores


class RunRef(BaseModel, frozen=True):
    """A reference to one evaluation of one run."""

    id: str
    seed: int
    evaluation: str
    steps: int
    stretches: tuple[tuple[str, int, int], ...] = ()  # name, start and end of each schedule segment
    fold: int | None = omit_if_default(None)

    @property
    def label(self) -> str:
        """The seed and the 1-based fold, as in "seed 0, fold 1"."""
        return f"seed {self.seed}" + ("" if self.fold is None else f", fold {self.fold + 1}")


class DataRef(BaseModel, frozen=True):
    """The dataset split and protocol that a row is scored on."""

    name: str
    split: str
    digest: str
    protocol: str
    labelled: bool
    classes: tuple[str, ...] = ()


class RowRef(BaseModel, frozen=True):
    """A table row and its runs."""

    name: str
    levels: dict[str, str]
    data: DataRef
    runs: tuple[RunRef, ...]  # one for each seed, or for each of its folds
    dataset: str = omit_if_default("")  # its name under `datasets`

    @property
    def method(self) -> str:
        """The row's name without its dataset prefix."""
        return self.name.removeprefix(f"{self.dataset}: ") if self.dataset else self.name

    @property
    def seeds(self) -> list[int]:
        return list(dict.fromkeys(run.seed for run in self.runs))

    @property
    def fold_count(self) -> int:
        """The number of cross-validation folds, or 0 if there are none."""
        return len({run.fold for run in self.runs} - {None})


class DetectionLimits(BaseModel, frozen=True):
    """The score threshold and per-image limit of a result file, inferred from its detections."""

    lowest_score: float
    most_per_image: int
    by_score: bool = True  # False: all images reach the limit; any threshold is below the minimum
    by_count: bool = True  # False: no limit seems to have been reached


class ImportedRow(BaseModel, frozen=True):
    """A row of result files. Each tuple has one entry per seed."""

    files: tuple[str, ...]
    cuts: tuple[DetectionLimits, ...]
    images_missed: tuple[int, ...]  # counts of images that have objects and no detection
    given: dict[str, float] = {}  # user-supplied size and speed metrics
    device: str = ""

    @property
    def timed_on(self) -> str:
        """The label of the device on which the user-supplied latency was measured."""
        return f"{self.device}, as given"


class RemovedSeed(BaseModel, frozen=True):
    """A seed that another version of the study has a result for, and that `row` omits."""

    row: str
    run_id: str
    label: str  # "seed 3", or the name of its result file
    score: float | None  # in the protocol's headline metric; None if it diverged
    # All scores of its former row, if that was scored on other labels or with other settings.
    former_scores: tuple[float, ...] = omit_if_default(())


class Objective(BaseModel, frozen=True):
    """A metric that a search optimizes, and the direction."""

    metric: str
    direction: Literal["maximize", "minimize"]


class TrialRef(BaseModel, frozen=True):
    """A search trial. Only a `done` one has `values`: each objective's mean over its runs."""

    number: int  # counted in each row, as in Optuna
    row: str
    params: dict[str, bool | int | float | str | None]  # as written, before --scale
    state: Literal["running", "done", "pruned", "diverged", "failed"] = "running"
    reason: str | None = None
    values: tuple[float, ...] | None = None
    scores: dict[int, float] = {}  # the first objective, by each step that the pruner evaluated
    runs: tuple[RunRef, ...] = ()  # one for each seed; empty if the settings were rejected
    schedule: tuple[tuple[int, float], ...] = ()  # (step, learning rate), linearly interpolated
    steps_spent: int = 0  # steps trained over all seeds, excluding those reused from other runs
    device_hours: float = 0.0
    earlier_attempts: tuple[int, ...] = ()  # each run's attempts that are not in this trial's cost


class RowSearch(BaseModel, frozen=True):
    """One row's search, which is one Optuna study."""

    row: str
    optuna_study: str
    data: DataRef  # the split that its trials are scored on
    trials: tuple[TrialRef, ...] = ()
    best: tuple[int, ...] = ()  # the best trial's number, or the Pareto front, best first
    timed_on: str | None = None  # the device that all its latencies are measured on
    finished: bool = False


class SearchRef(BaseModel, frozen=True):
    """A search's settings and budget, and the trials of each row."""

    objectives: tuple[Objective, ...]
    sampler: str
    pruner: str
    trials_wanted: int | None  # for each row
    device_hours: float | None  # for each row
    retrain_seeds: tuple[int, ...]  # empty: the manifest's rows get no runs
    rows: tuple[RowSearch, ...]


class DataFingerprint(BaseModel, frozen=True):
    """A data config and the digests that its splits had when the study was planned."""

    config: dict[str, Any]
    digests: tuple[str, str]  # of the training split, and of the one that is scored


class ResultsFingerprint(BaseModel, frozen=True):
    """Result file patterns and the digest of their files when the study was planned."""

    patterns: tuple[str, ...]
    digest: str


class PlanOrigin(BaseModel, frozen=True):
    """The inputs that a study version was planned from, to detect changes without planning."""

    file: str  # a digest of the study file and its recipes
    command: str  # a digest of `--set` and `--scale`
    folder: str  # the directory of the study file
    data: tuple[DataFingerprint, ...]
    part_files: dict[str, str]  # path -> digest
    has_errors: bool  # whether every row has the error analysis
    results: tuple[ResultsFingerprint, ...] = ()


class StudySummary(BaseModel, frozen=True):
    """A summary of the study file, for a reader who does not have the file."""

    recipe: str
    changes: dict[str, dict[str, dict[str, Any]]]  # factor -> level -> key -> value
    conditions: tuple[str, ...]  # the factors that set the schedule or the data, not the method


class Manifest(BaseModel, frozen=True):
    """One version of a study: its rows, their runs and its table options."""

    name: str
    description: str
    design: str  # a design's name, or "rows"
    factors: dict[str, tuple[str, ...]]
    table: TableSpec
    scale: float
    limit: int | None = None  # the minimum `data.limit` over the rows
    caveats: tuple[Caveat, ...] = ()  # those that are known when the study is planned
    overridden: tuple[str, ...]  # keys given on the command line
    as_published: tuple[str, ...] = omit_if_default(())  # a subset of `overridden`
    edited_keys: tuple[str, ...] = omit_if_default(())  # in a copy of a paper's study
    precision: Precision  # the resolved value of `auto`
    rows: tuple[RowRef, ...]  # in a search, without runs until the best settings are retrained
    search: SearchRef | None = None
    imported: dict[str, ImportedRow] = {}  # by row
    seed_rule: SeedRule | None = omit_if_default(None)
    removed_seeds: tuple[RemovedSeed, ...] = omit_if_default(())  # stored only in an archive
    outline: StudySummary | None = None
    origin: PlanOrigin | None = None  # None if the first release wrote the manifest
    ran: float | None = None  # Unix time of the last write to the store
    is_outdated: bool = Field(default=False, exclude=True)  # the study was edited since it was run

    @property
    def content(self) -> dict[str, Any]:
        """The fields that identify this version, as JSON: all but `outline`, `origin` and `ran`."""
        empty_fields = (
            () if self.imported else ("imported",)
        )  # so that stored versions keep their keys
        return self.model_dump(mode="json", exclude={"outline", "origin", "ran", *empty_fields})

    @property
    def reductions(self) -> list[str]:
        """Descriptions of how `--scale` and `data.limit` reduce the study. Empty for a full run."""
        reductions = []
        if self.scale != 1:
            reductions.append(f"at {self.scale:g} times the training steps")
        if self.limit:
            reductions.append(f"on at most {self.limit} images of each split")
        return reductions

    def has_fixed_seeds(self, row: RowRef) -> bool:
        """Return whether a seed rule cannot add runs to `row`, since each seed is a file."""
        return row.name in self.imported

    @property
    def datasets(self) -> list[str]:
        return list(dict.fromkeys(row.dataset for row in self.rows if row.dataset))

    @property
    def searches(self) -> tuple[RowSearch, ...]:
        """Each row's search, or () if the study has no search."""
        return self.search.rows if self.search else ()

    @property
    def objectives(self) -> tuple[Objective, ...]:
        return self.search.objectives if self.search else ()

    @property
    def trials(self) -> list[TrialRef]:
        return [trial for row in self.searches for trial in row.trials]

    @property
    def runs(self) -> list[RunRef]:
        """The runs of the trials, then those of the rows."""
        trial_runs = dict.fromkeys(run for trial in self.trials for run in trial.runs)
        return [*trial_runs, *(run for row in self.rows for run in row.runs)]
