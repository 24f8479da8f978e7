"""Initialising a detector from a run's weights or a released checkpoint, with any classes."""

import hashlib
import json
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from detectors.base.errors import InputError
from detectors.base.storage import Location
from detectors.config.model import ModelConfig
from detectors.models.detector import INPUT_STATISTICS_KEY, Detector
from detectors.models.released_checkpoints import ReleasedCheckpoint, parse_released_checkpoint
from detectors.ops.tensors import compute_tensor_checksum, get_state_tensors

_HEADER_LENGTH_BYTES = 8
_NECK_TENSOR_PATTERN = re.compile(r"((?:net\.backbone\.)?neck\.)(\d+)(\..*)")
_TORCHVISION_PREFIX = "net.backbone."


class CorruptWeightsError(InputError):
    """A file cannot be parsed as weights, or its checksum does not match."""


@dataclass(frozen=True)
class WeightsFile:
    """The stored form of a run's weights. Reading it imports no plugins."""

    tensors: dict[str, Tensor]
    metadata: dict[str, Any]  # the config, the classes and the plugins' digests

    @cached_property
    def checksum(self) -> int:
        """The checksum of `tensors`."""
        return compute_tensor_checksum(self.tensors)

    def write(self, file: Location) -> None:
        """Write the tensors to `file` as safetensors, with the metadata and the checksum."""
        # A single metadata entry, since safetensors writes several in a nondeterministic order.
        metadata = json.dumps(self.metadata | {"checksum": self.checksum})
        file.write_bytes(safetensors.torch.save(self.tensors, {"detsweep": metadata}))

    @classmethod
    def read(cls, file: Location) -> Self:
        """Read `file`. Raise CorruptWeightsError if it is invalid or its checksum differs."""
        content = file.read_bytes()
        try:
            # safetensors reads metadata only from a local path, and the file may be remote.
            header_length = int.from_bytes(content[:_HEADER_LENGTH_BYTES], "little")
            header = json.loads(
                content[_HEADER_LENGTH_BYTES : _HEADER_LENGTH_BYTES + header_length]
            )
            metadata = json.loads(header["__metadata__"]["detsweep"])
            weights = cls(safetensors.torch.load(content), metadata)
            if metadata.get("checksum", weights.checksum) == weights.checksum:
                return weights
        except (ValueError, LookupError, TypeError, safetensors.SafetensorError):
            pass
        raise CorruptWeightsError("is damaged, or is not a run's weights file", source=file)


def compute_init_digest(uri: str) -> str:
    """Return the SHA-256 of the `init` file at `uri`, cached by its size and modification time."""
    file = Location.from_uri(uri)
    info = file.filesystem.get_file_info(file.path)
    if not info.is_file:
        raise InputError(f"'{uri}' is not a file", "init")
    return _compute_cached_digest(uri, info.size, info.mtime_ns)


@lru_cache(maxsize=64)
def _compute_cached_digest(uri: str, *_version: int) -> str:
    return hashlib.sha256(Location.from_uri(uri).read_bytes()).hexdigest()


def read_init_weights(uri: str) -> WeightsFile | ReleasedCheckpoint:
    """Read the `init` file at `uri`: a run's weights or a released checkpoint."""
    file = Location.from_uri(uri)
    try:
        return WeightsFile.read(file)
    except CorruptWeightsError:
        if release := parse_released_checkpoint(file.read_bytes()):
            return release
        message = "is damaged, or is not a run's weights file, nor a released checkpoint"
        raise CorruptWeightsError(message, source=file) from None


def _append_other_classes(classes: Sequence[str], count: int) -> tuple[str, ...]:
    """Return `classes` and `count` placeholders for `model.other_classes`, which match no class."""
    return (*classes, *(f"\0{index}" for index in range(count)))


@torch.no_grad()
def load_init_weights(
    detector: Detector, config: ModelConfig, classes: tuple[str, ...], uri: str
) -> set[str]:
    """Copy the weights at `uri` into `detector`, and return the names of fully copied tensors.

    The backbone must match. Other tensors are copied if their component type and shape match, and
    class-dependent layers row by row for the shared classes.
    """
    source = read_init_weights(uri)
    target_config, classes = (
        config.model_dump(mode="json"),
        _append_other_classes(classes, config.other_classes),
    )
    if isinstance(source, ReleasedCheckpoint):
        source_config, placeholder_names = (
            source.model,
            iter(_append_other_classes((), len(source.classes))),
        )
        source_classes = tuple(
            name if name in classes else next(placeholder_names) for name in source.classes
        )
    else:
        source_config = source.metadata["config"]["model"]
        source_classes = _append_other_classes(
            source.metadata["classes"], source_config.get("other_classes", 0)
        )
    if INPUT_STATISTICS_KEY in source.tensors:
        detector.set_input_statistics(source.tensors[INPUT_STATISTICS_KEY])
    source_tensors = _key_by_component(source.tensors, source_config)
    target_row_keys, source_row_keys = map(detector.get_class_row_keys, (classes, source_classes))
    state, copied_names, unmatched_names = get_state_tensors(detector), set(), []
    for name, (key, target) in zip(
        state, _key_by_component(state, target_config).items(), strict=True
    ):
        source_tensor, layer = source_tensors.get(key), name.rpartition(".")[0]
        if source_tensor is not None and layer in target_row_keys:
            source_rows = {row_key: row for row, row_key in enumerate(source_row_keys[layer])}
            expected_row_count = len(source_rows)
            if bool(source_config.get("class_loss")) != bool(config.class_loss):
                # Sigmoid and softmax class rows are incompatible, so only the box rows are copied.
                offset_rows: dict[Hashable, int] = {
                    row_key: row for row_key, row in source_rows.items() if row_key == row
                }
                if abs(len(source_tensor) - expected_row_count) == len(offset_rows) // 4:
                    source_rows, expected_row_count = offset_rows, len(source_tensor)
            if source_tensor.shape == (expected_row_count, *target.shape[1:]):
                for row, row_key in enumerate(target_row_keys[layer]):
                    if row_key in source_rows:
                        target[row].copy_(source_tensor[source_rows[row_key]])
            else:
                unmatched_names.append(name)
        elif source_tensor is not None and source_tensor.shape == target.shape:
            target.copy_(source_tensor)
            copied_names.add(name)
        elif key[0].startswith("backbone."):
            raise InputError(f"has another backbone: no tensor in it matches '{name}'", "init")
        elif name != INPUT_STATISTICS_KEY and not name.endswith("num_batches_tracked"):
            unmatched_names.append(name)
    if unmatched_names and isinstance(source, ReleasedCheckpoint):
        hint = f"use `base: {source.recipe}`, and the file as it was released"
        message = f"is {source.name}, and no tensor in it matches '{unmatched_names[0]}'"
        raise InputError(f"{message}; {hint}", "init")
    if extra_keys := [
        key
        for key in source_tensors.keys() - _key_by_component(state, target_config)
        if key[0][:9] == "backbone."
    ]:
        raise InputError(
            f"has another backbone, with the extra tensor '{min(extra_keys)[0]}'", "init"
        )
    if config.detector and 2 * len(copied_names) < len(state):
        raise InputError(
            f"is for a different architecture: only {len(copied_names)} of {len(state)} tensors "
            "match",
            "init",
        )
    return copied_names


def _key_by_component(
    tensors: dict[str, Tensor], model_config: dict[str, Any]
) -> dict[tuple[str, str], Tensor]:
    """Key `tensors` by name and component type. Neck stages are numbered within their type."""
    stage_types = [
        stage_match["type"] for stage_match in model_config["neck"].values() if stage_match
    ]
    keyed = {}
    for name, tensor in tensors.items():
        if model_config.get("detector"):
            keyed[f"detector.{name}", ""] = tensor
        elif stage_match := _NECK_TENSOR_PATTERN.fullmatch(name):
            stage_type = stage_types[int(stage_match[2])]
            keyed[
                f"neck.{stage_types[: int(stage_match[2])].count(stage_type)}{stage_match[3]}",
                stage_type,
            ] = tensor
        elif (short_name := name.removeprefix(_TORCHVISION_PREFIX)).startswith("backbone."):
            keyed[short_name, ""] = tensor
        elif name.startswith("predictor."):
            keyed[name, ""] = tensor
        else:
            keyed[name, (model_config.get("torchvision") or model_config["head"])["type"]] = tensor
    return keyed
