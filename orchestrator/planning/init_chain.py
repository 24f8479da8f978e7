"""Tracing the chain of `init` weights, to find the evaluation images that they were trained on."""

import operator
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detectors.base.errors import InputError
from detectors.base.files import compute_json_digest
from detectors.base.storage import Location
from detectors.config.data import DataConfig
from detectors.data.dataset import Dataset, open_dataset
from detectors.data.images import list_pixel_keys
from detectors.data.near_duplicates import (
    SIGNATURE_LENGTH,
    compute_signatures,
    find_near_duplicates,
)
from detectors.data.split import Split
from detectors.models.transfer import WeightsFile, read_init_weights
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.store import Store
from orchestrator.store.layout import WEIGHTS_FILE_NAME
from orchestrator.store.training_images import TrainingImages

_STORED_WEIGHTS = re.compile(
    rf"(?P<store>.*)/runs/(?P<run>[0-9a-f]{{16}})/{WEIGHTS_FILE_NAME}(?P<query>\?.*)?"
)
_UNKNOWN = TrainingImages(is_complete=False)


@dataclass(frozen=True)
class InitOverlap:
    """Counts over a row's evaluation images, in all of its folds."""

    image_count: int
    overlap_count: int  # the images that `init` was trained on and the row is not
    is_complete: bool  # False: the images of some weights in the chain are unknown


class InitChains:
    """Looks up the ancestors of initial weights in `store`. Each is looked up once."""

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._images: dict[str, TrainingImages] = {}
        self._overlaps: dict[tuple, InitOverlap] = {}

    def measure_overlap(self, folds: list[TrainingSpec]) -> InitOverlap:
        """Count the evaluation images that `init` was trained on.

        `folds` has a run for each fold.
        """
        config = folds[0].config
        key = (config.init, config.data.model_dump_json(), bool(config.train.length))
        if key not in self._overlaps:
            inherited = self._find_images(str(config.init), config.data)
            overlaps = np.concatenate([_mask_overlap(run, inherited) for run in folds])
            counts = len(overlaps), int(overlaps.sum())
            self._overlaps[key] = InitOverlap(*counts, inherited.is_complete)
        return self._overlaps[key]

    def list_new_records(
        self, runs: Iterable[TrainingSpec], store: Store
    ) -> Iterable[tuple[Location, TrainingImages]]:
        """Yield the file and training images of each record for `runs` that `store` lacks."""
        runs_by_key = {}
        for run in runs:
            train = run.config.train.model_dump(include={"steps", "keep_best"})
            runs_by_key[_compute_record_key(run.setup.content, train)] = run, train
        for key, (run, train) in runs_by_key.items():
            file = store.get_training_images_file(key)
            if (stored := TrainingImages.read(file)) and stored.is_complete:
                continue
            images = _collect_images(open_dataset(run.config.data), train)
            if run.config.init:
                images |= self._find_images(run.config.init, run.config.data)
            yield file, images | TrainingImages(stored.keys) if stored else images

    def _find_images(self, weights: str, data: DataConfig) -> TrainingImages:
        """Return the images that `weights` and their ancestors were trained on.

        A moved dataset is looked up at the path of `data`.
        """
        if weights not in self._images:
            self._images[weights] = _UNKNOWN  # an overwritten file can cause a cycle
            self._images[weights] = self._trace_weights(weights, data)
        return self._images[weights]

    def _trace_weights(self, weights: str, data: DataConfig) -> TrainingImages:
        """Return the training images of the stored run that produced `weights`, if any."""
        if match := _STORED_WEIGHTS.fullmatch(weights):
            for store in (self._store, Store(match["store"] + (match["query"] or ""))):
                if store and store.get_run_directory(match["run"]).provenance.exists():
                    return self._trace_run(store, match["run"], data)
        try:
            source = read_init_weights(weights)
        except (InputError, OSError):  # an ancestor is missing or unreadable
            return _UNKNOWN
        if not isinstance(source, WeightsFile):
            return TrainingImages()  # a released checkpoint has its own caveat
        if store := self._store:  # the file may be a copy
            for run_id in store.runs.list_names():
                provenance = store.get_run_directory(run_id).provenance.read()
                # A run of 0 steps has the checksum of its own `init`.
                is_trained = provenance and provenance.stretches[-1][2] > 0
                if provenance and is_trained and provenance.weights_checksum == source.checksum:
                    return self._trace_run(store, run_id, data)
        return _UNKNOWN

    def _trace_run(self, store: Store, run_id: str, data: DataConfig) -> TrainingImages:
        """Return the training images of `run_id` and its ancestors.

        Use the record in `store`. Without one, open the run's dataset and follow its `init`.
        """
        run_directory = store.get_run_directory(run_id)
        provenance, config = run_directory.provenance.read(), run_directory.config.read_json()
        if not (provenance and config):
            return _UNKNOWN
        train = config["train"]
        key = provenance.setup and _compute_record_key(provenance.setup, train)
        if key and (stored := TrainingImages.read(store.get_training_images_file(key))):
            return stored
        images = TrainingImages()
        if train["steps"]:
            dataset = _reopen_dataset(config["data"], provenance.data_digest, data)
            images = _collect_images(dataset, train) if dataset else _UNKNOWN
        return images | self._find_images(config["init"], data) if config["init"] else images


def _compute_record_key(setup: dict[str, Any], train: dict[str, Any]) -> str:
    """Return the key of a `TrainingImages` record: a digest of the data and initial weights."""
    split_usage = [bool(train["steps"]), bool(train.get("keep_best"))]
    return compute_json_digest([setup["data"], setup["model"].get("init"), split_usage])


def _reopen_dataset(stored: dict[str, Any], digest: str | None, data: DataConfig) -> Dataset | None:
    """Open the `stored` data section at its own path or at that of `data`, if `digest` matches."""
    for paths in ({}, data.model_dump(include={"path", "images"})):
        with suppress(InputError):
            dataset = open_dataset(DataConfig.parse(stored | paths))
            if dataset.train.digest == digest:
                return dataset
    return None


def _collect_images(dataset: Dataset, train: dict[str, Any]) -> TrainingImages:
    """Return the training images, and the validation images if `train.keep_best` is set."""
    if not train["steps"]:
        return TrainingImages()
    splits = [dataset.train]
    if dataset.val and train.get("keep_best"):
        splits.append(dataset.val)
    return reduce(operator.or_, map(_index_images, splits))


def _index_images(split: Split) -> TrainingImages:
    """Return the digests and near-duplicate signatures of the images of `split`."""
    return TrainingImages(np.unique(_compute_keys(split)), True, compute_signatures(split).ravel())


def _mask_copies(split: Split, images: TrainingImages) -> NDArray[np.bool_]:
    """Return (N,) flags: whether each image of `split` is one of `images`, or a copy of one."""
    candidates = images.signatures.reshape(-1, SIGNATURE_LENGTH)
    is_near_duplicate = find_near_duplicates(compute_signatures(split), candidates) >= 0
    return is_near_duplicate | np.isin(_compute_keys(split), images.keys).any(axis=1)


def _mask_overlap(run: TrainingSpec, inherited: TrainingImages) -> NDArray[np.bool_]:
    """Return (N,) flags: whether each evaluation image of `run` is in `inherited`.

    Images that `run` itself trains on are excluded.
    """
    dataset = open_dataset(run.config.data)
    overlaps = _mask_copies(dataset.eval, inherited)
    if run.chain.steps and dataset.leaked_fraction:
        overlaps &= ~_mask_copies(dataset.eval, _index_images(dataset.train))
    return overlaps


def _compute_keys(split: Split) -> NDArray[np.int64]:
    """Return (N, 2) digests of each image's pixels and of its file.

    The first matches a copy with other metadata, and the second matches under another decoder.
    """
    assert split.contents is not None
    file_digests = split.contents.astype("S8").view("<i8")
    return np.column_stack([np.array(list_pixel_keys(split), np.int64), file_digests])
