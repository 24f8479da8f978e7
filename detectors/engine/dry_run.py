"""The dry run: a few training steps that check that plugins are deterministic and resumable.

Each phase must run in a new process. The first writes files to `directory` for the others.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from detectors import plugins
from detectors.base.errors import InputError
from detectors.base.seeding import seed_global_generators
from detectors.base.storage import Location
from detectors.config.components import (
    activate_config_plugins,
    find_plugin_components,
    load_plugins,
)
from detectors.config.run import RunConfig
from detectors.data.dataset import open_dataset
from detectors.engine.batches import TrainingBatches
from detectors.engine.component_validation import validate_components
from detectors.engine.model_artifact import ModelArtifact
from detectors.engine.trainer import DivergenceError, Trainer
from detectors.models.build import validate_detector
from detectors.models.detector import Detector
from detectors.ops.tensors import compute_tensor_checksum, get_state_tensors
from detectors.ops.torch_internals import tree_leaves

_CHECKPOINT_STEP, _STEP_COUNT = 2, 4
_MAX_AUGMENTATION_CALLS, _MAX_AUGMENTATION_SECONDS = 1000, 3
_CPU = torch.device("cpu")

Checksums = dict[str, int]


@dataclass(frozen=True)
class ReferenceResult:
    """The result of the uninterrupted run, with which the other phases are compared."""

    checkpoint_checksums: Checksums
    plugin_state: Checksums
    final_checksums: Checksums
    output_checksum: int
    files_read: dict[str, str]  # file -> digest, of those that the run id covers
    early_inputs: dict[str, str]  # key -> digest, of listings and other inputs not in `files_read`
    late_inputs: dict[str, str]  # key -> digest, of those that only further augmentations read
    outputs_written: list[str]
    has_changed_buffers: bool  # of the model's `state_dict`, other than batch norm's
    has_changed_attributes: bool  # any other plugin state
    has_group_rates: bool


def validate_config(config: RunConfig) -> None:
    """Validate the model and plugins. This reports a wrong shape better than a failed step does."""
    classes = open_dataset(config.data).classes
    with activate_config_plugins(config):
        validate_detector(config.model, classes)
        validate_components(config, len(classes))


def run_reference(config: RunConfig, directory: Path) -> ReferenceResult:
    """Train without interruption, and write a checkpoint and the weights to `directory`."""
    with plugins.track_accesses() as tracker, _open_trainer(config) as trainer:
        with plugins.collect_training_reads() as training_reads:
            _train_until(trainer, _CHECKPOINT_STEP)
            state, plugin_state = trainer.get_state(), trainer.plugin_state.find_changes()
            safetensors.torch.save_file(state, directory / "checkpoint")
            _compute_outputs(trainer.detector.for_inference(), trainer)  # as `eval.every` does
            _train_until(trainer, _STEP_COUNT)
            final_checksums = _compute_state_checksums(trainer.get_state())
            changed_names = trainer.plugin_state.list_changed_names()
            changed_buffers = changed_names & {
                f"model.{name}" for name in get_state_tensors(trainer.model)
            }
            artifact = ModelArtifact(
                trainer.detector, trainer.config, trainer.batches.split.classes
            )
            artifact.to_weights_file(trainer.plugin_state).write(
                Location.from_uri(directory / "weights")
            )
            outputs = _compute_outputs(artifact.detector.for_inference(), trainer)
            if artifact.detector.has_fixed_shapes:
                _require_close_outputs(outputs, _compute_outputs(artifact.detector.eval(), trainer))
        files_read = {
            str(f): digest for f, digest in (plugins.get_files_read() | training_reads).items()
        }
        early_accesses = tracker.collect_accesses()
        if config.augment.is_plugin or (config.mix and config.mix.is_plugin):
            _call_augmentations(trainer.batches)
        late_accesses = tracker.collect_accesses()
    inputs = plugins.classify_inputs(
        load_plugins(config).values(), files_read, early_accesses, late_accesses
    )
    return ReferenceResult(
        checkpoint_checksums=_compute_state_checksums(state),
        plugin_state=plugin_state,
        final_checksums=final_checksums,
        output_checksum=_compute_output_checksum(outputs),
        files_read=files_read,
        early_inputs=inputs.early,
        late_inputs=inputs.late,
        outputs_written=inputs.outputs,
        has_changed_buffers=bool(changed_buffers),
        has_changed_attributes=changed_names != changed_buffers,
        has_group_rates=set(trainer.lr_factors) != {1},
    )


def _call_augmentations(batches: TrainingBatches) -> None:
    """Augment many samples, to find the files that an augmentation reads only rarely."""
    deadline = time.process_time() + _MAX_AUGMENTATION_SECONDS
    for index in range(_MAX_AUGMENTATION_CALLS):
        # An error on a rare branch is reported by the run that takes it, if one does.
        with suppress(Exception, SystemExit):
            batches.augment_sample(index % len(batches.split), np.random.default_rng(index))
        if time.process_time() > deadline:
            break


def verify_determinism(config: RunConfig, directory: Path, reference: ReferenceResult) -> None:
    """Raise InputError unless a second run and the saved model both match `reference`."""
    with _open_trainer(config) as trainer:
        _train_until(trainer, _CHECKPOINT_STEP)
        if _compute_state_checksums(trainer.get_state()) != reference.checkpoint_checksums:
            raise InputError(
                "two runs of one seed differ. Draw random numbers from torch's, NumPy's or "
                "Python's global generator, or from one with a fixed seed"
            )
        loaded = ModelArtifact.load(Location.from_uri(directory / "weights"), _CPU).detector
        if (
            _compute_output_checksum(_compute_outputs(loaded.for_inference(), trainer))
            != reference.output_checksum
        ):
            raise InputError(
                f"the saved model's outputs differ from the trained model's. {_STATE_HINT}"
            )


def verify_resume(config: RunConfig, directory: Path, reference: ReferenceResult) -> None:
    """Raise InputError unless a run resumed from the checkpoint matches `reference`."""
    with _open_trainer(config) as trainer:
        trainer.load_state(_CHECKPOINT_STEP, safetensors.torch.load_file(directory / "checkpoint"))
        if names := trainer.plugin_state.list_mismatches(reference.plugin_state):
            raise InputError(f"'{names[0]}' is not restored from a checkpoint. {_STATE_HINT}")
        _train_until(trainer, _STEP_COUNT)
        if _compute_state_checksums(trainer.get_state()) != reference.final_checksums:
            raise InputError(f"a resumed run differs from an uninterrupted one. {_STATE_HINT}")


_STATE_HINT = "Keep a plugin's state in attributes, as numbers, tensors, arrays, lists or dicts"


@contextmanager
def _open_trainer(config: RunConfig) -> Iterator[Trainer]:
    """Yield a CPU trainer at batch size 2, and report any failure as an InputError."""
    torch.set_num_threads(1)
    overrides = {"batch": 2, "accumulate": 1, "precision": "fp32", "compile": False}
    train = config.train.model_copy(
        update=overrides | {"steps": max(_STEP_COUNT, config.train.length)}
    )
    split, components = open_dataset(config.data).train, find_plugin_components(config)
    try:
        with activate_config_plugins(config):
            yield Trainer(config.model_copy(update={"train": train}), split, _CPU)
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError) and (error.key or error.source):
            raise
        reason = error.message if isinstance(error, InputError) else plugins.describe_error(error)
        names = " and ".join(
            dict.fromkeys(f"'{component.type}'" for component in components.values())
        )
        key = next(iter(components)) if len(components) == 1 else None
        raise InputError(
            f"in a dry run of {_STEP_COUNT} steps with {names}: {reason}", key
        ) from error


def _train_until(trainer: Trainer, end_step: int) -> None:
    with suppress(DivergenceError):  # divergence is a valid result, and must be reproducible too
        list(trainer.train_until(end_step))


def _compute_outputs(network: Detector, trainer: Trainer) -> list[Tensor]:
    images = trainer.batches[0][0].images
    seed_global_generators(0)
    with torch.no_grad():
        return [leaf for leaf in tree_leaves(network(images)) if isinstance(leaf, Tensor)]


def _require_close_outputs(copied: list[Tensor], original: list[Tensor]) -> None:
    for actual, expected in zip(copied, original, strict=True):
        if (actual - expected).norm() > 0.01 * expected.norm():
            raise InputError(
                "the outputs of a copy of the model differ from the model's. Access "
                "its layers and state through `self`, and not through a global"
            )


def _compute_state_checksums(state: dict[str, Tensor]) -> Checksums:
    """Return each tensor's checksum, except for plugin state, which may hold a timestamp."""
    return {
        name: compute_tensor_checksum({name: value})
        for name, value in state.items()
        if not name.startswith("parts/")
    }


def _compute_output_checksum(outputs: list[Tensor]) -> int:
    return compute_tensor_checksum(
        {str(index): output.contiguous() for index, output in enumerate(outputs)}
    )


class DryRun:
    """The phases of a dry run, as the class that a forking subprocess serves."""

    validate_config = staticmethod(validate_config)
    run_alone = staticmethod(run_reference)
    run_again = staticmethod(verify_determinism)
    run_resumed = staticmethod(verify_resume)
