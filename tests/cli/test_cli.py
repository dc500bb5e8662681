"""`stoker info`, `check`, `index`, `cache`, `pack` and `preview`."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import servers
import writers as w
from PIL import Image
from support import Records, encode, make_jpeg, noise, photo_loader, records
from torchvision.transforms.functional import to_tensor
from typer.testing import CliRunner

import stoker
from stoker._cli import app, check, samples, survey
from stoker._engine import error_policy
from stoker._sources import opening


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def facts(*arguments, code=0):
    result = run(*arguments, "--json")
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


def names(found):
    return {os.path.basename(file["name"]) for file in found}


def write_splits(root, **classes):
    files = {
        f"{split}/{name}/{i}.jpg": make_jpeg(32, 24, seed=i)
        for split, own in classes.items()
        for i, name in enumerate(own)
    }
    return w.write_files(root, files)


def write_coco(root):
    w.write_files(root, {f"pictures/{i}.jpg": make_jpeg(64, 48, seed=i) for i in range(3)})
    document = {
        "images": [{"id": i, "file_name": f"{i}.jpg", "width": 64, "height": 48} for i in range(3)],
        "annotations": [
            {"id": i, "image_id": i // 2, "category_id": 7, "bbox": [8, 8, 40, 30]}
            for i in range(3)
        ],
        "categories": [{"id": 7, "name": "cat"}, {"id": 9, "name": "dog"}],
    }
    (root / "boxes.json").write_text(json.dumps(document))
    return root / "boxes.json", "-o", f"images={root / 'pictures'}"


def write_list(photos, folder):
    rows = [f"{file},{file.parent.name}" for file in sorted(photos.glob("*/*"))]
    return w.write_files(folder, {"list.csv": "\n".join(rows).encode()}) / "list.csv"


def write_arrays(write, folder, *shape):
    return write(
        folder,
        np.random.default_rng(0).integers(256, size=(23, *shape), dtype=np.uint8),
        [0] * 8 + [1] * 8 + [2] * 7,
    )


WRITERS = {
    "folder": lambda photos, folder: photos,
    "list": write_list,
    "zip": lambda photos, folder: w.zip_of(photos, folder / "x.zip"),
    "tar": lambda photos, folder: w.write_shards(folder, w.files_and_labels(photos)),
    "parquet": lambda photos, folder: w.write_parquet(
        folder / "x.parquet", w.files_and_labels(photos)
    ),
    "lmdb": lambda photos, folder: w.write_folder2lmdb(folder / "x", w.files_and_labels(photos)),
    "cifar10": lambda photos, folder: write_arrays(w.write_cifar10, folder, 32, 32, 3),
    "mnist": lambda photos, folder: write_arrays(w.write_mnist, folder, 28, 28),
    "cuda-convnet": lambda photos, folder: write_arrays(w.write_convnet_pixels, folder, 32, 32, 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("format", WRITERS)
def test_every_command_takes_every_format(format, photos, tmp_path):
    (tmp_path / "data").mkdir()
    path = WRITERS[format](photos, tmp_path / "data")
    described = facts("info", path)
    assert described["format"] == format
    assert list(described["splits"][0]["class_counts"].values())[:3] == [8, 8, 7]
    assert described["splits"][0]["images"]["fast_path"] == 23
    # The writers of CIFAR and MNIST put some of the training images in the test split.
    assert not any(
        count for kind, count in facts("check", path)["counts"].items() if kind != "shared"
    )
    assert facts("index", path)["splits"][0]["samples"] == 23
    assert len(facts("preview", path, "--out", tmp_path / "x.png", "--images", 2)["samples"]) == 2
    packed = facts("pack", path, tmp_path / "pack")["packs"][0]["destination"]
    assert np.array_equal(stoker.open(packed)[22][0], stoker.open(path)[22][0])


def test_a_registered_format_needs_only_records(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "_registered", {})
    source = Records([make_jpeg(80, 60), make_jpeg(60, 80), b"no picture"])
    stoker.register_format("own", lambda path: source, detect=lambda path: path == "x.own")
    assert facts("info", "x.own")["format"] == "own"
    assert [file["index"] for file in facts("check", "x.own", code=1)["unreadable"]] == [2]
    assert len(facts("preview", "x.own", "--out", tmp_path / "x.png")["samples"]) == 2


def test_info_counts_all_labels_and_reads_a_sample(tmp_path):
    files = {f"a/{i}.jpg": make_jpeg(40 + i, 30) for i in range(3)}
    files |= {"a/3.jpg": encode(Image.new("CMYK", (90, 20))), "b/0.png": encode(noise(8, 9), "PNG")}
    root = w.write_files(tmp_path, files)
    (split,) = facts("info", root)["splits"]
    assert split["images"]["width"] == {"min": 8, "median": 41, "max": 90}
    assert split["images"]["kinds"] == {"JPEG RGB": 3, "JPEG CMYK": 1, "PNG RGB": 1}
    assert split["images"]["fast_path_share"] == 0.8
    assert split["images"]["pillow_reasons"] == {"CMYK JPEG": 1}
    (split,) = facts("info", root, "--images", 2)["splits"]
    assert (split["images"]["read"], split["class_counts"]) == (2, {"a": 4, "b": 1})
    assert "from 1 (b) to 4 samples (a)" in run("info", root).stdout


def test_info_gives_the_mean_and_the_deviation_that_torch_finds(tmp_path):
    files = {
        "0.jpg": make_jpeg(40, 30),
        "1.jpg": encode(Image.new("L", (200, 90), 250)),
        "2.png": encode(noise(8, 9), "PNG"),
        "3.webp": encode(Image.new("RGB", (9, 9), "red"), "WEBP"),
    }
    root = w.write_files(tmp_path / "x", files | {"bad.jpg": b""})
    images = [to_tensor(Image.open(root / name).convert("RGB")).double() for name in files]
    mean = sum(image.mean((1, 2)) for image in images) / 4
    variance = sum(((image - mean[:, None, None]) ** 2).mean((1, 2)) for image in images) / 4
    found = facts("info", root)["splits"][0]["images"]
    assert found["unreadable"] == 1
    assert found["mean"] == pytest.approx(mean.tolist(), abs=1e-6)
    assert found["std"] == pytest.approx(variance.sqrt().tolist(), abs=1e-6)
    assert "Mean       {:.4f}, {:.4f}, {:.4f}".format(*mean) in run("info", root).stdout

    grey = noise(28, 28).transpose(2, 0, 1)
    mnist = w.write_mnist(tmp_path / "mnist", grey, [0, 1, 2])
    found = facts("info", mnist)["splits"][0]["images"]
    assert found["mean"] + found["std"] == pytest.approx(
        [grey.mean() / 255, grey.std() / 255], 1e-5
    )
    assert facts("info", "dummy-30", "--images", 2)["splits"][0]["images"]["mean"] is None


@pytest.mark.slow
def test_info_needs_no_torch_and_gives_the_same_without_it(photos, tmp_path, site):
    paths = [write_splits(tmp_path / "splits", train="ab", val="ab")]
    for format, write in WRITERS.items():
        (tmp_path / format).mkdir()
        paths.append(write(photos, tmp_path / format))
    stoker.pack(photos, tmp_path / "pack")
    w.write_shard(tmp_path / "text.tar", [{"__key__": "0", "jpg": make_jpeg(9, 9), "txt": "a"}])
    w.zip_of(photos, site[0] / "x.zip")
    paths += [tmp_path / "pack", tmp_path / "text.tar", w.tar_of(photos, tmp_path / "x.tar")]
    paths += [f"{site[1]}x.zip", tmp_path / "missing"]
    code = """if True:
        import contextlib, sys, traceback
        from stoker._cli import app

        def refuse_torch(event, arguments):
            if event == "import" and arguments[0].partition(".")[0] in ("torch", "torchvision"):
                traceback.print_stack()
                raise ImportError("torch is imported by the code above")

        sys.addaudithook(refuse_torch)
        for path in sys.argv[1:]:
            with contextlib.suppress(SystemExit):
                app(["info", path])
        sys.exit("torch" in sys.modules)
    """
    result = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True)
    expected = [run("info", path) for path in paths]
    assert "torch is imported" not in result.stderr, result.stderr
    assert (result.returncode, result.stdout) == (0, "".join(each.stdout for each in expected))


def test_every_split_is_described_unless_one_is_named(tmp_path):
    root = write_splits(tmp_path / "x", test="ab", train="aab", val="ab")
    for path in (root, w.zip_of(root, tmp_path / "x.zip")):
        found = [(split["split"], split["samples"]) for split in facts("info", path)["splits"]]
        assert found == [("train", 3), ("val", 2), ("test", 2)]
    assert [split["split"] for split in facts("info", root, "--split", "val")["splits"]] == ["val"]
    cifar = write_arrays(w.write_cifar10, tmp_path / "cifar", 32, 32, 3)
    assert [split["samples"] for split in facts("check", cifar)["splits"]] == [23, 3]


def test_options_reach_stoker_open(tmp_path, photos):
    root = write_splits(tmp_path / "x", train=["10", "2"]) / "train"
    assert "numbered=True" in facts("info", root, code=1)["error"]
    assert not facts("info", root, "-o", "numbered=true")["warnings"]
    for classes in ('["2", "10"]', "{'2': 0, '10': 1}"):
        (split,) = facts("info", root, "-o", f"classes={classes}")["splits"]
        assert list(split["class_counts"]) == ["2", "10"]
    shards = sorted(w.write_shards(tmp_path, w.files_and_labels(photos)).glob("*.tar"))
    described = facts("info", *shards[:2], "--format", "webdataset")
    assert (described["format"], described["splits"][0]["samples"]) == ("webdataset", 20)


@pytest.mark.slow
def test_coco(tmp_path):
    coco = write_coco(tmp_path)
    assert "pass images= the folder" in run("info", coco[0]).stderr
    assert facts("info", *coco)["splits"][0]["class_counts"] == {"cat": 3, "dog": 0}
    assert facts("preview", *coco, "--out", tmp_path / "x.png")["recipe"] == "detection"
    for more in (["--eval"], ["--recipe", "imagenet"]):
        assert len(facts("preview", *coco, "--out", tmp_path / "x.png", *more)["samples"]) == 3
    assert "holds no boxes" in facts("pack", *coco, tmp_path / "pack", code=1)["error"]
    (tmp_path / "pictures/1.jpg").write_bytes(make_jpeg(48, 64))
    (found,) = facts("check", *coco, code=1)["unreadable"]
    assert "its annotations are for 64 x 48" in found["detail"]


def test_check_agrees_with_what_is_known_of_the_odd_files(shared_data):
    with open(shared_data / "odd.tsv") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    found = facts("check", shared_data / "odd", code=1)
    turned = [f"orientation {number}" for number in range(2, 9)]
    assert names(found["unreadable"]) == {
        r["name"] for r in rows if r["Pillow 13 reads it"] != "yes"
    } | {"pil_16bit.cropped.tif"}  # It needs value_range=
    assert names(found["rotated"]) == {
        r["name"] for r in rows if any(words in r["what is special"] for words in turned)
    }
    assert names(found["misnamed"]) == {"dali_png.jpeg"}
    assert found["damaged"] == []


def test_what_can_be_read_fails_only_a_strict_check(tmp_path):
    exif, whole = Image.Exif(), make_jpeg(200, 160)
    exif[0x112] = 6
    files = {
        "good.jpg": whole,
        "hole.jpg": whole[:2000] + whole[-2:],
        "png.jpg": encode(noise(8, 8), "PNG"),
        "turned.jpg": make_jpeg(16, 16, exif=exif),
        "turned.png": encode(noise(8, 8), "PNG", exif=exif),
    }
    found = facts("check", w.write_files(tmp_path, files))
    assert [names(found[kind]) for kind in ("unreadable", "damaged", "misnamed", "rotated")] == [
        set(),
        {"hole.jpg"},
        {"png.jpg"},
        {"turned.jpg", "turned.png"},
    ]
    assert run("check", tmp_path, "--strict").exit_code == 1


@pytest.mark.slow
def test_check_goes_on_when_most_files_are_bad_and_counts_beyond_its_lists(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_WINDOW", 16)
    monkeypatch.setattr(survey, "_BATCH_SIZE", 4)
    good = make_jpeg(16, 16)
    root = w.write_files(tmp_path, {f"{i:02}.jpg": b"" if i % 8 else good for i in range(40)})
    (root / "40.jpg").symlink_to("nowhere")
    found = facts("check", root, code=1)["unreadable"]
    assert [file["index"] for file in found] == [*(i for i in range(40) if i % 8), 40]
    assert {file["detail"] for file in found} == {"the file is empty", "No such file or directory"}
    monkeypatch.setattr(check, "_MAX_LISTED", 5)
    found = facts("check", root, code=1)
    assert (len(found["unreadable"]), found["counts"]["unreadable"]) == (5, 36)
    assert "and 34 more" in run("check", root, "--limit", 2).stdout


@pytest.mark.slow
def test_check_stops_when_the_storage_is_gone(monkeypatch):
    class Gone(Records):
        def record(self, index):
            raise ConnectionError("no answer")

    monkeypatch.setattr(opening, "_registered", {})
    monkeypatch.setattr(error_policy, "_RETRY_SECONDS", ())
    stoker.register_format("gone", lambda path: Gone([b""] * 100_000))
    assert "no answer" in facts("check", "x", "--format", "gone", code=1)["error"]


def test_check_notices_a_changed_byte_in_a_zip_file(photos, tmp_path):
    data = bytearray(w.zip_of(photos, tmp_path / "x.zip").read_bytes())
    data[data.index((photos / "b/001.jpg").read_bytes()) + 3000] ^= 1
    (tmp_path / "x.zip").write_bytes(data)
    assert names(facts("check", tmp_path / "x.zip", code=1)["unreadable"]) == {"001.jpg"}


def test_check_finds_equal_pixels_in_a_split_and_between_splits(tmp_path):
    photo, other = make_jpeg(64, 48), make_jpeg(64, 48, seed=1)
    pixels = np.array(Image.open(io.BytesIO(photo)))
    nearly = pixels.copy()
    nearly[0, 0, 0] ^= 1
    files = {
        "train/a/first.jpg": photo,
        "train/a/nearly.png": encode(nearly, "PNG"),
        "train/a/with-comment.jpg": photo[:2] + b"\xff\xfe\0\4hi" + photo[2:],
        "train/b/converted.png": encode(pixels, "PNG"),
        "val/a/leaked.jpg": photo,
        "val/b/own.jpg": other,
        "val/b/own2.jpg": other,
    }
    root = w.write_files(tmp_path / "x", files)
    for path in (root, w.zip_of(root, tmp_path / "x.zip")):
        found = facts("check", path)
        assert names(found["duplicate"]) == {"with-comment.jpg", "converted.png", "own2.jpg"}
        (shared,) = found["shared"]
        assert (shared["split"], shared["index"]) == ("val", 0)
        assert shared["detail"].endswith("first.jpg")
        assert names(f for f in found["duplicate"] if "another label" in f["detail"]) == {
            "converted.png"
        }
    assert run("check", root, "--strict").exit_code == 1


def test_check_finds_duplicates_among_arrays(tmp_path):
    images = np.stack([noise(32, 32, seed) for seed in (0, 1, 2, 1, 3)])
    cifar = w.write_cifar10(tmp_path, images, [0, 1, 2, 1, 0])
    assert "train sample 3: the same as train sample 1\n" in run("check", cifar).stdout


@pytest.mark.parametrize(
    ("usual", "options", "tiny"),
    [(100, [], [1, 20]), (28, [], [1]), (2, [], [1, 2]), (100, ["--min-side", 41], [1, 20, 40])],
)
def test_check_finds_tiny_images_for_the_dataset(usual, options, tiny, tmp_path):
    files = {f"{usual}/{i}.png": encode(noise(usual, usual, i), "PNG") for i in range(4)}
    files |= {f"{side}/x.png": encode(noise(90, side), "PNG") for side in (1, 20, 40)}
    found = facts("check", w.write_files(tmp_path, files), "-o", "numbered=true", *options)["tiny"]
    assert sorted({int(file["name"].split("/")[-2]) for file in found}) == tiny


def test_check_compares_the_classes_of_the_splits(tmp_path):
    root = write_splits(tmp_path, train="acd", val="abc")
    w.write_files(root, {"test/0.jpg": make_jpeg(16, 16)})
    found = [
        (m["split"], m["kind"], m["classes"]) for m in facts("check", root)["class_mismatches"]
    ]
    assert found == [
        ("val", "missing", ["d"]),
        ("val", "extra", ["b"]),
        ("test", "unlabelled", []),
    ]
    assert run("check", root, "--strict").exit_code == 1


def test_a_split_that_does_not_open_fails_and_the_others_are_checked(tmp_path):
    root = write_splits(tmp_path, train="ab", val="ab")
    (root / "test").mkdir()
    found = facts("check", root, code=1)
    assert [split["split"] for split in found["splits"]] == ["train", "val"]
    assert "an empty folder" in found["error"]


def test_after_index_a_first_epoch_walks_nothing(photos, tmp_path):
    for split in ("train", "val"):
        shutil.copytree(photos, tmp_path / split)
    assert [split["walked"] for split in facts("index", tmp_path)["splits"]] == [23, 23]
    with photo_loader(tmp_path / "val") as loader:
        list(loader)
    assert (loader.stats().index_hits, loader.stats().index_misses) == (23, 0)
    assert facts("index", tmp_path)["splits"][0]["already_indexed"] == 23


def test_index_fails_if_nothing_is_kept_or_a_file_is_bad(photos, tmp_path, monkeypatch):
    root = w.write_files(tmp_path, {"bad.jpg": b"x"})
    assert "bad.jpg" in facts("index", root, code=1)["error"]
    monkeypatch.setenv("STOKER_INDEX_BUDGET", "0")
    assert "cannot keep indexes" in facts("index", photos, code=1)["error"]


def test_packed_splits_open_by_name_and_share_their_classes(tmp_path):
    tree, archives = write_splits(tmp_path / "tree", train="abc", val="ac"), tmp_path / "archives"
    archives.mkdir()
    for split in ("train", "val"):
        w.tar_of(tree / split, archives / f"{split}.tar")
    for was_there in (False, True):
        packs = facts("pack", archives, tmp_path / "pack")["packs"]
        assert [pack["was_there"] for pack in packs] == [was_there] * 2
    val = stoker.open(tmp_path / "pack", split="val")
    assert (val.classes, [record.target for record in records(val)]) == ([*"abc"], [0, 2])
    assert "holds other things" in facts("pack", archives, tree, code=1)["error"]
    assert "part of the dataset" in facts("pack", tree, tree / "val/x", code=1)["error"]
    assert not (tree / "val/x").exists()


def test_preview_writes_the_sheet_of_the_loader_with_that_recipe(photos, tmp_path):
    options = ["--recipe", "timm", "--resolution", 48, "--images", 3, "--seed", 5]
    assert run("preview", photos, "--out", tmp_path / "x.png", *options).exit_code == 0
    steps = stoker.recipes.preset("timm", resolution=48)
    expected = stoker.Loader(photos, 3, True, transform=steps, seed=5).preview(0, 0)
    assert np.array_equal(Image.open(tmp_path / "x.png"), expected)


@pytest.mark.slow
def test_urls(served, photos, tmp_path):
    root, s3, http = served
    shutil.copytree(photos, root / "command-line/tree")
    w.zip_of(photos, root / "command-line/x.zip")
    keys = [f"-ostorage_options.{name}={value}" for name, value in servers.s3_options(s3).items()]
    assert facts("check", "s3://command-line/tree", *keys)["splits"][0]["samples"] == 23
    url = f"http://127.0.0.1:{http}/command-line/x.zip"
    result = run("info", f"{url}?token=hush", "--images", 2)
    assert url in result.stdout
    assert "hush" not in result.output
    assert facts("pack", url, tmp_path / "pack")["packs"][0]["samples"] == 23
    assert facts("cache")["parts"]["copies"]["entries"] == 2
