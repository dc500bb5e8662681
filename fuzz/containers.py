"""Any container opens and gives its samples, or is a DataError that names it."""

import functools
import gzip
import io
import json
import pickle
import shutil
import tarfile
import zipfile
import zlib
from unittest import mock

import lmdb
import numpy as np
import writers as w  # of the tests

import stoker
from fuzz.core import scratch_folder
from fuzz.jpeg import photo, saved
from fuzz.mutations import mutated
from fuzz.values import changed
from stoker._base.errors import transient_error
from stoker._sources.containers import unpickling
from stoker._storage.cache.folder import cache_folder

MAX_BYTES = 1 << 16
OWN_MUTATIONS = 0.6
INSTRUMENTED = ("stoker._sources", "stoker._storage", "stoker._base.limits", "tarfile", "zipfile")

_JPEG = saved(photo(8, 8, "L"), optimize=True)
_SAMPLES = [(_JPEG, 0), (_JPEG, 2), (_JPEG + bytes(2100), 1)]  # LMDB gives the last its own page.
_TREE = {f"top/{'abc'[label]}/{label}.jpg": data for data, label in _SAMPLES}
_PIXELS = np.arange(5 * 2 * 2 * 3, dtype=np.uint8).reshape(5, 2, 2, 3)
_LABELS = [0, 1, 2, 0, 1]
_RECORDS_READ = 8


def _tar(format):
    def write(to):
        w.write_tar(to / "x", _TREE | {"top/a/" + "é" * 60 + ".jpg": _JPEG}, format=format)
        with tarfile.open(to / "x", "a", format=format) as archive:
            for kind in (tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.DIRTYPE):
                info = tarfile.TarInfo(f"top/a/link{kind.decode()}.jpg")
                info.type, info.linkname = kind, "top/a/" * (kind == tarfile.LNKTYPE) + "0.jpg"
                archive.addfile(info)
        return to / "x", to / "x", {}

    return write


def _shard(**options):
    def write(to):
        np.save(npy := io.BytesIO(), _PIXELS)
        np.savez_compressed(npz := io.BytesIO(), pixels=_PIXELS)
        members = {"0.jpg": _JPEG, "1.jpg": _JPEG, "0.cls": b"1", "1.cls": b"0"}
        if options:
            members |= {"0.json": b'{"a": [1]}', "0.pyd": pickle.dumps((1, [_PIXELS]))}
            members |= {"1.npy": npy.getvalue(), "1.npz": npz.getvalue(), "1.txt": b"text"}
        return (path := w.write_tar(to / "x.tar", members)), path, options

    return write


def _zip(to):
    methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
    with zipfile.ZipFile(to / "x", "w") as archive:
        for method in methods:
            archive.writestr(zipfile.ZipInfo(f"{method % 3}/é{method}.jpg"), _JPEG, method)
    return to / "x", to / "x", {}


def _database(write):
    def written(to):
        path = write(to / "x")
        return path, path / "data.mdb" if path.is_dir() else path, {}

    return written


def _many_keys(to):
    """It has enough records for a branch page."""
    return w.write_lmdb(to, {f"/{'ab'[i % 2]}/{i}.jpg": _JPEG for i in range(24)}, lib_version=1)


def _datums(to):
    planes = {"channels": 3, "height": 2, "width": 2, "label": 1}
    datums = [w.Datum(data=bytes(12), **planes), w.Datum(float_data=[1] * 12, **planes)]
    return w.write_datums(to, [*datums, w.Datum(data=_JPEG, label=2, encoded=True)])


def _texts(to):
    return w.write_lmdb(
        to, {"num-samples": b"1", "image-000000001": _JPEG, "label-000000001": b"a"}
    )


def _saved_folder(to):
    w.write_faster_imagefolder(w.write_files(to / "tree", _TREE) / "top", to / "x.lmdb")
    return to / "x.lmdb", to / "x.lmdb.pt", {}


def _packed(source):
    return lambda to: (stoker.pack(source(to), to), to)[1]


def _tree(beside):
    return w.write_files(beside.parent / "tree", _TREE) / "top"


def _in_folder(write, name):
    return lambda to: (write(to), to / name, {})


def _cifar_archive(to):
    folder = w.write_cifar10(to / "cifar-10-batches-py", _PIXELS, _LABELS)
    return (path := w.tar_of(folder, to / "x")), path, {}


def _mnist(to):
    for file in w.write_mnist(to, _PIXELS[..., 0], _LABELS).iterdir():
        file.with_suffix("").write_bytes(gzip.decompress(file.read_bytes()))
        file.unlink()
    return to


def _coco(to):
    note = {"id": 1, "image_id": 7, "category_id": 2, "bbox": [1, 1, 4, 4], "iscrowd": 0, "area": 9}
    note |= {"segmentation": [[1, 1, 5, 1, 5, 5]], "keypoints": [2, 2, 1]}
    runs = [{"counts": counts, "size": [8, 8]} for counts in ([9, 5, 50], "95b1")]
    document = {
        "images": [{"id": 7, "file_name": "0.jpg", "width": 8, "height": 8}],
        "annotations": [note, *(note | {"segmentation": shape} for shape in runs)],
        "categories": [{"id": 2, "name": "cat"}],
    }
    w.write_files(to, {"0.jpg": _JPEG, "x.json": json.dumps(document).encode()})
    return to / "x.json", to / "x.json", {"masks": True, "keypoints": True}


def _list(to):
    rows = "".join(f"{name},{name[4]},train\n" for name in _TREE)
    w.write_files(to, _TREE | {"x.csv": f"path,label,split\n{rows}".encode()})
    return to / "x.csv", to / "x.csv", {}


_cifar = functools.partial(w.write_cifar10, pixels=_PIXELS, labels=_LABELS)
_columns = functools.partial(w.write_convnet_pixels, pixels=_PIXELS, labels=_LABELS)
_batches = functools.partial(w.write_convnet_jpegs, samples=_SAMPLES[:2] * 7)

# Each writes into a folder, and returns what to open, the file to replace, and the options.
_KINDS = {
    "pax tar": _tar(tarfile.PAX_FORMAT),
    "gnu tar": _tar(tarfile.GNU_FORMAT),
    "shard": _shard(),
    "shard with fields": _shard(target="*"),
    "zip": _zip,
    "lmdb tree": _database(_many_keys),
    "folder2lmdb": _database(
        lambda to: w.write_folder2lmdb(to, [((data,), np.array([y])) for data, y in _SAMPLES])
    ),
    "msgpack lmdb": _database(lambda to: w.write_msgpack_lmdb(to, _SAMPLES)),
    "datums": _database(_datums),
    "lmdb of texts": _database(_texts),
    "saved ImageFolder": _saved_folder,
    "pack": _database(_packed(_tree)),
    "packed pixels": _database(_packed(lambda _: stoker.sources.Arrays(_PIXELS, _LABELS))),
    "cifar batch": _in_folder(_cifar, "data_batch_1"),
    "cifar meta": _in_folder(_cifar, "batches.meta"),
    "cifar archive": _cifar_archive,
    "mnist images": _in_folder(_mnist, "train-images-idx3-ubyte"),
    "mnist labels": _in_folder(_mnist, "train-labels-idx1-ubyte"),
    "convnet pixels": _in_folder(_columns, "data_batch_1"),
    "convnet meta": _in_folder(_columns, "batches.meta"),
    "convnet images": _in_folder(_batches, "data_batch_1"),
    "coco": _coco,
    "list": _list,
}


@functools.cache
def _written(number):
    name, write = list(_KINDS.items())[number]
    (folder := scratch_folder() / name).mkdir()
    path, file, options = write(folder)
    return path, file, options, file.read_bytes()


def seeds():
    return (bytes([number]) + _written(number)[-1] for number in range(len(_KINDS)))


def check(data):
    path, file, options, _ = _written(sum(data[:1]) % len(_KINDS))
    file.write_bytes(data[1:])
    shutil.rmtree(cache_folder("tables"), ignore_errors=True)
    try:
        with mock.patch("time.sleep"):  # for the file's times to settle
            _read(stoker.open(path, **options))
    except stoker.DataError as error:
        if str(scratch_folder()) not in str(error) and "sample " not in str(error):
            raise
        if transient_error(error):  # It would be tried again, and could not be skipped.
            raise
        return "DataError"
    except TypeError as error:
        if "has no option" not in str(error):  # It has become another format.
            raise
        return "other format"
    return "read"


def _read(source):
    assert all(isinstance(name, str) for name in source.classes)
    count = min(len(source), _RECORDS_READ)
    stoker.Loader(source).state_dict()
    list(stoker.Loader(source, sampler=range(count), num_workers=0, collate_fn=len))


def mutate(data, rng):
    """Keeps checksums and lengths valid, since blind changes seldom get past them."""
    kind, content = data[:1], data[1:]
    try:
        if content[257:262] == b"ustar":
            return kind + _with_tar_checksums(mutated(content, rng), content)
        if content[16:20] == b"\xde\xc0\xef\xbe" and rng.random() < 0.6:
            return kind + _with_changed_record(content, rng)
        return kind + _changed_document(content, rng)
    except Exception:
        return kind + mutated(content, rng)


def _changed_document(data, rng):
    if data.startswith(b"{"):
        return json.dumps(changed(json.loads(data), rng)).encode()
    if data.startswith(b"\x80") and rng.random() < 0.7:
        return pickle.dumps(changed(unpickling.measured(data), rng), rng.randrange(2, 6))
    return mutated(data, rng)


def _with_tar_checksums(data, before):
    data = bytearray(data)
    for at in range(0, min(len(data), len(before)) - 511, 512):
        if before[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return bytes(data)


def _with_changed_record(data, rng):
    """liblmdb is given only files that it has written, so this starts from the valid one."""
    sound = min((seed[1:] for seed in seeds()), key=lambda seed: _distance(seed, data))
    (path := scratch_folder() / "changed.mdb").write_bytes(sound)
    env = lmdb.open(str(path), subdir=False, lock=False, sync=False)
    with env, env.begin(write=True) as records:
        key, value = rng.choice(list(records.cursor()))
        records.put(key, value := _changed_document(value, rng))
        if key.startswith(b"chunk/"):
            facts = json.loads(records.get(b"stoker")) | {"chunks": [zlib.crc32(value)]}
            records.put(b"stoker", json.dumps(facts).encode())
    return path.read_bytes()


def _distance(one, other):
    size = min(len(one), len(other))
    unlike = np.frombuffer(one, np.uint8, size) != np.frombuffer(other, np.uint8, size)
    return np.count_nonzero(unlike) + abs(len(one) - len(other))
