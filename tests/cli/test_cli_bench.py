"""`stoker bench`."""

import json
import re

import pytest
import writers as w
from PIL import Image
from support import encode, make_jpeg, noise
from typer.testing import CliRunner

import stoker
from stoker._cli import app, timing
from stoker._cli.workloads import Workload


@pytest.fixture(autouse=True)
def _short_timings(monkeypatch):
    monkeypatch.setattr(timing, "_MIN_SECONDS", 0.01)
    monkeypatch.setattr(timing, "_SETTLE_SECONDS", 0)


def bench(*arguments):
    options = ["--images", "8", "--batch-size", "4", "--rounds", "1", "--workers", "1"]
    return CliRunner().invoke(app, ["bench", *map(str, arguments), *options])


@pytest.mark.slow
def test_with_no_path_it_uses_synthetic_photos_and_says_so(cache):
    result = bench()
    assert result.exit_code == 0
    assert "8 synthetic JPEGs" in result.output
    assert len(re.findall(r"\d\.\dx", result.output)) == 4
    assert "all 24 images compared are identical" in result.output
    assert list(cache.iterdir()) == []


@pytest.mark.slow
def test_a_flat_folder_whose_name_looks_like_markup(tmp_path):
    root = tmp_path / "[bold]x"
    root.mkdir()
    (root / "a.jpg").write_bytes(encode(Image.new("CMYK", (80, 60))))
    result = bench(root)
    assert result.exit_code == 0
    assert "[bold]x" in result.output
    assert "1 decoded by Pillow: CMYK JPEG" in result.output


@pytest.mark.slow
def test_other_pixels_are_reported_and_fail(photos, monkeypatch):
    redo = Workload.redo
    monkeypatch.setattr(Workload, "redo", lambda *arguments: redo(*arguments).flip(1))
    result = bench(photos)
    assert result.exit_code == 1
    assert "24 of 24 images differ" in result.output


def test_a_users_mistake_is_one_line(tmp_path):
    missing = bench(tmp_path / "missing")
    (tmp_path / "bad.jpg").write_text("not a picture")
    for result, text in [(missing, "nothing at that path"), (bench(tmp_path), "bad.jpg")]:
        assert result.exit_code == 1
        assert re.fullmatch(f"error: .*{text}.*\n", result.output)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "compared"), [("cifar", 16), ("imagenet", 16), ("timm", 8)])
def test_a_recipe_on_a_container(photos, tmp_path, recipe, compared):
    path = w.zip_of(photos, tmp_path / "x.zip")
    result = bench(path, "--recipe", recipe, "--resolution", 32, "--json")
    facts = json.loads(result.stdout)
    assert result.exit_code == 0
    assert (facts["pixels"]["compared"], facts["pixels"]["different"]) == (compared, 0)
    assert facts["pixels"]["not_compared"] == ["timm, training"] * (recipe == "timm")
    assert [rate["work"].removeprefix(recipe) for rate in facts["rates"]] == [
        ", training",
        ", training, first epoch",
        ", evaluation",
    ]


@pytest.mark.slow
def test_grey_pixels_and_ragged_targets_and_a_pack_through_its_own_reader(photos, tmp_path):
    mnist = w.write_mnist(tmp_path / "mnist", noise(28, 28).transpose(2, 0, 1), [0, 1, 2])
    samples = [{"__key__": str(i), "jpg": make_jpeg(40, 30), "json": [1] * i} for i in range(3)]
    w.write_shard(tmp_path / "x.tar", samples)
    stoker.pack(photos, tmp_path / "pack")
    for path in (mnist, tmp_path / "x.tar", tmp_path / "pack"):
        result = bench(path, "--recipe", "cifar", "--json")
        assert (result.exit_code, json.loads(result.stdout)["baseline"]) == (0, "stoker.open")
