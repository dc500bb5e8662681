"""`stoker.sources.Files`, and records that name a file."""

import gc
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from PIL import Image
from support import frozen, photo_loader, plain, redo
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from stoker.sources import Files

SMALL = T.Compose([T.CenterCrop(8), T.PILToTensor()])
COLUMNS = [list, tuple, iter, np.array, pd.Series, pl.Series, pa.array]


@pytest.fixture(scope="module")
def paths(photos):
    return [path for path, _ in ImageFolder(photos).samples]


@pytest.mark.parametrize("column", COLUMNS)
def test_any_kind_of_column_gives_the_folders_batches(column, paths, photos):
    source = Files(column(paths), column(ImageFolder(photos).targets))
    assert source.classes == ["0", "1", "2"]
    assert frozen(photo_loader(source)) == frozen(photo_loader(photos))


def test_paths_start_from_root_or_from_where_the_program_was(paths, photos, monkeypatch):
    names = [Path(path).relative_to(photos) for path in paths]
    monkeypatch.chdir(photos)
    sources = [Files(names), Files(map(bytes, names), root=photos), Files(paths, root="/nowhere")]
    monkeypatch.chdir("/")
    for source in sources:
        assert source.record(-1) == (Path(paths[-1]).read_bytes(), -1, paths[-1])


class Pairs(torch.utils.data.Dataset):
    def __init__(self, paths, targets):
        self.paths, self.targets = paths, targets

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return SMALL(Image.open(self.paths[index]).convert("RGB")), self.targets[index]


TARGETS = {
    "floats": [0.5, 1.0, 2.0, -1.5],
    "bools": [True, False, True, True],
    "float32": np.arange(4, dtype=np.float32),
    "rows": np.arange(8, dtype=np.int16).reshape(4, 2),
    "tensor": torch.arange(8.0).view(4, 2),
    "tensor of labels": torch.tensor([3, 1, 2, 0]),
    "tensors": list(torch.eye(4)),
    "tuples": [(i, i / 2) for i in range(4)],
    "dicts": [{"label": i, "tags": [i, 7]} for i in range(4)],
}


@pytest.mark.parametrize("kind", TARGETS)
def test_targets_are_batched_as_by_dataloader(kind, paths):
    source = pickle.loads(pickle.dumps(Files(paths[:4], TARGETS[kind])))
    theirs = DataLoader(Pairs(paths[:4], TARGETS[kind]), 2)
    assert plain(list(stoker.Loader(source, 2, transform=SMALL))) == plain(list(theirs))


def test_strings_become_labels_only_with_a_class_map(paths):
    names = ["dog", "cat", "naïve \ud800"]
    assert next(iter(stoker.Loader(Files(paths[:3], names), 3, transform=SMALL)))[1] == names
    numbered = Files(paths[:2], names[:2], classes=np.array(["bird", "cat", "dog"]))
    assert [label for _, label in numbered] == [2, 1]
    assert numbered.classes == ["bird", "cat", "dog"]
    kinds = Files(paths[:2], pd.Series(pd.Categorical(names[:2], ["dog", "emu", "cat"])))
    assert ([label for _, label in kinds], kinds.classes) == ([0, 2], ["dog", "emu", "cat"])
    assert Files(paths[:2], [1, 0], classes=["x", "y"]).classes == ["x", "y"]
    with pytest.raises(ValueError, match="not in classes=: dog"):
        Files(paths[:2], names[:2], classes=["cat"])


def test_later_edits_do_not_reach_it(paths):
    own, labels = paths[:2], np.array([1, 0])
    source = Files(own, labels)
    own.reverse()
    labels[:] = 9
    assert source.record(0)[1:] == (1, paths[0])


@pytest.mark.parametrize("target", [int.bit_length, "caption {}".format, lambda i: {"id": i}])
def test_it_holds_no_python_object_for_each_row(target):
    source = Files([f"{i}.jpg" for i in range(5000)], list(map(target, range(5000))))
    seen, pending = set(), [source]
    while pending:
        if id(value := pending.pop()) not in seen and not callable(value):
            seen.add(id(value))
            pending += gc.get_referents(value)
    assert len(seen) < 200
    assert source.listing([4999]) == ([b"4999.jpg"], [target(4999)])


def write_masks(folder, paths):
    masks = [folder / f"{i}.png" for i in range(len(paths))]
    for i, (path, mask) in enumerate(zip(paths, masks, strict=True)):
        width, height = Image.open(path).size
        labels = np.add.outer(np.arange(height) // 9, np.arange(width) // 7 + i) % 21
        Image.fromarray(labels.astype(np.uint8)).save(mask)
    return masks


@pytest.mark.parametrize("is_remote", [False, True])
def test_masks_follow_their_images(is_remote, paths, site):
    folder, url, _ = site
    masks = write_masks(folder, paths[:4])
    copies = [shutil.copy(path, folder) for path in paths[:4]]
    names = [[Path(path).name for path in own] for own in (copies, masks)]
    source = Files(names[0], masks=names[1], root=url if is_remote else folder)
    steps = [v2.RandomResizedCrop(24), v2.RandomHorizontalFlip()]
    loader = stoker.Loader(source, 4, transform=steps, seed=1)
    images, batch = next(iter(loader))
    for image, mask, trace in zip(images, batch, loader.trace(0, 0), strict=True):
        assert torch.equal(image, redo(paths[trace.index], steps, trace.draws))
        (_, box), (_, flip) = trace.draws
        whole = tv_tensors.Mask(np.array(Image.open(masks[trace.index])))
        theirs = v2.functional.resized_crop(whole, **box, size=[24, 24])
        assert torch.equal(mask, theirs.flip(-1) if flip["applied"] else theirs)
    assert np.array_equal(source[1][1], Image.open(masks[1]))


def test_masks_beside_other_targets(paths, tmp_path):
    masks = write_masks(tmp_path, paths[:2])
    source = Files(paths[:2], [4, 5], masks=masks)
    _, targets = next(iter(stoker.Loader(source, 2, transform=v2.CenterCrop(8))))
    assert (targets["mask"].shape, targets["label"].tolist()) == ((2, 8, 8), [4, 5])
    assert Files(paths[:2], [{"id": 1}] * 2, masks=masks)[0][1].keys() == {"mask", "id"}
    state = stoker.Loader(source).state_dict()
    with pytest.raises(ValueError, match="labels differ"):
        stoker.Loader(Files(paths[:2], [4, 5], masks=masks[::-1])).load_state_dict(state)


def test_boxes_in_the_targets_move_with_the_image(paths):
    size = Image.open(paths[0]).size[::-1]
    boxes = tv_tensors.BoundingBoxes([[1, 2, 11, 12]], format="XYXY", canvas_size=size)
    loader = stoker.Loader(
        Files(paths[:1], [{"boxes": boxes}]), transform=v2.RandomHorizontalFlip(1)
    )
    assert next(iter(loader))[1][0]["boxes"].tolist() == [[size[1] - 11, 2, size[1] - 1, 12]]


@pytest.mark.slow
def test_urls(paths, photos, site):
    folder, url, _ = site
    shutil.copytree(photos, folder, dirs_exist_ok=True)
    urls = [url + str(Path(path).relative_to(photos)) for path in paths]
    source = Files(urls, ImageFolder(photos).targets)
    assert frozen(photo_loader(source)) == frozen(photo_loader(photos))
    with pytest.raises(ValueError, match=r"paths holds URLs, and paths\[1\] is none"):
        Files([urls[0], paths[1]])
    with pytest.raises(ValueError, match=r"paths\[2\] is none"):
        Files([urls[0], urls[1].upper(), "a"])


def test_a_state_holds_after_the_files_have_moved(paths, photos, tmp_path):
    loader = photo_loader(Files(paths))
    next(batches := iter(loader))
    shutil.copytree(photos, tmp_path / "moved")
    moved = photo_loader(Files(path.replace(str(photos), f"{tmp_path}/moved") for path in paths))
    moved.load_state_dict(loader.state_dict())
    assert frozen(moved) == frozen(batches)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"paths": "a.jpg"}, "paths must be a sequence"),
        ({"paths": {"a.jpg"}}, "not a set"),
        ({"paths": [("a.jpg", 0)]}, "found a tuple"),
        ({"paths": ["a.jpg", None]}, r"paths\[1\] is null"),
        ({"paths": ["a.jpg"], "targets": [0, 1]}, "1 paths, but 2 targets"),
        ({"paths": ["a.jpg"], "masks": []}, "1 paths, but 0 masks"),
        ({"paths": ["a.jpg", "b.jpg"], "targets": [0, None]}, "row 1, column 'targets'.* null"),
        ({"paths": ["a.jpg"], "targets": [2], "classes": ["x"]}, "'2' is not the label"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Files(**arguments)


def test_a_missing_file_is_a_bad_sample(paths):
    source = Files([paths[0], "/nowhere/x.jpg"], [0, 1])
    with pytest.raises(stoker.DataError, match=r"/nowhere/x.jpg \(sample 1\)"):
        list(photo_loader(source))
    assert len(Files([], [])) == 0


def test_open_takes_a_list_of_images(paths, photos):
    source = stoker.open(list(map(Path, paths)), target="folder")
    assert frozen(photo_loader(source)) == frozen(photo_loader(photos))
    with pytest.raises(ValueError, match="pass target='folder'"):
        stoker.open(paths)


class Named:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def record(self, index):
        return stoker.Record(*self.samples[index])


@pytest.mark.parametrize("kind", [str, Path])
def test_a_records_image_may_be_a_path(kind, photos):
    samples = [(kind(path), label) for path, label in ImageFolder(photos).samples]
    loader = photo_loader(Named(samples), shuffle=False)
    assert frozen(loader) == frozen(photo_loader(photos, shuffle=False))
    assert loader.trace(0, 0)[0].name == str(samples[0][0])
    with pytest.raises(stoker.DataError, match=r"sample 0.*/nowhere/x.jpg: No such file"):
        list(photo_loader(Named([(kind("/nowhere/x.jpg"), 0)])))
