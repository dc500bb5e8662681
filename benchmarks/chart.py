"""A bar chart as SVG. It has no background, and its colours read on light and dark pages.

Run as a script, it draws the README's table of gains: python benchmarks/chart.py > docs/gains.svg
"""

import re
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

WIDTH, LABEL_WIDTH, VALUE_WIDTH = 720, 250, 64
ROW, BAR, GROUP_GAP = 22, 14, 10
GREY, EMBER = "#747c87", "#e2560d"
FONTS = "-apple-system, 'Segoe UI', Helvetica, Arial, sans-serif"


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    highlighted: bool = False


def bar_chart(title: str, groups: dict[str, list[Bar]], form: str = "{:,.0f}") -> str:
    """Each group comes under its heading, longest bar first. All share one scale, from zero."""
    longest = max(bar.value for bars in groups.values() for bar in bars)
    scale = (WIDTH - LABEL_WIDTH - VALUE_WIDTH) / longest
    y = 16
    parts = [_text(0, y, title, 'font-size="15" font-weight="600"')]
    for heading, bars in groups.items():
        y += ROW + GROUP_GAP
        parts.append(_text(LABEL_WIDTH, y, heading.upper(), 'font-size="11" letter-spacing="1"'))
        for bar in sorted(bars, key=lambda bar: -bar.value):
            y += ROW
            parts.append(_bar(bar, y, bar.value * scale, form))
    height = y + GROUP_GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
            f' viewBox="0 0 {WIDTH} {height}" role="img"'
            f' font-family="{FONTS}" font-size="13" fill="{GREY}">',
            f"<title>{escape(title)}</title>",
            *parts,
            "</svg>\n",
        ]
    )


def gains_chart(readme: str) -> str:
    """Draws each table row that ends in a ratio, under the heading in its first cell."""
    groups: dict[str, list[Bar]] = {}
    text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", readme)  # Links become their words.
    for kind, job, ratio in re.findall(r"^\|(.*?)\| (.*) \| ([\d.]+)x \|$", text, re.MULTILINE):
        if kind.strip():  # An empty cell continues the group above.
            bars = groups[kind.strip()] = []
        bars.append(Bar(job, float(ratio), highlighted=True))
    groups["Before the change"] = [Bar("DataLoader", 1)]
    return bar_chart("Images a second on two cores, relative to DataLoader", groups, "{:.1f}x")


def _bar(bar: Bar, baseline: int, length: float, form: str) -> str:
    style = f' fill="{EMBER}" font-weight="600"' if bar.highlighted else ""
    label = _text(LABEL_WIDTH - 10, baseline, bar.label, 'text-anchor="end"')
    box = (
        f'<rect x="{LABEL_WIDTH}" y="{baseline - BAR + 2}" width="{length:.1f}" height="{BAR}"'
        f' rx="3" opacity="{1 if bar.highlighted else 0.55}"/>'
    )
    value = _text(LABEL_WIDTH + length + 8, baseline, form.format(bar.value), 'text-anchor="start"')
    return f"<g{style}>{label}{box}{value}</g>"


def _text(x: float, y: float, words: str, attributes: str) -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'


if __name__ == "__main__":
    print(gains_chart((Path(__file__).parents[1] / "README.md").read_text()), end="")
