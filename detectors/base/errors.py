"""The exception for invalid user input, and helpers for its messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_MAX_LISTED_CHOICES = 30  # enough for the keys of any section


class InputError(Exception):
    """Invalid input. The command line prints it without a traceback and exits with status 2.

    `key` is the config key or option that caused it, and `source` is the file or URL.
    """

    def __init__(self, message: str, key: str | None = None, source: object = None) -> None:
        super().__init__(message, key, source)
        self.message = message
        self.key = key
        self.source = source

    def __str__(self) -> str:
        return ": ".join(
            str(segment) for segment in (self.source, self.key, self.message) if segment
        )


@contextmanager
def translate_os_errors(participle: str, path: object) -> Iterator[None]:
    """Convert an OSError in the block to the InputError "`path`: cannot be `participle`: ..."."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot be {participle}: {error.strerror or error}", source=path
        ) from None


def format_suggestion(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return a hint that names the closest match to `word`, or lists `choices` if none is close."""
    names = list(choices)
    names_by_lowercase = {name.lower(): name for name in names}
    if nearest := get_close_matches(word.lower(), names_by_lowercase, n=1):
        return f"did you mean '{prefix}{names_by_lowercase[nearest[0]]}'?"
    if not names:
        return "there are no valid choices"
    ellipsis = ", ..." if len(names) > _MAX_LISTED_CHOICES else ""
    return f"choose from {', '.join(names[:_MAX_LISTED_CHOICES])}{ellipsis}"
