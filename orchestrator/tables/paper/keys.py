"""The macro keys, labels and file names of a paper. Each is a function of one name."""

import re
from dataclasses import astuple, dataclass
from typing import Literal

from orchestrator.study.slugs import is_safe_name, make_digest_slug, make_slug
from orchestrator.study.table_spec import RETRAINED_SUFFIX

SD_SUFFIX = "-sd"
_KEY_CHARACTERS = " ()"  # allowed in a macro key, though not in a label or file name
_FILE_SUFFIX = re.compile(r"\.(intervals|effects|numbers|methods)$", re.IGNORECASE)
_LABEL_SUFFIX = re.compile(r"-(intervals|effects|gains|classes|quoted|trials)$")
_ENCODED_RETRAINED_SUFFIX = re.compile(r"-(tuned|trial-\d+)$")


@dataclass(frozen=True)
class Subject:
    """What a group of macros describes: a row, a mean over datasets, or an effect."""

    kind: Literal["", "overall", "effect"]
    dataset: str
    name: str

    @property
    def separator(self) -> str:
        """The text between two `factor=level` settings in `name`."""
        return " × " if self.kind == "effect" else ", "


def make_file_stem(study_name: str) -> str:
    """Return the file stem of `study_name`, distinct from any study's suffixed files."""
    return make_slug(study_name, is_reserved=bool(_FILE_SUFFIX.search(study_name)))


def make_default_label(study_name: str) -> str:
    """Return the LaTeX label of the main table of `study_name`."""
    return f"tab:{make_slug(study_name, is_reserved=bool(_LABEL_SUFFIX.search(study_name)))}"


def make_class_key(class_name: str) -> str:
    """Return the macro key of the AP of `class_name`."""
    is_readable = is_safe_name(class_name, _KEY_CHARACTERS) and not class_name.endswith(SD_SUFFIX)
    return f"class-{class_name if is_readable else make_digest_slug(class_name)}"


def make_subject_key(subject: Subject, *, has_search: bool) -> str:
    """Return the readable key if it decodes to `subject`, and otherwise one with a digest.

    Hyphens in a key are ambiguous. `_decode_key` assigns each key to one subject.
    """
    name = subject.name.replace(subject.separator, "-")
    if has_search:
        name = RETRAINED_SUFFIX.sub(lambda match: f"-{match[1].replace(' ', '-')}", name)
    key = "-".join(filter(None, (subject.kind, subject.dataset, name)))
    has_datasets = bool(subject.dataset) or subject.kind == "overall"
    decoded = _decode_key(key, has_datasets=has_datasets, has_search=has_search)
    if decoded == subject and is_safe_name(key, _KEY_CHARACTERS):
        return key
    return make_digest_slug(key, *astuple(subject))


def _decode_key(key: str, *, has_datasets: bool, has_search: bool) -> Subject:
    prefix, _, remainder = key.partition("-")
    if prefix == "effect" and "=" in remainder:
        dataset, _, name = remainder.partition("-") if has_datasets else ("", "", remainder)
        subject = Subject("effect", dataset, name)
    elif prefix == "overall" and has_datasets:
        subject = Subject("overall", "", remainder)
    else:
        subject = Subject("", prefix, remainder) if has_datasets else Subject("", "", key)
    factor, equals, levels = subject.name.partition("=")
    name = factor + equals + re.sub(r"-(?=[^-=]+=)", subject.separator, levels)
    if has_search and subject.kind != "effect":
        name = _ENCODED_RETRAINED_SUFFIX.sub(lambda match: f" ({match[1].replace('-', ' ')})", name)
    return Subject(subject.kind, subject.dataset, name)
