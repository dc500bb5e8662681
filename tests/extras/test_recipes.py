"""The presets and `get_loaders`."""

import ast
import hashlib
import shutil
import warnings

import numpy as np
import pytest
import torch
import writers as w
from cifar_data import LABELS, PIXELS, write_cifar100
from support import ROOT, check_native, frozen, ids, make_jpeg, noise, write_photos
from torch.utils.data import DataLoader, WeightedRandomSampler, random_split
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from stoker.recipes import NAMES, get_loaders, preset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IMAGENET = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CIFAR_10 = T.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))
CIFAR_100 = T.Normalize((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762))
SMALL = {"resolution": 28, "num_workers": 0}
EVALUATE = T.Compose([T.Resize(32), T.CenterCrop(28), T.ToTensor(), IMAGENET])


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    write_photos(root / "train", 11)
    write_photos(root / "val", 7, seed=1)
    return root


@pytest.fixture
def copied(tree, tmp_path):
    return shutil.copytree(tree, tmp_path / "data")


def write_classes(root, names, side=8):
    files = {f"{name}/0.jpg": make_jpeg(side, side, seed=i) for i, name in enumerate(names)}
    return w.write_files(root, files)


def evaluated(folder, batch_size=4):
    return frozen(DataLoader(ImageFolder(folder, EVALUATE), batch_size))


def drawn(loader):
    return [name for name, _ in loader.trace(0, 0)[0].draws]


def indices(loader, epoch=0):
    return [trace.index for step in range(len(loader)) for trace in loader.trace(epoch, step)]


def test_the_recipes_never_import_timm():
    files = list((ROOT / "src/stoker/_extras").glob("*.py"))
    assert files
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            assert "timm" not in [(prefix + alias.name).split(".")[0] for alias in node.names]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_each_preset_is_a_new_list_of_native_ops(tree, name, training):
    steps = preset(name, training=training, cutout=8)
    assert type(steps) is list
    assert " at 0x" not in repr(steps)
    assert not {*map(id, steps)} & {*map(id, preset(name, training=training))}
    check_native(tree / "val", steps, num_workers=0)
    side = 32 if name == "cifar" else 224
    assert T.Compose(steps)(stoker.open(tree / "val")[0][0]).shape == (3, side, side)


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        (
            preset("cifar", cutout=16),
            [
                *(T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.ToTensor(), CIFAR_10),
                stoker.ops.Cutout(16),
            ],
        ),
        (
            preset("imagenet"),
            [
                *(T.RandomResizedCrop(224), T.RandomHorizontalFlip()),
                *(T.ColorJitter(0.4, 0.4, 0.4, 0.2), T.ToTensor(), IMAGENET),
            ],
        ),
        (preset("plain"), [T.Resize(256), T.CenterCrop(224), T.ToTensor(), IMAGENET]),
        (preset("imagenet", training=False, resolution=28), EVALUATE.transforms),
        (preset("plain", mean=0.5, std=torch.ones(3)), [T.Normalize((0.5,) * 3, (1.0,) * 3)]),
        (preset("plain", resolution=28, resize=40)[:2], [T.Resize(40), T.CenterCrop(28)]),
    ],
)
def test_the_presets_are_the_usual_lists(ours, expected):
    assert repr(ours[-len(expected) :]) == repr(expected)


def test_a_tree_trains_shuffled_and_validates_as_torchvision_does(tree):
    train, val, classes = get_loaders(tree, 4, seed=0, **SMALL)
    assert classes == 3
    assert drawn(train) == ["RandomResizedCrop", "RandomHorizontalFlip", "ColorJitter"]
    assert indices(train) != sorted(indices(train)) == list(range(11))
    assert frozen(val) == frozen(val) == evaluated(tree / "val")
    assert frozen(train) == frozen(get_loaders(tree, 4, seed=0, **SMALL)[0])


def as_packs(tree, path):
    for split in ("train", "val"):
        stoker.pack(tree / split, path / f"{split}.lmdb")
    return path


def as_parquet(tree, path):
    path.mkdir()
    w.write_parquet(path / "train-00000-of-00001.parquet", w.files_and_labels(tree / "train"))
    w.write_parquet(path / "validation-00000-of-00001.parquet", w.files_and_labels(tree / "val"))
    return path


def as_shards(tree, path):
    for split in ("train", "val"):
        w.write_shards(path / split, w.files_and_labels(tree / split))
    return path


def as_test_split(tree, path):
    return shutil.copytree(tree, path).joinpath("val").rename(path / "test").parent


@pytest.mark.parametrize(
    "convert", [w.zip_of, w.tar_of, as_packs, as_parquet, as_shards, as_test_split]
)
def test_every_layout_gives_the_same_validation(tree, tmp_path, convert):
    train, val, classes = get_loaders(convert(tree, tmp_path / "data"), 4, **SMALL)
    assert (len(train.dataset), classes) == (11, 3)
    assert sorted(ids(val)) == ImageFolder(tree / "val").targets
    assert frozen(val) == evaluated(tree / "val")


@pytest.mark.parametrize("convert", [lambda tree, _: tree, w.zip_of, as_packs])
def test_a_class_missing_from_validation_only_warns(copied, tmp_path, convert):
    shutil.rmtree(copied / "val/b")
    data = convert(copied, tmp_path / "other")
    with pytest.warns(UserWarning, match="no images: b$"):
        _, val, classes = get_loaders(data, **SMALL)
    assert (ids(val), classes) == ([0, 0, 0, 2, 2], 3)


def test_a_faulty_validation_split_is_an_error_even_beside_a_test_split(copied):
    shutil.copytree(copied / "val", copied / "test")
    (copied / "val/b").rename(copied / "val/B")
    with pytest.raises(stoker.DataError, match="not in classes=: B"):
        get_loaders(copied)
    shutil.rmtree(copied / "val")
    w.write_files(copied / "val", {"0.jpg": make_jpeg(8, 8)})
    with pytest.raises(stoker.DataError, match="val' has no classes"):
        get_loaders(copied)


def test_a_class_that_training_lacks_is_an_error(copied):
    shutil.copytree(copied / "val/b", copied / "val/ant")
    with pytest.raises(stoker.DataError, match="training split lacks: ant"):
        get_loaders(copied)


def test_dev_comes_before_test(copied):
    shutil.copytree(copied / "val", copied / "test")
    (copied / "val").rename(copied / "dev")
    assert get_loaders(copied, **SMALL)[1].dataset.root.endswith("dev")


def test_a_missing_split_is_named_with_the_remedy(copied):
    with pytest.raises(stoker.DataError, match=r"no training split.*test_dir"):
        get_loaders(copied / "train")
    shutil.rmtree(copied / "val")
    with pytest.raises(stoker.DataError, match=r"no validation or test split.*mode='search'"):
        get_loaders(copied)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        get_loaders(copied / "nowhere")


@pytest.mark.parametrize("form", ["{}", "{:04}"])
@pytest.mark.parametrize("packed", [False, True])
def test_numbered_test_folders_get_their_numbers(tmp_path, form, packed):
    write_classes(tmp_path / "data/train", [f"n{i:02}" for i in range(13)])
    numbers = [0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 11]
    other = write_classes(tmp_path / "v2", map(form.format, numbers))
    if packed:
        stoker.pack(stoker.open(other, numbered=False), other := tmp_path / "v2.lmdb")
    with pytest.warns(UserWarning, match="no images: n09, n12$"):
        _, val, classes = get_loaders(tmp_path / "data", test_dir=other, **SMALL)
    folders = [int(trace.name.split("/")[-2]) for trace in val.trace(0, 0)]
    assert (ids(val), sorted(folders), classes) == (folders, numbers, 13)
    assert val.dataset.classes[10] == "n10"


def test_numbers_that_are_no_labels_are_not_taken_for_them(tree, tmp_path):
    with pytest.raises(stoker.DataError, match="not in classes=: 3"):
        get_loaders(tree, test_dir=write_classes(tmp_path / "from_one", "123"))
    data = write_classes(tmp_path / "flowers/train", ["1", "10", "2"]).parent
    other = write_classes(tmp_path / "other", ["1", "10", "2"])
    assert ids(get_loaders(data, test_dir=other, numbered=False, **SMALL)[1]) == [0, 1, 2]
    with pytest.warns(UserWarning, match="no images"):
        assert ids(get_loaders(data, test_dir=other, numbered=True, **SMALL)[1]) == [1, 10, 2]


def test_test_dir_is_a_split_or_holds_one_but_is_never_the_training_data(tree, tmp_path):
    for data, other in [(tree / "train", tree / "val"), (tree, tree)]:
        assert frozen(get_loaders(data, 4, test_dir=other, **SMALL)[1]) == evaluated(tree / "val")
    (tmp_path / "link").symlink_to(tree / "train")
    with pytest.raises(ValueError, match="training data itself"):
        get_loaders(tree, test_dir=tmp_path / "link")


def test_a_class_map_of_the_users_holds_for_both_splits(tree):
    train, val, classes = get_loaders(tree, classes={"a": 1, "b": 0, "c": 1}, **SMALL)
    assert (sum(ids(train)), ids(val), classes) == (7, [1, 1, 1, 0, 0, 1, 1], 2)


@pytest.mark.parametrize(("portion", "seed", "count"), [(0.5, None, 5), (0.8, 3, 8), (0.1, 0, 1)])
def test_the_search_cuts_the_seeded_permutation_in_two(tree, portion, seed, count):
    options = {"mode": "search", "train_portion": portion, "seed": seed, **SMALL}
    train, val, classes = get_loaders(tree, 2, val_batch_size=16, **options)
    generator = torch.Generator().manual_seed(seed or 0)
    first, rest = random_split(
        ImageFolder(tree / "train", EVALUATE), [count, 11 - count], generator
    )
    assert (train.dataset.indices, classes) == (first.indices, 3)
    assert frozen(val) == frozen(val) == frozen(DataLoader(rest, 16))


def test_the_search_can_shuffle_and_augment_its_validation(tree):
    options = {"mode": "search", "seed": 0, **SMALL}
    _, val, _ = get_loaders(tree, 6, shuffle_val=True, **options)
    assert (drawn(val), indices(val, 0) != indices(val, 1)) == ([], True)
    train, val, _ = get_loaders(tree, 6, augment_val=True, **options)
    assert (drawn(val), indices(val)) == (drawn(train), list(range(6)))
    assert train.trace(0, 0)[0].draws[-1] != val.trace(0, 0)[0].draws[-1]


def test_the_search_takes_data_with_no_splits_even_if_a_class_is_called_train(tmp_path):
    write_classes(tmp_path, ["bus", "car", "train"])
    train, val, classes = get_loaders(tmp_path, mode="search", **SMALL)
    assert (sorted(ids(train) + ids(val)), classes) == ([0, 1, 2], 3)


def normalised(pixels, normalize):
    return normalize(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)


@pytest.mark.parametrize("packed", [False, True])
def test_each_cifar_has_its_recipe_and_its_own_statistics(tmp_path, packed):
    warnings.filterwarnings("ignore", ".*classes have no images")
    ten = w.write_cifar10(tmp_path / "ten", PIXELS, LABELS), CIFAR_10, 3
    hundred = write_cifar100(tmp_path / "hundred"), CIFAR_100, 10
    for folder, normalize, count in (ten, hundred):
        pack = tmp_path / f"packs{count}" if packed else None
        train, val, classes = get_loaders(folder, cutout=4, pack=pack)
        assert (drawn(train), classes) == (["RandomCrop", "RandomHorizontalFlip", "Cutout"], count)
        assert "Python" not in train.explain()
        ((images, _),) = val
        assert torch.equal(images, normalised(PIXELS[: len(images)], normalize))
        ((images, _),) = get_loaders(folder, recipe="plain", shuffle=False)[0]
        assert torch.equal(images, normalised(PIXELS, normalize))


def test_cifar_is_known_by_its_classes_in_any_format(tmp_path):
    for side, shape in [(32, 32), (40, 224)]:
        for split in ("train", "test"):
            write_classes(tmp_path / str(side) / split, ["airplane", "automobile"], side)
        assert get_loaders(tmp_path / str(side))[1].batch_at(0, 0)[0].shape == (2, 3, shape, shape)


def test_two_of_cifars_class_names_do_not_make_it_cifar(tmp_path):
    for split in ("train", "test"):
        write_classes(tmp_path / split, ["airplane", "automobile", "zeppelin"], 32)
    assert get_loaders(tmp_path)[1].batch_at(0, 0)[0].shape == (3, 3, 224, 224)


def test_cifar_is_downloaded_once(site, tmp_path):
    folder, url, asked = site
    batches = w.write_cifar10(folder / "cifar-10-batches-py", PIXELS, LABELS)
    archive = w.tar_of(batches, folder / "cifar-10-python.tar.gz", "w:gz")
    mirror = {"url": url, "md5": hashlib.md5(archive.read_bytes()).hexdigest()}
    for options in ({"download": True, **mirror}, {"download": True, **mirror}, {}):
        train, val, classes = get_loaders(tmp_path / "cifar10", **options)
        assert (len(train.dataset), len(val.dataset), classes) == (10, 3, 3)
    assert asked == ["/cifar-10-python.tar.gz"]


def test_grey_arrays_become_rgb(tmp_path):
    grey = np.stack([noise(28, 28, seed)[..., 0] for seed in range(3)])
    for prefix in ("train", "t10k"):
        w.write_mnist(tmp_path, grey, [0, 1, 2], prefix)
    train, val, _ = get_loaders(tmp_path, resize=28, **SMALL)
    assert "Python" not in train.explain()
    assert torch.equal(val.batch_at(0, 0)[0], normalised(np.stack([grey] * 3, -1), IMAGENET))


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("mode", ["eval", "search"])
def test_packing_happens_once_and_changes_neither_the_data_nor_the_batches(tree, tmp_path, mode):
    options, before = {"mode": mode, "seed": 1, **SMALL}, contents(tree)
    expected = list(map(frozen, get_loaders(tree, 4, **options)[:2]))
    loaders = get_loaders(tree, 4, pack=tmp_path, **options)[:2]
    assert all("packed" in loader.explain() for loader in loaders)
    assert list(map(frozen, loaders)) == expected
    packs = contents(tmp_path)
    assert list(map(frozen, get_loaders(tree, 4, pack=tmp_path, **options)[:2])) == expected
    assert list(map(frozen, get_loaders(tmp_path, 4, **options)[:2])) == expected
    assert (contents(tree), contents(tmp_path)) == (before, packs)


def test_a_pack_is_never_inside_the_data_nor_stale(copied, tmp_path):
    for folder in (copied, copied / "train/packs"):
        with pytest.raises(ValueError, match="inside the data"):
            get_loaders(copied, pack=folder)
    get_loaders(copied, pack=tmp_path / "packs")
    next(copied.glob("train/a/*")).unlink()
    with pytest.raises(FileExistsError, match="delete it"):
        get_loaders(copied, pack=tmp_path / "packs")


@pytest.mark.parametrize("mode", ["eval", "search"])
def test_ranks_see_each_sample_once(tree, mode):
    ranks = [get_loaders(tree, 2, mode=mode, distributed=(r, 2), **SMALL)[:2] for r in range(2)]
    for first, second in zip(*ranks, strict=True):
        assert len(first) == len(second)
        assert sorted(indices(first) + indices(second)) == list(range(len(first.dataset)))


def test_options_that_would_spoil_validation_reach_only_training(tree):
    options = {"mix": v2.MixUp(num_classes=3), "drop_last": True, "repeats": 2}
    sampler = WeightedRandomSampler([1] * 11, 9)
    train, val, _ = get_loaders(tree, 4, sampler=sampler, channels_last=True, **options, **SMALL)
    assert [labels.shape for _, labels in train] == [(4, 3)] * 2
    assert frozen(val) == evaluated(tree / "val")
    assert val.batch_at(0, 0)[0].is_contiguous(memory_format=torch.channels_last)


def test_an_edited_preset_is_a_recipe(tree):
    steps = preset("imagenet", resolution=28)
    steps[2] = T.RandomGrayscale()
    train, val, _ = get_loaders(tree, 4, recipe=steps, **SMALL)
    assert drawn(train)[2] == "RandomGrayscale"
    assert frozen(val) == evaluated(tree / "val")
    with pytest.raises(ValueError, match="val_recipe"):
        get_loaders(tree, recipe=steps[:-1])
    assert frozen(get_loaders(tree, 4, recipe=steps[:-1], val_recipe=EVALUATE)[1]) == frozen(val)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "imagenette"}, "cifar, imagenet, timm, plain"),
        ({"mode": "train"}, "'eval' or 'search'"),
        ({"mode": "search", "test_dir": "x"}, "test_dir"),
        *(({"mode": "search", "train_portion": p}, "train_portion") for p in (0, 0.05, 1, np.nan)),
        ({"resolution": 0}, "resolution"),
        ({"resolution": 22.4}, "resolution"),
        ({"resize": 200}, "resize must be 224 or more"),
        ({"cutout": True}, "cutout"),
        ({"augment_val": True, "val_recipe": "plain"}, "pass one"),
        ({"recipe": preset("plain"), "cutout": 8}, "ops.Cutout"),
        ({"recipe": T.ToTensor()}, "val_recipe"),
        ({"pack": True}, "folder"),
        ({"transform": EVALUATE}, "recipe="),
        ({"workers": 2}, "no option 'workers'"),
    ],
)
def test_a_mistake_is_named(tree, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        get_loaders(tree, **options)
