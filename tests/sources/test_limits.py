"""Past a limit comes a quick DataError, in little memory. Large and odd images are within them."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import struct
import tarfile
import zipfile
import zlib

import confined
import numpy as np
import pytest
import torch
import writers as w
from PIL import Image
from support import MEAN, STD, Records, check_epoch, encode, make_jpeg, noise, pillow_image
from torchvision import transforms as T

import stoker

JPEG = make_jpeg(16, 16)
HUGE = 1 << 40


def refused(path, reason, **options):
    def read():
        with pytest.raises(stoker.DataError, match=reason) as caught:
            list(stoker.Loader(stoker.open(path, **options), num_workers=0))
        assert str(path) in str(caught.value)

    confined.run_capped(read, megabytes=150)


def jpeg_that_claims(side):
    frame = JPEG.index(b"\xff\xc0") + 5
    return JPEG[:frame] + struct.pack(">HH", side, side) + JPEG[frame + 4 :]


def png_that_claims(side):
    data = encode(noise(4, 4), "PNG")
    header = b"IHDR" + struct.pack(">LL", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">L", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("claiming", [jpeg_that_claims, png_that_claims])
def test_too_many_pixels(tmp_path, claiming):
    refused(w.write_files(tmp_path, {"x.jpg": claiming(65_000)}), "MAX_IMAGE_PIXELS")


def test_a_file_that_is_too_large_or_has_no_end(tmp_path):
    os.truncate(w.write_files(tmp_path, {"x.jpg": JPEG}) / "x.jpg", 2 * 10**9)
    refused(tmp_path, "2,000,000,000 bytes.* may have 1,000,000,000; STOKER_MAX_RECORD_SIZE")
    with pytest.raises(stoker.DataError, match="STOKER_MAX_RECORD_SIZE"):
        stoker.decode(tmp_path / "x.jpg")
    (tmp_path / "x.jpg").unlink()
    (tmp_path / "x.jpg").symlink_to("/dev/zero")
    refused(tmp_path, "empty")


CONTAINERS = {
    "folder": lambda root, _: root,
    "tar": w.tar_of,
    "zip": w.zip_of,
    "deflated zip": lambda root, to: w.zip_of(root, to, zipfile.ZIP_DEFLATED),
    "folder2lmdb": lambda root, to: w.write_folder2lmdb(to, w.files_and_labels(root)),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* is skipped")
@pytest.mark.parametrize("kind", [*CONTAINERS, "http"])
def test_the_record_size_can_be_set_and_holds_for_each_sample(tmp_path, monkeypatch, kind, request):
    files = {"a/0.jpg": JPEG, "b/1.jpg": JPEG + bytes(9000), "c/2.jpg": JPEG}
    if kind == "http":
        served, _, port = request.getfixturevalue("served")
        w.write_files(served / "limits", files)
        path = f"http://127.0.0.1:{port}/limits"
    else:
        path = CONTAINERS[kind](w.write_files(tmp_path / "root", files), tmp_path / "x")
    monkeypatch.setenv("STOKER_MAX_RECORD_SIZE", "5kB")
    (_, labels), *_ = loader = stoker.Loader(path, 3, on_error="skip")
    assert labels.tolist() == [0, 2]
    assert "STOKER_MAX_RECORD_SIZE" in str(loader.stats().failures)
    monkeypatch.setenv("STOKER_MAX_RECORD_SIZE", "10kB")
    assert next(iter(stoker.Loader(path, 3)))[1].tolist() == [0, 1, 2]


def zipped(name, data, method, claimed=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, data)
        archive.getinfo(name).file_size = claimed or len(data)
    return file.getvalue()


def test_a_zip_member_that_announces_too_much(tmp_path):
    w.write_files(tmp_path, {"x": zipped("x.jpg", JPEG, zipfile.ZIP_DEFLATED, HUGE)})
    refused(tmp_path / "x", "STOKER_MAX_RECORD_SIZE")
    w.write_files(tmp_path, {"data_batch_1": zipped("data", b"x", zipfile.ZIP_DEFLATED, HUGE)})
    refused(tmp_path, "STOKER_MAX_UNPACKED_SIZE")


def test_a_zip_member_that_holds_more_than_it_announces(tmp_path):
    zeros = bytes.fromhex(  # 200 MB of them, as bzip2 packs them
        "425a68393141592653590e09e2df015f8e4000c0000008200030804d4642a025a90a80973141592653590e09"
        "e2df015f8e4000c0000008200030804d4642a025a90a80973141592653590e09e2df015f8e4000c000000820"
        "0030804d4642a025a90a80973141592653590e09e2df015f8e4000c0000008200030804d4642a025a90a8097"
        "314159265359ccbffbc6007da2c008c00002000008200030cc09aa6992a441b5454883c5dc914e14241e16a3"
        "8300"
    )
    data = bytearray(zipped("x.jpg", zeros, zipfile.ZIP_STORED, 1000))
    data[8] = data[data.index(b"PK\1\2") + 10] = zipfile.ZIP_BZIP2
    refused(w.write_files(tmp_path, {"x": bytes(data)}) / "x", "checksum")


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_zips_rarer_methods_still_work(tmp_path, method):
    w.write_files(tmp_path, {"x": zipped("x.jpg", JPEG, method)})
    assert stoker.open(tmp_path / "x").record(0).image == JPEG


def tar_header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.slow
@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("x.tar", tar_header("a/x.jpg", 1 << 30)),
        ("x.tar", tar_header("cifar-10-batches-py/data_batch_1", 1 << 30)),
        ("data_batch_1", b"\x80\2"),
        ("train-images-idx3-ubyte", struct.pack(">4i", 0x803, 1 << 20, 28, 28)),
    ],
    ids=["tar", "cifar archive", "batch", "mnist"],
)
def test_a_file_that_unpacks_to_too_much(tmp_path, cache, monkeypatch, name, start, compress):
    monkeypatch.setenv("STOKER_MAX_UNPACKED_SIZE", "5MB")
    w.write_files(tmp_path, {name: compress(start) + compress(bytes(1 << 18)) * 1000})
    refused(tmp_path / name, "unpacks to more than .* STOKER_MAX_UNPACKED_SIZE")
    assert not list(cache.rglob("*unpacked*"))


def test_the_unpacked_size_can_be_raised_and_spares_ordinary_files(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_MAX_UNPACKED_SIZE", "1kB")
    assert len(stoker.open(w.tar_of(photos, tmp_path / "photos", "w:gz"))) == 23
    blank = w.write_tar(tmp_path / "blank", {"x.jpg": JPEG + bytes(10**6)}, "w:gz")
    blank_rows = w.write_parquet(tmp_path / "rows", [(JPEG + bytes(10**6), 0)], compression="zstd")
    for path in (blank, blank_rows):
        with pytest.raises(stoker.DataError, match="STOKER_MAX_UNPACKED_SIZE"):
            stoker.open(path)
    monkeypatch.setenv("STOKER_MAX_UNPACKED_SIZE", "2MB")
    assert len(stoker.open(blank)) == len(stoker.open(blank_rows)) == 1


def doubled(kind, times):
    value = kind([0])
    for _ in range(times):
        value = kind([value, value])
    return value


PICKLES = {
    "a key of deep tuples": (b"\x80\2})" + b"\x85" * 500_000 + b"K\0s.", "NESTING"),
    "deep lists": (b"\x80\2" + b"]" * 5000 + b"a" * 4999 + b".", "NESTING"),
    "a list in itself": (b"\x80\2]2a.", "NESTING"),
    "a key of doubled tuples": (b"\x80\2})" + b"2\x86" * 99 + b"K\0s.", "UNPACKED_SIZE"),
    "doubled lists": (pickle.dumps({"labels": doubled(list, 99), "data": 0}), "UNPACKED_SIZE"),
    "one copy over and over": (
        b"\x80\3cbuiltins\nbytearray\nq\0B\0\0\1\0" + bytes(1 << 16) + b"\x85q\1"
        + b"h\0h\1R" * 5000 + b".",
        "UNPACKED_SIZE",
    ),
    "a large place in the memo": (b"\x80\2]r\xff\xff\xff\x7f.", "expected a pickled dict"),
    "the same after an image": (b"\x80\3B\1\0\0\0xr\xff\xff\xff\x7f.", "expected a pickled dict"),
    "a long bytearray": (b"\x80\5\x96" + struct.pack("<Q", HUGE) + b".", "cut off"),
    "long bytes": (b"\x80\5\x8e" + struct.pack("<Q", HUGE) + b".", "cut off"),
}  # fmt: skip


@pytest.mark.parametrize("name", PICKLES)
def test_pickles(tmp_path, monkeypatch, name):
    monkeypatch.setenv("STOKER_MAX_UNPACKED_SIZE", "50MB")
    refused(w.write_files(tmp_path, {"data_batch_1": PICKLES[name][0]}), PICKLES[name][1])


def npy_that_claims(shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


FIELDS = {
    "json": (b"[" * 200 + b"]" * 200, "NESTING"),
    "jsn": (b"[" * 500_000, "NESTING"),
    "pyd": (pickle.dumps(doubled(tuple, 99)), "UNPACKED_SIZE"),
    "npy": (npy_that_claims((HUGE,)), "too short"),
    "npz": (zipped("x.npy", b"x", zipfile.ZIP_DEFLATED, HUGE), "UNPACKED_SIZE"),
}


@pytest.mark.slow
@pytest.mark.parametrize("field", FIELDS)
def test_a_shards_fields(tmp_path, field):
    data, reason = FIELDS[field]
    refused(w.write_tar(tmp_path / "x", {"x.jpg": JPEG, f"x.{field}": data}), reason, target=field)


@pytest.mark.slow
def test_deep_folders(tmp_path, monkeypatch):
    refused(w.write_tar(tmp_path / "x.tar", {"a/" * 100_000 + "x.jpg": JPEG}), "STOKER_MAX_NESTING")
    root = w.write_files(tmp_path / "root", {"a/" * 130 + "x.jpg": JPEG})
    refused(root, "folders are nested more than 128 deep; STOKER_MAX_NESTING")
    monkeypatch.setenv("STOKER_MAX_NESTING", "130")
    assert len(stoker.open(root)) == 1
    monkeypatch.setenv("STOKER_MAX_NESTING", "deep")
    with pytest.raises(ValueError, match="STOKER_MAX_NESTING must be"):
        stoker.open(root)


@pytest.mark.parametrize(
    "header",
    [tar_header("b.jpg", -512), tar_header("b", HUGE, tarfile.GNUTYPE_LONGNAME)],
    ids=["leads back", "long name"],
)
def test_a_tar_header_with_an_impossible_size(tmp_path, header):
    w.write_files(tmp_path, {"x.tar": tar_header("a.jpg", 0) + header + bytes(1024)})
    refused(tmp_path / "x.tar", "impossible size")


def test_numbers_in_file_names_cost_nothing(tmp_path):
    batch = {"data": [JPEG], "labels": [0]}
    names = ["data_batch_1/data_batch_1.0", f"data_batch_1/data_batch_1.{HUGE}"]
    w.write_files(tmp_path / "a", dict.fromkeys(names, batch) | {"batches.meta": w.convnet_meta()})
    refused(tmp_path / "a", "lacks data_batch_1.1,")
    batch = {"data": np.zeros((1, 3072), np.uint8), "labels": [0]}
    w.write_files(tmp_path / "b", dict.fromkeys(["data_batch_1", f"data_batch_{HUGE}"], batch))
    refused(tmp_path / "b", "lacks data_batch_2,")


TRAINING = [
    T.RandomResizedCrop(224),
    T.RandomHorizontalFlip(),
    T.ToTensor(),
    T.Normalize(MEAN, STD),
]
EVALUATION = [T.Resize(256), T.CenterCrop(224), T.PILToTensor()]


@pytest.mark.slow
def test_a_photo_of_50_megapixels_is_never_held_whole(tmp_path):
    """As RGB it would take 150 MB."""
    data = make_jpeg(8192, 16, quality=60, restart_marker_rows=1)
    frame, scan = data.index(b"\xff\xc0") + 5, data.index(b"\xff\xda") + 14
    rows = [data[scan:-2] + bytes([0xFF, 0xD0 + n % 8]) for n in range(384)]
    data = data[:frame] + struct.pack(">H", 6144) + data[frame + 2 : scan] + b"".join(rows)
    w.write_files(tmp_path, {"x.jpg": (data := data[:-1] + b"\xd9")})
    expected = T.Compose(EVALUATION)(pillow_image(data))

    def load():
        loader = stoker.Loader(tmp_path, transform=EVALUATION, num_workers=0)
        assert all(torch.equal(next(iter(loader))[0][0], expected) for _ in range(2))
        ((images, _),) = stoker.Loader(tmp_path, transform=TRAINING, num_workers=0)
        assert images.shape == (1, 3, 224, 224)

    confined.run_capped(load, megabytes=40)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(1, 1), (20_000, 3), (3, 20_000)], ids=str)
def test_a_pixel_and_a_strip(size, format):
    """Resized whole to a shorter side of 256, the strip would take 1.3 GB."""
    source = Records([encode(noise(*size), format)])
    for steps in (TRAINING, [T.Resize(8), T.CenterCrop(7)]):
        check_epoch(stoker.Loader(source, transform=steps, num_workers=0), steps)
    flat = Records([encode(Image.new("RGB", size, (9, 99, 199)), format)])
    colour = T.PILToTensor()(pillow_image(flat.images[0]))[:, :1, :1]

    def load():
        ((images, _),) = stoker.Loader(flat, transform=EVALUATION, num_workers=0)
        assert torch.equal(images[0], colour.expand(3, 224, 224))

    confined.run_capped(load, megabytes=40)
