"""mix=: the originals make the same batch when they are given our draws."""

import numpy as np
import pytest
import torch
from scipy import stats
from support import MEAN, STD, frozen
from timm.data import FastCollateMixup, Mixup
from timm.data import mixup as timm_mixup
from torch.utils.data import TensorDataset
from torchvision import transforms as T
from torchvision.transforms import v2

import stoker
from stoker.sources import Arrays

CLASSES = 7
NORMALISE = [T.ToTensor(), T.Normalize(MEAN, STD)]
EITHER = v2.RandomChoice([v2.MixUp(num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)])
BOX = ("top", "left", "height", "width")


def data(count=20, shape=(12, 17, 3), targets=None):
    pixels = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    return Arrays(pixels, np.arange(count) % CLASSES if targets is None else targets)


def loader_of(mix, batch_size=6, dataset=None, **options):
    options = {"transform": [T.RandomHorizontalFlip(), *NORMALISE], "seed": 5, **options}
    return stoker.Loader(
        data() if dataset is None else dataset, batch_size, True, mix=mix, **options
    )


def timm_mixer(kind=Mixup, **options):
    return kind(**{"mixup_alpha": 0.8, "cutmix_alpha": 1, "num_classes": CLASSES, **options})


def steps_of(mix, **options):
    """Each batch mixed, the same unmixed, and the draws of its samples."""
    loader = loader_of(mix, **options)
    assert "Python" not in next(line for line in loader.explain().splitlines() if line[:3] == "mix")
    for step, batches in enumerate(zip(loader, loader_of(None, **options), strict=True)):
        yield *batches, [trace.draws[-1][1] for trace in loader.trace(0, step)]


@pytest.mark.parametrize("batch_size", [6, 5, 1])
@pytest.mark.parametrize("channels_last", [False, True])
def test_torchvisions(batch_size, channels_last, simd):
    for (images, labels), plain, draws in steps_of(
        EITHER, batch_size=batch_size, channels_last=channels_last
    ):
        drawn = draws[0]
        params = {"lam": drawn["lam"], "lam_adjusted": drawn["lam"]}
        if "top" in drawn:
            top, left, height, width = (drawn[key] for key in BOX)
            params["box"] = (left, top, left + width, top + height)
            assert drawn["lam"] == pytest.approx(1 - height * width / (12 * 17))
        original = (v2.CutMix if "top" in drawn else v2.MixUp)(num_classes=CLASSES)
        original.make_params = lambda _, params=params: params
        theirs = original(*plain)
        assert torch.equal(images, theirs[0])
        assert torch.equal(labels, theirs[1])


def as_timm_would(mix, draws, monkeypatch):
    """Makes timm's mixer take these draws."""
    count = {"batch": 1, "pair": len(draws) // 2, "elem": len(draws)}[mix.mode]
    cuts = np.array(["top" in drawn for drawn in draws[:count]])
    shares = np.float32([0.5 if "top" in drawn else drawn["lam"] for drawn in draws[:count]])
    boxes = iter(drawn for drawn in draws if "top" in drawn)

    def box_and_share(*_, **__):
        top, left, height, width = ((drawn := next(boxes))["top"], *(drawn[k] for k in BOX[1:]))
        return (top, top + height, left, left + width), drawn["lam"]

    monkeypatch.setattr(timm_mixup, "cutmix_bbox_and_lam", box_and_share)
    mix._params_per_batch = lambda: (float(shares[0]), cuts[0])
    mix._params_per_elem = lambda _: (shares, cuts)
    return mix


@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
@pytest.mark.parametrize(
    "options", [{}, {"prob": 0.6, "label_smoothing": 0.3, "cutmix_minmax": (0.2, 0.8)}]
)
def test_timms(mode, options, simd, monkeypatch):
    for ours, plain, draws in steps_of(timm_mixer(mode=mode, **options), batch_size=4):
        theirs = as_timm_would(timm_mixer(mode=mode, **options), draws, monkeypatch)(*plain)
        assert torch.equal(ours[0], theirs[0])
        torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=1e-6)


@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
def test_bytes_are_rounded_as_by_timms_collate_function(mode, simd, monkeypatch):
    for ours, plain, draws in steps_of(timm_mixer(FastCollateMixup, mode=mode), transform=None):
        collate = as_timm_would(timm_mixer(FastCollateMixup, mode=mode), draws, monkeypatch)
        assert torch.equal(ours[0], collate(list(zip(*plain, strict=True)))[0])


@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
def test_the_middle_of_an_odd_batch_stays_as_it_is(mode):
    for (images, labels), plain, draws in steps_of(
        timm_mixer(mode=mode, cutmix_alpha=0), batch_size=5
    ):
        assert [drawn["partner"] for drawn in draws] == [4, 3, 2, 1, 0]
        shares = torch.tensor([drawn["lam"] for drawn in draws]).view(5, 1, 1, 1)
        torch.testing.assert_close(images, plain[0] * shares + plain[0].flip(0) * (1 - shares))
        assert torch.equal(images[2], plain[0][2])
        assert labels[2, plain[1][2]] == pytest.approx(0.9 + 0.1 / CLASSES)
        torch.testing.assert_close(labels.sum(1), torch.ones(5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_floats_are_rounded_once(dtype, simd):
    for (images, _), (plain, _), draws in steps_of(v2.MixUp(num_classes=CLASSES), dtype=dtype):
        wide, share = plain.to(torch.promote_types(dtype, torch.float32)), draws[0]["lam"]
        assert torch.equal(images, (wide * share + wide.roll(1, 0) * (1 - share)).to(dtype))


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_same_after_a_python_step_and_at_any_worker_count(channels_last):
    mix, steps = timm_mixer(mode="elem"), [T.RandomHorizontalFlip(), *NORMALISE, lambda x: x]
    native = loader_of(mix, channels_last=channels_last, num_workers=3)
    in_python = loader_of(mix, channels_last=channels_last, transform=steps, num_workers=0)
    assert native.trace(1, 2) == in_python.trace(1, 2)
    assert frozen(native) == frozen(in_python)


@pytest.mark.parametrize("mix", [EITHER, lambda x, y: (x * torch.rand(()), y + np.random.rand())])
def test_mixing_resumes_exactly(mix):
    first, second = loader_of(mix), loader_of(mix, seed=99)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    rest = frozen(batches)
    assert frozen(second) == rest == frozen(first.batch_at(0, step) for step in (1, 2, 3))
    assert frozen(first)[1:] != rest


@pytest.mark.parametrize("switch", ["loader", "object"])
def test_turning_it_off_keeps_the_labels_soft(photos, switch):
    mix, steps = timm_mixer(), [T.CenterCrop(9), T.ToTensor()]
    loader, plain = (loader_of(m, dataset=photos, transform=steps) for m in (mix, None))
    assert loader.mixup_enabled
    assert not plain.mixup_enabled
    assert frozen(loader) != frozen(plain)  # The threads are now at work on the next epoch.
    (loader if switch == "loader" else mix).mixup_enabled = False
    assert not loader.mixup_enabled
    for (images, labels), (expected, classes) in zip(loader, plain, strict=True):
        assert torch.equal(images, expected)
        assert torch.equal(labels, timm_mixup.mixup_target(classes, CLASSES, smoothing=0.1))


def test_torchvisions_can_be_turned_off_too():
    loader = loader_of(EITHER)
    loader.mixup_enabled = False
    assert set(next(iter(loader))[1].unique().tolist()) == {0, 1}


def test_targets_that_are_already_rows():
    dataset = data(targets=torch.rand(20, CLASSES).round())
    for mix, smoothing in ((v2.MixUp(), 0), (timm_mixer(multi_label=True, cutmix_alpha=0), 0.1)):
        for (_, labels), (_, rows), draws in steps_of(mix, dataset=dataset):
            rows, share = rows * (1 - smoothing) + smoothing / 2, draws[0]["lam"]
            partners = [drawn["partner"] for drawn in draws]
            torch.testing.assert_close(labels, rows * share + rows[partners] * (1 - share))


def test_features_can_be_mixed_up():
    dataset = TensorDataset(torch.rand(20, 5), torch.arange(20) % CLASSES)
    options = {"dataset": dataset, "transform": None}
    for (mixed, _), (plain, _), draws in steps_of(v2.MixUp(num_classes=CLASSES), **options):
        assert torch.equal(
            mixed, plain * draws[0]["lam"] + plain.roll(1, 0) * (1 - draws[0]["lam"])
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mix": v2.MixUp(num_classes=3)}, "num_classes=3, but a label is"),
        ({"mix": v2.MixUp()}, "needs num_classes"),
        ({"mix": EITHER, "dataset": data(targets=[-1] * 20)}, "a label is -1"),
        ({"mix": EITHER, "transform": T.FiveCrop(4)}, "makes several"),
        ({"mix": timm_mixer(FastCollateMixup, mode="half")}, "drop half"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        list(loader_of(**options))


def first_draws(mix, count=1500):
    loader = loader_of(mix, 2, data(2, (40, 30, 3)))
    return [loader.trace(epoch, 0)[0].draws[-1][1] for epoch in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [0.2, 1, 8])
def test_shares_follow_the_beta_distribution(alpha):
    shares = [drawn["lam"] for drawn in first_draws(v2.MixUp(alpha=alpha))]
    assert stats.kstest(shares, "beta", (alpha, alpha)).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("minmax", [None, (0.2, 0.8), "torchvision"])
def test_cuts_follow_the_originals(minmax):
    torch.manual_seed(0), np.random.seed(0)
    if minmax == "torchvision":
        mix = v2.CutMix()
        boxes = (mix.make_params([torch.empty(1, 3, 40, 30)])["box"] for _ in range(1500))
        theirs = [(top, bottom, left, right) for left, top, right, bottom in boxes]
    else:
        mix = timm_mixer(mixup_alpha=0, cutmix_minmax=minmax)
        theirs = [
            timm_mixup.cutmix_bbox_and_lam((40, 30), s, minmax)[0] for s in np.random.rand(1500)
        ]
    top, bottom, left, right = np.array(theirs).T
    ours = np.array([[drawn[key] for key in BOX] for drawn in first_draws(mix)]).T
    for a, b in zip(ours, (top, left, bottom - top, right - left), strict=True):
        assert stats.ks_2samp(a, b, method="asymp").pvalue > 1e-3


@pytest.mark.slow
def test_the_chances_of_mixing_and_of_cutting():
    draws = first_draws(timm_mixer(prob=0.7, switch_prob=0.2))
    cut = sum("top" in drawn for drawn in draws)
    untouched = sum(drawn["lam"] == 1 and "top" not in drawn for drawn in draws)
    counts = np.array([cut, untouched, len(draws) - cut - untouched])
    assert stats.chisquare(counts, np.array([0.14, 0.3, 0.56]) * len(draws)).pvalue > 1e-3
