"""Shows titled lines, such as those of `explain`, as plain text and as a table in a notebook."""

import html
from collections.abc import Iterable, Mapping
from typing import Any

Sections = Mapping[str, Iterable[str]]

_CELL = "text-align: left; vertical-align: top"
# Notebooks look for formulas between dollar signs everywhere but in <pre> and <code>.
_LINES = "margin: 0; padding: 0; white-space: pre-wrap; background: none"


def as_html(sections: Sections) -> str:
    """Returns a table with a row for each section that has lines. No text is taken for markup."""
    texts = {title: "\n".join(lines) for title, lines in sections.items()}
    rows = (
        f'<tr><th style="{_CELL}">{html.escape(title)}</th>'
        f'<td style="{_CELL}"><pre style="{_LINES}">{html.escape(text)}</pre></td></tr>'
        for title, text in texts.items()
        if text
    )
    return f"<table>{''.join(rows)}</table>"


class TitledText(str):
    """A string of titled lines that needs no `print`, at a prompt or in a notebook."""

    _sections: Mapping[str, list[str]]

    def __new__(cls, sections: Mapping[str, list[str]]) -> "TitledText":
        rows = (
            f"{'' if number else title:<10} {line}"
            for title, lines in sections.items()
            for number, line in enumerate(lines)
        )
        text = super().__new__(cls, "\n".join(rows))
        text._sections = sections
        return text

    def __reduce__(self) -> tuple[Any, ...]:
        """It is stored as a plain string, which can be loaded without stoker."""
        return str, (str(self),)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return as_html(self._sections)
