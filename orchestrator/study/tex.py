"""The TeX subset that users may write: inline math, citations and references.

It is allowed only in `table.names` and `table.caption`.
"""

import re
import unicodedata

GREEK = {
    (str.lower if letter.islower() else str.title)(
        unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    ): letter
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
}
SYMBOLS = {"pm": "±", "times": "×", "leq": "≤", "geq": "≥", "approx": "≈", "to": "→", "cdot": "·"}
SYMBOLS |= {"uparrow": "↑", "downarrow": "↓", "ell": "ℓ", "infty": "∞", "neq": "≠", "oplus": "⊕"}
SYMBOLS |= {"otimes": "⊗", "odot": "⊙", "sim": "∼", "star": "⋆", "dagger": "†", "circ": "∘"}
TEX_MARKER = "\ufdd0"  # a Unicode noncharacter
_FONTS = ("mathrm", "mathbf", "mathit", "mathsf", "mathcal", "textrm", "hat", "tilde", "bar")
# No other command reaches TeX, so an untrusted study file cannot make it read or write files.
_COMMAND_TO_TEXT = GREEK | SYMBOLS | {"le": "≤", "ge": "≥", "rightarrow": "→", "varepsilon": "ε"}
_COMMAND_TO_TEXT |= dict.fromkeys(_FONTS, "") | {
    "sqrt": "√",
    ",": " ",
    " ": " ",
    "%": "%",
    "_": "_",
}
_COMMAND_TO_TEXT |= {name: name for name in ("log", "exp", "min", "max")}
_TOKEN = re.compile(r"\\([A-Za-z]+|.)|\^\^|[^-A-Za-z0-9 +=<>()\[\]{}^_.,:;/|*'!]", re.DOTALL)
_TEX = re.compile(r"((?<!\\)\$.+?(?<!\\)\$|\\\$|~?\\(?:cite[pt]?|ref)\{[A-Za-z0-9:._,+/-]+\})")
_SCRIPT = r"\s*(?:\{[^{}]*\}|\\[A-Za-z]+|[^{}_^])\s*"
_BAD_SCRIPT = re.compile(rf"_{_SCRIPT}_|\^{_SCRIPT}\^|[_^]\s*(?:$|[_^}}])")


def find_tex_fragments(text: str) -> list[str]:
    """Return the substrings of `text` that are passed to TeX unescaped."""
    return _TEX.findall(text)


def mark_tex(text: str) -> str:
    """Prefix each TeX fragment with `TEX_MARKER`, to distinguish it from an identical name."""
    return _TEX.sub(lambda match: TEX_MARKER + match[0], text)


def validate_tex_math(text: str) -> None:
    """Raise ValueError if a formula in `text` has a disallowed command or invalid syntax."""
    for formula in (
        fragment[1:-1] for fragment in find_tex_fragments(text) if fragment.startswith("$")
    ):
        for token in _TOKEN.finditer(formula):
            if token[1] not in _COMMAND_TO_TEXT:
                raise ValueError(
                    rf"'{token[0]}' is not allowed in inline math; write a dollar sign as \$"
                )
        if _BAD_SCRIPT.search(formula.replace(r"\_", "-")):
            raise ValueError(
                f"${formula}$ has a double or an empty sub- or superscript; use braces"
            )
        depth = 0
        for character in formula:
            depth += (character == "{") - (character == "}")
            if depth < 0:
                break
        if depth:
            raise ValueError(f"the braces of ${formula}$ are unbalanced")


def convert_tex_to_text(text: str) -> str:
    """Return `text` with its TeX converted to plain Unicode, for formats that have no math."""

    def convert_fragment(match: re.Match) -> str:
        if match[0].startswith("$"):
            return re.sub(
                "[{}]", "", _TOKEN.sub(lambda token: _COMMAND_TO_TEXT[token[1]], match[0][1:-1])
            )
        command, _, keys = match[0].partition("{")
        if not keys:
            return "$"
        return f" [{keys[:-1]}]" if command.startswith("~") else f"[{keys[:-1]}]"

    return _TEX.sub(convert_fragment, text)
