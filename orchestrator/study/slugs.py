"""Identifiers for user-supplied names: macro keys, LaTeX labels and file names.

A slug is the name itself where that is safe, and otherwise `STEM@DIGEST`. No name that is kept has
an `@`, so distinct names get distinct slugs, and no slug depends on another name.
"""

import hashlib
import json
import unicodedata

DIGEST_SEPARATOR = "@"
_PUNCTUATION = "=+_."
_DIGEST_LENGTH = 8
_MAX_NAME_BYTES, _MAX_STEM_BYTES = 200, 80  # a file name has at most 255


def _is_word_character(character: str) -> bool:
    """Return True for a letter, mark or digit of any script, and for `_PUNCTUATION`."""
    is_variation_selector = "\ufe00" <= character <= "\ufe0f"
    is_alphanumeric = unicodedata.category(character)[0] in "LMN" and not is_variation_selector
    return is_alphanumeric or character in _PUNCTUATION


def is_safe_name(name: str, extra_characters: str = "") -> bool:
    """Return True if TeX, editors and file systems all leave `name` unchanged."""
    return (
        all(_is_word_character(c) or c in "-" + extra_characters for c in name)
        and unicodedata.is_normalized("NFC", name)
        and name == " ".join(name.split())
        and 0 < len(name.encode()) <= _MAX_NAME_BYTES
    )


def make_digest_slug(text: str, *identity: object) -> str:
    """Return the words of `text`, and a digest of `identity`, which defaults to `text`."""
    normalized = unicodedata.normalize("NFC", text)
    words = "".join(c if _is_word_character(c) else " " for c in normalized).split()
    stem = "-".join(words).encode()[:_MAX_STEM_BYTES].decode(errors="ignore").strip(".-") or "x"
    digest = hashlib.sha256(json.dumps(identity or (text,)).encode()).hexdigest()
    return f"{stem}{DIGEST_SEPARATOR}{digest[:_DIGEST_LENGTH]}"


def make_slug(name: str, *, is_reserved: bool = False) -> str:
    """Return a slug without spaces. `is_reserved` forces a digest, for a name with another use."""
    is_unchanged = is_safe_name(name) and name == name.strip(".-") and not is_reserved
    return name if is_unchanged else make_digest_slug(name)


def make_caseless_slug(name: str, *, is_reserved: bool = False) -> str:
    """Return a slug that is also unique on a case-insensitive file system."""
    return make_slug(name, is_reserved=is_reserved or name != name.casefold())
