"""cuda-convnet's batches, by sample and by file."""

import gzip
import itertools
import pickle
import threading
import zipfile

import numpy as np
import pytest
import writers as w
from support import eventually, make_jpeg, noise, records, targets

import stoker
from stoker._sources.formats import convnet
from stoker.sources import ConvnetBatches

PIXELS = np.stack([noise(8, 8, seed) for seed in range(6)])
LABELS = [0, 1, 2, 2, 1, 0]
JPEG = make_jpeg(16, 16)


@pytest.fixture
def folder(tmp_path):
    return w.write_convnet_pixels(tmp_path / "data", PIXELS, LABELS, (1, 2, 10), dp_type="cifar")


def test_the_meta_file(folder):
    with pytest.raises(stoker.DataError, match=r"several runs of batches \(1-2, 10\).*batches="):
        stoker.open(folder)
    batches = stoker.open(folder, allow_missing=True).batches
    assert (batches.classes, batches.dimensions, batches.dp_type) == (["a", "b", "c"], 192, "cifar")
    assert np.array_equal(batches.mean, np.arange(192).reshape(3, 8, 8))


@pytest.mark.parametrize("chosen", [[2, 10], "2, 10", (n for n in (2, 10))], ids=range(3))
def test_a_choice_of_batches(folder, chosen):
    assert targets(stoker.open(folder, batches=chosen)) == LABELS[2:]
    assert targets(stoker.open(folder, batches="1-2")) == LABELS[:4]
    with pytest.raises(stoker.DataError, match="no batch 3 among 1-2, 10"):
        stoker.open(folder, batches=range(1, 4))


def test_compressed_batches_and_rows(folder):
    first, second, third = (folder / f"data_batch_{n}" for n in (1, 2, 10))
    first.write_bytes(gzip.compress(first.read_bytes()))
    content = second.read_bytes()
    with zipfile.ZipFile(second, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", content)
    third.write_bytes(pickle.dumps({"data": w.rows(PIXELS[4:]).astype("f4"), "labels": LABELS[4:]}))
    assert np.array_equal(
        [record.image for record in records(stoker.open(folder, batches="1-2,10"))], PIXELS
    )


@pytest.mark.parametrize("in_rows", [False, True])
def test_as_many_images_as_values_go_by_the_hint(tmp_path, in_rows):
    pixels = np.stack([noise(2, 2, seed) for seed in range(12)])
    batch = {"data": w.rows(pixels) if in_rows else w.rows(pixels).T, "labels": [0] * 12}
    w.write_files(
        tmp_path, {"data_batch_0": batch, "batches.meta": w.convnet_meta(12, data_in_rows=in_rows)}
    )
    assert np.array_equal([record.image for record in records(stoker.open(tmp_path))], pixels)


def test_columns_with_cifars_own_meta_file(tmp_path):
    w.write_convnet_pixels(tmp_path, PIXELS, LABELS, (1, 2))
    w.write_files(tmp_path, {"batches.meta": {"label_names": list("abc")}})
    assert stoker.open(tmp_path).batches.numbers == [1, 2]


@pytest.mark.parametrize("dumps", [w.python2_pickle, lambda batch: pickle.dumps(batch, 2)])
def test_several_labels_or_none(tmp_path, dumps):
    batch = dumps({"data": [JPEG] * 3, "labels": [[1, 0], [], [0]]})
    w.write_files(tmp_path, {"data_batch_0": batch, "batches.meta": w.convnet_meta(label_offset=1)})
    with pytest.raises(stoker.DataError, match="sample 0 has several labels; pass target="):
        stoker.open(tmp_path)
    first = stoker.open(tmp_path, target="first")
    assert [r[:2] for r in records(first)] == [(JPEG, y) for y in (2, -1, 1)]

    def batch_of(target):
        return next(iter(stoker.Loader(stoker.open(tmp_path, target=target), 3)))[1]

    assert batch_of("all") == [[2, 1], [], [1]]
    assert batch_of("multi-hot").tolist() == [[0, 1, 1], [0, 0, 0], [0, 1, 0]]


def test_the_view_by_file(folder):
    batches = ConvnetBatches(folder)
    assert (batches.numbers, len(batches)) == ([1, 2, 10], 3)
    assert batches.path(10) == str(folder / "data_batch_10")
    assert np.array_equal(batches[2]["data"], w.rows(PIXELS[2:4]).T)
    assert [batch["labels"].tolist() for batch in batches] == [[[0, 1]], [[2, 2]], [[1, 0]]]
    for unknown in (lambda: batches[3], lambda: batches.path(3), lambda: batches.cycle(0, 3)):
        with pytest.raises(stoker.DataError, match="no batch 3"):
            unknown()


def test_a_cycle_goes_on_for_ever_from_any_point(folder):
    cycle = ConvnetBatches(folder).cycle(4, 2)
    assert cycle.peek()[:2] == cycle.peek()[:2] == (4, 2)
    seen = [(e, n, data["labels"][0, 0]) for e, n, data in itertools.islice(cycle, 4)]
    assert seen == [(4, 2, 2), (4, 10, 1), (5, 1, 0), (5, 2, 2)]
    cycle.skip()
    assert cycle.upcoming == next(cycle)[:2] == (6, 1)


@pytest.mark.slow
def test_a_cycle_reads_ahead_and_a_failed_batch_is_not_lost(folder, monkeypatch):
    read, seen = convnet.read_file, []

    def watched(file):
        if file.path.startswith(str(folder)):  # An earlier test's cycle may still be reading ahead.
            seen.append(file.name)
        return read(file)

    monkeypatch.setattr(convnet, "read_file", watched)
    sound = (folder / "data_batch_2").read_bytes()
    (folder / "data_batch_2").write_bytes(sound[:100])
    next(cycle := ConvnetBatches(folder).cycle())
    eventually(lambda: seen == ["data_batch_1", "data_batch_2"])
    with pytest.raises(stoker.DataError, match="data_batch_2"):
        next(cycle)
    (folder / "data_batch_2").write_bytes(sound)
    assert next(cycle)[:2] == (0, 2)


def test_sub_batches_are_read_together_and_joined_in_natural_order(tmp_path, monkeypatch):
    files = {
        f"data_batch_0/data_batch_0.{i}": {
            "data": np.full((5, 2), i / 2),
            "labels": np.full((1, 2), i),
        }
        for i in range(12)
    }
    batches = ConvnetBatches(w.write_files(tmp_path, files | {"batches.meta": w.convnet_meta(5)}))
    read, together = convnet.read_file, threading.Barrier(4, timeout=20)
    monkeypatch.setattr(convnet, "read_file", lambda f: (together.wait(), read(f))[1])
    batch = batches[0]
    assert batch["labels"].tolist() == [[i // 2 for i in range(24)]]
    assert np.array_equal(batch["data"], batch["labels"].repeat(5, axis=0) / 2)


@pytest.mark.filterwarnings("error")
def test_sub_batches_that_are_missing_or_stray_are_named(tmp_path):
    batch = {"data": [JPEG], "labels": [[0]]}
    files = {f"data_batch_{n}/data_batch_{n}.{i}": batch for n in range(2) for i in range(4)}
    w.write_files(tmp_path, files | {"batches.meta": w.convnet_meta(), "data_batch_1.bak": batch})
    assert len(stoker.open(tmp_path)) == 8
    (tmp_path / "data_batch_0/data_batch_0.3").unlink()
    with pytest.raises(stoker.DataError, match=r"4 sub-batches of data_batch_0.*allow_missing"):
        stoker.open(tmp_path)
    assert len(stoker.open(tmp_path, allow_missing=True)) == 7
    w.write_files(tmp_path, files | {"data_batch_1/README": b"notes"})
    assert len(stoker.open(tmp_path)) == 8
    for name in ("data_batch_1.0", "data_batch_1.2"):
        (file := tmp_path / "data_batch_1" / name).rename(f"{file}.bak")
        with pytest.raises(stoker.DataError, match=f"{name}.bak may be sub-batches"):
            stoker.open(tmp_path)
        file.with_name(f"{name}.bak").unlink()
        with pytest.raises(stoker.DataError, match=f"lacks {name};"):
            stoker.open(tmp_path)
        w.write_files(tmp_path, files)


def test_a_batch_lost_from_a_run_is_named(tmp_path):
    w.write_convnet_pixels(tmp_path, PIXELS, LABELS, (1, 2, 4))
    with pytest.raises(stoker.DataError, match=r"lacks data_batch_3.*batches="):
        stoker.open(tmp_path)
    assert targets(stoker.open(tmp_path, batches="1-2,4")) == LABELS
