"""Reading `torch.save` files without running code from them.

torch supports that only for its zip format, of version 1.6 and later. The papers' weights are in
the legacy format.
"""

import pickle
from collections import OrderedDict
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "LongStorage": torch.int64,
}


class _StorageView(NamedTuple):
    """A tensor's location in a storage whose data comes later in the file."""

    key: str
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]


class _LegacyUnpickler(pickle.Unpickler):
    """An unpickler that resolves only `OrderedDict`, dtypes and `_StorageView` constructors."""

    def __init__(self, file: BinaryIO, dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="utf-8")
        self.dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch" | "torch.cuda", _ if name in _DTYPES:
                return _DTYPES[name]
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: _StorageView(
                    storage[0], storage[1] + offset, size, stride
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda data, *_: data
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a state dict")

    def persistent_load(self, saved: Any) -> tuple[str, int]:
        _, dtype, key, _device, _length, view_metadata = saved
        self.dtypes[key] = dtype
        return key, view_metadata[1] if view_metadata else 0


def load_torch_checkpoint(file: BinaryIO) -> Any:
    """Load `file` onto the CPU. A file in the legacy format must hold a state dict."""
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    return (
        torch.load(file, map_location="cpu", weights_only=True)
        if is_zip
        else _load_legacy_checkpoint(file)
    )


def _load_legacy_checkpoint(file: BinaryIO) -> dict[str, Tensor]:
    """Read the legacy format: five pickles, then each storage's length and data."""
    dtypes: dict[str, torch.dtype] = {}
    magic, _version, system_info, views, keys = (
        _LegacyUnpickler(file, dtypes).load() for _ in range(5)
    )
    if magic != _LEGACY_MAGIC_NUMBER or not system_info["little_endian"]:
        raise pickle.UnpicklingError("was not written by torch.save")
    storages = {}
    for key in keys:
        length = int.from_bytes(file.read(8), "little")
        data = bytearray(file.read(length * dtypes[key].itemsize))
        storages[key] = torch.frombuffer(data, dtype=dtypes[key], count=length)
    return {
        name: storages[view.key].as_strided(view.size, view.stride, view.offset)
        for name, view in views.items()
    }
