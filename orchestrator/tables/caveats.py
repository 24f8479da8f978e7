"""The text of a caveat."""

from collections.abc import Mapping

from orchestrator.store.caveats import Caveat, abbreviate_list


def format_caveat(caveat: Caveat, display_names: Mapping[str, str]) -> str:
    """Return the message of `caveat`, after the names of the rows that it is about."""
    if not caveat.rows:
        return caveat.message
    names = abbreviate_list([f"'{display_names.get(row, row)}'" for row in caveat.rows])
    return f"{'Row' if len(caveat.rows) == 1 else 'Rows'} {names}: {caveat.message}"
