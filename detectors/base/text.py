"""Formatting of counts in messages."""


def pluralize(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` followed by its noun, such as "1 run" or "3 runs".

    `plural` defaults to `singular` with an "s" appended.
    """
    return f"{count} {singular if count == 1 else plural or f'{singular}s'}"
