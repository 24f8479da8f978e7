"""Calling a runner that the user wrote. docs/guides/runners.md describes its contract."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from detectors import plugins
from detectors.base.errors import InputError
from detectors.base.seeding import seed_temporarily
from detectors.config.components import activate_config_plugins
from detectors.config.data import DataConfig
from detectors.data.dataset import Dataset, open_dataset
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.ops import distributed
from detectors.plugins import Accesses, exclude_outputs, split_key, track_accesses
from orchestrator.planning.plugin_runs import PluginRunSpec, snapshot_runner
from orchestrator.runners.runner import JobContext, RunOutput


@dataclass(frozen=True)
class RunContext:
    """The argument of a user's `run` method."""

    seed: int
    train: Split
    eval: Split  # the returned detections index its images and classes
    output_directory: Path  # the same in every attempt, so that a run can resume from its files
    device: torch.device
    report_progress: Callable[[], None]


def run_plugin(spec: PluginRunSpec, context: JobContext) -> RunOutput | None:
    """Call the user's runner on rank 0, and check its detections and the files that it read."""
    if distributed.get_rank() > 0:
        return None
    dataset = open_dataset(DataConfig.parse(spec.dataset.config))
    if (digests := (dataset.train.digest, dataset.eval.digest)) != spec.dataset.digests:
        message = f"the dataset's digests are {digests}, expected {spec.dataset.digests}"
        raise InputError(f"{message}; run the study again")
    snapshot = snapshot_runner(spec.runner)
    if snapshot.record.key != spec.snapshot.record.key:
        raise InputError(f"'{spec.runner.type}' changed after planning; run the study again")
    output_directory = context.store.outputs / spec.id
    output_directory.mkdir(parents=True, exist_ok=True)
    arguments = RunContext(
        seed=spec.seed,
        train=dataset.train,
        eval=dataset.eval,
        output_directory=output_directory,
        device=context.device,
        report_progress=context.report_progress,
    )
    with (
        track_accesses() as tracker,
        activate_config_plugins(spec.runner),
        seed_temporarily(spec.seed),
    ):
        detections = spec.runner.build("runner").run(arguments)
        accesses = tracker.collect_accesses()
    _check_inputs(accesses, {*snapshot.paths, *_list_images(dataset)}, output_directory)
    if not isinstance(detections, Detections):
        type_name = type(detections).__name__
        raise InputError(f"'{spec.runner.type}' returned {type_name}, expected Detections")
    detections = _convert_arrays(detections)
    detections.validate(len(dataset.eval), len(dataset.eval.classes))
    if len(detections) and 0 < detections.boxes.max() <= 2:
        raise InputError(f"'{spec.runner.type}' returned boxes as fractions, expected pixels")
    return RunOutput(dataset.eval, detections, train_images=len(dataset.train))


def _convert_arrays(detections: Detections) -> Detections:
    """Return `detections` with the dtypes that scoring expects, from any array-like fields."""
    count = len(detections)
    arrays: dict[str, NDArray[Any]] = {}
    for name, values in vars(detections).items():
        array = np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
        shape = (count, 4) if name == "boxes" else (count,)
        is_index = name in ("images", "labels")
        if array.shape != shape and (count or array.size):
            expected = f"expected {shape} for {count} scores"
            raise InputError(f"Detections.{name} has shape {array.shape}, {expected}")
        if is_index and count and array.dtype.kind not in "iu":
            raise InputError(f"Detections.{name} has dtype {array.dtype}, expected integers")
        arrays[name] = array.astype(np.int32 if is_index else np.float64).reshape(shape)
    return Detections(**arrays)


def _list_images(dataset: Dataset) -> list[Path]:
    splits = (dataset.train, dataset.eval)
    return [split.path(index) for split in splits for index in range(len(split))]


def _check_inputs(accesses: Accesses, covered_files: set[Path], output_directory: Path) -> None:
    """Raise InputError if the runner read a file that the run's id does not cover."""
    inputs = {str(file): None for file in plugins.get_files_read()} | dict.fromkeys(accesses.inputs)
    paths = (split_key(key) for key in exclude_outputs(inputs, accesses.outputs))
    unknown = [path for path, pattern in paths if not pattern and path not in covered_files]
    resolved_files = {file.resolve() for file in covered_files} if unknown else set()
    for path in (path.resolve() for path in unknown if path.is_file()):
        if path not in resolved_files and not path.is_relative_to(output_directory.resolve()):
            raise InputError(
                f"the runner read {path}, which its run id does not cover; list it in the class"
                " attribute input_files"
            )
