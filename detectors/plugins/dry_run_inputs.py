"""Classifying the inputs that plugins accessed in a dry run."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from detectors.plugins.input_digests import exclude_outputs
from detectors.plugins.input_tracking import Accesses
from detectors.plugins.loader import Plugin


class DryRunInputs(NamedTuple):
    """The inputs and outputs that plugins accessed in a dry run."""

    early: dict[str, str]  # key -> digest, of those that training accessed
    late: dict[str, str]  # key -> digest, of those that only further augmentations accessed
    outputs: list[str]


def classify_inputs(
    plugins: Iterable[Plugin], files_read: Iterable[str], early: Accesses, late: Accesses
) -> DryRunInputs:
    """Return the accessed inputs, except outputs and the files that the run id already covers.

    The id covers `files_read` and the sources of `plugins`.
    """
    outputs = early.outputs | late.outputs
    sources = (source.file for plugin in plugins for source in plugin.sources.values())
    files_in_id = {*map(Path, files_read), *sources}

    def select_inputs(inputs: dict[str, set[str]]) -> dict[str, str]:
        keys = exclude_outputs(inputs, outputs)
        return {key: min(inputs[key]) for key in keys if Path(key).resolve() not in files_in_id}

    late_only = {key: digests for key, digests in late.inputs.items() if key not in early.inputs}
    return DryRunInputs(select_inputs(early.inputs), select_inputs(late_only), sorted(outputs))
