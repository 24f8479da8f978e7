"""Escaping of user text for each output format. Jinja escapes HTML."""

import html
import re
import unicodedata

from orchestrator.study.tex import GREEK, SYMBOLS
from orchestrator.tables.layout_model import CHECK_MARK

_MATH_SYMBOLS = {
    **{sign: f"\\{name}" for name, sign in (GREEK | SYMBOLS).items()},
    **{"†": r"\dagger", "‡": r"\ddagger", "§": r"\mathsection", "−": "-"},
    **{"¶": r"\mathparagraph", "‖": r"\|"},
    **{sign: sign for sign in "<>|"},
    **{"\\": r"\backslash", "{": r"\{", "}": r"\}"},
}
_LATEX_ESCAPES = str.maketrans(
    {
        **{sign: f"${{{maths}}}$" for sign, maths in _MATH_SYMBOLS.items()},
        **{sign: f"\\{sign}" for sign in "&%#_"},
        # At the start of a line these would be arguments of the \\ before; ` makes ligatures.
        **{sign: f"{{{sign}}}" for sign in "[]*`"},
        **{"~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "$": r"{\char36}"},
        **{'"': r"\texttt{\char34}", CHECK_MARK: r"\checkmark{}"},
    }
)
_JOINERS = "\u200c\u200d"  # part of the spelling of Persian and Indic words, and of emoji
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def escape_plain_text(text: str) -> str:
    """Replace newlines, terminal control codes and other non-printable characters with spaces."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() or character in _JOINERS else " " for character in text
    )


def escape_latex(text: str) -> str:
    """Return `text` as LaTeX that typesets it literally."""
    escaped = (
        unicodedata.normalize("NFC", escape_plain_text(text))
        .translate(_LATEX_ESCAPES)
        .replace("$$", "")
    )
    escaped = re.sub(r"(^|\s|\{\[\})-(?=\d)", r"\1$-$", escaped)
    escaped = re.sub(r"(?<=[\s(])'(?=\S)", "`", escaped)
    return re.sub(r"-(?=-)", "-{}", escaped)


def escape_markdown(text: str) -> str:
    """Return `text` as Markdown that renders it literally."""
    # An underscore inside a word is not emphasis, and brackets alone make no link.
    special = r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(:]|^#(?=.)"
    return html.escape(re.sub(special, r"\\\g<0>", escape_plain_text(text)), quote=False)


def escape_spreadsheet_value(value: object) -> object:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    return f"'{value}" if re.match(r"[\s']*[-=+@]", value) else value
