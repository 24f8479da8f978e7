"""Verifying that a worker trains only on the data, weights and code that were planned."""

from pathlib import Path

from detectors import plugins
from detectors.base.errors import InputError
from detectors.data.dataset import Dataset, open_dataset
from detectors.engine.run_ids import build_hashed_config
from orchestrator.planning.training_spec import TrainingSpec

_datasets: dict[tuple[str, str | None, str], Dataset] = {}


def open_run_dataset(run: TrainingSpec) -> Dataset:
    """Return the verified dataset of `run`, which is cached per process.

    Each image is verified again whenever it is read.
    """
    key = (run.config.data.model_dump_json(), run.training_data.digest, run.scored_on.digest)
    dataset = _datasets.get(key) or open_dataset(run.config.data)
    check_inputs(run, dataset)
    _datasets[key] = dataset
    return dataset


def check_inputs(run: TrainingSpec, dataset: Dataset) -> None:
    """Raise InputError if `dataset`, the pretrained weights or the plugins differ from the plan."""
    hash_input = build_hashed_config(run.config, dataset.train.digest, classes=dataset.classes)
    if hash_input != run.setup.content or dataset.eval.digest != run.scored_on.digest:
        raise InputError(
            "the data, pretrained weights or plugin source differ from those planned; "
            "run the study again"
        )


def check_files_read(run: TrainingSpec) -> None:
    """Raise InputError if a file that the run id covers differed when a plugin loaded it."""
    planned_names = {Path(name).name for name in run.setup.files}
    for file, digest in plugins.get_files_read().items():
        if file.name in planned_names and digest not in run.setup.files.values():
            raise InputError(
                f"a plugin read {file}, which has changed since planning; run the study again"
            )
