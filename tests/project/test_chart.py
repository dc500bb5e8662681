import re
from xml.etree import ElementTree

import pytest
from chart import WIDTH, Bar, bar_chart, gains_chart
from support import ROOT


def test_bars_are_sorted_and_to_one_scale_and_labels_stay_text():
    groups = {"a": [Bar("<slow> & co", 500), Bar("fast", 2000, True)], "b": [Bar("other", 4000)]}
    bars = ElementTree.fromstring(bar_chart("x < y", groups)).findall("{*}g")
    words = [[text.text for text in bar.findall("{*}text")] for bar in bars]
    assert words == [["fast", "2,000"], ["<slow> & co", "500"], ["other", "4,000"]]
    boxes = [bar.find("{*}rect") for bar in bars]
    widths = [float(box.get("width")) for box in boxes]
    assert [width / widths[1] for width in widths] == pytest.approx([4, 1, 8], rel=0.01)
    assert float(boxes[2].get("x")) + widths[2] < WIDTH


def test_the_readmes_picture_shows_its_table_and_that_repeats_the_measurements():
    readme = (ROOT / "README.md").read_text()
    assert gains_chart(readme) == (ROOT / "docs/gains.svg").read_text()
    ratios = re.findall(r"\| ([\d.]+x) \|$", readme, re.MULTILINE)
    measured = re.findall(r"[\d.]+x", (ROOT / "docs/performance.md").read_text())
    assert ratios
    assert set(ratios) <= set(measured)
