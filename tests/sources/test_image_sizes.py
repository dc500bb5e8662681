"""How aspect buckets learn the sizes of the images: from headers, from metadata, or as given."""

import json
import zipfile

import pandas
import pytest
import writers as w
from coco_data import write_coco
from PIL import Image, ImageOps
from support import Calling, encode, frozen, make_jpeg, noise, pillow_image
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from stoker._sources import image_sizes
from stoker._storage.storage import Blob
from stoker.ops import ResizeToBucket

WIDE, TALL = (8, 16), (16, 8)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def loader_of(dataset, before=(), given="metadata", **options):
    buckets = stoker.AspectBuckets(1, [WIDE, TALL], image_sizes=given)
    return stoker.Loader(dataset, buckets, transform=[*before, ResizeToBucket()], **options)


def sizes_of(dataset, *arguments, **options):
    """Returns each sample's bucket. Batches of one keep the dataset's order."""
    return [tuple(images.shape[2:]) for images, _ in loader_of(dataset, *arguments, **options)]


@pytest.fixture
def folder(tmp_path):
    """Wide and tall images in turn, some with more before their size than is read at first."""
    profiles = [b"", b"", bytes(20_000), bytes(300_000)]
    files = {
        f"a/{i}.jpg": make_jpeg(
            *[(40, 20), (20, 40)][i % 2], icc_profile=profile, progressive=i == 1
        )
        for i, profile in enumerate(profiles)
    }
    files |= {"b/4.png": encode(noise(40, 20), "PNG"), "b/5.webp": encode(noise(20, 40), "WEBP")}
    w.write_files(tmp_path / "data", files)
    return tmp_path / "data"


@pytest.fixture
def reads(monkeypatch):
    """The rows whose headers have been read."""
    rows, read = [], image_sizes._read
    monkeypatch.setattr(image_sizes, "_read", lambda *a: rows.extend(a[1].tolist()) or read(*a))
    return rows


def captioned(root, to):
    """The JSON is as img2dataset leaves it after cropping: it has the size of another image."""
    facts = {"width": 7, "height": 700, "original_width": 7, "original_height": 700}
    files = w.files_and_labels(root)
    samples = [{"__key__": str(i), "json": facts, "jpg": data} for i, (data, _) in enumerate(files)]
    w.write_shard(to / "0.tar", samples)
    return stoker.open(to / "0.tar", target="json")


def packed(root, to):
    stoker.pack(root, to / "data.stoker")
    return to / "data.stoker"


def parquet(root, to):
    w.write_parquet(to / "data.parquet", w.files_and_labels(root))
    return to / "data.parquet"


@pytest.mark.parametrize(
    "make",
    [
        lambda root, _: root,
        lambda root, _: ImageFolder(root),
        lambda root, _: ConcatDataset(
            [Subset(ImageFolder(root), [0, 1]), Subset(stoker.open(root), range(2, 6))]
        ),
        lambda root, to: w.tar_of(root, to / "data.tar"),
        lambda root, to: w.zip_of(root, to / "data.zip", zipfile.ZIP_DEFLATED),
        lambda root, to: w.write_folder2lmdb(to / "lmdb", w.files_and_labels(root)),
        captioned,
        packed,
        parquet,
    ],
)
def test_the_headers_of_any_stored_source_are_read_once(folder, tmp_path, make, reads):
    (to := tmp_path / "made").mkdir()
    dataset = make(folder, to)
    assert sizes_of(dataset) == [WIDE, TALL] * 3
    assert reads
    reads.clear()
    assert sizes_of(dataset) == [WIDE, TALL] * 3
    assert not reads


def test_remote_headers_are_read_once(folder, served, reads):
    root, _, http = served
    w.tar_of(folder, root / "sizes.tar")
    for _ in range(2):
        assert sizes_of(f"http://127.0.0.1:{http}/sizes.tar") == [WIDE, TALL] * 3
    assert len(reads) == 6


@pytest.mark.parametrize("form", ["shard", "stored zip", "deflated zip", "pack"])
def test_only_the_start_of_an_archived_image_is_read(tmp_path, monkeypatch, form):
    w.write_files(root := tmp_path / "data", {"a/0.jpg": make_jpeg(400, 200, noisy=True)})
    dataset = {
        "shard": lambda: captioned(root, tmp_path),
        "stored zip": lambda: stoker.open(w.zip_of(root, tmp_path / "x.zip")),
        "deflated zip": lambda: stoker.open(
            w.zip_of(root, tmp_path / "x.zip", zipfile.ZIP_DEFLATED)
        ),
        "pack": lambda: stoker.open(packed(root, tmp_path)),
    }[form]()
    lengths, read = [], Blob.read
    monkeypatch.setattr(Blob, "read", lambda *a: lengths.append(len(data := read(*a))) or data)
    assert "1 in 8 x 16\n" in loader_of(dataset).explain()
    assert 0 < sum(lengths) < (root / "a/0.jpg").stat().st_size / 2


def test_tables_in_memory_are_not_taken_for_each_other():
    for size, bucket in [((40, 20), WIDE), ((20, 40), TALL)]:
        table = pandas.DataFrame({"image": [make_jpeg(*size)], "label": [0]})
        assert sizes_of(stoker.open(table)) == [bucket]


def test_a_replaced_file_and_an_edited_dataset_are_noticed(folder):
    loader = loader_of(dataset := ImageFolder(folder))
    dataset.samples.reverse()
    assert [tuple(images.shape[2:]) for images, _ in loader] == [TALL, WIDE] * 3
    assert sizes_of(folder)[0] == WIDE
    (folder / "a/0.jpg").write_bytes(make_jpeg(20, 41))
    assert sizes_of(folder)[0] == TALL


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"exif_orientation": True},
        {"before": [ImageOps.exif_transpose]},
        {"before": [lambda image: ImageOps.exif_transpose(image).convert("RGB")]},
        {"before": [lambda image: image.convert("RGB")]},
    ],
)
def test_the_bucket_is_that_of_the_image_as_it_is_turned(tmp_path, format, how):
    files = {
        f"{n}.{format.lower()}": encode(noise(40, 20), format, exif=exif(n)) for n in (3, 6, 8)
    }
    w.write_files(tmp_path / "data", files)
    arrived = []
    loader = stoker.Loader(
        tmp_path / "data",
        transform=[*how.get("before", []), lambda image: arrived.append(image.size) or 0],
        exif_orientation=how.get("exif_orientation", False),
    )
    list(loader)
    expected = [WIDE if width > height else TALL for width, height in arrived]
    assert sizes_of(tmp_path / "data", **how) == expected


def coco_stating(root, change):
    path = write_coco(root)
    document = json.loads(path.read_text())
    for image in document["images"]:
        change(image)
    path.write_text(json.dumps(document))
    return stoker.open(path)


@pytest.fixture
def large(monkeypatch):
    """Nine images count as too many to read, and the first and the last are checked."""
    monkeypatch.setattr(image_sizes, "_ALWAYS_READ", 0)
    monkeypatch.setattr(image_sizes, "_SPOT_CHECKS", 2)


def buckets_in(loader):
    steps = range(len(loader))
    return [
        tuple(t.draws[0][1][k] for k in ("height", "width"))
        for s in steps
        for t in loader.trace(0, s)
    ]


def test_metadata_spares_a_large_dataset_the_headers(tmp_path, large, reads):
    dataset = coco_stating(tmp_path, lambda image: image["id"] == 46 and image.pop("width"))
    assert buckets_in(loader_of(dataset)) == [WIDE] * 6 + [TALL] * 3
    assert sorted(reads) == [0, 4, 8]


def test_the_size_columns_of_a_table_are_metadata(folder, large, reads):
    paths = sorted(map(str, folder.glob("*/*")))
    table = pandas.DataFrame({"path": paths, "width": [40, 20] * 3, "height": [20, 40] * 3})
    assert sizes_of(stoker.open(table.assign(label=0))) == [WIDE, TALL] * 3
    assert reads == [0, 5]


def test_stale_metadata_is_set_aside(tmp_path, large):
    dataset = coco_stating(tmp_path, lambda image: image.update(width=1000))
    assert buckets_in(loader_of(dataset)) == [WIDE] * 6 + [TALL] * 3


def test_one_stale_row_is_an_error_that_names_the_remedy(tmp_path, large):
    dataset = coco_stating(tmp_path, lambda image: image["id"] == 49 and image.update(width=1000))
    with pytest.raises(stoker.DataError, match=r"1\.jpg.*image_sizes='headers'"):
        list(loader_of(dataset))
    assert buckets_in(loader_of(dataset, given="headers")) == [WIDE] * 6 + [TALL] * 3


@pytest.mark.filterwarnings("ignore:.* is (skipped|replaced)")
@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize(
    "options", [{}, {"cache": "transformed"}, {"mix": v2.MixUp(num_classes=6)}], ids=list
)
def test_a_stale_row_is_treated_like_a_damaged_file(folder, large, on_error, options):
    def batches():
        sizes = {"width": [40, 20, 40, 40, 40, 20], "height": [20, 40, 20, 20, 20, 40]}
        dataset = stoker.open(pandas.DataFrame({"path": paths, "label": range(6), **sizes}))
        buckets, steps = stoker.AspectBuckets(4, [WIDE, TALL]), [ResizeToBucket(), T.ToTensor()]
        loader = stoker.Loader(
            dataset, buckets, transform=steps, on_error=on_error, **options, seed=0
        )
        return [frozen(loader) for _ in range(6)]

    paths = sorted(folder.glob("*/*"))
    stale = batches()
    paths[3].write_bytes(b"damaged")
    assert stale == batches()


def test_given_sizes_are_taken_as_they_are(folder, reads):
    assert sizes_of(folder, given=[(9, 1)] * 6) == [TALL] * 6
    assert not reads
    with pytest.raises(ValueError, match="image_sizes has 1 sizes, and the dataset has 6"):
        loader_of(folder, given=[(9, 1)])


def test_a_dataset_that_cannot_be_measured_is_told_to_give_its_sizes():
    dataset = Calling(4, lambda index: (pillow_image([make_jpeg(8, 8)][index]), index))
    with pytest.raises(stoker.DataError, match=r"sample 1: .*range.*image_sizes="):
        loader_of(dataset)
