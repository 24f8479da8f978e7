"""Isolation of the changes that importing a plugin makes to libraries.

Each training run with a plugin has its own process. This module is for processes that load several
plugins: the one that plans every row, and a notebook that loads several detectors.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

_WATCHED_MODULES = ("torch.nn", "torch.optim", "torchvision", "timm", "detectors")
_UNWATCHED_MODULES = ("detectors.config", "detectors.plugins")
_ABSENT = object()


class Patch(NamedTuple):
    """A `value` for an attribute or global setting, with its getter and setter."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]
    value: Any


@contextmanager
def capture_patches(patches: list[Patch]) -> Iterator[None]:
    """Undo what the block replaces in the libraries, and add it to `patches`."""
    attributes = [(owner, dict(vars(owner))) for owner in _list_watched_objects()]
    settings = [Patch(read, write, read()) for read, write in _list_settings()]
    try:
        yield
    finally:
        changed = [setting for setting in settings if setting.read() != setting.value]
        changed += [
            Patch(
                partial(_get_direct_attribute, owner, name),
                partial(_set_attribute, owner, name),
                originals.get(name, _ABSENT),
            )
            for owner, originals in attributes
            for name, value in list(vars(owner).items())
            if (originals[name] is not value if name in originals else _is_inherited(owner, name))
        ]
        for original in changed:
            patches.append(original._replace(value=original.read()))
            original.write(original.value)


@contextmanager
def apply_patches(patches: Iterable[Patch]) -> Iterator[None]:
    """Apply `patches` in the block, and restore the original values afterwards."""
    originals = []
    for patch in patches:
        originals.append(patch._replace(value=patch.read()))
        patch.write(patch.value)
    try:
        yield
    finally:
        for patch in reversed(originals):
            patch.write(patch.value)


def _get_direct_attribute(owner: object, name: str) -> object:
    return vars(owner).get(name, _ABSENT)


def _set_attribute(owner: object, name: str, value: object) -> None:
    if value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _is_inherited(owner: object, name: str) -> bool:
    return isinstance(owner, type) and any(name in vars(base) for base in owner.__mro__[1:])


def _list_watched_objects() -> Iterator[Any]:
    for name, module in list(sys.modules.items()):
        is_watched = name == "torch" or name.startswith(_WATCHED_MODULES)
        if is_watched and module and not name.startswith(_UNWATCHED_MODULES):
            yield module
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and inspect.getmodule(value) is module:
                    yield value


def _list_settings() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    if not (torch := sys.modules.get("torch")):
        return []
    return [
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        (torch.is_grad_enabled, torch.set_grad_enabled),
    ]
