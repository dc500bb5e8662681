"""Several views of one image."""

import pytest
import torch
from support import MEAN, STD, check_native, native_loader, varied_images
from timm.data import AugMixDataset, create_transform
from timm.data.loader import fast_collate
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from stoker import ops

NORMALISE = [T.ToTensor(), T.Normalize(MEAN, STD)]
V2_NORMALISE = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
CONTRASTIVE = [
    T.RandomResizedCrop(48, (0.2, 1)),
    T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
    T.RandomGrayscale(0.2),
    T.RandomHorizontalFlip(),
    *NORMALISE,
]


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0)


def test_two_crops_from_one_read(real_photos, simd):
    steps = [ops.Views(CONTRASTIVE, T.Compose(CONTRASTIVE))]
    check_native(real_photos, steps, batch_size=7)
    loader = native_loader(real_photos, steps, len(real_photos))
    (((first, second), _),) = loader
    assert not any(torch.equal(a, b) for a, b in zip(first, second, strict=True))
    stats = loader.stats()
    assert stats.index_hits + stats.index_misses <= len(real_photos)


@pytest.mark.parametrize("channels_last", [False, True])
def test_views_may_differ_in_size_type_and_channels(channels_last):
    views = ops.Views([T.RandomResizedCrop(3), T.Grayscale()], CONTRASTIVE, T.CenterCrop((5, 9)))
    steps = [T.ColorJitter(0.3, 0.3), views]
    check_native(varied_images(), steps, batch_size=5, channels_last=channels_last)


def test_views_of_no_fixed_size():
    check_native(varied_images(), [ops.Views(None, T.Resize(9), [T.Pad(2), T.ToTensor()])])


@pytest.mark.parametrize(
    ("steps", "in_python"),
    [
        ([v2.FiveCrop((50, 61)), *V2_NORMALISE, v2.ToPureTensor()], 0),
        ([v2.TenCrop(51, vertical_flip=True), *V2_NORMALISE], 0),
        ([*NORMALISE, T.TenCrop(51)], 0),
        ([T.TenCrop(50), T.Lambda(lambda crops: torch.stack([*map(T.ToTensor(), crops)]))], 1),
        (
            [T.ToTensor(), T.FiveCrop(9), v2.Normalize(MEAN, STD)],
            1,
        ),  # v2 normalises only the first.
        (
            [
                ops.Views(
                    [T.CenterCrop(9), T.ToTensor(), torch.neg], [T.CenterCrop(5), T.ToTensor()]
                )
            ],
            1,
        ),
        ([T.CenterCrop(40), ops.Views(*[[T.ToTensor(), T.FiveCrop(9)]] * 2)], 2),
    ],
)
def test_fixed_crops_equal_dataloader(photos, steps, in_python):
    dataset = ImageFolder(photos, T.Compose([T.Resize(64), *steps]))
    loader = stoker.Loader(dataset, 5)
    assert loader.explain().count(": Python") == in_python
    assert_same(loader, DataLoader(dataset, 5))


def test_too_small_an_image_for_five_crops():
    with pytest.raises(stoker.DataError, match=r"record 0.*does not fit"):
        list(stoker.Loader(varied_images(), transform=T.FiveCrop(46)))


def split_dataset(photos, **options):
    """Nothing in it is left to chance."""
    fixed = {"scale": (9, 9), "hflip": 1, "color_jitter": ((2, 2), 0, 0), **options}
    return AugMixDataset(ImageFolder(photos, create_transform(32, True, separate=True, **fixed)), 3)


def test_timms_split_data_set_equals_dataloader(photos):
    dataset = split_dataset(photos)
    assert_same(native_loader(dataset, None, 5), DataLoader(dataset, 5))


def test_timms_collate_function_is_native_and_keeps_its_order(photos):
    dataset = split_dataset(photos, use_prefetcher=True)
    loader = native_loader(dataset, None, 5, collate_fn=fast_collate)
    assert "written in place" in loader.explain()
    assert_same(loader, DataLoader(dataset, 5, collate_fn=fast_collate))


@pytest.mark.parametrize("path", ["native", "after Python", "inside Python", "own samples"])
def test_splits_come_in_timms_order(photos, path):
    dataset = split_dataset(photos, use_prefetcher=True)
    start = [dataset.transform, *[lambda x: x] * (path == "after Python")]
    augment = [dataset.augmentation, *[lambda x: x] * (path == "inside Python")]
    data = Subset(ImageFolder(photos), range(23)) if path == "own samples" else photos
    loader = stoker.Loader(data, 5, transform=[*start, ops.Splits(3, augment, dataset.normalize)])
    assert_same(loader, DataLoader(dataset, 5, collate_fn=fast_collate))


def test_each_augmented_split_has_its_own_draws_and_the_clean_one_is_not_erased(photos):
    crop, finish = T.RandomResizedCrop(32), [*NORMALISE, ops.RandomErasing(1, splits=3)]
    images, _ = native_loader(photos, [crop, ops.Splits(3, ops.AugMix(), finish)], 8).batch_at(0, 0)
    clean, first, second = images.chunk(3)
    assert torch.equal(clean, native_loader(photos, [crop, *NORMALISE], 8).batch_at(0, 0)[0])
    assert (first == 0).flatten(1).any(1).all()
    assert (first != second).flatten(1).any(1).all()
