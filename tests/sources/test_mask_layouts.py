"""Images that have masks or second images, in the layouts in which people keep them."""

import json
import re
import zipfile

import numpy as np
import pytest
import torch
from annotated_data import (
    labels,
    palette_png,
    png,
    write_cityscapes,
    write_masks,
    write_voc,
)
from PIL import Image
from support import encode, make_jpeg, noise, targets
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2
from writers import tar_of, write_files, zip_of

import stoker

JPEG = make_jpeg(40, 30)
LABELS = labels(40, 30, values=(0, 1, 2))
COLOURS = [(0, 0, 0), (128, 0, 0), (0, 128, 64)]

pytestmark = pytest.mark.filterwarnings("error")


def check(source, numbers):
    """Checks that the samples are these of `write_masks`."""
    assert [image.width - 40 for image, _ in source] == list(numbers)
    for (_, mask), i in zip(source, numbers, strict=True):
        assert (type(mask), mask.dtype) == (tv_tensors.Mask, torch.uint8)
        assert np.array_equal(mask, labels(40 + i, 30, i))


def with_mask(root, mask, name="a.png"):
    return write_files(root, {"images/a.jpg": JPEG, f"masks/{name}": mask})


def test_a_batch_is_images_and_masks(tmp_path):
    steps = [v2.CenterCrop(20), v2.ToImage()]
    images, masks = next(iter(stoker.Loader(write_masks(tmp_path), 5, transform=steps)))
    assert (images.shape, masks.shape) == ((5, 3, 20, 20), (5, 20, 20))
    for i, mask in enumerate(masks):
        assert torch.equal(mask, steps[0](tv_tensors.Mask(labels(40 + i, 30, i))))


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("Image/{}.JPG", "Mask/{}.PNG"),
        ("imgs/{}.jpg", "masks/{}_mask.png"),
        ("img/{}_sat.jpg", "gt/{}_mask.png"),
        ("images/img_{}.jpg", "labels/mask_{}.png"),
        ("images/ISIC_{}.jpg", "GroundTruth/ISIC_{}_segmentation.png"),
        ("images/a.{}.jpg", "masks/a.{}.jpg.png"),
        ("images/A{}.jpg", "masks/a{}.png"),
        ("images/caf\u00e9{}.jpg", "masks/cafe\u0301{}.png"),
        ("images/{}/0.jpg", "masks/{}/0.png"),
        ("images/images/{}.jpg", "masks/masks/{}.png"),
        ("Kvasir-SEG/images/{}.jpg", "Kvasir-SEG/masks/{}.png"),
        ("images/{}.jpg", "annotations/trimaps/{}.png"),
        ("train/{}.jpg", "train_masks/{}_mask.png"),
    ],
)
def test_files_are_paired_by_name(tmp_path, images, masks):
    root = write_masks(tmp_path / "data", 3, images, masks)
    folder = (root / masks.format("00")).parent
    write_files(folder, {"._00.png": b"", "Thumbs.db": b"", ".DS_Store": b""})
    write_files(root, {"__MACOSX/images/._00.jpg": b"", "README.md": b""})
    check(stoker.open(root), range(3))


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("SPLIT/images", "SPLIT/masks"),
        ("images/SPLIT", "masks/SPLIT"),
        ("SPLIT_images", "SPLIT_masks"),
        ("SPLIT", "SPLITannot"),
        ("img_dir/SPLIT", "ann_dir/SPLIT"),
        ("images/SPLIT", "masks"),
    ],
)
def test_splits_are_found_in_folders_and_archives(tmp_path, images, masks):
    root = tmp_path / "data"
    for split, count, first in (("train", 3, 0), ("val", 2, 3)):
        names = (name.replace("SPLIT", split) for name in (images + "/{}.jpg", masks + "/{}.png"))
        write_masks(root, count, *names, first)
    deflated = zip_of(root, tmp_path / "x.zip", zipfile.ZIP_DEFLATED)
    for data in (root, deflated, tar_of(root, tmp_path / "x.tar")):
        check(stoker.open(data, split="train"), range(3))
        check(stoker.open(data, "masks", split="validation"), [3, 4])
        with pytest.raises(stoker.DataError, match="pass split='train' or split='val'"):
            stoker.open(data)
        with pytest.raises(stoker.DataError, match="there is no split 'test'"):
            stoker.open(data, split="test")


def test_lists_of_names_are_splits(tmp_path):
    lists = {
        "train.txt": "\ufeff02\r\n00 \r\n\r\n".encode(),
        "splits/val.txt": "images\\01.jpg masks\\01.png\n".encode("utf-16"),
    }
    root = write_files(write_masks(tmp_path), lists)
    check(stoker.open(root, split="train"), [2, 0])
    check(stoker.open(root, split="val"), [1])
    (root / "train.txt").write_text("00\n77\n")
    with pytest.raises(stoker.DataError, match=r"train\.txt: line 2 names 77, and there is no"):
        stoker.open(root, split="train")


def test_a_table_beside_the_folders_does_not_hide_the_masks(tmp_path):
    table = b"file_name,mask\nimages/00.jpg,00.png\nimages/01.jpg,01.png\n"
    check(stoker.open(write_files(write_masks(tmp_path, 2), {"metadata.csv": table})), range(2))


def test_a_coco_file_comes_before_folders_of_masks(tmp_path):
    coco = {
        "images": [{"id": 1, "file_name": "00.jpg", "width": 40, "height": 30}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}],
        "categories": [{"id": 1, "name": "cat"}],
    }
    root = write_files(write_masks(tmp_path, 1), {"annotations.json": json.dumps(coco).encode()})
    assert stoker.open(root)[0][1]["boxes"].tolist() == [[1, 2, 4, 6]]
    check(stoker.open(root, masks="masks"), [0])


def test_unusual_names_are_given(tmp_path):
    root = write_masks(tmp_path, 2, "scans/{}.jpg", "1st_manual/{}_manual1.png")
    with pytest.raises(stoker.DataError, match="pass suffix='_manual1'"):
        stoker.open(root, masks="1st_manual")
    check(stoker.open(root, masks="1st_manual", suffix="_manual1"), range(2))
    with pytest.raises(TypeError, match="masks must be a folder's name"):
        stoker.open(root, "masks", masks=True)
    root = write_masks(tmp_path / "other", 2, "photos/{}.jpg")
    with pytest.raises(stoker.DataError, match="pass images= the name"):
        stoker.open(root, "masks")
    check(stoker.open(root, images="photos"), range(2))


def test_an_image_without_a_mask_names_both_files(tmp_path):
    root = write_masks(tmp_path, masks="masks/{}_mask.png")
    (root / "masks/03_mask.png").unlink()
    expected = f"{root}/images/03.jpg has no mask: there is no {root}/masks/03_mask.png"
    with pytest.raises(stoker.DataError, match=re.escape(expected)):
        stoker.open(root)
    (root / "images/03.jpg").unlink(), (root / "images/00.jpg").unlink()
    check(stoker.open(root), [1, 2, 4])


@pytest.mark.parametrize("steps", [[v2.Resize((8, 8))], [lambda *pair: pair]])
def test_a_mask_of_another_size_names_both_files(tmp_path, steps):
    source = stoker.open(with_mask(tmp_path, png(labels(20, 15))))
    message = r"images/a\.jpg.*40 x 30.*masks/a\.png is 20 x 15"
    with pytest.raises(stoker.DataError, match=message):
        source[0]
    with pytest.raises(stoker.DataError, match=message):
        list(stoker.Loader(source, transform=steps, num_workers=0))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("masks/00_mask.png", r"could have 00\.png or 00_mask\.png as its mask"),
        ("images/00.png", r"could be the mask of images/00\.jpg or of images/00\.png"),
        ("labels/00.png", "pass masks='labels' or masks='masks'"),
        ("img/00.png", "pass images='images' or images='img'"),
    ],
)
def test_nothing_is_guessed(tmp_path, other, message):
    with pytest.raises(stoker.DataError, match=message):
        stoker.open(write_files(write_masks(tmp_path, 1), {other: png(LABELS)}))


def test_folders_that_may_be_classes_are_joined_only_on_request(tmp_path):
    for first, name in enumerate(["covid", "normal"]):
        write_masks(tmp_path / name, 1, first=first)
    with pytest.raises(stoker.DataError, match="covid/masks/ seems to hold labels"):
        stoker.open(tmp_path)
    assert targets(stoker.open(tmp_path, labels="folders")) == [0, 1]
    check(stoker.open(tmp_path, "masks"), range(2))


@pytest.mark.parametrize(
    "names",
    ["mask no_mask", "label bottle", "with_mask without_mask", "gt sedan", "seg truth train"],
)
def test_class_folders_stay_classes(tmp_path, names):
    source = stoker.open(write_files(tmp_path, {f"{n}/0.png": png(LABELS) for n in names.split()}))
    assert [(source.name(i), y) for i, y in enumerate(targets(source))] == (
        datasets.ImageFolder(tmp_path).samples
    )


def test_masks_among_the_images_are_read_on_request(tmp_path):
    root = write_masks(tmp_path, 2, "{}.jpg", "{}_mask.png")
    assert targets(stoker.open(root)) == [-1] * 4
    check(stoker.open(root, "masks"), range(2))
    write_files(root, {"mask_worn.jpg": JPEG})
    with pytest.raises(stoker.DataError, match=r"mask_worn\.jpg is named like a mask"):
        stoker.open(root, "masks")


def test_roboflows_export(tmp_path):
    for first, split in enumerate(["train", "valid"]):
        name = split + "/mask_{}_jpg.rf.3fa9"
        write_masks(tmp_path, 1, name + ".jpg", name + "_mask.png", first)
        (tmp_path / split / "_classes.csv").write_text(
            "Pixel Value, Class\n0, background\n1, crack"
        )
    for source in (stoker.open(tmp_path, split="val"), stoker.open(tmp_path / "valid")):
        check(source, [1])
        assert source.classes == ["background", "crack"]


@pytest.mark.parametrize(
    ("file", "name", "expected"),
    [
        (palette_png(LABELS), "a.png", LABELS),
        (png(np.dstack([LABELS] * 3)), "a.png", LABELS),
        (png(np.dstack([*[LABELS] * 3, LABELS * 0 + 255])), "a.png", LABELS),
        (png(LABELS > 0), "a.png", LABELS > 0),
        (png((LABELS > 0) * np.uint8(255)), "a.png", (LABELS > 0) * 255),
        (png(LABELS * np.uint16(1000)), "a.png", LABELS * np.uint16(1000)),
        (encode(LABELS, "TIFF"), "a.tif", LABELS),
        (encode(LABELS, "BMP"), "a.bmp", LABELS),
    ],
    ids=["palette", "grey as RGB", "RGBA", "1 bit", "0 and 255", "16 bits", "TIFF", "BMP"],
)
def test_a_mask_holds_what_its_file_stores(tmp_path, file, name, expected):
    source = stoker.open(with_mask(tmp_path, file, name))
    assert np.array_equal(source[0][1], expected)
    _, masks = stoker.Loader(source, transform=v2.PILToTensor()).batch_at(0, 0)
    assert np.array_equal(masks[0], expected)


def test_colours_need_their_labels(tmp_path):
    root = with_mask(tmp_path, png(np.array(COLOURS, np.uint8)[LABELS]))
    with pytest.raises(stoker.DataError, match=r"masks/a\.png is in colour; pass mask_labels="):
        stoker.open(root)
    for given in (COLOURS, np.array(COLOURS), dict(zip(COLOURS, range(3), strict=True))):
        assert np.array_equal(stoker.open(root, mask_labels=given)[0][1], LABELS)
    with pytest.raises(stoker.DataError, match=r"a\.png.*\(0, 128, 64\) is that of no class"):
        stoker.open(root, mask_labels=COLOURS[:2])[0]
    with pytest.raises(ValueError, match="mask_labels must give a whole number"):
        stoker.open(root, mask_labels=["sky", "road"])


def test_black_and_white_becomes_0_and_1_on_request(tmp_path):
    expected = (labels(40, 30, values=(0, 1))).astype(np.uint8)
    root = with_mask(tmp_path / "png", png(expected * 255))
    assert np.array_equal(stoker.open(root, mask_labels={255: 1})[0][1], expected)
    root = with_mask(tmp_path / "jpeg", encode(np.dstack([expected * 255] * 3)), "a.jpg")
    with pytest.raises(stoker.DataError, match=r"masks/a\.jpg is a JPEG.*threshold=128"):
        stoker.open(root)
    loader = stoker.Loader(stoker.open(root, threshold=128), transform=v2.PILToTensor())
    assert np.array_equal(loader.batch_at(0, 0)[1][0], expected)
    (root / "masks/a.jpg").rename(root / "masks/a.png")
    with pytest.raises(stoker.DataError, match=r"masks/a\.png: it is a JPEG"):
        list(stoker.Loader(root, transform=v2.PILToTensor()))


def test_a_state_does_not_fit_other_labels(tmp_path):
    root = write_masks(tmp_path)
    state = stoker.Loader(root).state_dict()
    with pytest.raises(ValueError, match="label"):
        stoker.Loader(stoker.open(root, mask_labels={255: 0})).load_state_dict(state)


def test_second_images(tmp_path):
    pixels = {name: noise(24, 16, seed) for seed, name in enumerate(["noisy", "clean"])}
    root = write_files(tmp_path, {f"{name}/a.png": png(each) for name, each in pixels.items()})
    assert stoker.open(root).classes == ["clean", "noisy"]
    steps = [v2.RandomHorizontalFlip(1), v2.PILToTensor()]
    source = stoker.open(root, images="noisy", targets="clean")
    batch = stoker.Loader(source, transform=steps).batch_at(0, 0)
    for ours, expected in zip(batch, pixels.values(), strict=True):
        assert np.array_equal(ours[0].permute(1, 2, 0), expected[:, ::-1])


def check_equal(ours, theirs):
    assert len(ours) == len(theirs) > 0
    for (image, mask), (expected_image, expected_mask) in zip(ours, theirs, strict=True):
        assert np.array_equal(image, expected_image)
        assert np.array_equal(mask, expected_mask)


@pytest.mark.parametrize("split", ["train", "val", "trainval"])
def test_voc_equals_torchvision(tmp_path, split):
    year = write_voc(tmp_path / "data")
    theirs = datasets.VOCSegmentation(tmp_path / "data", image_set=split)
    for path in (year, tmp_path / "data", tar_of(year.parent, tmp_path / "VOCtrainval.tar")):
        check_equal(ours := stoker.open(path, split=split, task="segmentation"), theirs)
        assert (len(ours.classes), ours.classes[15]) == (21, "person")
    with pytest.raises(stoker.DataError, match="pass task='segmentation' or task='detection'"):
        stoker.open(year, split=split)
    objects = stoker.open(year, split=split, masks="SegmentationObject")
    assert objects[0][1].unique().tolist() == [0, 1, 2, 255]


def test_two_years_of_voc_are_not_joined(tmp_path):
    write_voc(tmp_path).rename(tmp_path / "VOCdevkit/VOC2007")
    write_voc(tmp_path)
    with pytest.raises(stoker.DataError, match="open one of VOC2007, VOC2012"):
        stoker.open(tmp_path / "VOCdevkit", "voc", split="train")


def test_cvats_export_gives_the_labels_of_its_colours(tmp_path):
    rows = [f"{name}:{r},{g},{b}::" for name, (r, g, b) in zip("xyz", COLOURS, strict=True)]
    files = {
        "JPEGImages/a.jpg": JPEG,
        "SegmentationClass/a.png": png(np.array(COLOURS, np.uint8)[LABELS]),
        "SegmentationObject/a.png": png(LABELS),
        "ImageSets/Segmentation/default.txt": b"a\n",
        "labelmap.txt": "\n".join(["# label:color_rgb:parts:actions", *rows]).encode(),
    }
    source = stoker.open(write_files(tmp_path, files))
    assert source.classes == ["x", "y", "z"]
    assert np.array_equal(source[0][1], LABELS)


def test_cityscapes_equals_torchvision(tmp_path):
    theirs = datasets.Cityscapes(write_cityscapes(tmp_path), "train", target_type="semantic")
    theirs.images.sort(), theirs.targets.sort()
    check_equal(ours := stoker.open(tmp_path, split="train"), theirs)
    assert (len(ours.classes), ours.classes[26]) == (34, "car")
    trained = stoker.open(tmp_path, split="train", train_ids=True)
    table = np.zeros(34, np.uint8)
    table[[0, 7, 8, 24, 26, 33]] = 255, 0, 1, 11, 13, 18
    check_equal(trained, [(image, table[np.array(mask)]) for image, mask in theirs])
    assert (len(trained.classes), trained.classes[13]) == (19, "car")
    next(tmp_path.glob("gtFine/val/*/*_labelIds.png")).unlink()
    with pytest.raises(
        stoker.DataError, match=r"leftImg8bit\.png has no mask.*019_gtFine_labelIds"
    ):
        stoker.open(tmp_path, split="val")


def test_cityscapes_unpacked_into_a_folder_for_each_archive(tmp_path):
    write_cityscapes(tmp_path / "whole")
    for name in ("gtFine", "leftImg8bit"):
        (folder := tmp_path / "data" / f"{name}_trainvaltest").mkdir(parents=True)
        (tmp_path / "whole" / name).rename(folder / name)
    (mask,) = tmp_path.glob("data/*/gtFine/val/*/*_labelIds.png")
    assert np.array_equal(stoker.open(tmp_path / "data", split="val")[0][1], Image.open(mask))


def test_ade20k(tmp_path):
    root = tmp_path / "ADEChallengeData2016"
    for split, word, count, first in (("training", "train", 2, 0), ("validation", "val", 1, 2)):
        name = f"{split}/ADE_{word}_000000{{}}"
        write_masks(root, count, f"images/{name}.jpg", f"annotations/{name}.png", first)
    info = "Idx\tRatio\tTrain\tVal\tName\n1\t0.2\t116\t11\twall\n2\t0.1\t60\t6\tpalm, palm tree"
    write_files(root, {"objectInfo150.txt": info.encode(), "sceneCategories.txt": b"ADE_val_1 bar"})
    check(stoker.open(tmp_path, split="train"), range(2))
    check(source := stoker.open(root, split="val"), [2])
    assert source.classes == ["other", "wall", "palm, palm tree"]


def test_an_empty_folder_of_masks_names_both_files(tmp_path):
    (write_masks(tmp_path, 1) / "masks/00.png").unlink()
    with pytest.raises(stoker.DataError, match=r"images/00\.jpg has no mask.*masks/00\.png"):
        stoker.open(tmp_path)


def test_cityscapes_takes_other_labels(tmp_path):
    source = stoker.open(write_cityscapes(tmp_path), split="val", mask_labels={7: 1, 8: 1})
    assert source[0][1].unique().tolist() == [0, 1, 24, 26, 33]
    assert source.classes == []
