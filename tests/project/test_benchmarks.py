"""The data that benchmarks set up for themselves. Nothing is timed here."""

import importlib
import os
from pathlib import Path

import drop_in
import pytest
from support import ROOT

import stoker


@pytest.mark.parametrize("spelt", [os.path.abspath, os.path.relpath])
def test_the_long_list_names_the_photos_over_again(spelt, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(drop_in, "MANY", 46)
    listed = drop_in.ten_million(Path(spelt(photos)), tmp_path / "list.csv")
    folder = stoker.open(photos)
    assert len(listed) == 46
    assert [listed.record(i)[:2] for i in range(46)] == [
        folder.record(i)[:2] for i in range(23)
    ] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(file.stem for file in (ROOT / "benchmarks").glob("*.py")))
def test_a_benchmark_uses_only_names_that_exist(name):
    """They use private modules, and nothing else runs them before a release."""
    assert importlib.import_module(name).__doc__
