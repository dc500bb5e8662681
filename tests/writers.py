"""Writes each format the way its own tools do, and with those tools where they can be had."""

import gzip
import io
import json
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path

import lmdb
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import webdataset
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from torchvision.datasets import ImageFolder


def files_and_labels(root):
    return [(open(path, "rb").read(), label) for path, label in ImageFolder(root).samples]


def write_lmdb(path, items, **options):
    with lmdb.open(str(path), 1 << 28, sync=False, **options) as env, env.begin(write=True) as txn:
        for key, value in dict(items).items():
            txn.put(key.encode() if isinstance(key, str) else key, value)
    return path


def write_faster_imagefolder(root, path, **saving):
    folder = ImageFolder(str(root), loader=None)
    write_lmdb(path, ((name, Path(name).read_bytes()) for name, _ in folder.imgs))
    torch.save(folder, f"{path}.pt", pickle_protocol=4, **saving)
    return path


def write_folder2lmdb(path, records, dumps=pickle.dumps):
    keys = [b"%d" % i for i in range(len(records))]
    extra = {"__keys__": dumps(keys), "__len__": dumps(len(keys))}
    return write_lmdb(path, dict(zip(keys, map(dumps, records), strict=True)) | extra, subdir=False)


def write_msgpack_lmdb(path, samples):
    def array(data):
        return {b"nd": True, b"type": "|u1", b"kind": b"", b"shape": [len(data)], b"data": data}

    items = {str(i): msgpack.packb([array(data), y]) for i, (data, y) in enumerate(samples)}
    return write_lmdb(path, items | {"__keys__": msgpack.packb(list(items))})


def _datum_class():
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto")
    message, kinds = file.message_type.add(name="Datum"), descriptor_pb2.FieldDescriptorProto
    names = ("channels", "height", "width", "data", "label", "float_data", "encoded")
    types = ("INT32", "INT32", "INT32", "BYTES", "INT32", "FLOAT", "BOOL")
    for number, (name, kind) in enumerate(zip(names, types, strict=True), 1):
        label = kinds.LABEL_REPEATED if name == "float_data" else kinds.LABEL_OPTIONAL
        message.field.add(
            name=name, number=number, type=getattr(kinds, f"TYPE_{kind}"), label=label
        )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Datum"))


Datum = _datum_class()


def write_datums(path, datums, key="{:08}_x.jpg"):
    return write_lmdb(path, ((key.format(i), d.SerializeToString()) for i, d in enumerate(datums)))


def write_shard(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with webdataset.TarWriter(str(path)) as shard:
        for sample in samples:
            shard.write(sample)
    return path


def write_shards(folder, samples, each=10, ending="tar"):
    records = [{"__key__": f"{i:04}", "jpg": data, "cls": y} for i, (data, y) in enumerate(samples)]
    for start in range(0, len(records), each):
        write_shard(folder / f"x-{start // each:03}.{ending}", records[start : start + each])
    return folder


def write_tar(path, members, mode="w", **options):
    with tarfile.open(path, mode, **options) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def tar_of(root, path, mode="w"):
    with tarfile.open(path, mode) as archive:
        archive.add(root, root.name)
    return path


def zip_of(root, path, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in sorted(root.rglob("*"), reverse=True):
            archive.write(file, file.relative_to(root))
    return path


def write_parquet(path, samples, names=("a", "b", "c"), columns=("image", "label"), **options):
    image, label = columns
    rows = [{image: {"bytes": data, "path": "x.jpg"}, label: y} for data, y in samples]
    features = {image: {"_type": "Image"}, label: {"_type": "ClassLabel", "names": list(names)}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"compression": "none", "use_dictionary": False, "row_group_size": 7, **options}
    pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata(metadata), path, **options)
    return path


class _Python2Pickler(pickle._Pickler):
    """Writes text and bytes alike as `str`, as Python 2 did."""

    def save_string(self, value):
        data = value.encode() if isinstance(value, str) else value
        self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)

    dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}


def python2_pickle(value):
    file = io.BytesIO()
    _Python2Pickler(file, 2).dump(value)
    return file.getvalue().replace(b"cnumpy._core", b"cnumpy.core")


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(
            content if isinstance(content, bytes) else python2_pickle(content)
        )
    return folder


def rows(pixels):
    """CIFAR's planar rows, from N x H x W x 3."""
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)).reshape(len(pixels), -1)


def write_cifar10(folder, pixels, labels, binary=False, names=("a", "b", "c")):
    """Five training batches, and a test batch of the first three images."""
    parts = dict(enumerate(np.array_split(np.arange(len(pixels)), 5), 1))
    parts = {f"data_batch_{n}": part for n, part in parts.items()} | {"test_batch": np.arange(3)}
    data, labels = rows(pixels), np.array(labels)
    if binary:
        records = np.column_stack([labels, data]).astype(np.uint8)
        files = {f"{name}.bin": records[part].tobytes() for name, part in parts.items()}
        return write_files(
            folder, files | {"batches.meta.txt": "\n".join([*names, "", ""]).encode()}
        )
    files = {k: {"data": data[part], "labels": labels[part].tolist()} for k, part in parts.items()}
    return write_files(
        folder, files | {"batches.meta": {"label_names": list(names), "num_vis": 3072}}
    )


def write_mnist(folder, pixels, labels, prefix="train"):
    files = {
        f"{prefix}-images-idx3-ubyte.gz": struct.pack(">4i", 0x803, *pixels.shape)
        + pixels.tobytes(),
        f"{prefix}-labels-idx1-ubyte.gz": struct.pack(">2i", 0x801, len(labels)) + bytes(labels),
    }
    return write_files(folder, {name: gzip.compress(data) for name, data in files.items()})


def convnet_meta(values=3072, **more):
    mean = np.arange(values, dtype=np.float32).reshape(-1, 1)
    return {"label_names": ["a", "b", "c"], "num_vis": values, "data_mean": mean, **more}


def write_convnet_pixels(folder, pixels, labels, numbers=(1, 2, 3), **meta):
    parts = np.array_split(np.arange(len(pixels)), len(numbers))
    files = {
        f"data_batch_{n}": {
            "data": rows(pixels[part]).T,
            "labels": np.array(labels, "f4")[None, part],
        }
        for n, part in zip(numbers, parts, strict=True)
    }
    return write_files(folder, files | {"batches.meta": convnet_meta(pixels[0].size, **meta)})


def write_convnet_jpegs(folder, samples):
    """Batch 0 is a folder of eleven sub-batches, and batch 1 a file with the rest."""

    def batch(some):
        return {"data": [data for data, _ in some], "labels": [[np.int16(y)] for _, y in some]}

    files = {f"data_batch_0/data_batch_0.{i}": batch(samples[i : i + 1]) for i in range(11)}
    files |= {"data_batch_1": batch(samples[11:]), "batches.meta": convnet_meta(3 * 16 * 16)}
    return write_files(folder, files)
