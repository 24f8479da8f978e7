"""Applying the allow-list of fields to JSON values."""

import re
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import PurePath
from typing import Any

from orchestrator.store.packing.failure_messages import truncate_failure_message
from orchestrator.store.packing.fields import PACKED_FIELDS, ByName, Content, Omitted, Rule
from orchestrator.store.packing.review import OMITTED, Review
from orchestrator.study.locations import (
    PATH_IN_TEXT,
    get_file_name,
    is_location,
    map_setting_strings,
    shorten_setting,
)


class RecordFilter:
    """Filters the records of one archive, so that a path has the same file name in every record.

    Names and text may quote a path that a later record has as a setting. So every record must be
    filtered once, to register its paths, before the pass whose output is written.
    """

    def __init__(self, review: Review, user_names: Iterable[str]) -> None:
        """`user_names` are those of rows, factors, levels and classes, whatever they look like."""
        self._review, self._user_names = review, set(user_names)
        self._file_names: dict[str, str] = {}  # by absolute path or URL
        self._location_pattern: re.Pattern[str] | None = None
        self._record_name = ""

    def filter_record(self, record: Any, rule: Rule | dict[str, Rule], record_name: str) -> Any:
        """Return the listed content of `record`. Findings name the file `record_name`."""
        self._record_name = record_name
        return self._apply_rule(record, rule, "")

    def _apply_rule(self, value: Any, rule: Rule | dict[str, Rule], key: str) -> Any:
        match rule:
            case Omitted(placeholder):
                return placeholder
            case _ if value is None:
                return None
            case Content():
                return self._filter_content(value, rule, key)
            case ByName(record_type):
                return {
                    self._replace_locations(name): self._apply_rule(item, record_type, key)
                    for name, item in value.items()
                }
            case _ if isinstance(value, list):
                return [self._apply_rule(item, rule, key) for item in value]
        fields = rule if isinstance(rule, dict) else PACKED_FIELDS[rule]
        return {
            name: self._apply_rule(item, fields[name], name)
            for name, item in value.items()
            if name in fields
        }

    def _filter_content(self, value: Any, content: Content, key: str) -> Any:
        match content:
            case Content.LITERAL:
                return value
            case Content.NAME:
                return _map_strings(value, self._replace_locations)
            case Content.TEXT:
                return _map_strings(value, lambda text: self._filter_text(key, text))
            case Content.SETTING | Content.OUTLINE:
                shorten = self._register_location if content is Content.SETTING else get_file_name

                def filter_setting(option: str, text: str) -> str:
                    return self._check_value(option, shorten_setting(text, shorten))

                return map_setting_strings(value, key, filter_setting, self._filter_key)
            case Content.SOURCE_FILES:
                return {self._shorten_source_path(path): digest for path, digest in value.items()}
            case Content.FAILURE:
                return truncate_failure_message(value, self._review.scanner.private_names)

    def _check_value(self, option: str, value: str) -> str:
        return self._review.check_value(option, value, self._record_name)

    def _filter_text(self, key: str, text: str) -> str:
        """Return `text` with its paths shortened, or `OMITTED` if the user omitted the option
        `key`.
        """

        def shorten_match(match: re.Match[str]) -> str:
            is_name = any(match[0] in name for name in self._user_names)
            return match[0] if is_name else get_file_name(match[0])

        text = PATH_IN_TEXT.sub(shorten_match, self._replace_locations(text))
        without_names = text
        for name in sorted((n for n in self._user_names if n in text), key=len, reverse=True):
            without_names = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w=:/-])", "_", without_names)
        return OMITTED if self._check_value(key, without_names) != without_names else text

    def _filter_key(self, key: str) -> str:
        is_path = is_location(key) and key not in self._user_names
        return self._register_location(key) if is_path else self._replace_locations(key)

    def _shorten_source_path(self, path: str) -> str:
        """Shorten the path of a plugin's file.

        A path relative to the plugin's directory may spell out any other directory.
        """
        is_outside = is_location(path) or PurePath(path).parts[:1] == ("..",)
        return self._register_location(path) if is_outside else path

    def _register_location(self, location: str) -> str:
        """Return its file name. Different locations get different names, so `diff` shows them."""
        if location not in self._file_names:
            name, used_names = get_file_name(location), set(self._file_names.values())
            candidates = (f"{name} ({number})" if number > 1 else name for number in count(1))
            self._file_names[location] = next(c for c in candidates if c not in used_names)
            self._location_pattern = None
        return self._file_names[location]

    def _replace_locations(self, text: str) -> str:
        """Replace each registered path in `text`, such as in the level names of a list factor."""
        if "/" not in text and "\\" not in text:
            return text
        if self._location_pattern is None:
            longest_first = sorted(self._file_names, key=len, reverse=True)
            alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"
            self._location_pattern = re.compile(rf"(?<![\w.~-])(?:{alternatives})(?![\w-])")
        return self._location_pattern.sub(lambda match: self._file_names[match[0]], text)


def _map_strings(value: Any, convert: Callable[[str], str]) -> Any:
    """Apply `convert` to each string in `value`, including the keys of mappings."""
    if isinstance(value, dict):
        return {convert(key): _map_strings(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, convert) for item in value]
    return convert(value) if isinstance(value, str) else value
