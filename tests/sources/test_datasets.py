"""Any map-style Dataset gives DataLoader's batches."""

import collections
import copy
import dataclasses
import functools
import inspect
import os
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import Calling, Records, global_draws, ids, noise, plain, resumed
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Subset,
    default_collate,
    get_worker_info,
)
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder, folder

import stoker

WORKERS = pytest.mark.parametrize("workers", [0, 2])
Pair = collections.namedtuple("Pair", "left right")
BIG = torch.arange(40_000.0).view(4, 100, 100)
CROP = T.Compose([T.CenterCrop(8), T.PILToTensor()])

SAMPLES = {
    "numbers": lambda i: (i, i / 2, True, np.float32(i), np.int16(i)),
    "text": lambda i: (f"caption {i}", b"bytes"),
    "nested": lambda i: {
        "a": Pair(BIG + i, [i, {"b": np.full((2, 3), i)}]),
        "empty": torch.ones(0),
    },
    "ordered": lambda i: collections.OrderedDict(z=i, a=BIG.bfloat16(), mask=i < BIG),
    "strided": lambda i: (BIG[:, ::2].transpose(0, 1), np.asarray(BIG)[:, 5:]),
    "subclass": lambda i: tv_tensors.Image(BIG + i),
    "mixed types": lambda i: BIG.double() if i % 2 else BIG,
}


def assert_as_dataloader(dataset, workers, *arguments, **options):
    ours = stoker.Loader(dataset, *arguments, num_workers=workers, **options)
    theirs = DataLoader(dataset, *arguments, **options)
    assert len(ours) == len(theirs)
    assert plain(list(ours)) == plain(list(theirs))


@pytest.mark.slow
@WORKERS
@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize(
    "options",
    [{"batch_size": 2}, {"batch_size": None}, {"batch_size": 2, "collate_fn": list}],
    ids=["collated", "single", "listed"],
)
def test_samples_of_any_structure(kind, workers, options):
    assert_as_dataloader(Calling(3, SAMPLES[kind]), workers, **options)


def test_every_argument_of_dataloader_is_taken():
    parameters = list(inspect.signature(DataLoader).parameters.values())[1:]
    options = {parameter.name: parameter.default for parameter in parameters}
    del options["num_workers"]
    assert_as_dataloader(Calling(5, int), 2, **options | {"in_order": False})


def test_other_objects_cross_whole():
    @dataclasses.dataclass
    class Local:
        value: object

    def make(index):
        boxes = tv_tensors.BoundingBoxes([[0, 0, 2, index]], format="XYWH", canvas_size=(9, 8))
        last = BIG[None].contiguous(memory_format=torch.channels_last)
        return Local(boxes), last, BIG.to_sparse(), Image.fromarray(noise(300, 200)), BIG[0, 0, :2]

    local, last, sparse, image, little = list(
        stoker.Loader(Calling(2, make), None, num_workers=1, collate_fn=tuple)
    )[1]
    assert (type(local), local.value.canvas_size, local.value.tolist()) == (
        Local,
        (9, 8),
        [[0, 0, 2, 1]],
    )
    assert last.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(last[0], sparse.to_dense())
    assert np.array_equal(image, noise(300, 200))
    assert little.untyped_storage().nbytes() == 8


@WORKERS
def test_a_folder_without_batching_or_with_a_collate_fn(photos, workers):
    assert_as_dataloader(ImageFolder(photos, T.CenterCrop(9)), workers, None)
    assert_as_dataloader(
        ImageFolder(photos, T.Resize(20)),
        workers,
        4,
        collate_fn=lambda s: tuple(zip(*s, strict=True)),
    )


def test_naming_the_default_collate_fn_costs_nothing(photos):
    loader = stoker.Loader(photos, 4, transform=T.CenterCrop(8), collate_fn=default_collate)
    assert "written in place" in loader.explain()
    assert loader.collate_fn is stoker.Loader(photos).collate_fn is default_collate


@WORKERS
def test_keys_of_any_kind(workers):
    class ByName:
        def __getitem__(self, key):
            return key.upper()

    assert_as_dataloader(ByName(), workers, 2, sampler=["a", "b", "c"])
    rows = BatchSampler(range(7), 3, drop_last=False)
    assert_as_dataloader(
        torch.utils.data.TensorDataset(torch.arange(7)), workers, None, sampler=rows
    )


class Together(Calling):
    def __getitems__(self, indices):
        return [(self.make(index), len(indices)) for index in indices]


@WORKERS
def test_getitems_is_used(workers):
    assert_as_dataloader(Together(7, int), workers, 3)
    assert_as_dataloader(Subset(Together(7, int), [6, 1, 3]), workers, 2)
    loader = stoker.Loader(Together(2, int), 2, transform=lambda n: n + 5, num_workers=workers)
    assert [part.tolist() for part in next(iter(loader))] == [[5, 6], [2, 2]]


def test_getitems_may_return_a_finished_batch():
    class Finished(Calling):
        def __getitems__(self, indices):
            return {"rows": torch.tensor(indices)}

    assert_as_dataloader(Finished(5, int), 1, 2, collate_fn=lambda batch: batch)


def test_an_error_in_getitems_is_traced_to_its_sample():
    dataset = Together(6, lambda i: 1 // (i - 4))
    with pytest.raises(ZeroDivisionError, match="sample 4"):
        list(stoker.Loader(dataset, 3))
    assert len(ids(stoker.Loader(dataset, 3, on_error="replace"))) == 6


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: Subset(d, range(12))])
def test_draws_depend_on_the_position_alone(wrap):
    """NumPy's generator, above all, is the same in every forked worker unless it is seeded."""

    def make(batch_size=4, num_workers=4):
        return stoker.Loader(
            wrap(Calling(12, global_draws)), batch_size, seed=1, num_workers=num_workers
        )

    loader = make()
    draws = torch.cat([*loader, *loader])
    assert len(draws.unique()) == 2 * 12 * 3
    for workers in (0, 1):
        assert torch.equal(torch.cat(resumed(make, 2, batch_size=3, num_workers=workers)), draws)
    assert torch.equal(loader.batch_at(1, 1), draws[16:20])


def test_a_collate_fn_is_seeded_too():
    def batches(workers):
        return torch.stack(
            list(stoker.Loader(range(6), 2, collate_fn=global_draws, seed=0, num_workers=workers))
        )

    assert torch.equal(batches(0), batches(2))
    assert len(batches(0).unique()) == 9


def test_worker_info_and_init():
    def initialise(number):
        get_worker_info().dataset.opened_by = number

    def make(index):
        info = get_worker_info()
        return info.id, info.num_workers, info.dataset.opened_by, torch.get_num_threads(), info.seed

    dataset = Calling(4, make)
    loader = stoker.Loader(dataset, None, num_workers=2, worker_init_fn=initialise)
    first, second = list(loader), list(loader)
    assert [sample[:4] for sample in first] == [[n % 2, 2, n % 2, 1] for n in range(4)]
    assert len({sample[4] for sample in first + second}) == 4
    assert loader.batch_at(0, 1)[2] == 0
    assert not hasattr(dataset, "opened_by")
    assert list(
        stoker.Loader(Calling(1, lambda _: get_worker_info() is None), None, num_workers=0)
    ) == [True]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["transform", "target_transform", "collate_fn"])
def test_python_code_runs_in_the_workers(photos, place):
    options = {"transform": T.CenterCrop(4), place: lambda _: os.getpid()}
    batches = stoker.Loader(photos, 8, num_workers=2, **options)
    if place != "collate_fn":
        batches = [batch[place == "target_transform"][0].item() for batch in batches]
    assert len(set(batches) - {os.getpid()}) == 2


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_keep_old_state_only_if_they_are_persistent(persistent):
    class Counting(Calling):
        calls, epoch, transform = 0, 0, None

        def __getitem__(self, index):
            self.calls += 1
            return self.calls, self.epoch

    dataset = Counting(2, None)
    loader = stoker.Loader(dataset, None, num_workers=1, persistent_workers=persistent)
    assert list(loader) == [[1, 0], [2, 0]]
    dataset.epoch = 1
    assert list(loader) == ([[3, 0], [4, 0]] if persistent else [[1, 1], [2, 1]])
    dataset.transform = abs
    assert list(loader) == [[1, 1], [2, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_a_new_transform_reaches_the_workers(photos, persistent):
    dataset = ImageFolder(photos)
    loader = stoker.Loader(dataset, 30, num_workers=1, persistent_workers=persistent)
    for size in (4, 6):
        dataset.transform = T.Compose(
            [T.CenterCrop(8), lambda x, size=size: x.resize((size, size))]
        )
        assert next(iter(loader))[0].shape == (23, 3, size, size)
    dataset.samples = dataset.samples[:3]
    assert len(next(iter(loader))[0]) == 3


def test_a_dataset_is_not_run_past_its_epochs_end(tmp_path):
    def make(index):
        with open(tmp_path / "log", "a") as log:
            return log.write("x")

    loader = stoker.Loader(Calling(5, make), 2, num_workers=2, persistent_workers=True)
    list(loader), list(loader)
    loader.close()
    assert (tmp_path / "log").read_text() == "x" * 10


def test_the_dataset_is_not_modified(photos):
    dataset = ImageFolder(photos, T.Compose([T.CenterCrop(8), lambda x: x]))
    before = copy.copy(vars(dataset)), list(dataset.transform.transforms), list(dataset.samples)
    list(stoker.Loader(Subset(dataset, [1, 2]), 2, target_transform=abs))
    assert (vars(dataset), dataset.transform.transforms, dataset.samples) == before


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="only Linux can reopen a descriptor")
def test_an_archive_opened_in_init_can_be_read_by_all_workers(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for i in range(600):
            archive.writestr(str(i), str(i).encode() * 9000)
    with zipfile.ZipFile(tmp_path / "data.zip") as archive:
        dataset = Calling(600, lambda i: archive.read(str(i)) == str(i).encode() * 9000)
        assert ids(stoker.Loader(dataset, 10, num_workers=4)) == [True] * 600


def test_a_source_is_read_only_by_the_process_that_opened_it():
    class Handle(Records):
        def record(self, index):
            return stoker.Record(noise(4, 4), os.getpid())

    loader = stoker.Loader(Handle(range(9)), 2, transform=lambda x: x, num_workers=2)
    assert set(ids(loader)) == {os.getpid()}


def test_a_named_tuple_made_in_a_function_keeps_its_type():
    local = collections.namedtuple("Local", "index")
    assert type(next(iter(stoker.Loader(Calling(2, local), 2, num_workers=1)))) is local


def test_a_finished_batch_is_fetched_again_without_its_bad_samples():
    class Finished(Calling):
        def __getitems__(self, indices):
            return {"rows": [self.make(index) for index in indices]}

    dataset, options = Finished(4, lambda i: 6 // (i - 1)), {"collate_fn": dict, "num_workers": 0}
    with pytest.raises(ZeroDivisionError, match="sample 1"):
        list(stoker.Loader(dataset, 4, **options))
    with pytest.warns(UserWarning, match="skipped"):
        assert list(stoker.Loader(dataset, 4, on_error="skip", **options)) == [{"rows": [-6, 6, 3]}]


def test_an_empty_batch_goes_to_the_collate_fn(photos):
    assert_as_dataloader(ImageFolder(photos), 1, batch_sampler=[[0], [], [1, 2]], collate_fn=len)


def test_a_subset_with_keys_of_its_own_has_a_state():
    loader = stoker.Loader(Subset({"a": 1, "b": 2}, ["b", "a"]), num_workers=0)
    loader.load_state_dict(loader.state_dict())
    assert ids(loader) == [2, 1]


def test_an_unbatched_sample_from_a_worker_is_a_copy():
    rows = torch.ones(2, 3)
    for (row,) in stoker.Loader(torch.utils.data.TensorDataset(rows), None, num_workers=1):
        row.zero_()
    assert rows.all()


def test_a_new_collate_fn_takes_effect_in_the_next_loop():
    loader = stoker.Loader(Calling(2, int), 2, num_workers=1, persistent_workers=True)
    assert ids(loader) == [0, 1]
    loader.collate_fn = len
    assert list(loader) == [2]


def test_mixup_enabled_reaches_a_persistent_workers_collate_fn():
    class Mixer:
        mixup_enabled = True

        def __call__(self, samples):
            return self.mixup_enabled

    loader = stoker.Loader(range(1), collate_fn=Mixer(), num_workers=1, persistent_workers=True)
    assert list(loader) == [True]
    loader.mixup_enabled = False
    assert list(loader) == [False]


def inverted(function):
    return functools.wraps(function)(lambda *given: ImageOps.invert(function(*given)))


def relabelled(function):
    return functools.wraps(function)(lambda self, index: (function(self, index)[0], 77))


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (ImageFolder, "__getitem__", relabelled),
        (folder.DatasetFolder, "__getitem__", relabelled),
        (ConcatDataset, "__getitem__", relabelled),
        (Subset, "__getitems__", lambda old: lambda self, rows: old(self, rows[::-1])),
        (folder, "pil_loader", inverted),
        (Image, "open", lambda old: lambda file: old(file).rotate(90)),
    ],
)
def test_patched_code_runs(photos, monkeypatch, owner, name, patch):
    dataset = Subset(ConcatDataset([ImageFolder(photos, CROP)]), [0, 22])
    unpatched = plain(list(stoker.Loader(dataset, 2)))
    monkeypatch.setattr(owner, name, patch(getattr(owner, name)))
    assert_as_dataloader(dataset, 0, 2)
    assert plain(list(stoker.Loader(dataset, 2))) != unpatched


def test_a_record_method_never_replaces_getitem():
    class Both(Calling):
        def record(self, loss):
            raise AssertionError("record was called")

    assert_as_dataloader(Both(3, int), 0, 2)
    stoker.Loader(Both(3, int)).state_dict()


def test_a_method_named_transform_is_not_taken_for_one():
    pandas = pytest.importorskip("pandas")

    class Table(pandas.DataFrame):
        def record(self, index):
            return stoker.Record(noise(9, 9), int(self["label"][index]))

    class Helper(Calling):
        def transform(self, value):
            raise AssertionError("transform was called")

    assert ids(stoker.Loader(Table({"label": [4, 5]}), 2, transform=CROP)) == [4, 5]
    assert ids(stoker.Loader(Helper(2, int), 2, transform=lambda n: n + 1)) == [1, 2]


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: stoker.repeat(d, 3)])
@pytest.mark.parametrize("kind", ["arrays", "folder", "dummy-labeled-3x9x9"])
def test_stokers_datasets_give_the_same_samples_by_indexing(photos, kind, wrap):
    arrays = stoker.sources.Arrays(np.stack([noise(9, 9, seed) for seed in range(2)]), [3, 4])
    dataset = {"arrays": arrays, "folder": stoker.open(photos)}.get(kind)
    dataset = dataset or stoker.open(kind, length=3)
    dataset.transform, dataset.target_transform = CROP.transforms, lambda label: -label
    assert_as_dataloader(wrap(dataset), 0, 2)


def test_a_part_transforms_samples_that_have_no_target():
    part = stoker.split([torch.ones(3, 2)] * 2, [2])[0]
    part.transform = torch.neg
    assert part[0].tolist() == next(iter(stoker.Loader(part)))[0].tolist() == [[-1, -1]] * 3
