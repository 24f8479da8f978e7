"""Parsing that is shared by COCO annotation files and COCO result files."""

import json
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from detectors.base.errors import InputError


class Box(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A COCO `bbox`: the top left corner and the size, in pixels."""

    x: float
    y: float
    width: float
    height: float


def parse_json[T](content: bytes | str, schema: type[T], description: str, source: Path) -> T:
    """Decode `content` as `schema`, or raise an InputError that names `source` and `description`.

    Fields that `schema` does not declare, notably masks, are skipped without being built.
    """
    try:
        try:
            return msgspec.json.decode(content, type=schema, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # Python writes NaN, which is invalid JSON. `json` accepts it, so that a later error can
            # name the object.
            return msgspec.convert(json.loads(content), schema, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"is not {description}: {error}", source=source) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not valid JSON: {error}", source=source) from None


def extract_column(items: Sequence[object], field: str) -> NDArray[np.float64]:
    """Return the attribute `field` of each of `items` as a float64 array."""
    return np.fromiter(map(attrgetter(field), items), np.float64, len(items))


def extract_box_columns(items: Sequence[object]) -> list[NDArray[np.float64]]:
    """Return arrays of the x, y, width and height of each item's `bbox`."""
    boxes = list(map(attrgetter("bbox"), items))
    return [extract_column(boxes, field) for field in Box.__struct_fields__]
