"""Anyone's text, in a font that has its letters, cut to fit."""

import contextlib
import functools
from typing import Any

from PIL import ImageDraw, ImageFont

# Pillow's own font has little more than ASCII. These are common on Linux and macOS.
_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "NotoSansCJK-Regular.ttc")
_NO_LETTER = "\U0010ffff"
_MAX_CHARACTERS = 200


class Lettering:
    """Writes any text in a font that has its letters, and cuts it to fit."""

    def __init__(self, size: int, text: str) -> None:
        """`text` has the letters that will be needed."""
        letters = {letter for letter in text if not letter.isascii() and letter.isprintable()}
        self._font = min(_fonts(size), key=lambda font: len(_missing(font, letters)))
        self._missing = _missing(self._font, letters)
        self.line_height = size + 4

    def width(self, text: str) -> int:
        return round(float(self._font.getlength(text)))

    def write(self, pen: ImageDraw.ImageDraw, at: tuple[float, float], text: str, ink: Any) -> None:
        """`text` comes from `fitted` or `wrapped`."""
        pen.text(at, text, ink, self._font)

    def fitted(self, text: str, width: int) -> str:
        return self._cut(self._escaped(text), width)

    def wrapped(self, text: str, width: int, most: int) -> list[str]:
        """Breaks a text into at most that many lines."""
        lines = [self._escaped(line) for line in text.split("\n")[:most] if line]
        while lines and len(lines) < most and self.width(lines[-1]) > width:
            head = self._start(lines[-1], width)
            head = head.rpartition(" ")[0] or head
            lines[-1:] = [head, lines[-1][len(head) :].lstrip()]
        return [self._cut(line, width) for line in lines]

    def _escaped(self, text: str) -> str:
        return "".join(
            letter if letter.isprintable() and letter not in self._missing else ascii(letter)[1:-1]
            for letter in text[:_MAX_CHARACTERS]
        )

    def _cut(self, text: str, width: int) -> str:
        if self.width(text) <= width:
            return text
        return self._start(text, width - self.width("...")).rstrip() + "..."

    def _start(self, text: str, width: int) -> str:
        """Returns as much of the text as fits."""
        while text and (excess := self.width(text) - width) > 0:
            text = text[: -max(1, excess // self.line_height)]
        return text


@functools.cache
def _fonts(size: int) -> list[Any]:
    fonts: list[Any] = []
    for name in _FONTS:
        with contextlib.suppress(OSError, ImportError):
            fonts.append(ImageFont.truetype(name, size))
    return [*fonts, ImageFont.load_default(size)]


def _missing(font: Any, letters: set[str]) -> set[str]:
    blank = bytes(font.getmask(_NO_LETTER)) if letters else b""
    return {letter for letter in letters if bytes(font.getmask(letter)) == blank}
