"""Serialization of ordinary Python objects to JSON and tensors, and in-place restoration.

Nothing is unpickled, and no code is run. Containers and objects are modified in place, so other
references to them see the restored state.
"""

import random
import re
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detectors.ops.tensors import copy_to_cpu
from detectors.plugins.file_access_tracking import is_plugin_code
from detectors.plugins.source_digests import LIBRARIES, get_top_package

_MAX_DEPTH = 20
_SCALAR_TYPES = (type(None), bool, int, float, str)
_CONTAINERS = {
    cls.__name__: cls
    for cls in (Counter, OrderedDict, defaultdict, dict, deque, list, tuple, set, frozenset)
}
_FACTORIES: dict[str, Any] = _CONTAINERS | {"int": int, "float": float}
_TORCH_ATTRIBUTES = vars(nn.Module()).keys() - {"training"} | {"_compiled_call_impl"}
# Type -> its constructor, state getter and state setter.
_GENERATORS: dict[type, tuple[Any, Any, Any]] = {
    torch.Generator: (torch.Generator, torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random, random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (
        np.random.RandomState,
        np.random.RandomState.get_state,
        np.random.RandomState.set_state,
    ),
    np.random.Generator: (
        np.random.default_rng,
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}


def get_attributes(owner: Any) -> dict[Any, Any] | None:
    """Return the attributes that may hold plugin state, or None if `owner` is opaque."""
    if isinstance(owner, ModuleType | type):
        module = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__)
        if not is_plugin_code(vars(module).get("__file__") if module else None):
            return None
        return {n: v for n, v in vars(owner).items() if not n.startswith(("__", "_abc_"))}
    if isinstance(owner, FunctionType):
        if not is_plugin_code(owner.__code__.co_filename):
            return None
        return vars(owner) | {n: getattr(owner, n) for n in ("__closure__", "__defaults__")}
    if isinstance(owner, nn.Module):
        return {name: value for name, value in vars(owner).items() if name not in _TORCH_ATTRIBUTES}
    if isinstance(owner, CellType):
        with suppress(ValueError):  # it is empty
            return {"cell_contents": owner.cell_contents}
    package = get_top_package(type(owner).__module__)
    has_state = isinstance(owner, Namespace | SimpleNamespace | torch.optim.Optimizer)
    if isinstance(owner, Enum) or (package in LIBRARIES - {"timm"} and not has_state):
        return None
    slots = (name for cls in type(owner).__mro__ for name in vars(cls).get("__slots__", ()))
    slot_values = {n: getattr(owner, n) for n in slots if n[:2] != "__" and hasattr(owner, n)}
    return slot_values | getattr(owner, "__dict__", {})


def set_attribute(owner: Any, name: Any, value: Any) -> None:
    """Set the attribute or dictionary item `name` of `owner`, bypassing `__setattr__` overrides."""
    if isinstance(owner, dict):
        owner[name] = value
    elif isinstance(owner, nn.Module):
        vars(owner)[name] = value
    else:
        with suppress(AttributeError):  # it is read-only, so was changed in place or not at all
            (setattr if isinstance(owner, type) else object.__setattr__)(owner, name, value)


class ObjectSerializer:
    """One pass over some objects. Each is serialized at the first path that reaches it."""

    def __init__(self, saved_elsewhere: dict[str, Any]) -> None:
        self.objects = dict(saved_elsewhere)  # by path
        self.tensors: dict[str, Tensor] = {}
        self._paths = {id(value): path for path, value in saved_elsewhere.items()}

    def serialize(self, value: Any, path: str, depth: int = 0) -> Any:
        """Return the JSON node of `value` at `path`, and add its tensors to `tensors`."""
        if type(value) in _SCALAR_TYPES:
            return value
        if id(value) in self._paths:
            return {"same": self._paths[id(value)]}
        if not isinstance(value, tuple | frozenset | np.generic):
            self._paths[id(value)], self.objects[path] = path, value

        def serialize_children(items: Iterable[Any], names: Iterable[Any]) -> list[Any]:
            pairs = zip(names, items, strict=True)
            return [self.serialize(item, f"{path}.{name}", depth + 1) for name, item in pairs]

        if isinstance(value, Tensor) and value.layout == torch.strided:
            self.tensors[path] = copy_to_cpu(value)
            strides = torch.empty_like(value, device="meta").stride()
            return {"tensor": path, "strides": list(strides), "cpu": value.is_cpu}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            self.tensors[path] = torch.tensor(np.frombuffer(value.tobytes(), np.uint8))
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"array": path, "dtype": value.dtype.str, "shape": shape}
        if type(value) in _GENERATORS:
            state = _GENERATORS[type(value)][1](value)
            return {
                "generator": type(value).__module__,
                "state": serialize_children([state], ["state"])[0],
            }
        if depth > _MAX_DEPTH:
            return {"opaque": type(value).__name__}
        if container := next((n for n, cls in _CONTAINERS.items() if isinstance(value, cls)), None):
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
            node = {"container": container, "items": serialize_children(items, range(len(items)))}
            if isinstance(value, dict):
                node["values"] = serialize_children(
                    value.values(), (f"{n}:" for n in range(len(items)))
                )
            if factory := getattr(value, "default_factory", None):
                node["factory"] = getattr(factory, "__name__", "")
            return node | ({"most": value.maxlen} if isinstance(value, deque) else {})
        if (attributes := get_attributes(value)) is None:
            return {"opaque": _describe_opaque(value)}
        children = dict(
            zip(attributes, serialize_children(attributes.values(), attributes), strict=True)
        )
        return {"class": [type(value).__module__, type(value).__qualname__], "has": children}

    def deserialize(
        self, node: Any, path: str, tensors: dict[str, Tensor], device: torch.device
    ) -> Any:
        """Return the value of `node`. Serialize the current objects first, to reuse them."""
        if not isinstance(node, dict):
            return node
        if "same" in node:
            return self.objects.get(node["same"])
        current: Any = self.objects.get(path)

        def deserialize_children(nodes: Iterable[Any], names: Iterable[Any]) -> Iterator[Any]:
            for name, child in zip(names, nodes, strict=True):
                yield self.deserialize(child, f"{path}.{name}", tensors, device)

        if "tensor" in node:
            stored = tensors[node["tensor"]]
            if not _can_copy_into(current, stored):
                target_device = torch.device("cpu") if node["cpu"] else device
                current = stored.new_empty_strided(
                    stored.shape, node["strides"], device=target_device
                )
            current.detach().copy_(stored)
        elif "array" in node:
            flat = np.frombuffer(tensors[node["array"]].numpy().tobytes(), node["dtype"])
            array = flat[0] if node["shape"] is None else flat.reshape(node["shape"]).copy()
            if _can_copy_into(current, array):
                current[...] = array
            else:
                current = array
        elif "generator" in node:
            cls = next(cls for cls in _GENERATORS if cls.__module__ == node["generator"])
            create, _, set_state = _GENERATORS[cls]
            current = current if type(current) is cls else create()
            set_state(current, *deserialize_children([node["state"]], ["state"]))
        elif "container" in node:
            indices = range(len(node["items"]))
            items: Any = list(deserialize_children(node["items"], indices))
            if "values" in node:
                values = deserialize_children(node["values"], (f"{n}:" for n in indices))
                items = dict(zip(items, values, strict=True))
            current = _refill_container(current, node, items)
        elif "class" in node:
            if [type(current).__module__, type(current).__qualname__] != node["class"]:
                current = _create_empty_instance(*node["class"])
            self.objects[path] = current
            for name, value in zip(
                node["has"], deserialize_children(node["has"].values(), node["has"]), strict=True
            ):
                if current is not None and not _is_unrestorable(node["has"][name], value):
                    set_attribute(current, name, value)
        self.objects[path] = current
        return current


def _is_unrestorable(node: Any, value: Any) -> bool:
    return value is None and node is not None


def _can_copy_into(current: Any, stored: Any) -> bool:
    if isinstance(current, Tensor) and isinstance(stored, Tensor):
        is_writable = current.is_leaf and not current.is_inference() and 0 not in current.stride()
    else:
        is_writable = type(current) is type(stored) is np.ndarray and current.flags.writeable
    return is_writable and (current.shape, current.dtype) == (stored.shape, stored.dtype)


def _refill_container(current: Any, node: dict[str, Any], items: Any) -> Any:
    cls = _CONTAINERS[node["container"]]
    if cls in (tuple, frozenset):
        return cls(items)
    if not isinstance(current, cls):
        current = deque(maxlen=node["most"]) if cls is deque else cls()
        if cls is defaultdict:
            current.default_factory = _FACTORIES.get(node.get("factory", ""))
    current.clear()
    (current.update if isinstance(current, dict | set) else current.extend)(items)
    return current


def _create_empty_instance(module: str, name: str) -> Any:
    """Return an instance of a plugin's class, with no attribute set."""
    if (module, name) == ("types", "SimpleNamespace"):
        return SimpleNamespace()
    cls: Any = getattr(sys.modules.get(module), name, None)
    is_ordinary_class = isinstance(cls, type) and not issubclass(cls, nn.Module)
    return object.__new__(cls) if is_ordinary_class and get_attributes(cls) is not None else None


def _describe_opaque(value: Any) -> str:
    """Return text that changes when an iterator advances, though it cannot be restored."""
    if not isinstance(value, Iterator) or hasattr(value, "fileno"):
        return type(value).__name__
    variables = getattr(getattr(value, "gi_frame", None), "f_locals", {}).values()
    numbers = [variable for variable in variables if type(variable) in _SCALAR_TYPES]
    remaining_count = getattr(value, "__length_hint__", int)()
    return re.sub(r" at 0x\w+", "", f"{value!r} {numbers} {remaining_count}")
