"""Derived splits: unions, subsets, hold-outs, folds and relabellings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detectors.base.errors import InputError
from detectors.data.annotations import Category, build_class_fields, compute_offsets
from detectors.data.duplicate_images import compute_groups_by_name, compute_related_groups
from detectors.data.split import Split

_IMAGE_FIELDS = ("files", "image_ids", "sizes", "orientations", "contents")
OBJECT_FIELDS = ("boxes", "labels", "areas", "difficult", "crowd")
_FIELDS_BY_OFFSETS = {"offsets": OBJECT_FIELDS, "ignore_offsets": ("ignore_boxes",)}


def filter_images(split: Split, mask: NDArray[np.bool_]) -> Split:
    """Return the images of `split` for which the (N,) `mask` is true."""
    if mask.all():
        return split
    columns = {name: getattr(split, name) for name in _IMAGE_FIELDS}
    changes: dict[str, Any] = {n: c[mask] for n, c in columns.items() if c is not None}
    for offsets, names in _FIELDS_BY_OFFSETS.items():
        counts = np.diff(getattr(split, offsets))
        rows = np.repeat(mask, counts)
        changes[offsets] = compute_offsets(counts[mask])
        changes.update({name: getattr(split, name)[rows] for name in names})
    groups = np.unique(split.groups[mask], return_inverse=True)[1].astype(np.int32)
    return replace(split, groups=groups, **changes)


def merge_categories(splits: Sequence[Split]) -> dict[str, Category]:
    """Return every class that `splits` declare, with its id in the first split that has it."""
    categories: dict[str, Category] = {}
    used_ids = set()
    for split in splits:
        for name, class_id, supercategory in zip(
            split.classes, split.class_ids, split.supercategories, strict=True
        ):
            if name not in categories:
                categories[name] = (name if class_id in used_ids else class_id, supercategory)
                used_ids.add(class_id)
    return categories


def relabel_split(split: Split, classes: Sequence[str], *other_splits: Split) -> Split:
    """Return `split` relabelled by name to `classes`, which must include every class with objects.

    `other_splits` supply the ids of classes that `split` does not declare.
    """
    categories = merge_categories([split, *other_splits])
    label_by_name = {name: label for label, name in enumerate(classes)}
    labels = np.array([label_by_name.get(name, -1) for name in split.classes], np.int32)[
        split.labels
    ]
    selected = {name: categories.get(name, (name, "")) for name in classes}
    return replace(split, labels=labels, **build_class_fields(selected))


def find_used_classes(split: Split) -> set[str]:
    """Return the classes that have objects in `split`."""
    return {split.classes[label] for label in np.flatnonzero(np.bincount(split.labels))}


def merge_splits(name: str, splits: Sequence[Split]) -> Split:
    """Concatenate `splits` as the split `name`. An image in several of them is included once."""
    if len(splits) == 1:
        return replace(splits[0], name=name)
    if len({split.labelled for split in splits}) > 1:
        unlabelled_name = next(split.name for split in splits if not split.labelled)
        raise InputError(
            f"'{unlabelled_name}' has no labels, so it cannot be combined with labelled splits"
        )
    classes = list(merge_categories(splits))
    subsets: list[Split] = []
    included_files: set[bytes] = set()
    for split in splits:
        files = split.files.tolist()
        new_images = filter_images(
            split, np.array([file not in included_files for file in files], bool)
        )
        subsets.append(relabel_split(new_images, classes))
        included_files.update(files)

    def concatenate_column(column: str) -> NDArray[Any]:
        return np.concatenate([getattr(subset, column) for subset in subsets])

    changes = {
        column: concatenate_column(column)
        for column in _IMAGE_FIELDS
        if getattr(subsets[0], column) is not None
    }
    for offsets, columns in _FIELDS_BY_OFFSETS.items():
        changes[offsets] = compute_offsets(
            np.concatenate([np.diff(getattr(p, offsets)) for p in subsets])
        )
        changes.update({column: concatenate_column(column) for column in columns})
    starts = compute_offsets(np.array([subset.groups.max(initial=-1) + 1 for subset in subsets]))
    groups = [subset.groups + start for subset, start in zip(subsets, starts, strict=False)]
    changes["groups"] = np.concatenate(groups).astype(np.int32)
    if len(set(changes["image_ids"].tolist())) < len(changes["files"]):
        changes["image_ids"] = changes["files"]  # the ids of different splits collide
    fields: dict[str, Any] = {**changes, **build_class_fields(merge_categories(splits))}
    return replace(subsets[0], name=name, **fields)


def split_holdout(split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    """Return the remaining images and a hold-out of about `fraction` of `split`.

    The frames of a video, and the copies of a photograph, stay on the same side.
    """
    related = compute_related_groups(split)
    if related.max(initial=0) < 1:
        message = f"'{split.name}' has fewer than two images or sequences, so none can be held out"
        raise InputError(message, "data.eval")
    # Stored runs used name-based groups, so keep that partition unless it separates copies.
    is_held_out = _sample_groups(compute_groups_by_name(split), fraction, seed)
    if np.intersect1d(related[is_held_out], related[~is_held_out]).size:
        is_held_out = _sample_groups(related, fraction, seed)
    return filter_images(split, ~is_held_out), replace(
        filter_images(split, is_held_out), name="holdout"
    )


def split_fold(split: Split, fold_count: int, fold_index: int, seed: int) -> tuple[Split, Split]:
    """Return the union of the other folds, and the fold `fold_index` of `fold_count`.

    The frames of a video, and the copies of a photograph, stay in the same fold.
    """
    related = compute_related_groups(split)
    group_sizes = np.bincount(related)
    if len(group_sizes) < 2 * fold_count:
        message = (
            f"each fold needs two images or sequences, and '{split.name}' has {len(group_sizes)} "
            "in all"
        )
        raise InputError(message, "data.folds")
    order = _make_permutation(len(group_sizes), seed)
    fold_by_group, fold_sizes = np.empty(len(group_sizes), int), np.zeros(fold_count, int)
    for group in order[
        np.argsort(-group_sizes[order], kind="stable")
    ]:  # largest first, for balance
        fold_by_group[group] = fold_sizes.argmin()
        fold_sizes[fold_by_group[group]] += group_sizes[group]
    is_held_out = fold_by_group[related] == fold_index
    return filter_images(split, ~is_held_out), replace(
        filter_images(split, is_held_out), name="holdout"
    )


def _sample_groups(groups: NDArray[np.integer], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Return a mask of random complete groups that cover about `fraction` of the images."""
    order = _make_permutation(int(groups.max()) + 1, seed)
    totals = np.cumsum(np.bincount(groups)[order])[:-1]
    return np.isin(groups, order[: np.abs(totals - fraction * len(groups)).argmin() + 1])


def limit_images(split: Split, limit: int | None, seed: int) -> Split:
    """Return a random subset of at most `limit` images, or all of `split` if `limit` is None."""
    return filter_images(split, _make_permutation(len(split), seed) < limit) if limit else split


def _make_permutation(count: int, seed: int) -> NDArray[np.intp]:
    # numpy keeps a bit generator's stream the same across versions, but not Generator's methods.
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")
