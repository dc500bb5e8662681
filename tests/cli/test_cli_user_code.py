"""`stoker bench` and `stoker preview` with the user's own dataset or transform."""

import json
import os
import re
import sys

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import stoker
from stoker._cli import agreement, app, timing

SCRIPT = """
import argparse, glob, os, random
import albumentations as A, numpy as np, torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

argparse.ArgumentParser().parse_args()
print("a script may print")

augment = T.Compose([T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor()])
evaluate = T.Compose([T.Resize((16, 16)), T.ToTensor()])
arrays = A.Compose([A.Resize(16, 16)])
folder = ImageFolder("photos", augment)
both = folder, folder

def build(size):
    return T.Compose([T.Resize((size, size)), T.ToTensor()])

def builder(training):
    return augment

def shrink(image):
    return T.functional.to_tensor(image.resize((8, 8)))

class Own(Dataset):
    def __init__(self, root, transform=evaluate):
        self.files, self.transform = sorted(glob.glob(f"{root}/*/*")), transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB")
        return {"image": self.transform(image), "name": self.files[index], "gap": float("nan")}

class Ragged(Own):
    def __getitem__(self, index):
        return super().__getitem__(index)["image"], torch.ones(index), index

class Unseeded(Own):
    def __getitem__(self, index):
        return super().__getitem__(index)["image"], os.urandom(4)

class Broken(Own):
    def __getitem__(self, index):
        return {}["label"]

class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield from (evaluate(image) for image, _ in ImageFolder("photos"))

def make():
    return Own("photos")

def loader():
    return DataLoader(Ragged("photos"), 3, collate_fn=lambda samples: tuple(zip(*samples)))

def failing():
    return 1 / 0
"""


@pytest.fixture(autouse=True)
def _project(photos, tmp_path, monkeypatch):
    (tmp_path / "photos").symlink_to(photos)
    (tmp_path / "own_script.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(timing, "_MIN_SECONDS", 0.001)
    monkeypatch.setattr(timing, "_SETTLE_SECONDS", 0)
    yield
    sys.modules.pop("own_script", None)


def run(*arguments, code=0):
    result = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


def bench(*arguments, code=0):
    return run("bench", "--images=6", "--rounds=1", "--workers=1", *arguments, code=code)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "compared"),
    [
        (["own_script:folder"], "pixels"),
        (["own_script:folder", "--transform", "own_script:build(8)"], "batches"),
        (["own_script:evaluate"], "batches"),
        (["./own_script.py:make"], "batches"),
        (["own_script:Ragged(root='photos')"], "batches"),
        (["own_script:Unseeded('photos')"], "types"),
        (["own_script:loader"], "batches"),
        (["own_script:Stream", "--batch-size=2"], "batches"),
        (["photos", "--transform", "own_script:shrink"], "batches"),
        (["photos", "--transform", "own_script:arrays"], "batches"),
    ],
)
def test_bench_times_both_loaders_and_checks_what_it_can(arguments, compared):
    facts = bench(*arguments)
    assert (facts["results"]["compared"], facts["results"]["difference"]) == (compared, "")
    assert [rate["work"] for rate in facts["rates"]] == ["later epochs", "first epoch"]
    assert facts["images"] == 6
    assert facts["batches_are_lists"] == ("Ragged" in arguments[0])
    assert (facts["batch_size"] == 3) == ("loader" in arguments[0])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "place"), [("make", "batch['image']"), ("folder", "batch[0]")])
def test_bench_fails_if_stoker_makes_other_pixels(name, place, monkeypatch):
    taken = agreement._taken

    def spoiled(loader, count):
        batches = taken(loader, count)
        if isinstance(loader, stoker.Loader) and loader._state.options.lazy_images:
            batches[-1][place][-1, 0, 0, 0] += 0.5
        return batches

    monkeypatch.setattr(agreement, "_taken", spoiled)
    results = bench(f"own_script:{name}", code=1)["results"]
    assert results["difference"] == f"{place} is off by up to 0.5"


def test_preview_draws_what_a_loader_of_that_code_makes():
    options = ["--out", "x.png", "--images", "3", "--seed", "5"]
    for arguments in (["own_script:folder"], ["photos", "--transform", "own_script:augment"]):
        run("preview", *arguments, *options)
        expected = stoker.Loader(sys.modules["own_script"].folder, 3, True, seed=5).preview()
        assert np.array_equal(Image.open("x.png"), expected)
    for name in ("make", "Ragged('photos')", "loader", "Stream"):
        assert len(run("preview", f"own_script:{name}", *options)["samples"]) == 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bench own_scrip:folder", "no module 'own_scrip' in .*; did you mean own_script?"),
        ("bench own_script:folders", "nothing called 'folders'; did you mean folder?"),
        ("preview own_script:augment --out x.png", "path, and --transform own_script:augment"),
        ("bench own_script:both", "tuple, and not a dataset"),
        ("bench own_script:Own", "missing a required argument: 'root'; arguments are given as"),
        ("bench own_script:Own(photos)", "must be literals"),
        ("bench own_script:Own('nowhere')", "has no samples"),
        ("bench own_script:failing", r"own_script.py:\d+: ZeroDivisionError"),
        ("bench own_script:Broken('photos')", r"own_script.py:\d+: KeyError: 'label'"),
        ("bench photos --transform augment", "expected module:name"),
        ("bench photos --transform own_script:folder", "ImageFolder, and not a transform"),
        ("bench photos --transform own_script:builder", "if it makes the transform"),
        ("preview photos --out x.png --transform own_script:builder", "if it makes the transform"),
        ("bench needs_more:x", "needs_more.py:1: ModuleNotFoundError: .*no_such_package"),
        ("bench exits:x", "ended the program; put"),
        ("bench json:x", "json.py has the name of a module that is already in use"),
    ],
)
def test_a_mistake_says_what_to_change(line, words, tmp_path):
    (tmp_path / "needs_more.py").write_text("import no_such_package")
    (tmp_path / "exits.py").write_text("raise SystemExit")
    (tmp_path / "json.py").write_text("x = 1")
    assert re.search(words, run(*line.split(), "--images=2", code=1)["error"])


@pytest.mark.parametrize(
    "line",
    [
        "bench own_script:folder --recipe timm",
        "bench own_script:folder --split val",
        "preview photos --out x.png --transform own_script:augment --eval",
    ],
)
def test_an_option_that_would_do_nothing_is_refused(line):
    assert CliRunner().invoke(app, line.split()).exit_code == 2


def test_data_whose_name_looks_like_code_is_data():
    os.rename("photos", "own_script:folder")
    assert run("preview", "own_script:folder", "--out", "x.png", "--images=1")["recipe"]
    assert "own_script" not in sys.modules
