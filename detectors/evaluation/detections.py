"""A detector's output on one split."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from detectors.base.errors import InputError


@dataclass(frozen=True, eq=False)
class Detections:
    """D detections. Boxes are (x1, y1, x2, y2) in original image pixels, as in `Split`."""

    images: NDArray[np.int32]  # (D,) index into the split
    boxes: NDArray[np.floating]  # (D, 4)
    scores: NDArray[np.floating]  # (D,)
    labels: NDArray[np.int32]  # (D,) index into the split's classes

    def __len__(self) -> int:
        return len(self.scores)

    @classmethod
    def concatenate(cls, batches: list[Self]) -> Self:
        """Return the detections of all `batches`, in order."""
        return cls(
            *(
                np.concatenate([getattr(batch, field.name) for batch in batches])
                for field in fields(cls)
            )
        )

    def take(self, indices: NDArray[np.integer]) -> Self:
        """Return the detections at `indices`."""
        return type(self)(
            *(getattr(self, field.name).take(indices, axis=0) for field in fields(self))
        )

    def find_first_invalid(self) -> tuple[int, str] | None:
        """Return the index and the error message of a detection that cannot be scored, or None."""
        x1, y1, x2, y2 = self.boxes.T
        if not (is_finite := np.isfinite(self.scores)).all():
            return int(is_finite.argmin()), "the score is not a finite number"
        if not (is_finite := np.isfinite(self.boxes)).all():
            return int(is_finite.argmin()) // 4, "a coordinate is not a finite number"
        if (is_swapped := (x2 < x1) | (y2 < y1)).any():
            return int(
                is_swapped.argmax()
            ), "the box has a negative width or height (swapped corners)"
        return None

    def validate(self, image_count: int, class_count: int) -> None:
        """Raise InputError if a detection is invalid, or has an index out of range."""
        if invalid := self.find_first_invalid():
            raise InputError(f"detection {invalid[0]}: {invalid[1]}")
        for kind, indices, count in (
            ("image", self.images, image_count),
            ("class", self.labels, class_count),
        ):
            if (is_out_of_range := (indices < 0) | (indices >= count)).any():
                row = is_out_of_range.argmax()
                raise InputError(
                    f"detection {row}: {kind} {indices[row]} is outside 0..{count - 1}"
                )

    def to_bytes(self) -> bytes:
        """Serialize the arrays in safetensors format."""
        return save({name: np.ascontiguousarray(values) for name, values in vars(self).items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Deserialize the output of `to_bytes`."""
        return cls(**load(content))
