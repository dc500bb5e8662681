"""The datasets of Hugging Face's `datasets`, in memory, mapped and saved."""

import os
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from support import encode, frozen, noise, photo_loader, plain, resumed
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import stoker
from stoker._engine.native import threads

SMALL = T.Compose([T.CenterCrop(8), T.ToTensor()])
NAMES = ["zebra", "ant", "moth"]


def dataset_of(images, **columns):
    dataset = datasets.Dataset.from_dict({"image": images, **columns})
    return dataset.cast_column("image", datasets.Image())


@pytest.fixture(scope="module")
def forms(photos, tmp_path_factory):
    paths, labels = map(list, zip(*ImageFolder(photos).samples, strict=True))
    files = [{"bytes": Path(path).read_bytes(), "path": None} for path in paths]
    mixed = [file if i % 3 else {"bytes": None, "path": paths[i]} for i, file in enumerate(files)]
    found = {
        name: dataset_of(images, label=labels, id=list(range(23))).cast_column(
            "label", datasets.ClassLabel(names=NAMES)
        )
        for name, images in {"paths": paths, "memory": files, "mixed": mixed}.items()
    }
    found["memory"].save_to_disk(folder := tmp_path_factory.mktemp("saved"), num_shards=3)
    return found | {"mapped": datasets.load_from_disk(folder)}


@pytest.fixture(params=["paths", "memory", "mixed", "mapped"])
def dataset(request, forms):
    return forms[request.param]


def samples(pairs):
    return [(image.convert("RGB").tobytes(), target) for image, target in pairs]


def their_samples(dataset, target="label"):
    return samples((row["image"], row[target]) for row in dataset)


def test_the_rows_are_those_that_datasets_gives(dataset):
    kept = {"keep_in_memory": True}
    for part in (
        dataset.select(range(5, 12)),
        dataset.select([20, 3, 3, 0]),
        dataset.shuffle(0, **kept).filter(lambda id: id % 4 == 0, input_columns="id", **kept),
        dataset.train_test_split(0.2, seed=0)["test"],
        datasets.concatenate_datasets([dataset.select([9, 1]), dataset.select(range(2))]),
    ):
        source = stoker.open(part)
        assert (samples(source), source.classes) == (their_samples(part), NAMES)
    assert stoker.open(dataset.select([4]), image="image", target="id")[0][1] == 4


def test_no_sample_leaves_the_core(dataset, photos, monkeypatch):
    expected = frozen(photo_loader(photos))
    monkeypatch.setattr(threads._Shared, "_supply", lambda *_: pytest.fail("Python got a sample"))
    assert frozen(photo_loader(stoker.open(dataset))) == expected


def test_mapped_images_are_not_copied_for_a_worker(forms):
    source = stoker.open(forms["mapped"])
    assert len(pickle.dumps(source)) < 20_000
    assert samples(pickle.loads(pickle.dumps(source))) == their_samples(forms["mapped"])


def test_it_outlives_the_files_as_the_dataset_does(forms, tmp_path):
    forms["memory"].save_to_disk(tmp_path / "saved")
    source = stoker.open(datasets.load_from_disk(tmp_path / "saved"))
    shutil.rmtree(tmp_path / "saved")
    assert frozen(photo_loader(source)) == frozen(photo_loader(stoker.open(forms["memory"])))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_images_are_turned_upright(format, tmp_path):
    paths = [tmp_path / str(orientation) for orientation in range(1, 9)]
    for path in paths:
        (exif := Image.Exif())[0x0112] = int(path.name)
        path.write_bytes(encode(noise(24, 16), format, exif=exif))
    for images in (list(map(str, paths)), [path.read_bytes() for path in paths]):
        dataset = dataset_of(images)
        theirs = [T.PILToTensor()(row["image"]) for row in dataset]
        assert plain([image[0] for image, _ in stoker.Loader(stoker.open(dataset))]) == plain(
            theirs
        )


def test_names_are_numbered_over_all_splits(forms):
    dataset = forms["memory"].remove_columns("label").add_column("kind", list("x" * 20 + "yzy"))
    assert [label for _, label in stoker.open(dataset.select([21, 20]))] == [2, 1]
    splits = datasets.DatasetDict(train=dataset.select(range(22)), test=dataset.select([22]))
    assert stoker.open(splits, split="test", target="kind")[0][1] == 1
    with pytest.raises(ValueError, match="pass split='train' or split='test'"):
        stoker.open(splits)


def test_splits_that_would_disagree_are_refused(forms, tmp_path):
    dataset = forms["memory"].select_columns("image").add_column("kind", list("x" * 20 + "yzy"))
    parts = {"train": dataset.select(range(22)), "test": dataset.select([22])}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    splits = datasets.load_from_disk(tmp_path)
    train = stoker.open(splits["train"])
    with pytest.raises(ValueError, match="'y' would get the label 0 here, and has 1"):
        stoker.open(splits["test"])
    assert stoker.open(splits["test"], classes=train.classes)[0][1] == 1
    assert stoker.open(tmp_path / "test")[0][1] == 1


def test_classes_renumbers_a_class_label_and_lists_give_multi_hot_rows(forms):
    dataset = forms["memory"].select([0, 22])
    assert [label for _, label in stoker.open(dataset, classes=sorted(NAMES))] == [2, 1]
    tags = datasets.List(datasets.ClassLabel(names=NAMES))
    tagged = dataset.add_column("tags", [[0, 2], []], feature=tags)
    source = stoker.open(tagged, target="tags", multi_label=True)
    assert ([row.tolist() for _, row in source], source.classes) == ([[1, 0, 1], [0] * 3], NAMES)


def test_a_second_image_column_can_be_the_masks(tmp_path):
    masks = [noise(24, 16, seed)[..., 0] % 5 for seed in range(3)]
    dataset = dataset_of([encode(noise(24, 16))] * 3, label=[encode(m, "PNG") for m in masks])
    dataset = dataset.cast_column("label", datasets.Image()).select([2, 0])
    dataset.save_to_disk(tmp_path)
    for data in (dataset, tmp_path):
        with pytest.raises(ValueError, match="pass masks='label'"):
            stoker.open(data)
        _, batch = next(iter(stoker.Loader(stoker.open(data, masks="label"), 2)))
        assert np.array_equal(batch, [masks[2], masks[0]])


def test_errors_name_the_column_and_the_row(forms):
    dataset = dataset_of([encode(noise(8, 8)), None, b"not an image"], label=[0, 1, None])
    with pytest.raises(ValueError, match="row 1, column 'image': the cell is null"):
        stoker.open(dataset, target=[])
    with pytest.raises(ValueError, match="row 0, column 'label': the cell is null"):
        stoker.open(dataset.select([2, 0]))
    with pytest.raises(ValueError, match="no column 'img'; it has 'image', 'label'"):
        stoker.open(dataset, image="img")
    with pytest.raises(stoker.DataError, match=r"row 2 \(sample 1\)"):
        list(stoker.Loader(stoker.open(dataset.select([0, 2]), target=[])))
    with pytest.raises(TypeError, match="streaming"):
        stoker.open(forms["memory"].to_iterable_dataset())


def test_a_saved_folder_opens_without_datasets(forms, tmp_path, monkeypatch):
    splits = forms["paths"].train_test_split(0.3, seed=0)
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    theirs = {name: their_samples(own) for name, own in splits.items()}
    monkeypatch.setitem(sys.modules, "datasets", None)
    for name, expected in theirs.items():
        for source in (stoker.open(tmp_path, split=name), stoker.open(tmp_path / name)):
            assert (samples(source), source.classes) == (expected, NAMES)
    with pytest.raises(ValueError, match="pass split='train' or split='test'"):
        stoker.open(tmp_path)
    with pytest.raises(ValueError, match="no split 'train'"):
        stoker.open(tmp_path / "test", split="train")
    os.remove(lost := tmp_path / "train/data-00001-of-00002.arrow")
    with pytest.raises(stoker.DataError, match=lost.name):
        stoker.open(tmp_path, split="train")


def with_small_images(rows):
    return rows | {"image": [SMALL(image.convert("RGB")) for image in rows["image"]]}


def with_more_columns(dataset):
    columns = {"text": list("abcdefghijklmnopqrstuvw"), "box": [[0.5, 2.0]] * 23}
    for name, values in columns.items():
        dataset = dataset.add_column(name, values)
    return dataset.select_columns(["text", "image", "box", "label"]).select(range(22, 0, -3))


def in_order(batches):
    return [plain(list(batch.items())) for batch in batches]


def test_a_loaders_transform_goes_to_the_image_column(dataset):
    dataset = with_more_columns(dataset)
    loader = stoker.Loader(dataset, 3, transform=SMALL)
    assert "Python" not in loader.explain()
    assert in_order(loader) == in_order(DataLoader(dataset.with_transform(with_small_images), 3))


def first_row(rows):
    return rows[0]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": None},
        {"collate_fn": first_row},
        {"transform": [SMALL, lambda image: image], "num_workers": 1},
        {"transform": [lambda image: image, SMALL], "num_workers": 0},
        {"device": "cpu"},
        {"cache": "transformed"},
        {"cache": "transformed", "batch_hook": dict},
        {"on_error": "skip", "target_transform": dict},
    ],
)
def test_the_dicts_are_the_same_on_every_path(options, forms):
    dataset, options = with_more_columns(forms["mapped"]), {"batch_size": 3} | options
    shared = {key: options[key] for key in ("batch_size", "collate_fn") if key in options}
    theirs = in_order(DataLoader(dataset.with_transform(with_small_images), **shared))
    loader = stoker.Loader(dataset, **{"transform": SMALL} | options)
    assert [in_order(loader), in_order(loader)] == [theirs, theirs]


def test_parts_of_a_dataset_give_dicts_and_resume(forms):
    def make():
        parts = [Subset(forms["mapped"], [3, 1]), forms["paths"].select(range(6))]
        return stoker.Loader(ConcatDataset(parts), 2, True, transform=SMALL, seed=0)

    whole = make()
    assert in_order(resumed(make, after=1)) == in_order(whole) + in_order(whole)
    assert sorted(id for batch in whole for id in batch["id"].tolist()) == [0, 1, 1, 2, 3, 3, 4, 5]


def test_a_dataset_that_does_more_runs_as_it_is(forms):
    dataset = forms["memory"].select(range(4))
    grey = dataset.cast_column("image", datasets.Image(mode="L"))
    loader = stoker.Loader(grey, 4, transform=SMALL)
    assert "the mode 'L'" in loader.explain()
    with pytest.raises(ValueError, match="to the mode 'L'"):
        stoker.open(grey)
    assert torch.equal(next(iter(loader))["image"][2], SMALL(grey[2]["image"]))
    for own, options in [
        (dataset.with_format("torch"), {}),
        (dataset.with_transform(with_small_images), {"batch_size": 2}),
        (dataset_of([encode(noise(8, 8)[..., 0], "PNG")]), {"collate_fn": first_row}),
    ]:
        assert in_order(stoker.Loader(own, **options)) == in_order(DataLoader(own, **options))


def test_a_part_applies_its_transform_to_the_image_in_rgb():
    (part,) = stoker.split(dataset_of([encode(noise(8, 8)[..., 0], "PNG")], label=[4]), [1])
    part.transform = SMALL
    assert part[0]["image"].shape == (3, 8, 8)
    assert in_order(stoker.Loader(part)) == in_order(DataLoader(part))


def test_a_function_of_whole_rows_is_told_where_to_go(forms):
    with pytest.raises(TypeError) as caught:
        list(stoker.Loader(forms["memory"], transform=lambda row: row["image"], num_workers=0))
    assert "with_transform" in caught.value.__notes__[0]


def test_images_in_an_archive_are_left_to_datasets(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("0.jpg", encode(noise(8, 8)))
    dataset = dataset_of([f"zip://0.jpg::{tmp_path}/all.zip"])
    with pytest.raises(stoker.DataError, match="only `datasets` can open zip://0"):
        stoker.open(dataset)
    theirs = DataLoader(dataset.with_transform(with_small_images))
    assert in_order(stoker.Loader(dataset, transform=SMALL, num_workers=0)) == in_order(theirs)


def test_a_later_format_takes_effect(forms):
    dataset = forms["memory"].select(range(2))
    loader = stoker.Loader(dataset, 2, transform=SMALL)
    assert list(next(iter(loader))) == ["image", "label", "id"]
    dataset.set_format(columns=["image", "id"])
    assert list(next(iter(loader))) == ["image", "id"]


def test_mix_and_bare_targets_point_to_open(forms):
    with pytest.raises(ValueError, match=r"stoker\.open"):
        stoker.Loader(forms["memory"], 2, transform=SMALL, mix=lambda *batch: batch)
    with pytest.raises(TypeError, match=r"stoker\.open"):
        list(stoker.Loader(forms["memory"], transform=SMALL, target_transform=len))


@pytest.mark.slow
def test_the_trainer_gets_native_batches(forms, tmp_path):
    from transformers import DefaultDataCollator, Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, pixel_values, box=None, text=None, labels=None):
            return {"loss": pixel_values.mean()}

    class Plain(stoker.integrations.TrainerMixin, Trainer):
        pass

    class Transforming(Plain):
        def make_loader(self, dataset, training):
            return super().make_loader(dataset, training, transform=SMALL)

    dataset = with_more_columns(forms["mapped"])
    arguments = TrainingArguments(tmp_path, per_device_eval_batch_size=3, use_cpu=True)
    rows = [with_small_images({"image": [row["image"]]}) for row in dataset]
    rows = [
        {"pixel_values": own["image"][0], "box": row["box"], "label": row["label"]}
        for own, row in zip(rows, dataset, strict=True)
    ]
    theirs = list(Trainer(Model(1, 1), arguments).get_test_dataloader(rows))
    loader = Transforming(Model(1, 1), arguments).get_test_dataloader(dataset)
    assert "written in place" in loader.explain()
    assert plain(list(loader)) == plain(theirs)
    loader = Transforming(Model(1, 1), arguments).get_test_dataloader(dataset.to_pandas())
    assert plain(list(loader)) == plain([{k: b[k] for k in b if k != "box"} for b in theirs])
    source = stoker.open(dataset)
    source.transform = SMALL
    loader = Plain(Model(1, 1), arguments, DefaultDataCollator()).get_test_dataloader(source)
    assert "written in place" in loader.explain()
    assert plain(list(loader)) == plain([{k: b[k] for k in b if k != "box"} for b in theirs])
