"""Our random numbers have torchvision's distributions. Seeds are fixed, so these cannot flake."""

import numpy as np
import pytest
import torch
from scipy import stats
from support import Records
from torchvision import transforms as T

import stoker

COUNT = 6000
SIGNIFICANCE = 1e-3


def traces(steps, width=500, height=375, seed=0, epoch=0, count=COUNT):
    source = Records([np.zeros((height, width, 3), np.uint8)] * count)
    return stoker.Loader(source, count, transform=steps, seed=seed).trace(epoch, 0)


def boxes(crop, **options):
    return np.array([list(trace.draws[0][1].values()) for trace in traces([crop], **options)])


@pytest.mark.parametrize("size", [(500, 375), (60, 400), (12, 9)])
@pytest.mark.parametrize("options", [{}, {"scale": (0.5, 0.9), "ratio": (0.4, 1.1)}])
def test_crops_follow_torchvision(size, options):
    crop = T.RandomResizedCrop(8, **options)
    ours = boxes(crop, width=size[0], height=size[1])
    torch.manual_seed(0)
    image = torch.empty(3, size[1], size[0])
    theirs = np.array([crop.get_params(image, crop.scale, crop.ratio) for _ in range(COUNT)])

    def measures(drawn):
        top, left, height, width = drawn.T
        return top, left, height, width, height * width, width / height, top + height, top - left

    for a, b in zip(measures(ours), measures(theirs), strict=True):
        assert stats.ks_2samp(a, b, method="asymp").pvalue > SIGNIFICANCE


@pytest.mark.parametrize("size", [(1000, 7), (7, 1000), (31, 30), (1, 1)])
def test_the_fallback_crop_is_torchvisions(size):
    crop = T.RandomResizedCrop(8, scale=(4, 5))
    expected = crop.get_params(torch.empty(3, size[1], size[0]), crop.scale, crop.ratio)
    assert tuple(boxes(crop, width=size[0], height=size[1], count=1)[0]) == expected


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 1])
def test_flips_have_their_probability(p):
    flipped = sum(trace.draws[0][1]["applied"] for trace in traces([T.RandomHorizontalFlip(p)]))
    assert stats.binomtest(flipped, COUNT, p).pvalue > SIGNIFICANCE


def test_draws_are_independent_across_ops_positions_epochs_and_seeds():
    def flips(**options):
        steps = [T.RandomHorizontalFlip(), T.RandomVerticalFlip()]
        return np.array(
            [[draw["applied"] for _, draw in t.draws] for t in traces(steps, **options)]
        )

    base, next_epoch, next_seed = flips(), flips(epoch=1), flips(seed=1)
    pairs = [
        (base[:, 0], base[:, 1]),
        (base[1:, 0], base[:-1, 0]),
        (base[1:, 0], base[:-1, 1]),
        (base[:, 0], next_epoch[:, 0]),
        (base[:, 0], next_seed[:, 0]),
        (next_epoch[:, 0], next_seed[:, 0]),
    ]
    for a, b in pairs:
        assert stats.binomtest(int((a == b).sum()), len(a), 0.5).pvalue > SIGNIFICANCE


def test_a_fixed_op_does_not_change_the_draws():
    flip = T.RandomHorizontalFlip()
    assert traces([flip], count=50) == traces([T.CenterCrop(9), T.ToTensor(), flip], count=50)
