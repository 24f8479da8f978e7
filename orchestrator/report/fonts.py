"""Finding installed fonts for the characters that matplotlib's default font lacks."""

from functools import cache
from typing import NamedTuple

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font, LoadFlags

DEFAULT_FAMILY = "DejaVu Sans"
LEFT_TO_RIGHT_MARK = "\u200e"
_INVISIBLE = "\u200c\u200d\ufe0e\ufe0f" + LEFT_TO_RIGHT_MARK  # these need no glyph


class FontChoice(NamedTuple):
    """The font families that draw a text, and the characters that none can draw."""

    families: list[str]  # in the order of fallback
    missing: set[str]  # the characters that no installed font has


def choose_fonts(text: str) -> FontChoice:
    """Return the fewest families that draw `text`, so that a word is set in one font."""
    families = [DEFAULT_FAMILY]
    missing = {
        character for character in text if not character.isspace() and character not in _INVISIBLE
    }
    missing -= _find_drawable(_get_font_path(DEFAULT_FAMILY), missing)
    coverage = {path: _find_drawable(path, missing) for path in _list_fonts()} if missing else {}
    while missing and coverage:
        path = max(coverage, key=lambda candidate: len(coverage[candidate] & missing))
        if not coverage.pop(path) & missing:
            break
        family = _register_font(path)
        # matplotlib selects by family, and may select another file than `path`.
        if drawable := _find_drawable(_get_font_path(family), missing):
            families.append(family)
            missing -= drawable
    return FontChoice(families, missing)


def is_truetype(family: str) -> bool:
    """Return False for a font with CFF outlines, which matplotlib embeds as the wrong PDF type."""
    return _has_truetype_outlines(_get_font_path(family))


def _has_truetype_outlines(path: str) -> bool:
    table = font_manager.get_font(path).get_sfnt_table("maxp")
    return table is not None and table["version"] == (1, 0)


def _get_font_path(family: str) -> str:
    return font_manager.findfont(font_manager.FontProperties(family=[family]))


@cache
def _list_fonts() -> list[str]:
    """Return the paths of scalable fonts, regular sans-serif first.

    The directories are scanned, since matplotlib's cache lacks fonts installed after its first use.
    """
    ranks = {}
    for path in font_manager.findSystemFonts():
        try:
            font = FT2Font(path)
            entry = font_manager.ttfFontProperty(font)
        except (OSError, RuntimeError, ValueError):  # corrupt, or a bitmap font
            continue
        if font.scalable and "lastresort" not in entry.name.replace(" ", "").lower():
            is_regular = entry.style == "normal" and entry.weight == 400
            is_cff = not _has_truetype_outlines(path)
            ranks[path] = (not is_regular, is_cff, "Sans" not in entry.name, entry.name, path)
    return sorted(ranks, key=ranks.__getitem__)


@cache
def _register_font(path: str) -> str:
    font_manager.fontManager.addfont(path)
    return font_manager.ttfFontProperty(FT2Font(path)).name


def _find_drawable(path: str, characters: set[str]) -> set[str]:
    font = font_manager.get_font(path)
    return {
        character
        for character in characters
        if font.get_char_index(ord(character)) and _has_outline(path, character)
    }


@cache
def _has_outline(path: str, character: str) -> bool:
    """Return False for a colour glyph, which matplotlib would draw as a blank."""
    font = FT2Font(path)
    try:
        font.load_char(ord(character), LoadFlags.NO_HINTING)
    except RuntimeError:
        return False
    return len(font.get_path()[0]) > 0
