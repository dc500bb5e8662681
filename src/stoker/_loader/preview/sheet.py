"""Lays pictures and their captions out in a grid."""

import math
from typing import NamedTuple

from PIL import Image, ImageDraw

from stoker._loader.preview.lettering import Lettering
from stoker._loader.preview.targets import Marks

_PAPER, _INK, _FAINT_INK = (24, 26, 30), (236, 238, 241), (146, 152, 163)
_MARGIN, _GAP, _VIEW_GAP, _CAPTION_GAP = 14, 10, 3, 3
# The longer side of a picture. Boxes need room for their names.
_MIN_SIDE, _MIN_SIDE_WITH_BOXES, _MAX_SIDE = 128, 288, 448
_WIDTH, _MAX_WIDTH = 1400, 2300  # what a notebook shows well; and for large batches
_CAPTION_LINES = 2


class Card(NamedTuple):
    """What the sheet shows of one sample."""

    views: list[Image.Image]
    caption: str
    footnote: str
    marks: Marks


class _Line(NamedTuple):
    lettering: Lettering
    text: str
    ink: tuple[int, int, int]


def contact_sheet(cards: list[Card], title: str) -> Image.Image:
    texts = (card.caption + "".join(box.name for box in card.marks.boxes) for card in cards)
    letters = "".join([*texts, *(card.footnote for card in cards)])
    large, normal, small = (Lettering(size, letters) for size in (15, 13, 11))
    side = _side(cards)
    strips = [_strip(card, side, small) for card in cards]
    width = max(_MIN_SIDE, *(strip.width for strip in strips))
    is_ragged = len({card.views[0].size for card in cards}) > 1
    lines = [_lines(card, width, is_ragged, normal, small) for card in cards]
    columns = _columns(len(cards), width)
    rows = [
        _row(strips[start : start + columns], lines[start : start + columns], width)
        for start in range(0, len(cards), columns)
    ]
    return _stacked([_heading(title, large), *rows])


def _side(cards: list[Card]) -> int:
    """Returns the pictures' own size, if the sheet can then be about as wide as it is high."""
    sides = sorted(map(_longest_side, cards))
    own = sides[len(sides) // 2]
    least = _MIN_SIDE_WITH_BOXES if any(card.marks.boxes for card in cards) else _MIN_SIDE
    if own < least:
        return own * math.ceil(least / own) if 2 * own <= least else least
    across = math.ceil(math.sqrt(sum(len(card.views) for card in cards)))
    return max(least, min(own, _MAX_SIDE, _WIDTH // across))


def _longest_side(card: Card) -> int:
    return max(max(view.size) for view in card.views)


def _columns(count: int, width: int) -> int:
    """Returns the most columns that fit, preferring a number that fills the last row."""
    square = math.ceil(math.sqrt(count * _MIN_SIDE / width))
    most = max(1, _WIDTH // width, min(square, _MAX_WIDTH // width))
    even = (n for n in range(most, most // 2, -1) if count % n == 0)
    return min(count, next(even, most))


def _strip(card: Card, side: int, lettering: Lettering) -> Image.Image:
    """Puts the views side by side, at one scale."""
    scale = side / _longest_side(card)
    tiles = [_scaled(view, scale) for view in card.views]
    if len(tiles) == 1:  # Nothing says which of several views a box belongs to.
        card.marks.draw(tiles[0], scale, lettering)
    width = sum(tile.width + _VIEW_GAP for tile in tiles) - _VIEW_GAP
    strip, left = Image.new("RGB", (width, max(tile.height for tile in tiles)), _PAPER), 0
    for tile in tiles:
        strip.paste(tile, (left, 0))
        left += tile.width + _VIEW_GAP
    return strip


def _scaled(view: Image.Image, scale: float) -> Image.Image:
    """Scales a picture. A small one is not smoothed, so that its pixels show."""
    size = (max(1, round(view.width * scale)), max(1, round(view.height * scale)))
    return view.resize(size, Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.LANCZOS)


def _lines(
    card: Card, width: int, shows_size: bool, normal: Lettering, small: Lettering
) -> list[_Line]:
    size = f"{card.views[0].height} x {card.views[0].width}"  # which scaling would hide
    notes = [card.footnote, *[size] * shows_size]
    return [
        *(
            _Line(normal, text, _INK)
            for text in normal.wrapped(card.caption, width, _CAPTION_LINES)
        ),
        *(_Line(small, small.fitted(note, width), _FAINT_INK) for note in notes),
    ]


def _row(strips: list[Image.Image], lines: list[list[_Line]], width: int) -> Image.Image:
    """The pictures stand on one line, with their captions below."""
    floor = max(strip.height for strip in strips)
    below = max(sum(line.lettering.line_height for line in own) for own in lines)
    size = (len(strips) * (width + _GAP) - _GAP, floor + _CAPTION_GAP + below)
    row = Image.new("RGB", size, _PAPER)
    pen = ImageDraw.Draw(row)
    for column, (strip, own) in enumerate(zip(strips, lines, strict=True)):
        left, top = column * (width + _GAP), floor + _CAPTION_GAP
        row.paste(strip, (left, floor - strip.height))
        for lettering, text, ink in own:
            lettering.write(pen, (left, top), text, ink)
            top += lettering.line_height
    return row


def _heading(title: str, lettering: Lettering) -> Image.Image:
    heading = Image.new("RGB", (lettering.width(title) + 1, lettering.line_height), _PAPER)
    lettering.write(ImageDraw.Draw(heading), (0, 0), title, _INK)
    return heading


def _stacked(rows: list[Image.Image]) -> Image.Image:
    width, height = max(row.width for row in rows), sum(row.height + _GAP for row in rows) - _GAP
    sheet, top = Image.new("RGB", (width + 2 * _MARGIN, height + 2 * _MARGIN), _PAPER), _MARGIN
    for row in rows:
        sheet.paste(row, (_MARGIN, top))
        top += row.height + _GAP
    return sheet
