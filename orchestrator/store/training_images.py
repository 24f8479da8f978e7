"""The images that a run's weights were trained on, including those of its initial weights."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from detectors.base.storage import Location


@dataclass(frozen=True, eq=False)
class TrainingImages:
    """`keys` are digests of images. Without `is_complete`, some ancestor's images are unknown."""

    keys: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    is_complete: bool = True
    signatures: NDArray[np.int16] = field(default_factory=lambda: np.empty(0, np.int16))
    """The output of `compute_signatures` for the images, flattened."""

    def __or__(self, other: Self) -> Self:
        keys, is_complete = (
            np.union1d(self.keys, other.keys),
            self.is_complete and other.is_complete,
        )
        return type(self)(keys, is_complete, np.append(self.signatures, other.signatures))

    def write(self, file: Location) -> None:
        """Write the record to `file` in the safetensors format."""
        arrays = {"keys": self.keys, "is_complete": np.array([self.is_complete])}
        file.write_bytes(safetensors.numpy.save(arrays | {"signatures": self.signatures}))

    @classmethod
    def read(cls, file: Location) -> Self | None:
        """Return the record in `file`, or None if it is missing or corrupt."""
        with suppress(FileNotFoundError, safetensors.SafetensorError):
            arrays = safetensors.numpy.load(file.read_bytes())
            is_complete = bool(arrays.pop("is_complete")[0])
            return cls(is_complete=is_complete, **arrays)
        return None
