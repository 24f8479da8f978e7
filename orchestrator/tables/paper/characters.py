"""Definitions that let a LaTeX file compile whichever characters its names have."""

import re

# pdfTeX only. A document that defines the character, or loads the CJK package, keeps its own glyph.
_FALLBACK = r"""\providecommand{\detsweepcharacter}[2]{\ifdefined\Umathcode\else\ifdefined\CJK\else
  \ifcsname u8:\detokenize{#1}\endcsname\else
  \PackageWarning{detsweep}{No glyph for U+#2; use XeLaTeX or LuaLaTeX with a font that has it}%
  \expandafter\gdef\csname u8:\detokenize{#1}\endcsname{{\scriptsize[U+#2]}\allowbreak}%
  \fi\fi\fi}%"""
# LaTeX defines these, but not in its default font encoding.
_T1_SYMBOLS = {
    "ð": "dh",
    "Ð": "DH",
    "þ": "th",
    "Þ": "TH",
    "đ": "dj",
    "Đ": "DJ",
    "ŋ": "ng",
    "Ŋ": "NG",
}
_T1_SYMBOLS |= {"«": "guillemetleft", "»": "guillemetright", "„": "quotedblbase"}
_T1_SYMBOLS |= {"\u2039": "guilsinglleft", "\u203a": "guilsinglright", "\u201a": "quotesinglbase"}
_OGONEK_LETTERS = "ĄąĘęĮįǪǫŲų\u02db"


def add_character_definitions(latex: str) -> str:
    """Return `latex`, preceded by a fallback for each character that a document may lack."""
    body = re.sub(r"(?m)^%.*$", "", latex)
    characters = sorted({character for character in body if not character.isascii()})
    lines = [_FALLBACK] if characters else []
    lines += [
        rf"\detsweepcharacter{{{character}}}{{{ord(character):04X}}}%" for character in characters
    ]
    lines += [
        rf"\ProvideTextCommandDefault{{\{command}}}{{\UseTextSymbol{{T1}}{{\{command}}}}}%"
        for character, command in _T1_SYMBOLS.items()
        if character in characters
    ]
    if any(character in _OGONEK_LETTERS for character in characters):
        lines.append(r"\ProvideTextCommandDefault{\k}{\UseTextAccent{T1}{\k}}%")
    if r"\checkmark" in body:
        lines.append(r"\providecommand{\checkmark}{\ensuremath{\surd}}%")
    return "\n".join([*lines, latex])
