"""The training scripts, and the benchmark that is built on one of them."""

import re
import runpy
import sys

import numpy as np
import pytest
import torch
from annotated_data import png
from support import ROOT, encode, noise, torchrun, write_photos
from writers import write_files, zip_of


def run(script, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    runpy.run_path(str(ROOT / script), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.slow
def test_the_cifar_example_learns(shared_data, monkeypatch, capsys):
    arguments = shared_data / "cifar10-sample.zip", "--epochs=2", "--width=8"
    output = run("examples/train_cifar.py", monkeypatch, capsys, *arguments)
    _, accuracy = re.findall(r"accuracy ([\d.]+)%", output)
    assert float(accuracy) > 25  # Chance is 10.


@pytest.mark.slow
def test_the_segmentation_example_learns(tmp_path, monkeypatch, capsys):
    """It can learn only if each mask stays on its image, since the squares lie anywhere."""
    colours = np.array([(40, 40, 40), (170, 40, 40), (40, 40, 170)], np.uint8)
    for i in range(40):
        mask = np.random.default_rng(i).integers(0, 3, (2, 3), np.uint8).repeat(20, 0).repeat(20, 1)
        image = encode(colours[mask] + noise(60, 40, i) // 4)
        files = {f"images/{i}.jpg": image, f"masks/{i}.png": png(mask)}
        write_files(tmp_path / ("train" if i < 32 else "val"), files)
    flags = "--classes=3", "--size=32", "--epochs=12", "--batch-size=8", "--width=8"
    output = run("examples/train_segmentation.py", monkeypatch, capsys, tmp_path, *flags)
    assert float(re.findall(r"mean IoU ([\d.]+)%", output)[-1]) > 65  # Chance is 20.


def test_the_accuracy_benchmark_trains_under_both_loaders(tmp_path, monkeypatch, capsys):
    for split in ("train", "test"):
        dark = {f"dark/{i}.jpg": encode(noise(32, 32, i) // 4) for i in range(4)}
        light = {f"light/{i}.jpg": encode(255 - noise(32, 32, i) // 4) for i in range(4)}
        write_files(tmp_path / "data" / split, dark | light)
    arguments = zip_of(tmp_path / "data", tmp_path / "data.zip"), "--seeds=2"
    _, *rows = run("benchmarks/accuracy.py", monkeypatch, capsys, *arguments).splitlines()
    assert [row.split()[:3] for row in rows] == [
        ["stoker", "100.0", "0.0"],
        ["DataLoader", "100.0", "0.0"],
    ]


@pytest.mark.slow
def test_imagenet_stopped_mid_epoch_on_two_ranks_ends_with_the_same_weights(tmp_path):
    """The model has dropout and batch normalisation. An epoch has three steps."""
    write_photos(tmp_path / "data/train", 26)
    write_photos(tmp_path / "data/val", 9, seed=1)
    flags = ["--model=mobilenet_v3_small", "--resolution=32", "--batch-size=4", "--epochs=3"]
    flags += ["--recipe=timm", "--save-every=4", f"--pack={tmp_path / 'packs'}"]
    job = torchrun(2, "stopped.py", 6, tmp_path / "data", tmp_path, *flags)
    assert job.returncode == 0, job.stderr

    names = "unbroken", "stopped", "resumed"
    unbroken, stopped, resumed = (torch.load(tmp_path / name / "checkpoint.pt") for name in names)
    assert (stopped["loader"]["epoch"], stopped["loader"]["position"]) == (1, 8)
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)
    assert not torch.equal(*(run["model"]["classifier.0.weight"] for run in (stopped, resumed)))
    scores = re.findall(r"epoch \d: \d of 9 right", job.stdout)
    assert (len(scores), scores[3:]) == (6, scores[:3])
