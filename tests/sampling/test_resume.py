"""Saving and loading the position."""

import dataclasses
import hashlib
import itertools
import json
import pathlib
import pickle
import shutil
import types
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    CROP_AND_FLIP,
    PHOTO_ORDERS,
    examples,
    frozen,
    ids,
    ordered_loader,
    photo_loader,
    write_photos,
)
from torchvision.datasets import ImageFolder
from tqdm import tqdm

import stoker


def through_json(loader):
    return json.loads(json.dumps(loader.state_dict()))


def after(loader, batches):
    for _ in itertools.islice(loader, batches):
        pass
    return through_json(loader)


def endless(loader):
    while True:
        yield from loader


@pytest.mark.slow
@examples(40)
@given(
    stretches=st.lists(st.tuples(st.integers(0, 9), st.sampled_from([0, 1, 3])), max_size=5),
    batch_size=st.integers(3, 23),
    drop_last=st.booleans(),
    shuffle=st.booleans(),
)
def test_any_chain_of_resumes_equals_one_unbroken_run(
    photos, stretches, batch_size, drop_last, shuffle
):
    options = {"batch_size": batch_size, "drop_last": drop_last, "shuffle": shuffle}
    state, pieces = through_json(photo_loader(photos, **options)), []
    for count, workers in stretches:
        with photo_loader(photos, seed=None, num_workers=workers, **options) as loader:
            loader.load_state_dict(state)
            pieces += frozen(itertools.islice(endless(loader), count))
            state = through_json(loader)
    assert pieces == frozen(itertools.islice(endless(photo_loader(photos, **options)), len(pieces)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a step has fewer samples")
@pytest.mark.parametrize("order", PHOTO_ORDERS[1:])
@examples(12)
@given(
    stretches=st.lists(st.integers(0, 7), min_size=1, max_size=4),
    batch_size=st.integers(1, 3),
    ranks=st.integers(1, 2),
    drop_last=st.booleans(),
    shuffle=st.booleans(),
)
def test_the_same_holds_for_buckets_and_blends(
    photos, order, stretches, batch_size, ranks, drop_last, shuffle
):
    options = {"drop_last": drop_last, "shuffle": shuffle, "distributed": (ranks - 1, ranks)}
    make = partial(ordered_loader, order, photos, num_workers=0, **options)
    # The run begins inside an epoch that another batch size has begun.
    state = start = after(make(batch_size % 3 + 1), 1)
    pieces = []
    for count in stretches:
        (loader := make(batch_size, seed=None)).load_state_dict(state)
        pieces += frozen(itertools.islice(endless(loader), count))
        state = through_json(loader)
    (unbroken := make(batch_size)).load_state_dict(start)
    assert pieces == frozen(itertools.islice(endless(unbroken), len(pieces)))


@pytest.mark.filterwarnings("ignore:a step has fewer samples")
@pytest.mark.parametrize("order", PHOTO_ORDERS)
def test_resuming_on_other_numbers_of_ranks_gives_the_same_samples(photos, order):
    def run(ranks, batch_size, state, steps=None):
        found, make = [], partial(ordered_loader, order, photos, batch_size, num_workers=0)
        for rank in range(ranks):
            (loader := make(distributed=(rank, ranks))).load_state_dict(state)
            for images, _ in itertools.islice(loader, steps):
                found += [
                    image.numpy().tobytes() for image in images[: len(images) - loader.padding]
                ]
        return found, through_json(loader)

    (loader := ordered_loader(order, photos)).set_epoch(1)
    first, state = run(2, 2, start := through_json(loader), steps=2)
    second, state = run(3, 1, state, steps=2)
    third, state = run(1, 5, state)
    assert sorted(first + second + third) == sorted(run(1, 4, start)[0])
    assert run(1, 4, state)[0] == run(1, 4, run(1, 4, start)[1])[0]


def test_resuming_at_another_batch_size_loses_and_repeats_nothing(photos):
    whole = torch.cat([images for images, _ in photo_loader(photos)])
    resumed = photo_loader(photos, 5)
    resumed.load_state_dict(after(photo_loader(photos, 4), 2))
    assert torch.equal(torch.cat([images for images, _ in resumed]), whole[8:])
    assert len(resumed) == 5


@pytest.mark.parametrize("order", PHOTO_ORDERS)
def test_a_loader_can_go_back_to_its_own_earlier_state(photos, order):
    loader = ordered_loader(order, photos)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), frozen(batches)
    loader.load_state_dict(state)
    assert frozen(loader) == rest


def test_set_epoch_keeps_a_loaded_state_until_it_is_used(photos):
    unbroken, loader = frozen(photo_loader(photos)), photo_loader(photos)
    loader.load_state_dict(after(photo_loader(photos), 2))
    batches = iter(loader)
    loader.sampler.set_epoch(0)
    assert frozen(batches) == unbroken[2:]
    loader.set_epoch(0)
    assert frozen(loader) == unbroken


def test_set_epoch_to_another_epoch_drops_a_loaded_position(photos):
    loader = photo_loader(photos)
    loader.load_state_dict(after(photo_loader(photos), 2))
    loader.set_epoch(1)
    assert len(list(loader)) == 6


@pytest.mark.parametrize("order", PHOTO_ORDERS)
@pytest.mark.parametrize(
    ("calls_set_epoch", "drop_last"), [(False, False), (True, False), (False, True)]
)
def test_a_state_from_an_epochs_last_batch_repeats_nothing(
    photos, order, calls_set_epoch, drop_last
):
    unbroken, loader = (ordered_loader(order, photos, drop_last=drop_last) for _ in range(2))
    state = after(unbroken, len(unbroken))
    loader.load_state_dict(state)
    if calls_set_epoch:
        loader.set_epoch(0)
        assert list(loader) == []
    assert loader.epoch == 1
    assert frozen(loader) == frozen(unbroken)


def test_a_state_follows_the_data_to_another_place_and_form(photos, tmp_path):
    moved = photo_loader(ImageFolder(shutil.copytree(photos, tmp_path / "moved")), seed=1)
    moved.load_state_dict(after(photo_loader(photos), 2))
    assert frozen(moved) == frozen(photo_loader(photos))[2:]


def test_a_state_describes_the_dataset_as_it_was_edited(photos):
    dataset = ImageFolder(photos)
    loader = photo_loader(dataset)
    loader.state_dict()
    dataset.samples.reverse()
    state = after(loader, 1)
    photo_loader(dataset).load_state_dict(state)
    with pytest.raises(ValueError, match="their order"):
        photo_loader(photos).load_state_dict(state)


def test_a_run_resumes_at_the_batch_that_failed_once_the_file_is_repaired(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "copy")
    (root / "b/013.jpg").write_bytes(b"damaged")
    loader, delivered = photo_loader(root, shuffle=False), []
    with pytest.raises(stoker.DataError):
        delivered.extend(loader)
    state = through_json(loader)
    shutil.copy(photos / "b/013.jpg", root / "b")
    loader.load_state_dict(state)
    assert frozen([*delivered, *loader]) == frozen(photo_loader(photos, shuffle=False))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            lambda root: (root / "a/000.jpg").unlink(),
            "saved for 23 samples, and this dataset has 22",
        ),
        (lambda root: (root / "a/003.jpg").rename(root / "a/004.jpg"), "file names"),
        (lambda root: write_photos(root, 23, seed=1), "contents differ"),
    ],
)
def test_a_state_from_other_data_is_refused_with_the_reason(photos, tmp_path, change, reason):
    change(shutil.copytree(photos, tmp_path / "other"))
    loader = photo_loader(tmp_path / "other", seed=1)
    before = loader.state_dict()
    with pytest.raises(ValueError, match=reason):
        loader.load_state_dict(after(photo_loader(photos), 1))
    assert loader.state_dict() == before


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"version": 3}, "upgrade stoker"),
        ({"shuffle": False}, "shuffle=False"),
        ({"position": 24}, "'position' is 24"),
        ({"epoch": -1}, "'epoch' is -1"),
        ({"seed": "x"}, "'seed' is 'x'"),
        ({"probes": None}, "'probes' is None"),
    ],
)
def test_a_state_that_cannot_be_used_is_refused(photos, change, reason):
    loader = photo_loader(photos)
    with pytest.raises(ValueError, match=reason):
        loader.load_state_dict(loader.state_dict() | change)
    with pytest.raises(ValueError, match="not a state"):
        loader.load_state_dict({})


def test_a_state_is_small_and_survives_a_checkpoint(photos, tmp_path):
    loader, other = photo_loader(photos, seed=-1), photo_loader(photos)
    torch.save(loader.state_dict(), tmp_path / "checkpoint")
    other.load_state_dict(torch.load(tmp_path / "checkpoint", weights_only=True))
    assert len(json.dumps(other.state_dict())) < 300
    assert frozen(other) == frozen(loader)


@pytest.mark.parametrize("order", PHOTO_ORDERS[1:])
def test_a_state_from_inside_an_epoch_survives_a_checkpoint(photos, tmp_path, order):
    loader, other = ordered_loader(order, photos), ordered_loader(order, photos, seed=1)
    next(batches := iter(loader))
    torch.save(loader.state_dict(), tmp_path / "checkpoint")
    other.load_state_dict(torch.load(tmp_path / "checkpoint", weights_only=True))
    assert frozen(other) == frozen(batches)


@pytest.mark.parametrize("order", PHOTO_ORDERS)
def test_a_loader_can_be_pickled_between_loops(photos, order):
    loader = ordered_loader(order, photos)
    list(loader)
    assert frozen(pickle.loads(pickle.dumps(loader))) == frozen(loader)


def test_a_version_1_state_means_the_same_in_every_release(tmp_path):
    """Pins the format, the fingerprint, the order, the draws and the pixels. Never update it."""
    pixels = np.arange(9 * 40 * 50 * 3).reshape(9, 40, 50, 3) ** 2 % 251
    for i, image in enumerate(pixels.astype(np.uint8)):
        (tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        (tmp_path / "ab"[i % 2] / f"{i}.ppm").write_bytes(b"P6 50 40 255\n" + image.tobytes())
    loader = stoker.Loader(tmp_path, 3, True, transform=CROP_AND_FLIP)
    loader.load_state_dict(
        {
            "version": 1,
            "seed": 1234,
            "epoch": 5,
            "position": 3,
            "shuffle": True,
            "samples": 9,
            "listing": "b869222b051cc10054378a17fc58246a",
            "probes": [3843442745, 3173952714, 3155061260, 1361591685],
        }
    )
    traces = loader.trace(5, 1)
    assert [trace.index for trace in traces] == [6, 2, 7]
    assert traces[0].draws == [
        ("RandomResizedCrop", {"top": 0, "left": 1, "height": 40, "width": 30}),
        ("RandomHorizontalFlip", {"applied": True}),
    ]
    assert (
        hashlib.sha256(b"".join(images for images, _ in frozen(loader))).hexdigest()[:16]
        == "8122d57f92d2e746"
    )


def long_listing(root):
    (root / "a").mkdir()
    (root / "a/0.png").touch()
    dataset = ImageFolder(root)
    dataset.samples = [(f"{root}/a/{i}.png", i % 7) for i in range(40_000)]
    return dataset


@pytest.mark.parametrize(
    ("name", "label", "reason"), [("x", 1, "file names"), ("1", 2, "labels"), ("1", 1.5, "labels")]
)
def test_every_row_of_a_long_listing_is_checked(tmp_path, name, label, reason):
    dataset = long_listing(tmp_path)
    state = stoker.Loader(dataset).state_dict()
    dataset.samples[1] = (f"{tmp_path}/a/{name}.png", label)
    with pytest.raises(ValueError, match=reason):
        stoker.Loader(dataset).load_state_dict(state)


def test_every_label_in_memory_and_every_index_of_a_subset_is_checked():
    def make(labels, indices):
        arrays = stoker.sources.Arrays(np.zeros((20_000, 1, 1), np.uint8), labels)
        return stoker.Loader(torch.utils.data.Subset(arrays, indices))

    rows, swapped = range(20_000), [0, 2, 1, *range(3, 20_000)]
    state = make(rows, rows).state_dict()
    make(torch.tensor(rows), list(rows)).load_state_dict(state)
    for other, reason in [(make(swapped, rows), "labels"), (make(rows, swapped), "subset")]:
        with pytest.raises(ValueError, match=reason):
            other.load_state_dict(state)


def test_the_digests_of_a_state_mean_the_same_in_every_release(tmp_path):
    """Never update it."""
    assert stoker.Loader(long_listing(tmp_path)).state_dict()["digests"] == [
        "29e8b43490aa",
        "49a0a29d0dbc",
    ]


def test_a_version_1_state_of_a_long_listing_still_fits(tmp_path):
    """Never update it."""
    loader = stoker.Loader(long_listing(tmp_path))
    stored = {"version": 1, "seed": 1, "epoch": 2, "position": 3, "shuffle": False}
    loader.load_state_dict(
        stored
        | {
            "samples": 40_000,
            "listing": "cdf187128aa1f4a97d0b3e3f57152798",
            "probes": [0, None, None, None],
        }
    )
    assert (loader.epoch, loader.state_dict()["position"]) == (2, 3)


def shuffled():
    return stoker.Loader(range(12), 4, True, seed=0)


def peek_and_keep_the_iterator(loader):
    next(batches := iter(loader))
    return batches


PEEKS = {
    "once": lambda loader: next(iter(loader)),
    "often": lambda loader: [next(iter(loader)) for _ in range(4)],
    "kept": peek_and_keep_the_iterator,
    "enumerate": lambda loader: next(enumerate(loader)),
    "tqdm": lambda loader: next(iter(tqdm(loader, disable=True))),
    "prefetch": lambda loader: next(iter(stoker.prefetch(loader, "cpu"))),
}


@pytest.mark.parametrize("kind", PEEKS)
@pytest.mark.parametrize("peek_at", ["start", "load", "between epochs", "inside an epoch"])
def test_a_peek_changes_nothing_in_the_documented_loop(peek_at, kind):
    def run(state=None, stop=None, peek_at=None):
        loader, seen, kept = shuffled(), [], []
        if state:
            loader.load_state_dict(state)
        if peek_at == ("load" if state else "start"):
            kept.append(PEEKS[kind](loader))
        for _ in range(loader.epoch, 3):
            for step, batch in enumerate(loader):
                seen.append(batch.tolist())
                if peek_at == "inside an epoch" and step == 0:
                    kept.append(PEEKS[kind](loader))
                if len(seen) == stop:
                    return seen, through_json(loader)
            if peek_at == "between epochs":
                kept.append(PEEKS[kind](loader))
        return seen, None

    for stop in (1, 3, 4):
        first, state = run(None, stop, peek_at)
        assert first + run(state, None, peek_at)[0] == run()[0]


@pytest.mark.parametrize("kind", [kind for kind in PEEKS if kind != "kept"])
def test_a_state_that_is_saved_after_a_peek_does_not_count_it(kind):
    loader, resumed, unbroken = shuffled(), shuffled(), shuffled()
    list(loader), list(unbroken), PEEKS[kind](loader)
    resumed.load_state_dict(through_json(loader))
    assert (resumed.epoch, ids(resumed)) == (1, ids(unbroken))


def test_a_program_that_trains_on_peeks_gets_new_batches():
    def peek(loader):
        return tuple(next(iter(loader)).tolist())

    loader, resumed = shuffled(), shuffled()
    assert len({peek(loader) for _ in range(5)}) == 4
    resumed.load_state_dict(through_json(loader))
    assert peek(resumed) == peek(loader)
    loader = shuffled()
    assert len({peek(loader) for _ in range(3) for _ in loader}) == 9


def test_two_iterators_at_once_run_different_epochs():
    loader = shuffled()
    assert all(a.tolist() != b.tolist() for a, b in zip(loader, loader, strict=True))
    first, second = iter(loader), iter(loader)
    assert all(next(first).tolist() != next(second).tolist() for _ in range(3))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return iter(self.order)


def test_a_state_from_a_streams_last_batch_adds_no_epoch():
    state, loader = after(stoker.Loader(Stream(range(6)), 2), 3), stoker.Loader(Stream(range(6)), 2)
    loader.load_state_dict(state)
    assert [len(list(loader)) for _ in range(loader.epoch, 2)] == [0, 3]


def test_an_interrupt_in_a_streams_batch_hook_loses_no_batch():
    interrupts = [KeyboardInterrupt]

    def hook(batch):
        if batch[0] == 2 and interrupts:
            raise interrupts.pop()
        return batch

    batches, seen = iter(stoker.Loader(Stream(range(6)), 2, batch_hook=hook)), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(batches)
    assert torch.cat([*seen, *batches]).tolist() == list(range(6))


@dataclasses.dataclass
class Sample:
    path: pathlib.Path


@pytest.mark.parametrize(
    "kind",
    [
        int,
        str,
        lambda n: {"image": torch.full((3, 4, 4), n / 7)},
        lambda n: Sample(pathlib.Path(f"{n}.jpg")),
        lambda n: types.SimpleNamespace(label=n),
    ],
)
def test_a_stream_that_does_not_repeat_itself_is_an_error(kind):
    def make(order):
        return stoker.Loader(Stream(list(map(kind, order))), 2, collate_fn=list)

    state, same, other = after(make(range(6)), 2), make(range(6)), make([0, 1, 2, 4, 3, 5])
    same.load_state_dict(state)
    assert len(list(same)) == 1
    other.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"same samples again.*set_epoch"):
        list(other)
    other.set_epoch(other.epoch + 1)
    assert len(list(other)) == 3
