"""The `results` key of a level: a row whose seeds are external result files."""

import glob
import re
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from detectors.base.errors import InputError
from detectors.base.files import compute_file_digest, compute_json_digest, expand_user
from detectors.config.schema import Schema, make_validation_error
from detectors.evaluation.results.options import ClassIds, ImageIds
from orchestrator.study.table_spec import FLOPS_PER_MAC

MAX_FILES_PER_ROW = 1000
_MIN_PLAUSIBLE_COUNT = 10_000


class ResultsSpec(Schema):
    """A row that is scored from result files instead of being trained."""

    files: tuple[str, ...] = Field(min_length=1)
    """Paths or glob patterns, relative to the study file. Each file is one seed."""
    parameters: PositiveFloat | None = None
    """The model's parameter count, in full, such as 3.2e6."""
    macs: PositiveFloat | None = None
    """The model's multiply-adds for one image, in full, such as 8.7e9."""
    latency_ms: PositiveFloat | None = None
    """The model's latency for one image, in milliseconds. It requires `device`."""
    device: str = ""
    """The device on which `latency_ms` was measured."""
    skip_unknown_classes: bool = False
    """Whether to drop detections of classes that the ground truth lacks."""
    class_ids: ClassIds | None = None
    """How the files number classes, if not by the ground truth's ids."""
    image_ids: ImageIds | None = None
    """How the files number images, if not by the ground truth's ids."""
    trust: bool = False
    """Whether to accept, with a warning, files that appear not to match the ground truth."""

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, raw_value: Any) -> Any:
        return {"files": raw_value} if isinstance(raw_value, str | list) else raw_value

    @field_validator("files", mode="before")
    @classmethod
    def _wrap_single_pattern(cls, raw_value: Any) -> Any:
        return [raw_value] if isinstance(raw_value, str) else raw_value

    @model_validator(mode="after")
    def _check_cost_metrics(self) -> Self:
        if self.latency_ms and not self.device:
            raise make_validation_error(
                "device", "is required, to say where latency_ms was measured"
            )
        for name in ("parameters", "macs"):
            if (getattr(self, name) or _MIN_PLAUSIBLE_COUNT) < _MIN_PLAUSIBLE_COUNT:
                raise make_validation_error(
                    name, "looks like millions or billions; write it as in 41.3e6"
                )
        return self

    @property
    def supplied_costs(self) -> dict[str, float]:
        """The user-supplied size and speed metrics, with `flops` and `fps` derived from them."""
        costs = self.model_dump(include={"parameters", "macs", "latency_ms"}, exclude_none=True)
        costs |= {"flops": FLOPS_PER_MAC * self.macs} if self.macs else {}
        return costs | ({"fps": 1000 / self.latency_ms} if self.latency_ms else {})


def find_result_files(patterns: tuple[str, ...], directory: Path) -> dict[str, Path]:
    """Return the files that match `patterns`, keyed by their path relative to `directory`.

    The matches of each pattern are in natural order, with `seed2` before `seed10`.
    """
    name_by_path: dict[Path, str] = {}
    for pattern in (str(expand_user(pattern)) for pattern in patterns):
        names = [pattern]
        if not (directory / pattern).exists():
            names = glob.glob(pattern, root_dir=directory, recursive=True)  # noqa: PTH207
        if not names:
            raise InputError(f"no file matches '{pattern}' in {directory}")
        for name in sorted(names, key=_make_natural_sort_key):
            name_by_path.setdefault((directory / name).absolute(), name)
    if len(name_by_path) > MAX_FILES_PER_ROW:
        raise InputError(
            f"{len(name_by_path):,} files are over the limit of {MAX_FILES_PER_ROW:,} for a row"
        )
    return {name: path for path, name in name_by_path.items()}


def _make_natural_sort_key(name: str) -> list[Any]:
    return [int(text) if n % 2 else text for n, text in enumerate(re.split("([0-9]+)", name))]


def compute_results_digest(files: dict[str, Path]) -> str:
    """Return a digest of the bytes of `files`, which detects an edit without parsing them."""
    paths_by_result = (
        sorted(path.rglob("*")) if path.is_dir() else [path] for path in files.values()
    )
    return compute_json_digest(
        [
            [compute_file_digest(file) for file in paths if file.is_file()]
            for paths in paths_by_result
        ]
    )
