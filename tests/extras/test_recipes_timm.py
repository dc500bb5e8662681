"""`create_loader`, with timm's own as the oracle."""

import inspect
import re

import pytest
import timm
import torch
import writers as w
from support import (
    Calling,
    Records,
    frozen,
    make_jpeg,
    pillow_image,
    records,
    redone_epoch,
    write_photos,
)
from timm import data as theirs
from timm.data.distributed_sampler import RepeatAugSampler
from timm.data.loader import fast_collate
from torch.utils.data import BatchSampler, IterableDataset
from torchvision import transforms as T

import stoker
from stoker import ops
from stoker._transforms import timm_policies as tables
from stoker.recipes import create_loader, preset

CPU = torch.device("cpu")
OTHER_STATISTICS = {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.5, 0.7)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Wide, tall, and smaller than the crops."""
    root = write_photos(tmp_path_factory.mktemp("photos"), 4)
    for i, size in enumerate([(60, 151), (21, 17), (97, 97), (301, 40)]):
        (root / f"c/odd{i}.jpg").write_bytes(make_jpeg(*size, seed=i))
    return root


def timms_loader(folder, *arguments, mode="RGB", **options):
    dataset = theirs.ImageDataset(str(folder), input_img_mode=mode)
    return theirs.create_loader(dataset, *arguments, device=CPU, num_workers=0, **options)


def native(*arguments, **options):
    loader = create_loader(*arguments, **{"seed": 5, "device": CPU, "num_workers": 0, **options})
    assert "Python" not in loader.explain(), loader.explain()
    return loader


def in_our_order(transform):
    """stoker lists the same choices in another order, so that one draw would pick another op."""
    for step in transform.transforms:
        if choices := {op.name: op for op in getattr(step, "ops", [])}:
            lists = tables.RAND, tables.RAND_INCREASING, tables.RAND_3A, tables.AUGMIX
            (names,) = (names for names in lists if sorted(names) == sorted(choices))
            step.ops = [choices[name] for name in names]
    return transform


def assert_equal(ours, expected):
    torch.testing.assert_close(list(map(list, ours)), list(map(list, expected)), rtol=0, atol=0)


@pytest.mark.parametrize("use_prefetcher", [True, False])
@pytest.mark.parametrize("size", [32, (3, 33, 33), (3, 24, 56), (47, 20)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"interpolation": "bicubic", "crop_pct": 0.95, **OTHER_STATISTICS},
        {"interpolation": "nearest", "crop_pct": 1.0},
        {"interpolation": "lanczos", "crop_pct": 1.15},
        {"interpolation": "box", "crop_pct": 0.6},
        {"interpolation": "hamming", "re_prob": 1.0, "auto_augment": "v0", "vflip": 1.0},
        {"crop_mode": "squash", "crop_pct": 0.9, "img_dtype": torch.bfloat16},
        {"crop_mode": "border", "crop_pct": 1.0, "fp16": True, **OTHER_STATISTICS},
        {"crop_mode": "border", "crop_border_pixels": 3, "img_dtype": None},
    ],
)
def test_evaluation_batches_are_timms(folder, size, use_prefetcher, options):
    options = {"use_prefetcher": use_prefetcher, **options}
    assert_equal(native(folder, size, 3, **options), timms_loader(folder, size, 3, **options))


def test_one_channel_is_timms_grey(folder):
    arguments, options = ((1, 28, 28), 3), {"mean": (0.4,), "std": (0.3,)}
    expected = timms_loader(folder, *arguments, mode="L", **options)
    assert_equal(native(folder, *arguments, **options), expected)
    with pytest.warns(UserWarning, match="average"):
        loader = native(folder, *arguments)
    torch.testing.assert_close(
        list(loader), list(map(list, timms_loader(folder, *arguments, mode="L")))
    )
    training = native(folder, *arguments, True, auto_augment="rand-m9", re_prob=1, **options)
    assert training.batch_at(0, 0)[0].shape == (3, 1, 28, 28)


@pytest.mark.parametrize("size", [32, (3, 24, 40)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": [0.3, 0.9], "ratio": (0.5, 2.0), "hflip": 0.0, "vflip": 0.7},
        {"interpolation": "random", "color_jitter": (0.1, 0.2, 0.3, 0.1), "hflip": 0.9},
        {"color_jitter": None, "re_prob": 0.7, "re_count": 3},
        {"color_jitter": 0.0, "re_prob": 0.7, "re_mode": "rand"},
        {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.5, "re_mode": "pixel"},
        {"auto_augment": "rand-m7-n4-p1", "interpolation": "bicubic", **OTHER_STATISTICS},
        {"auto_augment": "original-mstd0.5", "interpolation": "random"},
        {"auto_augment": "v0r"},
        {"auto_augment": "3a", "color_jitter": 0.3},
        {"auto_augment": "rand-m9-t3a"},
        {"auto_augment": "augmix-m5-w4-d2"},
        {"no_aug": True, "re_prob": 1.0, "auto_augment": "v0", "interpolation": "random"},
        {"no_aug": True, "interpolation": "bicubic"},
        {"color_jitter_prob": 0.8, "grayscale_prob": 0.4, "gaussian_blur_prob": 0.5},
        {"train_crop_mode": "rkrc", "interpolation": "random"},
        {"train_crop_mode": "rkrr", "scale": [0.6, 1.0], "ratio": [0.8, 1.2]},
    ],
)
def test_training_is_timms_op_for_op(folder, size, options):
    """An op's draws are keyed by its place, so another op or setting gives other batches."""
    original = timms_loader(folder, size, 3, True, use_prefetcher=False, **options)
    order = {"shuffle": True, "drop_last": True, "seed": 5, "num_workers": 0}
    expected = stoker.Loader(folder, 3, transform=in_our_order(original.dataset.transform), **order)
    ours = native(folder, size, 3, True, use_prefetcher=False, **options)
    assert len(ours) == len(original) == 2
    prefetched = native(folder, size, 3, True, **options)
    for _ in range(3):
        assert_equal(ours, batches := list(expected))
        torch.testing.assert_close(list(prefetched), batches, rtol=0, atol=2e-6)


def test_timms_own_code_makes_the_same_of_the_draws(folder):
    options = {"auto_augment": "rand-m9-n3", "re_prob": 0.5, "re_mode": "pixel"}
    options |= {"use_prefetcher": False, "interpolation": "bicubic", **OTHER_STATISTICS}
    transform = timms_loader(folder, 32, 4, True, **options).dataset.transform
    results = list(redone_epoch(native(folder, 32, 4, True, **options), [transform]))
    assert len(results) == 8
    for ours, expected, trace in results:
        assert torch.equal(ours, expected), trace


@pytest.mark.parametrize(
    ("training", "options"),
    [
        (True, {"auto_augment": "rand-m9-mstd0.5", "re_prob": 0.2, "interpolation": "random"}),
        (False, {"interpolation": "bicubic"}),
    ],
)
def test_the_timm_preset_is_timms(folder, training, options):
    original = in_our_order(theirs.create_transform(28, training, re_mode="pixel", **options))
    steps = preset("timm", training=training, resolution=28)
    many = stoker.repeat(folder, 64)
    assert_equal(*(stoker.Loader(many, 64, transform=t, seed=1) for t in (steps, original)))


def erased(images):
    return (images == 0).flatten(1).any(1).tolist()


def python_dataset(folder):
    files = sorted(folder.glob("*/*"))
    return Calling(len(files), lambda i: (pillow_image(files[i]), i))


@pytest.mark.parametrize("use_prefetcher", [True, False])
@pytest.mark.parametrize("data", [lambda folder: folder, python_dataset])
@pytest.mark.parametrize(
    ("options", "clean", "total"),
    [
        ({}, 0, 4),
        ({"re_split": True}, 2, 4),
        ({"num_aug_splits": 3}, 0, 12),
        ({"num_aug_splits": 3, "re_split": True}, 4, 12),
    ],
)
def test_erasing_spares_what_timm_spares(folder, data, use_prefetcher, options, clean, total):
    options = {"re_prob": 1.0, "use_prefetcher": use_prefetcher, "num_workers": 0, **options}
    images, labels = next(iter(create_loader(data(folder), 32, 4, True, device=CPU, **options)))
    assert erased(images) == [False] * clean + [True] * (total - clean)
    assert labels.tolist() == labels[:4].tolist() * (total // 4)


@pytest.mark.parametrize("wrapped", [False, True])
def test_augmentation_splits_are_those_of_timms_data_set(folder, wrapped):
    def augmix_dataset():
        return theirs.AugMixDataset(theirs.ImageDataset(str(folder)), num_splits=3)

    options = {"auto_augment": "augmix-m5", "num_aug_splits": 3}
    loader = theirs.create_loader(augmix_dataset(), 32, 4, True, device=CPU, **options)
    in_our_order(loader.dataset.augmentation)
    order = {"shuffle": True, "seed": 5, "num_workers": 0, "collate_fn": fast_collate}
    expected = [
        [images.float().sub(loader.mean).div(loader.std), labels]
        for images, labels in stoker.Loader(loader.dataset, 4, **order)
    ]
    assert_equal(native(augmix_dataset() if wrapped else folder, 32, 4, True, **options), expected)


@pytest.mark.parametrize("use_prefetcher", [True, False])
def test_collate_fn_is_handed_what_timm_hands_it(folder, use_prefetcher):
    def backwards(samples):
        assert samples[0][0].dtype == (torch.uint8 if use_prefetcher else torch.float32)
        return torch.utils.data.default_collate(samples[::-1])

    options = {"collate_fn": backwards, "use_prefetcher": use_prefetcher}
    ours = create_loader(folder, 32, 3, device=CPU, num_workers=0, **options)
    assert_equal(ours, timms_loader(folder, 32, 3, **options))


def test_timms_mixing_collate_fn_comes_before_erasing_and_can_be_switched_off(folder):
    mixer = theirs.FastCollateMixup(mixup_alpha=100.0, label_smoothing=0, num_classes=8)
    options = {"re_prob": 1.0, "num_workers": 0, "seed": 0, "device": CPU, "dtype": torch.float16}
    images = Records(file.read_bytes() for file in sorted(folder.glob("*/*")))
    loader = create_loader(
        images, 32, 8, True, collate_fn=mixer, batch_hook=lambda batch: [*batch, "seen"], **options
    )
    ((mixed, labels, mark),) = loader
    assert (mixed.dtype, mark) == (torch.float16, "seen")
    assert all(erased(mixed))
    assert (labels > 0).sum(1).tolist() == [2] * 8
    assert frozen([loader.batch_at(0, 0)[:2]]) == frozen([(mixed, labels)])
    loader.mixup_enabled = False
    assert (next(iter(loader))[1] > 0).sum(1).tolist() == [1] * 8


def test_the_data_set_is_left_as_it_is(folder):
    dataset = theirs.ImageDataset(str(folder), transform=(own := T.CenterCrop(5)))
    with pytest.warns(UserWarning, match="own transform is not used"):
        loader = native(dataset, 32, 3)
    assert_equal(loader, timms_loader(folder, 32, 3))
    assert dataset.transform is own


def test_a_stream_keeps_its_order(folder):
    class Stream(IterableDataset):
        def __iter__(self):
            return (python_dataset(folder)[i] for i in range(7))

    loader = create_loader(Stream(), 32, 3, True, distributed=True, device=CPU)
    assert [labels.tolist() for _, labels in loader] == [[0, 1, 2], [3, 4, 5]]


def test_ranks_share_the_evaluation_out(folder):
    shares = [list(native(folder, 32, 2, distributed=(rank, 2))) for rank in range(2)]
    joined = [list(map(torch.cat, zip(*step, strict=True))) for step in zip(*shares, strict=True)]
    assert_equal(joined, timms_loader(folder, 32, 4))


def test_only_the_prefetcher_moves_batches(folder):
    for use_prefetcher, kind in [(True, "meta"), (False, "cpu")]:
        loader = create_loader(folder, 32, 3, device="meta", use_prefetcher=use_prefetcher)
        assert [part.device.type for part in next(iter(loader))] == [kind] * 2


def test_each_argument_of_timms_is_taken_with_its_default(folder):
    ours = inspect.signature(create_loader).parameters
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(theirs.create_loader).parameters.items()
        if parameter.default is not parameter.empty and name not in ("device", "num_workers")
    }
    assert defaults.keys() - ours.keys() == {"persistent_workers"}
    assert all(ours[name].default == defaults[name] for name in defaults.keys() & ours.keys())
    assert_equal(native(folder, 32, 3, **defaults), timms_loader(folder, 32, 3))
    with pytest.raises(TypeError, match="no argument 'crop_percent'"):
        create_loader(folder, 32, 3, crop_percent=0.5)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"no_aug": True, "use_prefetcher": False},
        {"num_aug_repeats": 3.0, "auto_augment": "rand-m7-mstd0.5-inc1", "re_prob": 0.25},
        {"grayscale_prob": 0.2, "gaussian_blur_prob": 0.2, "color_jitter_prob": 0.8},
        {"train_crop_mode": "rkrc", "img_dtype": torch.bfloat16, "use_multi_epochs_loader": True},
        {"collate_fn": theirs.FastCollateMixup(num_classes=3)},
    ],
)
def test_the_calls_of_timms_training_script(folder, flags):
    """The script passes every argument, with its own defaults, which are lists and Nones."""
    config = theirs.resolve_data_config({"img_size": 32})
    arguments = {
        **{name: config[name] for name in ("input_size", "mean", "std")},
        **dict.fromkeys(["train_crop_mode", "color_jitter_prob", "auto_augment", "collate_fn"]),
        **dict.fromkeys(["grayscale_prob", "gaussian_blur_prob"]),
        **dict.fromkeys(["no_aug", "re_split", "distributed", "pin_memory"], False),
        **{"batch_size": 4, "is_training": True, "re_prob": 0.0, "re_mode": "pixel", "re_count": 1},
        **{"scale": [0.08, 1.0], "ratio": [3 / 4, 4 / 3], "hflip": 0.5, "vflip": 0.0},
        **{"color_jitter": 0.4, "num_aug_repeats": 0, "num_aug_splits": 0, "num_workers": 0},
        **{"interpolation": "random", "img_dtype": torch.float32, "device": CPU},
        **{"use_prefetcher": True, "use_multi_epochs_loader": False, "worker_seeding": "all"},
    } | flags
    dataset = theirs.create_dataset("", str(folder), "train", is_training=True, batch_size=4)
    loader = create_loader(dataset, **arguments)
    plain = arguments | {"num_aug_repeats": 0, "use_multi_epochs_loader": False}
    expected = theirs.create_loader(theirs.create_dataset("", str(folder)), **plain)
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(1)
    if arguments["use_prefetcher"]:
        assert bool(loader.mixup_enabled) == expected.mixup_enabled
    forms = [[(x.shape, x.dtype) for batch in each for x in batch] for each in (loader, expected)]
    assert (len(loader), forms[0]) == (len(expected), forms[1])


def numbered(count):
    return Records([make_jpeg(12, 12)] * count)


def labels_of(batches):
    return [labels.tolist() for _, labels in batches]


@pytest.mark.parametrize(("count", "world"), [(11, 1), (11, 4), (260, 3)])
@pytest.mark.parametrize("repeats", [3.0, 1.5, 1])
def test_repeated_augmentation_has_timms_indices(count, world, repeats):
    size = count // 4
    for rank in range(world):
        options = {"num_aug_repeats": repeats, "distributed": world > 1 and (rank, world)}
        loader = native(numbered(count), 4, size, True, **options)
        sampler = RepeatAugSampler(range(count), world, rank, num_repeats=repeats)
        for epoch, is_set in [(0, False), (1, False), (7, True), (8, True)]:
            sampler.set_epoch(epoch)
            if is_set:
                loader.sampler.set_epoch(epoch)
            expected = list(BatchSampler(sampler, size, drop_last=True))
            assert len(loader) == len(expected)
            assert labels_of(loader) == expected


SCHEDULE = {
    "input_size_choices": [8, (12, 16)],
    "batch_size_choices": [4, 2],
    "batch_choice_schedule": "progressive",
    "batch_schedule_epochs": 3,
    "batch_choice_seed": 2,
}


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"num_aug_repeats": 3},
        {"num_aug_repeats": 3, "distributed": (1, 2)},
        SCHEDULE,
        {**SCHEDULE, "num_aug_repeats": 2, "distributed": (1, 2)},
    ],
)
def test_repeats_and_schedules_resume_exactly(folder, options, sets_epoch):
    def make():
        data = stoker.repeat(folder, 24)
        return create_loader(data, 8, 3, True, num_workers=0, device=CPU, **options)

    def epoch_of(loader, epoch):
        if sets_epoch:
            is_scheduled = "input_size_choices" in options
            (loader.batch_sampler if is_scheduled else loader.sampler).set_epoch(epoch)
        return iter(loader)

    loader = make()
    list(epoch_of(loader, 0))
    next(batches := epoch_of(loader, 1))
    (resumed := make()).load_state_dict(loader.state_dict())
    expected = frozen([*batches, *epoch_of(loader, 2)])
    assert frozen([*epoch_of(resumed, 1), *epoch_of(resumed, 2)]) == expected


@pytest.mark.parametrize("use_prefetcher", [True, False])
def test_scheduled_sizes_are_timms(folder, use_prefetcher):
    options = {"no_aug": True, "use_prefetcher": use_prefetcher, "num_batches": 5, **SCHEDULE}
    original = timms_loader(folder, 8, 3, True, **options)
    dataset = original.dataset.dataset
    original.batch_sampler.sampler = order = [5, 2, 7, 0, 1, 6, 3, 4]
    ours = create_loader(dataset, 8, 3, True, sampler=order, device=CPU, **options)
    for epoch in range(3):
        for loader in (ours, original):
            loader.batch_sampler.set_epoch(epoch)
        assert_equal(ours, original)


def test_scheduled_sizes_take_a_source_and_erase_by_splits():
    options = {"re_prob": 1.0, "re_split": True, "input_size_choices": [16, 24]}
    for images, _ in create_loader(numbered(8), 8, 4, True, device=CPU, **options):
        assert erased(images) == [False, False, True, True]


def test_a_models_data_config_is_taken_as_it_is(folder):
    config = theirs.resolve_data_config({"img_size": 32, "crop_pct": 0.9})
    assert_equal(
        native(folder, batch_size=3, **config), timms_loader(folder, batch_size=3, **config)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_size": (4, 32, 32)}, "input_size"),
        ({"input_size": 0}, "input_size"),
        ({"input_size": "224"}, "input_size"),
        ({"interpolation": "random"}, "interpolation"),
        ({"crop_pct": -1}, "crop_pct"),
        ({"num_aug_splits": 2}, "num_aug_splits"),
        ({"crop_mode": "centre"}, "crop_mode"),
        ({"tf_preprocessing": True}, "tf_preprocessing"),
        ({"input_size_choices": [8, 16]}, "input_size_choices needs is_training"),
        ({"is_training": True, "input_size_choices": [(1, 8, 8)]}, "3 channel"),
        ({"is_training": True, "train_crop_mode": "x"}, "train_crop_mode"),
        ({"is_training": True, "num_aug_repeats": -1}, "num_aug_repeats"),
        ({"is_training": True, "color_jitter": (0.1, 0.2)}, "color_jitter"),
        ({"is_training": True, "auto_augment": "rand-x9"}, "'x9'"),
        ({"is_training": True, "re_prob": 0.5, "re_mode": "noise"}, "'noise'"),
    ],
)
def test_a_bad_value_is_named(folder, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        create_loader(folder, **{"input_size": 32, "batch_size": 3, **options})


def test_resize_keep_ratio_is_timms(folder):
    for file in folder.glob("*/*"):
        image, arguments = pillow_image(file), {"size": (30, 47), "interpolation": "bicubic"}
        expected = theirs.transforms.ResizeKeepRatio(**arguments)(image)
        assert ops.ResizeKeepRatio(**arguments)(image) == expected


@pytest.mark.slow
def test_a_pretrained_model_predicts_the_same(shared_data, tmp_path):
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    except (HfHubHTTPError, LocalEntryNotFoundError, ConnectionError) as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    rows = (shared_data / "imagenet-classes.tsv").read_text().splitlines()
    labels = dict(row.split("\t") for row in rows[::16])
    for name in labels:
        (tmp_path / name).symlink_to(shared_data / "imagenet" / name)
    config = {"batch_size": len(labels), **theirs.resolve_data_config(model=model)}
    with torch.no_grad():
        (ours,) = (model(images) for images, _ in native(tmp_path, **config))
        (expected,) = (model(images) for images, _ in timms_loader(tmp_path, **config))
    assert torch.equal(ours, expected)
    truth = torch.tensor([int(labels[name]) for name in sorted(labels)])
    assert (ours.argmax(1) == truth).float().mean() > 0.5


@pytest.mark.parametrize("form", ["{}", "Class_{}"])
def test_a_path_has_timms_labels(tmp_path, form):
    names = [form.format(n) for n in (1, 2, 10)] + ["b", "A", "C"] * (form != "{}")
    w.write_files(tmp_path, {f"{name}/x.jpg": make_jpeg(8, 8) for name in names})
    (tmp_path / "0").mkdir()
    expected = theirs.create_dataset("", str(tmp_path)).reader.samples
    ours = create_loader(tmp_path, 8, 8).dataset
    assert sorted((record.name, record.target) for record in records(ours)) == sorted(expected)
