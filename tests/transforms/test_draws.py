"""Our random numbers have the originals' distributions. Seeds are fixed, so these cannot flake."""

import random
import re
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from oracle import FACTORS
from PIL import Image
from scipy import stats
from timm.data import create_transform
from timm.data.random_erasing import RandomErasing
from torchvision import transforms as T
from torchvision.transforms import v2

import stoker

COUNT = 6000
SIGNIFICANCE = 1e-3


def traces(steps, width=500, height=375, seed=0, epoch=0, count=COUNT):
    source = stoker.sources.Arrays(
        np.broadcast_to(np.uint8(0), (count, height, width, 3)), layout="NHWC"
    )
    return stoker.Loader(source, count, transform=steps, seed=seed).trace(epoch, 0)


def boxes(crop, **options):
    return np.array([list(trace.draws[0][1].values()) for trace in traces([crop], **options)])


@pytest.mark.slow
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


def draws_of(step, **options):
    return [trace.draws[0][1] for trace in traces([step], count=2000, **options)]


def assert_alike(ours, theirs):
    """Each column of two tables of draws."""
    for a, b in zip(np.array(ours, float).T, np.array(theirs, float).T, strict=True):
        assert stats.ks_2samp(a.round(5), b.round(5), method="asymp").pvalue > SIGNIFICANCE


def assert_as_often(ours, theirs):
    ours, theirs = Counter(ours), Counter(theirs)
    table = [[counts[key] for key in ours | theirs] for counts in (ours, theirs)]
    assert stats.chi2_contingency(table).pvalue > SIGNIFICANCE


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def test_colour_jitter_follows_torchvision():
    step = T.ColorJitter(0.4, 1.5, (0.2, 0.9), 0.2)
    ours = [list(drawn.values()) for drawn in draws_of(step)]
    theirs = [
        step.get_params(step.brightness, step.contrast, step.saturation, step.hue) for _ in ours
    ]
    assert_as_often([tuple(row[0]) for row in ours], [tuple(row[0].tolist()) for row in theirs])
    assert_alike([row[1:] for row in ours], [row[1:] for row in theirs])


def test_random_crops_reach_every_place_alike():
    places = Counter(
        tuple(d.values()) for d in draws_of(T.RandomCrop((6, 8), 2), width=9, height=7)
    )
    assert set(places) == {(top, left) for top in range(6) for left in range(6)}
    assert stats.chisquare(list(places.values())).pvalue > SIGNIFICANCE


def test_warps_and_blur_follow_torchvision():
    def flat(angle, translate, scale, shear):
        return angle, *translate, scale, *shear

    step = T.RandomAffine((-5, 40), (0.01, 0.3), (0.5, 2), (-9, 3, 0, 20))
    settings = (step.degrees, step.translate, step.scale, step.shear, [500, 375])
    ours = [flat(**drawn) for drawn in draws_of(step)]
    assert_alike(ours, [flat(*step.get_params(*settings)) for _ in ours])
    for other, bounds in ((T.RandomRotation(25), (-25, 50)), (T.GaussianBlur(3), (0.1, 1.9))):
        values = [value for drawn in draws_of(other) for value in drawn.values()]
        assert stats.kstest(values, "uniform", bounds).pvalue > SIGNIFICANCE


def flat_numbers(drawn):
    """Returns the numbers in some parameters, with -9 for one that was not drawn."""
    if isinstance(drawn, dict | list | tuple):
        items = drawn.values() if isinstance(drawn, dict) else drawn
        return [number for item in items for number in flat_numbers(item)]
    return [-9 if drawn is None else drawn]


@pytest.mark.parametrize(
    "step",
    [
        v2.RandomResize(30, 37),
        v2.RandomShortestSize([100, 200, 333], 400),
        v2.ScaleJitter((300, 100), (0.2, 1.5)),
        v2.RandomZoomOut(side_range=(1.0, 2.5), p=1),
        v2.RandomPerspective(0.4, p=1),
    ],
    ids=lambda step: type(step).__name__,
)
def test_v2s_geometry_is_drawn_as_v2_does(step):
    image = torch.empty(3, 375, 500)
    theirs = [step.make_params([image]) for _ in range(600)]
    ours = [{name: drawn[name] for name in theirs[0]} for drawn in draws_of(step)]
    assert_alike([*map(flat_numbers, ours)], [*map(flat_numbers, theirs)])


@pytest.mark.parametrize("side", [49, 64, 77, 100, 333, 640, 1024])
def test_a_fixed_scale_gives_v2s_size(side):
    image, factor = torch.empty(3, 375, 500), 1 + side / 500
    jitter = v2.ScaleJitter((side, side), (1, 1))
    assert (
        tuple(traces([jitter], count=1)[0].draws[0][1]["size"])
        == jitter.make_params([image])["size"]
    )
    zoom = v2.RandomZoomOut(side_range=(factor, factor), p=1)
    ours, theirs = (
        traces([zoom], count=1)[0].draws[0][1]["padding"],
        zoom.make_params([image])["padding"],
    )
    assert (sum(ours[::2]), sum(ours[1::2])) == (sum(theirs[::2]), sum(theirs[1::2]))


def flat_order(drawn):
    order = drawn.pop("channel_permutation")
    return () if order is None else order


def test_photometric_distortion_follows_torchvision():
    step = v2.RandomPhotometricDistort(contrast=(0.2, 0.9), p=0.7)
    ours = draws_of(step)
    theirs = [step.make_params([torch.empty(3, 1, 1)]) for _ in ours]
    orders = [[tuple(map(int, flat_order(drawn))) for drawn in each] for each in (ours, theirs)]
    assert_as_often(*orders)
    assert_alike(*([flat_numbers(dict(sorted(d.items()))) for d in e] for e in (ours, theirs)))


def test_channel_orders_and_pillows_blur_are_uniform():
    orders = Counter(tuple(d["permutation"]) for d in draws_of(v2.RandomChannelPermutation()))
    assert len(orders) == 6
    assert stats.chisquare(list(orders.values())).pvalue > SIGNIFICANCE
    radii = [d["radius"] for d in draws_of(stoker.ops.GaussianBlur((0.5, 2), 0.3)) if d["applied"]]
    assert stats.binomtest(len(radii), 2000, 0.3).pvalue > SIGNIFICANCE
    assert stats.kstest(radii, "uniform", (0.5, 1.5)).pvalue > SIGNIFICANCE


def test_containers_have_their_chances():
    flips = [T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.RandomInvert()]
    applied = sum(drawn["applied"] for drawn in draws_of(T.RandomApply(flips, 0.2)))
    assert stats.binomtest(applied, 2000, 0.2).pvalue > SIGNIFICANCE
    chosen = Counter(drawn["index"] for drawn in draws_of(T.RandomChoice(flips, [1, 0, 3])))
    assert chosen[1] == 0
    assert stats.binomtest(chosen[0], 2000, 0.25).pvalue > SIGNIFICANCE
    orders = Counter(tuple(drawn["order"]) for drawn in draws_of(T.RandomOrder(flips)))
    assert len(orders) == 6
    assert stats.chisquare(list(orders.values())).pvalue > SIGNIFICANCE


def test_what_a_container_does_leaves_later_draws_alone():
    def last_draws(p):
        steps = [T.RandomApply([T.ColorJitter(0.3)], p), T.RandomCrop(9)]
        return [trace.draws[-1] for trace in traces(steps, count=50)]

    assert last_draws(0) == last_draws(1)


@pytest.mark.parametrize(
    "step",
    [
        T.RandomErasing(0.7),
        RandomErasing(0.7, max_count=3, device="cpu"),
        RandomErasing(1, 0.5, 0.9, device="cpu"),
    ],
)
def test_erasing_follows_the_originals(step):
    def measures(erased):
        rows, columns = erased.any(1), erased.any(0)
        return erased.sum(), rows.sum(), columns.sum(), rows.argmax(), columns.argmax()

    source = stoker.sources.Arrays(np.full((2000, 30, 50), 255, np.uint8))
    ((ours, _),) = stoker.Loader(source, 2000, transform=[T.ToTensor(), step], seed=0)
    theirs = [step(torch.ones(1, 30, 50)) for _ in ours]
    assert_alike(*([measures(image[0].numpy() == 0) for image in side] for side in (ours, theirs)))


def test_timms_resizes_and_crops_follow_timm():
    image = Image.new("RGB", (90, 50))
    options = {"width": 90, "height": 50}
    resize, crop = create_transform(64, True, train_crop_mode="rkrr").transforms[:2]
    assert_alike(
        [d["size"] for d in draws_of(resize, **options)],
        [resize(image).size[::-1] for _ in range(2000)],
    )
    places = [tuple(drawn.values()) for drawn in draws_of(crop, **options)]
    assert_alike(places, [crop.get_params(image, crop.size) for _ in places])
    sequence = create_transform(64, True, naflex=True).transforms[0]
    boxes = [tuple(drawn.values()) for drawn in draws_of(sequence, **options)]
    assert_alike(
        boxes, [sequence.get_params(image, sequence.scale, sequence.ratio)[0] for _ in boxes]
    )
    either = create_transform(64, True, interpolation="random").transforms[0]
    filters = Counter(drawn["interpolation"] for drawn in draws_of(either))
    assert set(filters) == {"bilinear", "bicubic"}
    assert stats.chisquare(list(filters.values())).pvalue > SIGNIFICANCE


def applied_ops(drawn):
    return [op for chain in drawn.get("chains", [drawn]) for op in chain["ops"]]


def assert_same_policy(ours, theirs):
    """Both are lists, for each image, of (name, value)."""
    assert_as_often(map(len, ours), map(len, theirs))
    ours, theirs = ([op for ops in side for op in ops] for side in (ours, theirs))
    assert_as_often([name for name, _ in ours], [name for name, _ in theirs])
    for name in dict(ours):
        a, b = ([round(value, 4) for n, value in side if n == name] for side in (ours, theirs))
        assert stats.ks_2samp(a, b, method="asymp").pvalue > SIGNIFICANCE / 10, name


@pytest.mark.slow
@pytest.mark.parametrize(
    "step", [T.RandAugment(), T.TrivialAugmentWide(), T.AutoAugment(), T.AugMix(7)], ids=repr
)
def test_policies_follow_torchvision(step, monkeypatch):
    ours = [
        [(op["name"], op["value"]) for op in applied_ops(d)]
        for d in draws_of(step, width=60, height=45)
    ]
    theirs = []

    def record(image, name, magnitude, **_):
        whole = name.startswith("Translate")
        theirs[-1].append((name, int(magnitude) if whole else magnitude + (name in FACTORS)))
        return image

    monkeypatch.setattr(T.autoaugment, "_apply_op", record)
    for _ in ours:
        theirs.append([])
        step(Image.new("RGB", (60, 45)))
    assert_same_policy(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        "rand-m9-mstd0.5",
        "rand-m7-mstd101-inc1-n3-p0.8",
        "rand-m5-mstd4-tweights-n5",
        "v0-mstd1",
        "augmix-m8",
    ],
)
def test_policies_follow_timm(config):
    step = create_transform(64, True, auto_augment=config).transforms[2]
    ours = [
        [(op["name"], op["value"]) for op in applied_ops(d)]
        for d in draws_of(step, width=60, height=45)
    ]
    theirs = []

    def record(image, value=0, *, name, **_):
        side = {"TranslateXRel": 60, "TranslateYRel": 45}.get(name, 1)
        theirs[-1].append((re.sub("Increasing|Rel", "", name), value * side))
        return image

    for op in step.ops if hasattr(step, "ops") else [op for ops in step.policy for op in ops]:
        op.aug_fn = partial(record, name=op.name)
    for _ in ours:
        theirs.append([])
        step(Image.new("RGB", (60, 45)))
    assert_same_policy(ours, theirs)


def test_augmix_weights_are_dirichlet():
    drawn = draws_of(T.AugMix(alpha=0.5))
    assert stats.kstest([d["share"] for d in drawn], "beta", (0.5, 0.5)).pvalue > SIGNIFICANCE
    for chain in range(3):
        weights = [d["chains"][chain]["weight"] for d in drawn]
        assert stats.kstest(weights, "beta", (0.5, 1)).pvalue > SIGNIFICANCE
