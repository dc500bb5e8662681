"""RandomErasing and Cutout, on bytes and on floats."""

import numpy as np
import pytest
import torch
from scipy import stats
from support import MEAN, STD, check_native, native_loader, redone_epoch, varied_images
from torchvision import transforms as T
from torchvision.transforms import v2

import stoker
from stoker import ops
from stoker.sources import Arrays

SIZE = T.Resize((30, 41))
NORMALISE = [T.ToTensor(), T.Normalize(MEAN, STD)]
ERASERS = [
    T.RandomErasing(0.8),
    T.RandomErasing(1, value="random"),
    v2.RandomErasing(1, value=(0.5, -1, 2)),
    ops.RandomErasing(1, mode="pixel", max_count=4),
    ops.RandomErasing(1, mode="rand"),
    ops.Cutout(17, count=2),
    T.RandomApply([ops.Cutout(8, fill=1.5)]),
]


def white(count, side=16):
    return Arrays(np.full((count, side, side, 3), 255, np.uint8))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("eraser", ERASERS, ids=repr)
def test_on_floats(eraser, channels_last, simd):
    check_native(
        varied_images(), [SIZE, *NORMALISE, eraser], batch_size=5, channels_last=channels_last
    )


@pytest.mark.parametrize("eraser", ERASERS, ids=repr)
def test_before_normalising(eraser):
    check_native(
        varied_images(), [T.ToTensor(), eraser, v2.Normalize(MEAN, STD), v2.ToPureTensor()]
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_loaders_dtype_comes_after_erasing(dtype):
    steps = [SIZE, *NORMALISE, T.RandomErasing(1, value=(1e-7, 7e4, -3e-5)), ERASERS[3]]
    plain, cast = (native_loader(varied_images(), steps, 12, dtype=d) for d in (None, dtype))
    assert torch.equal(plain.batch_at(0, 0)[0].to(dtype), cast.batch_at(0, 0)[0])


@pytest.mark.parametrize("start", [[], [v2.ToImage()]])
def test_on_bytes_it_can_come_anywhere(start):
    erasers = [v2.RandomErasing(1, value=(3, 99, 255)), ops.Cutout(20, fill=128)]
    check_native(varied_images(), [*start, *erasers, T.RandomHorizontalFlip(), T.CenterCrop(20)])


def test_on_one_channel():
    images = Arrays(np.zeros((9, 12, 12), np.uint8))
    check_native(
        images, [T.ToTensor(), T.Normalize(0.1, 0.3), ERASERS[3], ERASERS[4]], batch_size=4
    )


def test_the_noise_is_normal_and_fresh():
    steps = [T.ToTensor(), T.RandomErasing(1, (0.5, 0.6), (1, 1), value="random")]
    patches = [
        ours[ours != 1].numpy()
        for ours, _, _ in redone_epoch(native_loader(white(8, 200), steps), steps)
    ]
    values = np.concatenate(patches)
    assert stats.kstest(values, "norm").pvalue > 1e-3
    assert (
        stats.binomtest(int((abs(values) > 3.5).sum()), len(values), 2 * stats.norm.sf(3.5)).pvalue
        > 1e-3
    )
    for a, b in ((values[1:], values[:-1]), (patches[0][:50000], patches[1][:50000])):
        assert stats.pearsonr(a, b).pvalue > 1e-3


@pytest.mark.parametrize(("splits", "clean"), [(0, 0), (2, 3), (3, 2)])
def test_the_first_split_of_a_batch_is_spared(splits, clean):
    erase = ops.RandomErasing(1, splits=splits)
    ((native, _),) = native_loader(white(7), [T.ToTensor(), erase], 7)
    for images in (native, erase(torch.ones(7, 3, 16, 16))):
        assert [bool(image.min()) for image in images] == [True] * clean + [False] * (7 - clean)


def test_splits_are_never_ignored():
    steps = [T.ToTensor(), lambda x: x, ops.RandomErasing(splits=2)]
    with pytest.raises(ValueError, match="place in the batch"):
        list(stoker.Loader(white(2), transform=steps))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32])
def test_cutout_as_a_callable(dtype):
    torch.manual_seed(0)
    image = torch.ones(3, 32, 32, dtype=dtype)
    areas = {int((ops.Cutout(16)(image) == 0).sum()) // 3 for _ in range(300)}
    assert image.all()
    assert max(areas) == 256
    assert areas <= {height * width for height in range(8, 17) for width in range(8, 17)}
