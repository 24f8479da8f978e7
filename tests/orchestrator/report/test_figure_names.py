"""Names in figure files. The slow test needs fonts-wqy-microhei and poppler-utils."""

import re
import subprocess
import unicodedata

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen

from orchestrator.report import fonts
from orchestrator.report.loader import load_report
from tests.fake_stores import (
    DATA_REF,
    create_store,
    make_manifest,
    write_row,
    write_two_dataset_study,
)

# Nushu characters, which none of the fonts bundled with matplotlib has.
RARE_NAMES = ("\U0001b170", "\U0001b171")


def render_figure_files(directory, names):
    """Return the figure files of a report whose rows and classes have `names`."""
    store, data = create_store(directory), DATA_REF.model_copy(update={"classes": names})
    rows = [
        write_row(store, name, [0.5 + index / 10], data=data) for index, name in enumerate(names)
    ]
    return load_report(make_manifest(rows), store).render_figure_files()


@pytest.fixture
def font_directory(tmp_path, monkeypatch):
    """Replace the system's fonts with those in the returned directory."""
    monkeypatch.setattr(
        fonts.font_manager, "findSystemFonts", lambda: [*map(str, tmp_path.glob("*.ttf"))]
    )
    fonts._list_fonts.cache_clear()
    yield tmp_path
    fonts._list_fonts.cache_clear()


def write_font(path, characters):
    """Write a TrueType font to `path` that has a triangle glyph for each of `characters`."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((400, 800))
    pen.lineTo((800, 0))
    pen.closePath()
    builder, glyph_names = FontBuilder(1000), [".notdef", *(f"u{ord(c):X}" for c in characters)]
    builder.setupGlyphOrder(glyph_names)
    builder.setupCharacterMap(dict(zip(map(ord, characters), glyph_names[1:], strict=True)))
    builder.setupGlyf(dict.fromkeys(glyph_names, pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys(glyph_names, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": path.stem, "styleName": "Regular", "psName": path.stem})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


def test_missing_glyphs_become_code_points_with_a_warning(font_directory, caplog):
    files = render_figure_files(font_directory, RARE_NAMES)
    assert not any(re.search(rb"Last ?Resort", content) for content in files.values())
    for figure in ("cost", "classes", "differences"):
        content = files[f"{figure}.svg"].decode()
        assert "[U+1B170]" in content and "[U+1B171]" in content
        assert not any(name in content for name in RARE_NAMES)
    assert all(f"'{name}'" in caplog.text for name in RARE_NAMES) and "Install" in caplog.text


def test_newly_installed_font_is_embedded(font_directory, caplog):
    write_font(font_directory / "Triangles.ttf", RARE_NAMES)
    (font_directory / "corrupt.ttf").write_bytes(b"not a font")
    files = render_figure_files(font_directory, RARE_NAMES)
    assert {"cost.pdf", "classes.pdf", "differences.svg"} < files.keys()
    for content in files.values():
        assert b"Triangles" in content and not re.search(rb"Last ?Resort|U\+|<text", content)
    assert "font" not in caplog.text


def test_difference_label_keeps_its_word_order(tmp_path):
    """matplotlib takes a line's direction from its first character with a strong direction."""
    store = create_store(tmp_path)
    rows = [write_row(store, name, [0.5]) for name in ("أساس", "نموذج")]
    (text,) = load_report(make_manifest(rows), store).plots[0].figure.axes[0].texts
    assert unicodedata.bidirectional(text.get_text()[0]) == "L"


def test_figure_file_names_include_dataset(tmp_path):
    store = create_store(tmp_path)
    names = {plot.name for plot in load_report(write_two_dataset_study(store), store).plots}
    assert {"differences-cells", "differences-cars"} < names


@pytest.mark.slow
def test_pdf_text_extraction_returns_non_latin_names(tmp_path, caplog):
    names = ("基线", "改进 α", "база")
    (tmp_path / "cost.pdf").write_bytes(render_figure_files(tmp_path, names)["cost.pdf"])
    text = subprocess.check_output(["pdftotext", "cost.pdf", "-"], cwd=tmp_path, text=True)
    embedded_fonts = subprocess.check_output(["pdffonts", "cost.pdf"], cwd=tmp_path, text=True)
    assert all(name in text for name in names) and "font" not in caplog.text
    assert "Resort" not in embedded_fonts and "Type 3" not in embedded_fonts
