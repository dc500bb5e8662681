"""Choosing a format, and adding one."""

import sys

import pytest
import writers as w
from support import Records, make_jpeg

import stoker
from stoker._sources import opening


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    monkeypatch.setattr(opening, "_registered", {})
    opening._pending.cache_clear()


def open_copies(path, count=2):
    return Records([make_jpeg(8, 8)] * count)


def test_a_format_of_ones_own(photos):
    stoker.register_format(
        "copies", open_copies, description="Copies", detect=lambda p: p.startswith("my://")
    )
    assert stoker.formats()["copies"] == "Copies"
    assert len(stoker.Loader("my://anything")) == 2
    assert len(stoker.open(photos, "copies", count=5)) == 5
    assert len(stoker.open(photos)) == 23
    for taken in ("copies", "zip"):
        with pytest.raises(ValueError, match=f"already a format called '{taken}'"):
            stoker.register_format(taken, open_copies)


def test_entry_points_of_an_installed_package(tmp_path, monkeypatch):
    files = {
        "plug-1.dist-info/METADATA": b"Name: plug\nVersion: 1\n",
        "plug-1.dist-info/entry_points.txt": b"[stoker.formats]\na = absent:x\nb = plug:register\n",
        "plug.py": b"import stoker\ndef register(): stoker.register_format('plug', str.upper)\n",
    }
    monkeypatch.syspath_prepend(w.write_files(tmp_path, files))
    with pytest.warns(UserWarning, match="absent:x cannot be loaded"):
        assert stoker.open("x", "plug") == "X"


def test_errors_list_what_is_known(photos, tmp_path):
    names = ", ".join(stoker.formats())
    with pytest.raises(ValueError, match=f"no format 'tfrecord'; the known ones are {names}"):
        stoker.open(photos, "tfrecord")
    with pytest.raises(stoker.DataError, match=f"x.bin: .*{names}"):
        stoker.open(w.write_files(tmp_path, {"x.bin": bytes(range(256))}) / "x.bin")
    with pytest.raises(
        TypeError, match="format 'folder', which has no option 'spilt'; it takes split"
    ):
        stoker.open(photos, spilt="train")


@pytest.mark.parametrize("name", list(stoker.formats()))
def test_the_wrong_format_gives_an_error_that_names_the_path(name, tmp_path):
    w.write_files(tmp_path, {"some.bin": bytes(range(256))})
    for path in (tmp_path, tmp_path / "some.bin", tmp_path / "nothing"):
        with pytest.raises((stoker.DataError, ValueError), match=path.name):
            stoker.open(path, name)


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    path = w.write_parquet(tmp_path / "x", [(b"", 0)])
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match=r"pip install 'stoker\[parquet\]'"):
        stoker.open(path)
