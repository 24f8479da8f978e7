"""Plugin state that is in neither a `state_dict` nor an optimizer's tensors.

This is any attribute of a plugin's modules, optimizer, classes or source files. It is found by
reflection, so a plugin needs no method to save it.
"""

import copy
import json
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detectors.ops.tensors import compute_tensor_checksum
from detectors.ops.torch_internals import BatchNorm, get_buffer_slots
from detectors.plugins.loader import Plugin
from detectors.plugins.object_serialization import ObjectSerializer, get_attributes, set_attribute
from detectors.plugins.source_digests import LIBRARIES, get_top_package, is_installed

_INDEX = "index"


class PluginState:
    """Saves and restores the values that changed since construction.

    It is empty without `plugins`.
    """

    def __init__(
        self,
        plugins: Collection[Plugin],
        modules: dict[str, nn.Module],
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        self._modules, self._optimizer = modules, optimizer
        self.is_needed = bool(plugins)
        sources = {name: source for plugin in plugins for name, source in plugin.sources.items()}
        self._module_names = sorted(
            name for name in sources if not is_installed(sources[name].file)
        )
        self._initial_fingerprints = self.compute_fingerprints()

    def compute_fingerprints(self) -> dict[str, int]:
        """Return a checksum of each current value, by path."""
        return {
            path: _compute_fingerprint(*entry)
            for path, entry in self._serialize_values()[1].items()
        }

    def find_changes(self) -> dict[str, int]:
        """Return the fingerprints that differ from those at construction, by path."""
        return dict(
            item
            for item in self.compute_fingerprints().items()
            if item not in self._initial_fingerprints.items()
        )

    def list_changed_names(self) -> set[str]:
        """Return the attribute paths changed since construction; buffers use `state_dict` keys."""
        return {path.replace("#buffers", "") for path in self.find_changes()}

    def list_mismatches(self, expected: dict[str, int]) -> list[str]:
        """Return the display name of each path whose fingerprint is not the `expected` one."""
        actual = self.compute_fingerprints()
        paths = (path for path, fingerprint in expected.items() if actual.get(path) != fingerprint)
        return [re.sub("#(module|buffers)?", "", path) for path in paths]

    def dump(self) -> dict[str, Tensor]:
        """Return the values that changed since construction, encoded as tensors."""
        return self._dump_selected(lambda path, node, is_new: is_new)

    def dump_for_inference(self, detector: nn.Module) -> dict[str, Tensor]:
        """Return the state of the model or a copy of it, with values drawn at construction."""
        view = copy.copy(self)
        view._modules, view._optimizer = {"model": detector}, None
        user_modules = {
            owner_path for owner_path, owner in view._list_owners() if _is_user_module(owner)
        }
        in_weights = {f"model.{name}" for name in detector.state_dict()}

        def should_save(path: str, node: Any, is_new: bool) -> bool:
            owner_path, _, name = path.replace("#buffers", "").rpartition(".")
            is_user_value = owner_path in user_modules and not isinstance(node, str)
            is_saved_elsewhere = (
                name in ("training", "requires_grad") or f"{owner_path}.{name}" in in_weights
            )
            return (is_new or is_user_value) and not is_saved_elsewhere

        return view._dump_selected(should_save)

    def _dump_selected(self, should_save: Callable[[str, Any, bool], bool]) -> dict[str, Tensor]:
        index: dict[str, Any] = {}
        tensors: dict[str, Tensor] = {}
        for path, (node, node_tensors) in self._serialize_values()[1].items():
            if should_save(
                path,
                node,
                _compute_fingerprint(node, node_tensors) != self._initial_fingerprints.get(path),
            ):
                index[path] = node
                tensors |= node_tensors
        text = np.frombuffer(json.dumps(index).encode(), np.uint8)
        return tensors | {_INDEX: torch.tensor(text)} if index else {}

    def load(self, dumped: dict[str, Tensor], device: torch.device) -> None:
        """Restore `dumped`. New tensors that were not on the CPU are created on `device`."""
        if not dumped:
            return
        serializer, owners = self._serialize_values()[0], dict(self._list_owners())
        for path, node in json.loads(dumped[_INDEX].numpy().tobytes()).items():
            owner_path, _, name = path.rpartition(".")
            value = serializer.deserialize(node, path, dumped, device)
            if owner_path in owners and (value is not None or node is None):
                set_attribute(owners[owner_path], name, value)

    def _serialize_values(
        self,
    ) -> tuple[ObjectSerializer, dict[str, tuple[Any, dict[str, Tensor]]]]:
        serializer = ObjectSerializer(self._list_saved_objects() if self.is_needed else {})
        entries = {}
        for path, value in self._list_values():
            serializer.tensors = {}
            entries[path] = serializer.serialize(value, path), serializer.tensors
        return serializer, entries

    def _list_owners(self) -> Iterator[tuple[str, Any]]:
        """Yield each object whose attributes, or items, are serialized separately."""
        for root, root_module in self._modules.items():
            for path, module in root_module.named_modules(prefix=root):
                yield path, module
                # Batch norm's statistics are in `state_dict`, and the same on every worker.
                if not isinstance(module, BatchNorm):
                    yield f"{path}#buffers", get_buffer_slots(module)
            for path, parameter in root_module.named_parameters(prefix=root):
                yield f"{path}#", parameter
        if optimizer := self._optimizer:
            yield "optimizer", optimizer
            for group_index, group in enumerate(optimizer.param_groups):
                yield f"optimizer.param_groups.{group_index}", group
                for index, parameter in enumerate(group["params"]):
                    yield f"optimizer.state.{group_index}.{index}", optimizer.state[parameter]
        for name in self._module_names:
            if name in sys.modules:
                yield name + "#module", sys.modules[name]

    def _list_values(self) -> Iterator[tuple[str, Any]]:
        for owner_path, owner in self._list_owners() if self.is_needed else ():
            attributes = owner if isinstance(owner, dict) else get_attributes(owner) or {}
            if isinstance(owner, nn.Parameter):
                attributes = {"requires_grad": owner.requires_grad} | vars(owner)
            for name, value in list(attributes.items()):
                is_saved = owner_path.startswith("optimizer.state") and isinstance(value, Tensor)
                is_learning_rate = owner_path.startswith("optimizer.param_groups") and name == "lr"
                if not (is_saved or is_learning_rate):
                    yield f"{owner_path}.{name}", value

    def _list_saved_objects(self) -> dict[str, Any]:
        """Return the plugin objects and optimizer state to serialize, by attribute path."""
        objects = dict(self._list_owners())
        if optimizer := self._optimizer:
            objects |= {
                "optimizer.state": optimizer.state,
                "optimizer.groups": optimizer.param_groups,
            }
        return objects


def _is_user_module(owner: object) -> bool:
    return isinstance(owner, nn.Module) and get_top_package(type(owner).__module__) not in LIBRARIES


def _compute_fingerprint(node: Any, tensors: dict[str, Tensor]) -> int:
    return compute_tensor_checksum(tensors, zlib.crc32(json.dumps(node).encode()))
