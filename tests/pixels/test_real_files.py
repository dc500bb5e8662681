"""Equality with torchvision on files that other people saved."""

import csv

import pytest
import torch
from support import MEAN, STD, Records, check_epoch
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import stoker

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

TRAIN = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
EVALUATE = [T.Resize(256), T.CenterCrop(224)]
NORMALISE = [T.ToTensor(), T.Normalize(MEAN, STD)]
WORKLOADS = pytest.mark.parametrize(
    "steps", [TRAIN, EVALUATE, []], ids=["train", "evaluate", "whole"]
)
NARROW_SIXTEEN_BITS = "pil_16bit.cropped.tif"  # Pillow turns it white.


def odd_files(shared_data, readable):
    with open(shared_data / "odd.tsv", newline="") as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    chosen = [row for row in rows if (row["Pillow 13 reads it"] == "yes") == readable]
    chosen = [row for row in chosen if row["name"] != NARROW_SIXTEEN_BITS]
    return {row["name"]: (shared_data / "odd" / row["name"]).read_bytes() for row in chosen}


@pytest.mark.slow
@WORKLOADS
@pytest.mark.parametrize("folder", ["imagenet", "coco/val2017"])
def test_photos_equal_torchvision_on_with_and_without_an_index(shared_data, folder, steps, simd):
    # With threads, a sample of the next epoch could be loaded first, and the counts would vary.
    loader = stoker.Loader(shared_data / folder, transform=steps, seed=1, num_workers=0)
    check_epoch(loader, steps)
    assert loader.stats().index_misses == len(loader)
    check_epoch(loader, steps)
    assert loader.stats().index_hits >= 0.95 * len(loader)
    assert not loader.stats().pillow_reasons


@pytest.mark.slow
@WORKLOADS
def test_odd_files_equal_torchvision_on_with_and_without_an_index(shared_data, steps, simd):
    loader = stoker.Loader(Records(odd_files(shared_data, True).values()), transform=steps, seed=2)
    check_epoch(loader, steps)
    check_epoch(loader, steps)
    assert loader.stats().index_hits > 0


def test_a_file_that_uses_few_of_its_sixteen_bits_needs_a_range(shared_data):
    with pytest.raises(stoker.DataError, match=r"from 291 to 694.*value_range="):
        stoker.decode(shared_data / "odd" / NARROW_SIXTEEN_BITS)


def test_files_that_pillow_refuses_are_errors(shared_data):
    refused = odd_files(shared_data, False)
    assert refused
    for data in refused.values():
        with pytest.raises(stoker.DataError, match="record 0"):
            next(iter(stoker.Loader(Records([data]), transform=TRAIN)))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("pil_flower2.jpg", None),
        ("pil_sugarshack.mpo", None),
        ("jd_grayscale_16x24_sampling2x2.jpg", None),
        ("zune_sampling_factors.jpg", None),
        ("dali_440.jpg", None),
        ("exif_canon-ixus.jpg", None),
        ("exif_fujifilm-mx1700.jpg", None),
        ("exif_jolla.jpg", None),
        ("exif_landscape_6.jpg", None),
        ("jd_progressive3.jpg", None),
        ("jd_ycck.jpg", "CMYK JPEG"),
        ("jd_rgb.jpg", "RGB-coded JPEG"),
        ("dali_411.jpg", "unusual chroma subsampling"),
        ("dali_png.jpeg", None),
        ("turbo_monkey16.png", "16-bit PNG"),
        ("pil_hopper.bmp", "not a JPEG or PNG"),
    ],
)
def test_the_fast_decoder_takes_what_it_should_and_says_why_not(shared_data, name, reason):
    loader = stoker.Loader(Records([(shared_data / "odd" / name).read_bytes()]), transform=TRAIN)
    list(loader)
    assert loader.stats().pillow_reasons == ({reason: 1} if reason else {})


@pytest.mark.slow
def test_the_main_job_in_both_forms(shared_data):
    root, transform = shared_data / "imagenet", T.Compose(TRAIN + NORMALISE)
    wrapped = stoker.Loader(ImageFolder(root, transform), batch_size=64, shuffle=True, seed=3)
    by_path = stoker.Loader(root, batch_size=64, shuffle=True, transform=transform, seed=3)
    for (images, labels), (same_images, same_labels) in zip(wrapped, by_path, strict=True):
        assert torch.equal(images, same_images)
        assert torch.equal(labels, same_labels)
    assert "Python" not in wrapped.explain()
    check_epoch(wrapped, TRAIN + NORMALISE)


@pytest.mark.slow
def test_evaluation_batches_equal_dataloaders(shared_data):
    dataset = ImageFolder(shared_data / "imagenet", T.Compose(EVALUATE + NORMALISE))
    for ours, theirs in zip(stoker.Loader(dataset, 64), DataLoader(dataset, 64), strict=True):
        assert type(ours) is type(theirs)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)


def test_the_index_takes_at_most_four_percent(shared_data, cache):
    list(stoker.Loader(shared_data / "imagenet", 64, transform=TRAIN))
    index = sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())
    images = sum(file.stat().st_size for file in (shared_data / "imagenet").glob("*/*"))
    assert 0.02 < index / images <= 0.04
