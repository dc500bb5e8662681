"""One class map for all splits in every format, and series of shards."""

import json
import shutil

import pytest
import writers as w
from support import make_jpeg, targets

import stoker

JPEG = make_jpeg(16, 16)

pytestmark = pytest.mark.filterwarnings("error")


def paths(classes, prefix=""):
    return {f"{prefix}{name}/0.jpg": JPEG for name in classes}


def as_folder(root, split, classes):
    return w.write_files(root / split, paths(classes))


def as_doubled_folder(root, split, classes):
    return w.write_files(root / f"seg_{split}" / f"seg_{split}", paths(classes))


def as_camel_case(root, split, classes):
    return w.write_files(root / f"Birds{split.title()}Set", paths(classes))


def as_tar(root, split, classes):
    return w.write_tar(root / f"{split}.tar", paths(classes, f"{split}/"))


def as_tars(root, split, classes):
    for number, name in enumerate(classes):
        w.write_tar(root / f"x-{split}-{number}.tar", paths([name]))
    return root / f"x-{split}-*.tar"


def as_zip(root, split, classes):
    folder = w.write_files(root.parent / f"unzipped {split}", paths(classes))
    return w.zip_of(folder, root / f"{split}.zip")


def as_lmdb(root, split, classes):
    return w.write_lmdb(root / f"{split}.lmdb", paths(classes, "/home/me/data/"))


def as_saved_image_folder(root, split, classes):
    folder = w.write_files(root.parent / split / split.upper()[::-1], paths(classes))
    w.write_faster_imagefolder(folder, path := root / f"{split}_faster_imagefolder.lmdb")
    return path


def as_hub_folder(root, split, classes):
    rows = "".join(f"{name}.jpg,{name}\n" for name in classes)
    files = {f"{name}.jpg": JPEG for name in classes}
    return w.write_files(
        root / split, files | {"metadata.csv": f"file_name,label\n{rows}".encode()}
    )


WRITERS = [as_folder, as_doubled_folder, as_camel_case, as_tar, as_tars, as_zip, as_lmdb]


@pytest.mark.parametrize("write", [*WRITERS, as_saved_image_folder, as_hub_folder])
@pytest.mark.parametrize("held_out", [["bee", "cat"], ["cat"], ["ant", "cat"]], ids="-".join)
def test_all_splits_have_one_class_map(tmp_path, write, held_out):
    (root := tmp_path / "data").mkdir()
    names = {"train": ["bee", "cat", "dog"], "val": held_out}
    places = {split: write(root, split, classes) for split, classes in names.items()}
    expected = names["train"] + ["ant"] * ("ant" in held_out)
    for split, place in places.items():
        sources = [stoker.open(place), stoker.open(place, classes=expected)]
        sources += [] if write is as_zip else [stoker.open(root, split=split)]
        for source in sources:
            assert source.classes == expected
            assert [expected[label] for label in targets(source)] == names[split]


@pytest.mark.parametrize("write", [as_folder, as_tar, as_hub_folder])
def test_remote_splits_have_one_class_map(site, write):
    folder, url, _ = site
    write(folder, "train", "abc")
    assert targets(stoker.open(url + write(folder, "val", "c").name)) == [2]


@pytest.mark.parametrize("listed", ["train", "val"])
def test_a_listed_split_and_one_of_folders_agree(tmp_path, listed):
    for split, classes in (("train", "abc"), ("val", "bc")):
        (as_hub_folder if split == listed else as_folder)(tmp_path, split, classes)
    assert targets(stoker.open(tmp_path / "val")) == [1, 2]
    assert targets(stoker.open(tmp_path, split="val")) == [1, 2]


@pytest.mark.parametrize(
    ("classes", "message"),
    [(["a", "B"], "'B' where train has 'b'"), (["0", "1"], "no class in common with train")],
)
def test_classes_under_other_names_are_refused(tmp_path, classes, message):
    train, val = as_folder(tmp_path, "train", "ab"), as_folder(tmp_path, "val", classes)
    assert stoker.open(train).classes == ["a", "b"]
    with pytest.raises(stoker.DataError, match=f"{message}.*classes="):
        stoker.open(val)
    assert sorted(targets(stoker.open(val, classes=classes))) == [0, 1]


def test_only_the_training_split_has_to_be_readable(tmp_path):
    train, val = as_tar(tmp_path, "train", "ab"), as_tar(tmp_path, "val", "ab")
    (tmp_path / "test.tar").write_bytes(train.read_bytes()[:700])
    assert targets(stoker.open(train)) == targets(stoker.open(val)) == [0, 1]
    shutil.copy(tmp_path / "test.tar", train)
    with pytest.raises(stoker.DataError, match=r"classes of train, which cannot be read.*classes="):
        stoker.open(val)


def test_another_dataset_beside_it_changes_nothing(tmp_path):
    as_tar(tmp_path, "birds_train", "abc"), as_folder(tmp_path, "birds_train", "abc")
    for write in (as_tar, as_folder):
        assert stoker.open(write(tmp_path, "cats_val", "bc")).classes == ["b", "c"]


def test_the_order_of_numbered_folders_is_judged_over_all_splits(tmp_path):
    as_folder(tmp_path, "train", map(str, range(11)))
    val = as_folder(tmp_path, "val", "02")
    with pytest.raises(stoker.DataError, match="numbered="):
        stoker.open(val)
    assert targets(stoker.open(val, numbered=False)) == [0, 3]
    source = stoker.open(val, numbered=True)
    assert (targets(source), len(source.classes)) == ([0, 2], 11)


def test_stored_numbers_are_counted_over_all_splits(tmp_path):
    for split, label in (("train", 4), ("val", 1)):
        w.write_shard(tmp_path / f"{split}-0.tar", [{"__key__": "x", "jpg": JPEG, "cls": label}])
        w.write_folder2lmdb(tmp_path / f"{split}.lmdb", [(JPEG, label)])
    for name in ("val-0.tar", "val.lmdb"):
        assert stoker.open(tmp_path / name).classes == list("01234")


@pytest.mark.parametrize("name", ["dev", "eval"])
def test_dev_and_eval_are_not_taken_for_val(tmp_path, name):
    as_folder(tmp_path, "train", "ab"), as_folder(tmp_path, name, "b")
    assert targets(stoker.open(tmp_path, split=name)) == [1]
    with pytest.raises(stoker.DataError, match=f"no split 'val'; it has {name}, train"):
        stoker.open(tmp_path, split="val")


def shards(root, names):
    sample = {"x.jpg": JPEG, "x.cls": b"0"}
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        w.write_tar(root / name, sample)
    return [root / name for name in names]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "lost"),
    [
        *((form, 2) for form in ("{:05}.tar", "s-{}.tar", "shard{:03}.tar", "{:02}/data.tar")),
        *((form, 1) for form in ("x_{:04}_v2.tar", "x-{0:03}-{0}dead0beef.tar", "x-{}000.tar")),
        *((f"x-{{:0{n}}}-of-{4:0{n}}.tar", lost) for n in (1, 4, 6) for lost in (0, 3)),
        ("x-{0:05}-of-00004-{0}dead0beef.tar", 3),
        ("x_{}of4.tar", 3),
    ],
)
def test_a_missing_shard_is_an_error_however_it_is_named_or_given(tmp_path, form, lost):
    files = shards(tmp_path, [form.format(number) for number in range(4)])
    assert len(stoker.open(tmp_path)) == 4
    gone = files.pop(lost)
    assert len(stoker.open(files)) == 3  # It exists, so it was left out on purpose.
    gone.unlink()
    for given in (tmp_path, tmp_path / "**/*.tar", files):
        with pytest.raises(stoker.DataError, match=r"lacks.*allow_missing=True"):
            stoker.open(given)
        assert len(stoker.open(given, allow_missing=True)) == 3
    assert len(stoker.open(files[0])) == 1


@pytest.mark.parametrize(
    "names",
    [
        ["a/0.tar", "b/c/d/e/f/0.tar"],
        ["a/b/c/d/e/0.tar"],
        ["20230131.tar", "20230201.tar"],
        ["x-1-of-2.tar", "x-2-of-2.tar"],
        ["rank0-00.tar", "rank0-01.tar", "rank1-00.tar", "rank2-00.tar", "rank2-01.tar"],
    ],
)
def test_whole_sets_of_shards_open_at_any_depth(tmp_path, names):
    shards(tmp_path, names)[0].with_name("up").symlink_to(tmp_path)
    (tmp_path / "stats.json").write_text(json.dumps({}))
    assert len(stoker.open(tmp_path)) == len(names)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["train_small-0.tar", "train_full-0.tar"], {"split": "train"}, "split='train_full' or"),
        (["small-train-0.tar", "full-train-0.tar"], {"split": "train"}, "several groups"),
        (["small-0.tar", "full-0.tar"], {}, r"several groups.*full\*, small\*"),
    ],
)
def test_groups_are_joined_only_on_request(tmp_path, names, options, message):
    shards(tmp_path, names)
    with pytest.raises(stoker.DataError, match=message):
        stoker.open(tmp_path, **options)
    assert len(stoker.open(tmp_path / "*")) == 2


def test_two_versions_of_a_series_are_refused(tmp_path):
    shards(tmp_path, ["x-0-of-1.tar", "x-0-of-2.tar", "x-1-of-2.tar"])
    with pytest.raises(stoker.DataError, match="two versions"):
        stoker.open(tmp_path)
