"""Dataset plugins: `Class(path)` has `splits`, and `read(split)` yields the images."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from detectors.base.errors import InputError
from detectors.config.components import Component, annotate_component_errors
from detectors.data.annotations import AnnotationBuilder, Layout
from detectors.data.directory_scan import FileTracker

_KEY = "data.format"


def build_layout(component: Component, path: Path, images: Path | None) -> Layout:
    """Construct the dataset plugin `component` for `path`, and return its layout."""
    root = images or (path if path.is_dir() else path.parent)
    with annotate_component_errors(_KEY, component):
        dataset = component.build("dataset", path=path)
        names = dataset.splits
        if isinstance(names, str) or not names or not all(isinstance(n, str) for n in names):
            raise InputError("`splits` should be a list of names")
    return Layout(
        "plugin", root, {n: partial(_read_split, component, dataset, root, n) for n in names}
    )


def _read_split(
    component: Component, dataset: Any, root: Path, split: str, _file_tracker: FileTracker
) -> AnnotationBuilder:
    builder = AnnotationBuilder("object")
    labels: dict[str, int] = {}
    with annotate_component_errors(_KEY, component):
        # Sort by name, since directory listing order differs between machines.
        for file, boxes, names in sorted(dataset.read(split), key=lambda item: str(item[0])):
            name = os.path.relpath(root / file, root)
            if builder.files and name == builder.files[-1]:
                raise InputError(
                    f"yields {name} twice in '{split}'; yield all its boxes in one item"
                )
            table = np.asarray(boxes, np.float64) if len(boxes) else np.empty((0, 4))
            if isinstance(names, str) or table.shape != (len(names), 4):
                raise InputError(f"{name} should have (n, 4) boxes and a list of n class names")
            builder.add_image(name, str(Path(name).with_suffix("")), name)
            for object_number, (box, label) in enumerate(
                zip(table, map(str, names), strict=True), 1
            ):
                builder.add_object(object_number, labels.setdefault(label, len(labels)), box)
    builder.categories = {label: (label, "") for label in labels}
    return builder
