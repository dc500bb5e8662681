"""torchvision's and timm's policies, and all that timm's create_transform returns."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    Records,
    check_native,
    native_loader,
    noise,
    redone_epoch,
    varied_images,
)
from timm.data import auto_augment, create_transform
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode, v2

import stoker
from stoker import ops
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.steps import to_op
from stoker.sources import Arrays

CROP = T.RandomResizedCrop((72, 99))
VERSIONS = pytest.mark.parametrize("version", [T, v2])
POLICIES = {
    "RandAugment": lambda V, **options: V.RandAugment(3, 17, **options),
    "TrivialAugmentWide": lambda V, **options: V.TrivialAugmentWide(**options),
    **{
        f"AutoAugment {policy.value}": lambda V, policy=policy, **options: V.AutoAugment(
            policy, **options
        )
        for policy in T.AutoAugmentPolicy
    },
}
STRINGS = {
    ops.RandAugment: [
        *("rand-m9-mstd0.5", "rand-m7-mstd0.5-inc1", "rand-m15-mmax20-n3-p0.9", "rand"),
        *(
            "rand-m12-mmax30-inc1-mstd101-p1",
            "rand-m6-t3a-mstd3",
            "rand-t3aw-n4",
            "rand-m5-tweights",
        ),
    ],
    ops.AutoAugment: ["v0", "v0r", "original-mstd0.5", "originalr", "3a"],
    ops.AugMix: ["augmix", "augmix-m5-w4-d2", "augmix-m9-b1-a0.5", "augmix-m4-mstd2-w1"],
}
ALL_STRINGS = [(kind, config) for kind, configs in STRINGS.items() for config in configs]


def repeated(source, times):
    return Records(source.images * times)


@VERSIONS
@pytest.mark.parametrize("filter", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("policy", POLICIES)
def test_torchvisions_policies(real_photos, policy, filter, version, simd):
    fill = None if filter == "nearest" else [10, 128, 255]
    step = POLICIES[policy](version, interpolation=InterpolationMode(filter), fill=fill)
    check_native(repeated(real_photos, 2), [CROP, step], batch_size=16, seed=len(simd))


@pytest.mark.parametrize("step", [T.AugMix(10, 1, 3000), T.RandAugment(300, 20)])
def test_shifts_follow_the_images_size_to_the_pixel(step):
    """Each is a truncated float, so a third of a side can fall either way."""
    widths = [*range(3, 200, 3), 331, 662, 993]
    loader = stoker.Loader(
        Records(noise(w, 1) for w in widths), len(widths), transform=step, seed=0
    )
    for width, trace in zip(widths, loader.trace(0, 0), strict=True):
        ((name, drawn),) = trace.draws
        applied = (drawn["chains"][0] if name == "AugMix" else drawn)["ops"]
        bins = step._augmentation_space(10 if name == "AugMix" else 31, (1, width))["TranslateX"][0]
        expected = set((bins if name == "AugMix" else bins[20:21]).int().tolist())
        assert {abs(op["value"]) for op in applied if op["name"] == "TranslateX"} == expected


def torch_fuses_its_grid():
    """BLAS does on some CPUs. torchvision's warps of a tensor then differ in the last bit."""
    points, matrix = torch.rand(1, 5000, 3), torch.rand(1, 2, 3).transpose(1, 2)
    apart = sum(points[..., i, None] * matrix[:, i] for i in range(3))
    return not torch.equal(points.bmm(matrix), apart)


@pytest.mark.slow
@VERSIONS
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"severity": 10, "fill": 77},
        {"all_ops": False, "chain_depth": 2, "mixture_width": 1},
        {"interpolation": InterpolationMode.NEAREST, "fill": [1, 2, 3], "alpha": 0.2},
    ],
)
def test_torchvisions_augmix(real_photos, version, options, simd):
    steps = [CROP, version.AugMix(**options)]
    pairs = redone_epoch(native_loader(real_photos, steps), steps)
    differing = torch.stack([ours != theirs for ours, theirs, _ in pairs]).float().mean()
    assert differing <= (0.01 if torch_fuses_its_grid() else 0)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "config"), ALL_STRINGS)
def test_timms_policies(real_photos, kind, config, simd):
    transform = create_transform((3, 72, 99), True, auto_augment=config, interpolation="random")
    check_native(repeated(real_photos, 2), transform, batch_size=16, seed=len(simd))


@pytest.mark.parametrize(("kind", "config"), ALL_STRINGS)
@pytest.mark.parametrize("interpolation", ["random", "bicubic"])
def test_a_string_means_what_it_does_to_timm(kind, config, interpolation):
    def meaning(step):
        native = to_op(step, InputSpec.pil_image())
        op = {name: getattr(native, name) for name in native.fields}
        if "choices" in op:
            weights = np.array(op.pop("weights", ()) or [1] * len(op["choices"]))
            op["choices"] = dict(
                zip(op["choices"], (weights / weights.sum()).round(9), strict=True)
            )
        return op

    made = create_transform(224, True, auto_augment=config, interpolation=interpolation)
    assert meaning(kind(config, interpolation=interpolation)) == meaning(made.transforms[2])


@pytest.mark.parametrize("name", auto_augment.NAME_TO_OP)
def test_each_of_timms_ops_has_timms_strength(name, monkeypatch):
    """With no noise in the magnitude, one of the two signs has to give timm's image."""
    pixels = noise(40, 30)
    for magnitude in (0, 1, 3.3, 7, 10, 14):
        hparams = {"magnitude_max": 20, "translate_const": 9, "interpolation": Image.BICUBIC}
        step = auto_augment.RandAugment([auto_augment.AugmentOp(name, 1, magnitude, hparams)], 1)
        loader = native_loader(Records([pixels] * 12), step, 12)
        radii = [trace.draws[0][1]["ops"][0]["value"] for trace in loader.trace(0, 0)]
        theirs = set()
        for chance in (0.0, 1.0):
            monkeypatch.setattr(auto_augment.random, "random", lambda chance=chance: chance)
            for radius in radii:
                monkeypatch.setattr(auto_augment.random, "uniform", lambda *_, r=radius: r)
                theirs.add(T.PILToTensor()(step(Image.fromarray(pixels))).numpy().tobytes())
        monkeypatch.undo()
        assert {image.numpy().tobytes() for image in loader.batch_at(0, 0)[0]} == theirs


TRAINING = [
    {},
    {"no_aug": True},
    {"interpolation": "lanczos", "vflip": 0.5, "color_jitter": (0.1, 0.2, 0.3, 0.4)},
    {"color_jitter_prob": 0.5, "grayscale_prob": 0.5, "normalize": False},
    {
        "auto_augment": "rand-m9-mstd0.5",
        "interpolation": "bicubic",
        "re_prob": 0.6,
        "re_mode": "pixel",
    },
    {"re_prob": 1, "re_mode": "rand", "re_count": 3, "re_num_splits": 2},
    {"re_prob": 1, "re_mode": "const", "use_prefetcher": False, "separate": True},
    {"train_crop_mode": "rkrc", "interpolation": "random", "use_prefetcher": True},
    {"train_crop_mode": "rkrr", "scale": (0.2, 2)},
    {"naflex": True, "max_seq_len": 40},
]


@pytest.mark.parametrize("options", TRAINING, ids=str)
def test_create_transform_for_training(real_photos, options):
    check_native(real_photos, create_transform((3, 64, 80), True, **options))


@pytest.mark.parametrize("size", [64, (3, 48, 80)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"crop_mode": "squash"},
        {"crop_mode": "border", "crop_pct": 1.0},
        {"crop_pct": 1.15},
        {"crop_border_pixels": 9, "interpolation": "bicubic"},
        {"naflex": True, "max_seq_len": 50},
    ],
    ids=str,
)
def test_create_transform_for_evaluation_equals_dataloader(photos, size, options):
    dataset = ImageFolder(photos, create_transform(size, **options))
    for ours, theirs in zip(native_loader(dataset, None), DataLoader(dataset), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_create_transform_with_blur(real_photos):
    steps = create_transform(64, True, gaussian_blur_prob=0.5, normalize=False)
    for ours, theirs, _ in redone_epoch(native_loader(real_photos, steps), steps):
        assert (ours.int() - theirs).abs().max() <= 1


def test_policies_on_one_channel():
    images = Arrays(np.random.default_rng(0).integers(0, 256, (60, 28, 28), np.uint8))
    made = create_transform((1, 28, 28), True, auto_augment="rand-m9-n4", mean=(0.1,), std=(0.3,))
    for step in (made, T.RandAugment(4), v2.TrivialAugmentWide(), ops.AugMix(fill=9)):
        check_native(images, step, batch_size=16)


def test_copies_of_timms_objects_are_native_but_altered_ones_are_not():
    made = create_transform(32, True, auto_augment="rand-t3a")
    check_native(varied_images(), pickle.loads(pickle.dumps(made)))
    altered = copy.deepcopy(made)
    altered.transforms[2].ops[0].aug_fn = lambda image, *_, **__: image
    explained = stoker.Loader(varied_images(), transform=altered).explain()
    assert "RandAugment: Python (its op 'SolarizeIncreasing' is not one of timm's own" in explained


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (ops.RandAugment, c)
        for c in ("rnd-m9", "rand-q3", "rand-m", "rand-m9.5", "rand-tnone", "rand-3a")
    ]
    + [(ops.RandAugment, "rand-n99-t3aw"), (ops.AugMix, "augmix-w0"), (ops.AutoAugment, "v1")],
)
def test_a_bad_string_is_refused_at_once(kind, config):
    with pytest.raises(ValueError, match=kind.__name__):
        kind(config)


@pytest.mark.slow
def test_the_strings_need_no_timm(photos):
    code = """if True:
        import sys
        sys.modules["timm"] = None
        from stoker import Loader, ops
        steps = [ops.RandomResizedCrop(32, interpolation="random"), ops.RandAugment(), ops.AugMix()]
        loader = Loader(sys.argv[1], 23, transform=steps)
        print(": Python" in loader.explain(), tuple(next(iter(loader))[0].shape))
    """
    output = subprocess.check_output([sys.executable, "-c", code, photos], text=True)
    assert output == "False (23, 3, 32, 32)\n"


def test_our_ops_are_callables_that_follow_torchs_seed():
    image = Image.fromarray(noise(50, 40))
    image.info["dpi"] = (72, 72)
    steps = T.Compose([ops.RandomResizedCrop([20, 30]), ops.RandAugment("rand-p1"), ops.Cutout(6)])

    def made(seed):
        torch.manual_seed(seed)
        return steps(image)

    assert (made(1).size, made(1).info, steps(image.convert("L")).mode) == (
        (30, 20),
        image.info,
        "L",
    )
    assert made(1).tobytes() == made(1).tobytes() != made(2).tobytes()
    with pytest.raises(TypeError, match="PIL image, not Tensor"):
        ops.RandAugment()(torch.zeros(3, 9, 9))
