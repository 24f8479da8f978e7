"""The text that a table shows for a name. Only names that detsweep composed are decomposed."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from orchestrator.analysis.keys import Levels
from orchestrator.store.manifest import Manifest
from orchestrator.study.designs import BASELINE, make_row_name
from orchestrator.study.table_spec import RETRAINED_SUFFIX
from orchestrator.study.tex import convert_tex_to_text
from orchestrator.tables.escaping import escape_plain_text


class DisplayNames:
    """Formats the names of a manifest with the aliases in `table.names`."""

    def __init__(self, manifest: Manifest, *, keeps_tex: bool) -> None:
        self._manifest = manifest
        self._aliases = {
            name: alias if keeps_tex else convert_tex_to_text(alias)
            for name, alias in manifest.table.names.items()
        }
        self._row_levels = {row.method: row.levels for row in manifest.rows}
        self._row_levels |= {self._split_suffix(row.method)[0]: row.levels for row in manifest.rows}
        self._level_factors: dict[str, list[str]] = defaultdict(list)
        for factor, levels in manifest.factors.items():
            for level in levels:
                self._level_factors[level].append(factor)
        class_names = {name for row in manifest.rows for name in row.data.classes}
        groups = ([*self._row_levels], [*manifest.factors], manifest.datasets, [*class_names])
        self._escaped = {
            name: _escape_name(name)
            for group in (*groups, *manifest.factors.values())
            for name in _find_confusable_names(group)
        }

    def format_literal(self, name: str) -> str:
        """Return `name`, with escapes if it would otherwise look the same as another name."""
        return self._escaped.get(name, name)

    def format_name(self, name: str) -> str:
        """Return the text for a factor, level, metric or dataset."""
        return self._aliases.get(name, self.format_literal(name))

    def format_settings(self, settings: Levels, separator: str = ", ") -> str:
        """Return the text for the (factor, level) pairs `settings`, joined by `separator`."""
        return separator.join(self._format_setting(*setting) for setting in settings)

    def _format_setting(self, factor: str, level: str) -> str:
        if (name := f"{factor}={level}") in self._aliases:
            return self._aliases[name]
        if level in self._aliases and self._level_factors.get(level) == [factor]:
            return self._aliases[level]
        return f"{self.format_name(factor)}={self.format_name(level)}"

    def format_row(self, name: str) -> str:
        """Return the text for a row's `name`, which does not include its dataset."""
        if name in self._aliases:
            return self._aliases[name]
        stem, suffix = self._split_suffix(name)
        return self._aliases.get(stem, self._format_row_stem(stem)) + suffix

    def _split_suffix(self, name: str) -> tuple[str, str]:
        searches = self._manifest.searches
        match = RETRAINED_SUFFIX.search(name)
        is_retrained = match and any(search.row == name[: match.start()] for search in searches)
        return (name[: match.start()], match[0]) if match and is_retrained else (name, "")

    def _format_row_stem(self, name: str) -> str:
        manifest, levels = self._manifest, self._row_levels.get(name, {})
        baseline = {factor: factor_levels[0] for factor, factor_levels in manifest.factors.items()}
        levels = {factor: level for factor, level in levels.items() if factor in baseline}
        if not self._aliases or name != make_row_name(levels, baseline):
            return self.format_literal(name)
        if changed := tuple(pair for pair in levels.items() if pair[1] != baseline[pair[0]]):
            is_renamed = any(
                {factor, level, f"{factor}={level}"} & self._aliases.keys()
                for factor, level in changed
            )
            return self.format_settings(changed) if is_renamed else self.format_literal(name)
        if manifest.design != "rows" and len(baseline) == 1:
            return self._aliases.get(next(iter(baseline.values())), BASELINE)
        return BASELINE


def _find_confusable_names(names: Iterable[str]) -> list[str]:
    """Return the `names` that differ from another only in normalization or invisible characters."""
    by_appearance = defaultdict(list)
    for name in names:
        visible = "".join(
            character
            for character in escape_plain_text(name)
            if character.isprintable() and character not in "\ufe0e\ufe0f"
        )
        by_appearance[" ".join(unicodedata.normalize("NFC", visible).split())].append(name)
    return [
        name
        for appearance, group in by_appearance.items()
        for name in group
        if len(group) > 1 and name != appearance
    ]


def _escape_name(name: str) -> str:
    escaped = name.encode("unicode_escape").decode()
    return escaped if name == " ".join(name.split()) else escaped.replace(" ", r"\x20")
