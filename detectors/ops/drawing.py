"""Drawing of labelled boxes on an image, and of image grids."""

from collections.abc import Iterable, Sequence
from importlib.metadata import distribution

from PIL import Image, ImageDraw, ImageFont

_IMAGE_SIDE_PER_LINE_PIXEL = 400
_WIDE_COVERAGE_FONT = "matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"
_UNASSIGNED_CHARACTER = "\U0010ffff"


def draw_boxes(image: Image.Image, boxes: Iterable[tuple[list[float], int, str]]) -> None:
    """Draw `boxes` on `image` in place. Each is (corners, class index, caption).

    The class index selects the colour. If captions would overlap, the later box has priority.
    """
    line_width = max(2, max(image.size) // _IMAGE_SIDE_PER_LINE_PIXEL)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(6 * line_width)
    boxes = list(boxes)
    if not all(caption.isascii() for *_, caption in boxes):  # Pillow's default font has only ASCII
        font_file = distribution("matplotlib").locate_file(_WIDE_COVERAGE_FONT)
        font = ImageFont.truetype(str(font_file), 6 * line_width)
    for box, label, _ in boxes:
        colour = f"hsl({label * 137 % 360}, 100%, 40%)"  # golden angle, for distinct hues
        draw.rectangle(box, outline=colour, width=line_width)
    caption_boxes: list[tuple[float, float, float, float]] = []
    for (left, top, _, bottom), _, text in reversed(boxes):
        caption = escape_missing_glyphs(text, font)
        text_width, text_height = draw.textbbox(
            (0, 0), caption, font, stroke_width=line_width // 2
        )[2:]
        x = max(0, min(left + line_width + 1, image.width - text_width))
        for y in (top + line_width, top - text_height, bottom - text_height - line_width, bottom):
            y = max(0, min(y, image.height - text_height))
            if not any(
                x < used_right
                and used_left < x + text_width
                and y < used_bottom
                and used_top < y + text_height
                for used_left, used_top, used_right, used_bottom in caption_boxes
            ):
                caption_boxes.append((x, y, x + text_width, y + text_height))
                draw.text(
                    (x, y), caption, "white", font, stroke_width=line_width // 2, stroke_fill=0
                )
                break


def escape_missing_glyphs(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont) -> str:
    """Replace each character that `font` lacks with its code point, so that names stay distinct."""
    if text.isascii():
        return text
    placeholder = bytes(font.getmask(_UNASSIGNED_CHARACTER))
    return "".join(
        f"[U+{ord(character):04X}]" if bytes(font.getmask(character)) == placeholder else character
        for character in text
    )


def build_image_grid(
    tiles: Sequence[Image.Image], column_count: int, cell_size: tuple[int, int]
) -> Image.Image:
    """Return `tiles` in a grid of `column_count` columns. `cell_size` is (width, height)."""
    width, height = cell_size
    grid = Image.new(
        "RGB", (column_count * width, -(-len(tiles) // column_count) * height), "white"
    )
    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        grid.paste(tile, (column * width + (width - tile.width) // 2, row * height))
    return grid
