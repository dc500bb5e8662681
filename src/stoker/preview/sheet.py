"""Lays pictures and their captions out in a grid."""

import math
from typing import NamedTuple

from PIL import Image, ImageDraw

from stoker.preview.lettering import Lettering
from stoker.preview.marks import Marks

_PAPER, _INK, _FAINT_INK = (24, 26, 30), (236, 238, 241), (146, 152, 163)
_MARGIN, _GAP, _VIEW_GAP = 14, 10, 3
# The longer side of a picture. Boxes need room for their names.
_MIN_SIDE, _MIN_SIDE_WITH_BOXES, _MAX_SIDE = 128, 288, 448
_WIDTH, _MAX_WIDTH = 1400, 2300  # what a notebook shows well; and for large batches
_CAPTION_LINES = 2


class Card(NamedTuple):
    """One sample."""

    views: list[Image.Image]
    caption: str
    footnote: str
    marks: Marks


def contact_sheet(cards: list[Card], title: str) -> Image.Image:
    """Its `info` has the words too, as "title" and "captions"."""
    texts = (card.caption + "".join(box.name for box in card.marks.boxes) for card in cards)
    letters = "".join([*texts, *(card.footnote for card in cards)])
    large, normal, small = (Lettering(size, letters) for size in (15, 13, 11))
    side = _side(cards)
    strips = [_strip(card, side, small) for card in cards]
    width = max(_MIN_SIDE, *(strip.width for strip in strips))
    columns = _columns(len(cards), width)
    cells = [
        _cell(strip, card, width, normal, small)
        for strip, card in zip(strips, _with_sizes(cards), strict=True)
    ]
    rows = [cells[start : start + columns] for start in range(0, len(cells), columns)]
    heights = [max(cell.height for cell in row) + _GAP for row in rows]
    inner_width = max(columns * (width + _GAP) - _GAP, large.width(title))
    top = _MARGIN + large.line_height + _GAP
    sheet = Image.new("RGB", (inner_width + 2 * _MARGIN, top + sum(heights)), _PAPER)
    large.write(ImageDraw.Draw(sheet), (_MARGIN, _MARGIN), title, _INK)
    for row, height in zip(rows, heights, strict=True):
        for column, cell in enumerate(row):
            sheet.paste(cell, (_MARGIN + column * (width + _GAP), top))
        top += height
    sheet.info |= {"title": title, "captions": [card.caption for card in cards]}
    return sheet


def _side(cards: list[Card]) -> int:
    """The pictures' own, if that allows a sheet about as wide as it is high."""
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
    """Of those that fit, the most that leave no gap in the last row, or else the most."""
    square = math.ceil(math.sqrt(count * _MIN_SIDE / width))
    most = max(1, _WIDTH // width, min(square, _MAX_WIDTH // width))
    even = (n for n in range(most, (2 * most) // 3, -1) if count % n == 0)
    return min(count, next(even, most))


def _strip(card: Card, side: int, lettering: Lettering) -> Image.Image:
    """The views side by side, at one scale."""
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
    """Small pictures show their pixels."""
    size = (max(1, round(view.width * scale)), max(1, round(view.height * scale)))
    return view.resize(size, Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.LANCZOS)


def _with_sizes(cards: list[Card]) -> list[Card]:
    """Scaling hides it if they differ."""
    if len({card.views[0].size for card in cards}) == 1:
        return cards
    sizes = (f"{card.views[0].height} x {card.views[0].width}" for card in cards)
    return [c._replace(footnote=f"{s}  {c.footnote}") for c, s in zip(cards, sizes, strict=True)]


def _cell(
    strip: Image.Image, card: Card, width: int, normal: Lettering, small: Lettering
) -> Image.Image:
    lines = [(normal, line, _INK) for line in normal.wrapped(card.caption, width, _CAPTION_LINES)]
    lines.append((small, small.fitted(card.footnote, width), _FAINT_INK))
    top = strip.height + 3
    cell = Image.new("RGB", (width, top + sum(line[0].line_height for line in lines)), _PAPER)
    cell.paste(strip)
    pen = ImageDraw.Draw(cell)
    for lettering, text, ink in lines:
        lettering.write(pen, (0, top), text, ink)
        top += lettering.line_height
    return cell
