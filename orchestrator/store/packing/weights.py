"""A run's weights for an archive: verified, and with only the allow-listed metadata."""

import json
import logging

import safetensors.torch

from detectors.base.errors import InputError
from detectors.models.transfer import WeightsFile
from orchestrator.store import Store
from orchestrator.store.packing.fields import WEIGHTS_METADATA_FIELDS
from orchestrator.store.packing.record_filter import RecordFilter
from orchestrator.store.packing.review import Review

_PLUGIN_STATE_TENSOR = "parts/index"  # JSON; see `PluginState`
_log = logging.getLogger(__name__)


def verify_weights(store: Store, run_ids: list[str]) -> list[str]:
    """Return those of `run_ids` that have weights. Raise InputError if any are corrupt."""
    existing_ids = [
        run_id for run_id in run_ids if store.get_run_directory(run_id).weights.exists()
    ]
    corrupt_ids = [
        run_id
        for run_id in existing_ids
        if not store.get_run_directory(run_id).has_intact_weights()
    ]
    if corrupt_ids:
        lines = [
            f"the weights of run {run_id} are damaged: they fail their checksum;"
            f" `detsweep redo {run_id}` trains it again"
            for run_id in corrupt_ids
        ]
        raise InputError("\n".join([*lines, "Or write the archive without --weights."]))
    for run_id in run_ids:
        run_directory = store.get_run_directory(run_id)
        is_trained = run_directory.provenance.exists() and run_directory.read_results()
        if run_id not in existing_ids and is_trained:
            _log.warning(f"run {run_id} has no weights to pack; `detsweep redo {run_id}` trains it")
    return existing_ids


def filter_weights(store: Store, run_id: str, record_filter: RecordFilter, review: Review) -> bytes:
    """Return the weights file of `run_id` with filtered metadata.

    The tensors are unchanged, and the checksum covers only them.
    """
    weights = WeightsFile.read(store.get_run_directory(run_id).weights)
    if (plugin_state := weights.tensors.get(_PLUGIN_STATE_TENSOR)) is not None:
        review.check_plugin_state(plugin_state.numpy().tobytes().decode(), run_id)
    record_name = f"the weights of run {run_id}"
    metadata = record_filter.filter_record(weights.metadata, WEIGHTS_METADATA_FIELDS, record_name)
    return safetensors.torch.save(weights.tensors, {"detsweep": json.dumps(metadata)})
