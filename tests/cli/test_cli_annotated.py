"""`stoker info`, `check` and `preview` on data with masks, second images or files of boxes."""

import json

import numpy as np
import pytest
from annotated_data import labels, png, write_cityscapes, write_masks, write_voc, write_yolo
from PIL import Image
from torchvision.transforms import v2
from typer.testing import CliRunner
from writers import write_files

import stoker
from stoker._cli import app

GREY = np.full((64, 64, 3), 90, np.uint8)


def facts(*arguments, code=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("write", "format", "targets", "counts"),
    [
        (write_masks, "masks", {"mask": 5}, {"0": 5, "1": 5, "2": 5, "255": 5}),
        (write_cityscapes, "cityscapes", {"mask": 3}, {"car": 3, "sky": 0}),
        (write_yolo, "yolo", {"boxes": 3}, {"cat": 1, "dog": 1}),
    ],
)
def test_info_counts_the_classes(tmp_path, write, format, targets, counts):
    found = facts("info", write(tmp_path))
    assert (found["format"], found["splits"][0]["targets"]) == (format, targets)
    assert found["splits"][0]["class_counts"].items() >= counts.items()


def test_check_lists_each_bad_mask(tmp_path):
    bad = {"01": png(labels(9, 9)), "02": b"", "03": png(np.full((30, 43, 3), (9, 0, 0), np.uint8))}
    root = write_files(write_masks(tmp_path), {f"masks/{n}.png": data for n, data in bad.items()})
    found = facts("check", root, code=1)["unreadable"]
    assert [each["name"] for each in found] == [f"{root}/images/{name}.jpg" for name in bad]
    for each, name, cause in zip(found, bad, ["9 x 9", "empty", "in colour"], strict=True):
        assert f"{root}/masks/{name}.png" in each["detail"]
        assert cause in each["detail"]


def test_check_does_not_take_trainval_for_a_leak(tmp_path):
    found = facts("check", write_voc(tmp_path), "-o", "task=segmentation", "--strict")
    assert [each["split"] for each in found["splits"]] == ["train", "val"]


def colours_in(sheet):
    return {colour for count, colour in sheet.convert("RGB").getcolors(1 << 24) if count > 900}


@pytest.mark.parametrize("label", [1, 255])
def test_preview_tints_what_the_mask_marks(tmp_path, label):
    found = []
    for value in (0, label):
        mask = np.tile(np.array([0, value], np.uint8).repeat(32), (64, 1))
        root = write_files(tmp_path / "data", {"images/a.png": png(GREY), "masks/a.png": png(mask)})
        assert facts("preview", root, "--out", tmp_path / "x.png", "--eval")["samples"]
        found.append(colours_in(Image.open(tmp_path / "x.png")))
    assert (90, 90, 90) in found[0] & found[1]
    assert len(found[1] - found[0]) == 1


def test_preview_shows_a_second_image_beside_the_first(tmp_path):
    root = write_files(tmp_path, {"dark/a.png": png(GREY), "light/a.png": png(2 * GREY)})
    loader = stoker.Loader(
        stoker.open(root, images="dark", targets="light"), transform=v2.ToImage()
    )
    assert colours_in(loader.preview(0, 0)) >= {(90, 90, 90), (180, 180, 180)}
