"""Recognition of split names in the names of directories and files."""

import re
from collections import defaultdict
from collections.abc import Iterable

_SPLIT_NAME = re.compile(r"(train(ing|val)?|val(id|idation)?|test(ing)?)([-_ ].*|\d*)", re.I)
_ROLES = {
    "train": "train|training|trainval",
    "val": "val|valid|validation|dev|eval|evaluation",
    "test": "test|testing",
}
_ROLE = re.compile(
    "(?<![a-z])(?:{})(?:set)?(?![a-z])".format("|".join(f"(?P<{r}>{w})" for r, w in _ROLES.items()))
)


def is_split_name(name: str) -> bool:
    """Return whether `name` is a standard split name, such as `train`, `valid` or `test2017`."""
    return bool(_SPLIT_NAME.fullmatch(name))


def detect_split_role(name: str) -> str | None:
    """Return `train`, `val`, `test` or None for a name such as `pets_valid` or `test-dev`."""
    match = _ROLE.search(name.lower())
    return match.lastgroup if match else None


def select_split_names(names: Iterable[str]) -> set[str]:
    """Return those of `names` that name splits.

    A name such as `pets_val` or `dev` counts if a training split has the same prefix.
    """
    names, by_prefix = list(names), defaultdict(list)
    for name in names:
        if match := _ROLE.search(name.lower()):
            by_prefix[name[: match.start()]].append(name)
    roles = ((group, set(map(detect_split_role, group))) for group in by_prefix.values())
    split_groups = [
        group for group, group_roles in roles if "train" in group_roles and len(group_roles) > 1
    ]
    return {*filter(is_split_name, names), *(name for group in split_groups for name in group)}
