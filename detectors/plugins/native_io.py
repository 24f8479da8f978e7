"""Audit events for library functions that open files in compiled code, which raises none."""

import importlib.util
import os
import sys
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

READ_EVENT, WRITE_EVENT = "detsweep.read", "detsweep.write"

# Module, function, the index and name of its path parameter, and the event.
_FUNCTIONS = (
    ("cv2", "imread", 0, "filename", READ_EVENT),
    ("cv2", "imreadmulti", 0, "filename", READ_EVENT),
    ("cv2", "imwrite", 0, "filename", WRITE_EVENT),
    ("safetensors.numpy", "load_file", 0, "filename", READ_EVENT),
    ("safetensors.numpy", "save_file", 1, "filename", WRITE_EVENT),
    ("safetensors.torch", "load_file", 0, "filename", READ_EVENT),
    ("safetensors.torch", "save_file", 1, "filename", WRITE_EVENT),
    ("torch", "save", 1, "f", WRITE_EVENT),
    ("torchvision.io", "read_file", 0, "path", READ_EVENT),
    ("torchvision.io", "read_image", 0, "path", READ_EVENT),
    ("torchvision.io", "decode_image", 0, "input", READ_EVENT),
)


@cache
def install_audit_wrappers() -> None:
    """Wrap the functions in `_FUNCTIONS` so that they raise audit events.

    Call this before a plugin is imported, since the plugin may bind the functions by name.
    """
    for module_name, function_name, index, keyword, event in _FUNCTIONS:
        module = importlib.import_module(module_name)
        wrapper = _wrap_function(getattr(module, function_name), index, keyword, event)
        wrapper.__module__, wrapper.__qualname__ = module_name, function_name  # for pickle
        setattr(module, function_name, wrapper)
    if importlib.util.find_spec("h5py"):
        _wrap_h5py()
    if importlib.util.find_spec("lmdb"):
        _wrap_lmdb()


def _wrap_h5py() -> None:
    file_class = importlib.import_module("h5py").File
    initialize = file_class.__init__

    @wraps(initialize)
    def open_file(self: Any, name: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> None:
        if isinstance(name, str | os.PathLike):
            sys.audit(READ_EVENT if mode == "r" else WRITE_EVENT, name)
        initialize(self, name, mode, *arguments, **keywords)

    file_class.__init__ = open_file


def _wrap_lmdb() -> None:
    module: Any = importlib.import_module("lmdb")

    def open_environment(path: Any, *arguments: Any, **keywords: Any) -> Any:
        file = Path(os.fsdecode(path), "data.mdb" if keywords.get("subdir", True) else "")
        sys.audit(READ_EVENT if file.exists() else WRITE_EVENT, file)
        return module.Environment(path, *arguments, **keywords)

    module.open = open_environment


def _wrap_function(function: Callable, index: int, keyword: str, event: str) -> Callable:
    @wraps(function)
    def call_function(*arguments: Any, **keywords: Any) -> Any:
        path = arguments[index] if index < len(arguments) else keywords.get(keyword)
        if isinstance(path, str | os.PathLike):
            sys.audit(event, path)
        return function(*arguments, **keywords)

    return call_function
