"""Writing the in-memory arguments of `detsweep.compare` to files, so that one reader parses all."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from detectors.base.errors import InputError
from orchestrator.study.results_spec import find_result_files

_DETECTION_KEYS = ("image_id", "category_id", "bbox", "score")


@contextmanager
def write_temp_files(
    ground_truth: Any, rows: Mapping[str, Any]
) -> Iterator[tuple[Path, dict[str, dict[str, Path]]]]:
    """Yield the path of `ground_truth`, and the files of each of `rows` by display name.

    Values that are not paths are written to temporary JSON files. An InputError in the `with` block
    names the value instead of its temporary file.
    """
    if not rows:
        raise InputError("should name at least one row", "rows")
    with tempfile.TemporaryDirectory() as temp_directory:
        labels: dict[Path, str] = {}

        def write_value(value: Any, label: str) -> Path:
            labels[file := Path(temp_directory, f"{len(labels) or 'truth'}.json")] = label
            try:
                file.write_bytes(msgspec.json.encode(value, enc_hook=_convert_to_builtin))
            except TypeError as error:
                raise InputError(f"is not in COCO format: {error}", source=label) from None
            return file

        files: dict[str, dict[str, Path]] = {}
        path = (
            Path(ground_truth) if _is_path(ground_truth) else write_value(ground_truth, "the truth")
        )
        for name, row in rows.items():
            row_files = files[str(name)] = {}
            for index, seed in enumerate(_list_seeds(row)):
                if _is_path(seed):
                    row_files |= find_result_files((os.fspath(seed),), Path())
                else:
                    row_files[f"{name}[{index}]"] = write_value(seed, f"{name}[{index}]")
            if not row_files:
                raise InputError("has no seed", source=name)
        try:
            yield path, files
        except InputError as error:
            error.source = labels.get(Path(str(error.source)), error.source)
            raise


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _list_seeds(row: Any) -> list[Any]:
    if _is_path(row) or isinstance(row, Mapping) or hasattr(row, "to_dict"):
        return [row]
    seeds = list(row)
    is_one_seed = seeds and isinstance(seeds[0], Mapping) and seeds[0].keys() & set(_DETECTION_KEYS)
    return [seeds] if is_one_seed else seeds


def _convert_to_builtin(value: Any) -> Any:
    """Convert a NumPy, torch or pandas `value` to lists and dicts, for the JSON encoder."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "to_dict"):
        return value.to_dict("records")
    raise TypeError(f"it holds a {type(value).__name__}")
