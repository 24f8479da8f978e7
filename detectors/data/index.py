"""Cached reading of each split's annotations, invalidated when one of their files changes."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from detectors.data.annotations import Annotations, Layout
from detectors.data.cache import CacheEntry, compute_entry_digest
from detectors.data.directory_scan import FileTracker, get_or_build_entry


class DatasetIndex:
    """The annotations of a dataset's splits, by split name, read on first access."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        # Split -> the files that its reader accessed.
        self.tracked_files: dict[str, NDArray[np.bytes_]] = {}
        self._annotations: dict[str, Annotations] = {}

    def __getitem__(self, name: str) -> Annotations:
        if name not in self._annotations:
            layout, read = self.layout, partial(_read_split_entry, self.layout, name)
            if layout.format == "plugin":  # a plugin's reads are not tracked, so do not cache
                entry = read(FileTracker())
            else:
                key = [layout.format, name, repr(layout.readers[name].args)]
                entry = get_or_build_entry("annotations", key, layout.root, read)
                self.tracked_files[name] = entry["watched"]
            self._annotations[name] = Annotations.from_entry(entry)
        return self._annotations[name]


def _read_split_entry(layout: Layout, name: str, file_tracker: FileTracker) -> CacheEntry:
    annotations = layout.readers[name](file_tracker).build_annotations(name, layout.root)
    # This digest keys later cache entries. Unlike the digest in a run id, it covers paths and ids.
    digest = compute_entry_digest(annotations.to_entry())
    return replace(annotations, split=replace(annotations.split, digest=digest)).to_entry()
