"""Split expressions such as `2007/trainval+2012/trainval`, and the defaults for a run."""

import re
from collections.abc import Callable, Container, Iterator
from contextlib import suppress

from detectors.base.errors import InputError, format_suggestion
from detectors.config.data import DataConfig
from detectors.data.diagnostics import INFORMATIONAL_KIND, Problem
from detectors.data.index import DatasetIndex
from detectors.data.split import Split
from detectors.data.split_names import detect_split_role
from detectors.data.subsets import merge_splits, split_fold, split_holdout

HOLDOUT = "holdout"

_SYNONYMS = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}


def _normalize_split_name(name: str) -> str:
    return re.sub("[a-z]+", lambda word: _SYNONYMS.get(word[0], word[0]), name.lower())


def resolve_split_expression(index: DatasetIndex, expression: str, key: str) -> list[str]:
    """Return the names of the splits in `expression`. An error names the config `key`."""
    readers, aliases = index.layout.readers, index.layout.aliases
    name = expression.strip()
    if name in readers:
        return [name]
    if name in aliases:
        return resolve_split_expression(index, aliases[name], key)
    if name == "all":
        return [split_name for split_name in readers if index[split_name].split.labelled] or list(
            readers
        )
    if "+" in name:
        operands = [resolve_split_expression(index, operand, key) for operand in name.split("+")]
        return list(dict.fromkeys(split_name for operand in operands for split_name in operand))
    for normalize in (
        _normalize_split_name,
        lambda split_name: _normalize_split_name(split_name).rstrip("0123456789"),
    ):  # val: val2017
        if (
            len(
                matches := [
                    split_name
                    for split_name in readers
                    if normalize(split_name) == _normalize_split_name(name)
                ]
            )
            == 1
        ):
            return matches
    halves = [name.replace("trainval", half) for half in ("train", "val")]
    if "trainval" in name and all(has_split(index, half) for half in halves):
        return resolve_split_expression(index, "+".join(halves), key)
    raise InputError(f"there is no split '{name}'; {format_suggestion(name, readers)}", key)


def has_split(index: DatasetIndex, expression: str) -> bool:
    """Return whether `expression` resolves to at least one split."""
    try:
        return bool(resolve_split_expression(index, expression, ""))
    except InputError:
        return False


def is_generated_holdout(splits: Container[str], name: str | None) -> bool:
    """Return whether `name` requests a generated hold-out, rather than one of `splits`."""
    return name == HOLDOUT and HOLDOUT not in splits


def select_split(index: DatasetIndex, expression: str, key: str) -> Split:
    """Return the union of the splits in `expression`. An error names the config `key`."""
    return merge_splits(
        expression,
        [
            index[split_name].split
            for split_name in resolve_split_expression(index, expression, key)
        ],
    )


def build_run_splits(
    index: DatasetIndex, config: DataConfig, load_split: Callable[[str, str], Split]
) -> tuple[Split, Split]:
    """Return the training and evaluation splits. `load_split(expression, key)` returns a split."""
    config = exclude_val_from_default_train(index, config)
    requested = (config.train or "all", HOLDOUT) if config.folds else (config.train, config.eval)
    train_name, eval_name = choose_splits(index, *requested)
    train = load_split(train_name, "data.train")
    if not train.labelled:
        raise InputError(f"'{train_name}' has no labels to train on", "data.train")
    if config.folds:
        return split_fold(train, config.folds, config.fold, config.holdout_seed)
    if is_generated_holdout(index.layout.readers, eval_name):
        return split_holdout(train, config.holdout, config.holdout_seed)
    return train, load_split(eval_name, "data.eval")


def exclude_val_from_default_train(index: DatasetIndex, config: DataConfig) -> DataConfig:
    """Return `config` with default splits chosen so that training excludes `data.val`.

    The normal default trains on the validation split too.
    """
    if not config.val or config.train or is_generated_holdout(index.layout.readers, config.val):
        return config
    resolve_split_expression(index, config.val, "data.val")
    evaluation = config.eval if config.eval or config.folds else choose_splits(index, None, None)[1]
    train = choose_splits(index, None, config.val)[0]
    return config.model_copy(update={"train": train, "eval": evaluation})


def choose_splits(
    index: DatasetIndex, train: str | None, evaluation: str | None
) -> tuple[str, str]:
    """Return `train` and `evaluation`, with a default for each that is None.

    A default shares no image file with the other split.
    """
    if train and evaluation:
        return train, evaluation
    if train:
        return train, next(
            _filter_disjoint(index, _iter_eval_candidates(index), train, "data.train"), HOLDOUT
        )
    for candidate in [evaluation] if evaluation else [*_iter_eval_candidates(index), HOLDOUT]:
        train_candidates = _iter_train_candidates(index)
        if not is_generated_holdout(index.layout.readers, candidate):
            train_candidates = _filter_disjoint(index, train_candidates, candidate, "data.eval")
        if (train_name := next(train_candidates, None)) is not None:
            return train_name, candidate
    names = ", ".join(index.layout.readers)
    raise InputError(
        f"has no default that is disjoint from the evaluation split; specify one of: {names}",
        "data.train",
    )


def _iter_train_candidates(index: DatasetIndex) -> Iterator[str]:
    names = ["07+12", "2007/trainval", "train2017", "trainval", "train"]
    only_split = list(index.layout.readers) if len(index.layout.readers) == 1 else []
    for name in _filter_labelled(index, names + only_split):
        member_names = resolve_split_expression(index, name, "data.train")
        yield "+".join(member_names) if name in ("trainval", "train") else name
    if train := _find_split_by_role(index, "train"):
        yield from _filter_labelled(
            index, ["+".join(train + _find_split_by_role(index, "val")), *train]
        )


def _iter_eval_candidates(index: DatasetIndex) -> Iterator[str]:
    for name in _filter_labelled(index, ["2007/test", "val2017", "test", "val"]):
        yield resolve_split_expression(index, name, "data.eval")[0]
    yield from _filter_labelled(
        index, _find_split_by_role(index, "test") + _find_split_by_role(index, "val")
    )


def _find_split_by_role(index: DatasetIndex, role: str) -> list[str]:
    """Return a list of the only split with `role`, such as `pets_val`, or else an empty list."""
    names = [name for name in index.layout.readers if detect_split_role(name) == role]
    return names if len(names) == 1 else []


def _filter_labelled(index: DatasetIndex, names: list[str]) -> Iterator[str]:
    for name in names:
        if has_split(index, name):
            splits = [
                index[split_name].split for split_name in resolve_split_expression(index, name, "")
            ]
            if all(split.labelled for split in splits) and any(splits):
                yield name


def _filter_disjoint(
    index: DatasetIndex, candidates: Iterator[str], other: str, key: str
) -> Iterator[str]:
    def collect_files(expression: str) -> set[bytes]:
        member_names = resolve_split_expression(index, expression, key)
        return {
            file for split_name in member_names for file in index[split_name].split.files.tolist()
        }

    other_files = collect_files(other)
    return (
        candidate for candidate in candidates if other_files.isdisjoint(collect_files(candidate))
    )


def find_unused_splits(
    index: DatasetIndex,
    train: str,
    evaluation: str,
    *,
    in_folds: bool = False,
    val: str | None = None,
) -> Iterator[Problem]:
    """Yield a problem for each split that a run does not use.

    It is a warning if the split has unused labelled images while the run scores on a hold-out, or
    if the `trainval` list in use lacks some of its images.
    """
    layout = index.layout
    is_held_out = is_generated_holdout(layout.readers, evaluation)
    used = resolve_split_expression(index, train, "") + (
        [] if is_held_out else resolve_split_expression(index, evaluation, "")
    )
    if val and not is_generated_holdout(layout.readers, val):
        used += resolve_split_expression(index, val, "data.val")
    unused_names = [name for name in layout.readers if name not in used]
    used_files = (
        {file for name in used for file in index[name].split.files.tolist()} if unused_names else ()
    )
    for name in unused_names:
        with suppress(InputError):  # `find_unused_files` reports the error
            split = index[name].split
            unused_count = len(set(split.files.tolist()).difference(used_files))
            reason = f"it has {unused_count:,} images that this run leaves out"
            if not unused_count:
                reason = (
                    "another split that is used has all its images" if len(split) else "it is empty"
                )
            could_be_evaluated = is_held_out and split.labelled and unused_count
            remedy = (
                "add it to data.train to include it in the folds"
                if in_folds
                else "set data.eval to it to replace the hold-out"
            )
            hint = f"; {remedy}" if could_be_evaluated else ""
            is_missing_from_trainval = (
                unused_count and re.sub("(train|val)$", "trainval", name) in used
            )  # an outdated list
            kind = "split" if could_be_evaluated or is_missing_from_trainval else INFORMATIONAL_KIND
            yield Problem(kind, str(layout.root), f"split '{name}' not used: {reason}{hint}")
