"""A short, seeded run of each target in fuzz/, and what the long runs have found."""

import importlib
import json
import random
import struct
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import lmdb
import numpy as np
import pycocotools.mask
import pytest
import writers as w
from PIL import ImageOps
from support import Calling, Records, encode, make_jpeg, noise, pillow_image, targets

sys.path.append(str(Path(__file__).parents[2]))

import stoker
from fuzz.mutations import mutated
from stoker._base.strings import Strings
from stoker._storage.cache import tables

pytestmark = pytest.mark.filterwarnings("ignore")
JPEG = make_jpeg(8, 8)

# How many inputs, and the outcomes that have to be among them.
RUNS = {
    "jpeg": (1500, {"equal", "equal, progressive", "declined"}),
    "png": (1500, {"equal", "equal, interlaced", "equal values", "declined"}),
    "indexes": (600, {"forged index", "forged index declined", "table", "table refused"}),
    "containers": (250, {"read", "DataError"}),
    "states": (400, {"resumed", "refused"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run(name, tmp_path):
    target, rng = importlib.import_module(f"fuzz.{name}"), random.Random(0)
    seeds, (count, expected) = list(target.seeds()), RUNS[name]
    outcomes = Counter(map(target.check, seeds))
    assert not {"DataError", "refused", "table refused"} & outcomes.keys()
    for data in rng.choices(seeds, k=count):
        if hasattr(target, "mutate") and rng.random() < target.OWN_MUTATIONS:
            data = target.mutate(data, rng)
        else:
            data = data[:1] + mutated(data[1:], rng)
        (tmp_path / "last input").write_bytes(data)
        outcomes[target.check(data)] += 1
    assert all(outcomes[outcome] >= 3 for outcome in expected), outcomes


@pytest.mark.slow
def test_long_scans_in_odd_codes():
    """The seeds are too short for the ordinary core to send scouts into them."""
    from fuzz import jpeg, odd_jpegs

    rng = random.Random(0)
    files = [odd_jpegs.odd_jpeg(rng, (300, 220), progressive_share=0) for _ in range(40)]
    assert Counter(jpeg.check(data) for data in files if len(data) > 7000)["equal"] >= 10


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_exif_that_pillow_reads_but_cannot_write_back(format):
    tags = struct.pack("<HHLL", 0x0112, 3, 1, 6) + struct.pack("<HHL4s", 0x0128, 2, 2, b"x")
    exif = b"Exif\0\0II*\0" + struct.pack("<LH", 8, 2) + tags + bytes(4)
    data = encode(noise(9, 5), format, exif=exif)
    steps = [ImageOps.exif_transpose, np.array]
    loader = stoker.Loader(Records([data]), transform=steps, exif_orientation=True, num_workers=0)
    assert np.array_equal(next(iter(loader))[0][0], np.rot90(pillow_image(data), -1))


def coco_with(folder, shape, side=8):
    note = {"id": 5, "image_id": 1, "category_id": 1, "bbox": [1, 1, 2, 2], "segmentation": shape}
    image = {"id": 1, "file_name": "x.jpg", "width": side, "height": side}
    document = json.dumps({"images": [image], "annotations": [note]}).encode()
    return w.write_files(folder, {"x.jpg": JPEG, "x.json": document}) / "x.json"


@pytest.mark.parametrize(
    ("shape", "side"),
    [
        ([[1, 1, 1 << 31, 1, 5, 5]], 8),  # pycocotools crashes at these two.
        ([[1, 1, float("nan"), 1, 5, 5]], 8),
        ([[0, 0, 60_000, 60_000] * 1000], 8),
        ([1, 1, 5, 1, 5, 5], 8),
        (3, 8),
        ({"counts": [9, 5], "size": [8, 8]}, 8),  # The rest would be whatever was in memory.
        ({"counts": "95", "size": [8, 8]}, 8),
        ({"counts": "95b", "size": [8, 8]}, 8),
        ({"counts": [70, -6], "size": [8, 8]}, 8),
        ({"counts": [4], "size": [2, 2]}, 8),
        ([], 1 << 20),
        ([], 0),
    ],
)
def test_a_bad_segmentation_is_never_painted(tmp_path, shape, side):
    with pytest.raises(stoker.DataError, match=r"x\.json: annotation 5: bad 'segmentation'"):
        stoker.open(coco_with(tmp_path, shape, side), masks=True)


def test_the_runs_that_pycocotools_packs_are_taken(tmp_path):
    mask = np.repeat(np.arange(200) % 2, np.random.default_rng(0).geometric(0.002, 200))
    mask = np.asfortranarray(np.resize(mask, (300, 300)).T, np.uint8)
    shape = {"counts": pycocotools.mask.encode(mask)["counts"].decode(), "size": [300, 300]}
    (target,) = targets(stoker.open(coco_with(tmp_path, shape, 300), masks=True))
    assert np.array_equal(target["masks"][0], mask)


@pytest.mark.parametrize(
    "change",
    [
        {"classes": 3},
        {"origin": 1},
        {"shape": [[2], 2, 3]},
        {"shape": [9, 9, 3]},
        {"samples": 10**12},
    ],
    ids=str,
)
def test_a_pack_whose_facts_are_damaged(tmp_path, change):
    stoker.pack(stoker.sources.Arrays(np.zeros((2, 4, 4), np.uint8)), tmp_path / "x")
    with lmdb.open(str(tmp_path / "x")) as env, env.begin(write=True) as database:
        database.put(b"stoker", json.dumps(json.loads(database.get(b"stoker")) | change).encode())
    with pytest.raises(stoker.DataError, match=f"cannot read {tmp_path}"):
        stoker.open(tmp_path / "x")


def test_a_number_among_cuda_convnets_images(tmp_path):
    """`bytes` takes it for a length."""
    batch = {"data": [JPEG, 1 << 40], "labels": [0, 1]}
    w.write_files(tmp_path, {"data_batch_0": batch, "batches.meta": w.convnet_meta()})
    with pytest.raises(stoker.DataError, match="both image files and other values"):
        stoker.open(tmp_path)


def test_a_target_too_large_for_a_label_does_not_block_a_checkpoint(tmp_path):
    pack = stoker.pack(Labelled([(JPEG, 1 << 70)]), tmp_path / "x")
    assert stoker.Loader(pack).state_dict()["samples"] == 1


class Labelled(Records):
    def record(self, index):
        return stoker.Record(*self.images[index])


def test_idx_images_with_no_pixels(tmp_path):
    with pytest.raises(stoker.DataError, match="no pixels"):
        stoker.open(w.write_mnist(tmp_path, np.zeros((2, 0, 0), np.uint8), [0, 1]))


@pytest.mark.parametrize("harm", [(b"numbers.npy", b"numbers.Npy"), (b"(9000,)", b"(1000,)")])
def test_a_table_with_a_damaged_name_or_shape_is_made_again(cache, harm):
    tables.save("x", {"numbers": np.arange(9000)})
    (file,) = cache.glob("tables/*")
    file.write_bytes(file.read_bytes().replace(*harm))
    assert tables.load("x") is None


@pytest.mark.parametrize("place", ["directory", "array"])
def test_a_damaged_size_in_a_table_claims_no_memory(cache, place):
    tables.save("x", {"numbers": np.arange(9000)})
    (file,) = cache.glob("tables/*")
    data = bytearray(file.read_bytes())
    if place == "directory":
        struct.pack_into("<L", data, data.rindex(b"PK\1\2") + 20, 1 << 30)
    else:
        data = data.replace(b"(9000,), }    ", b"(90000000,), }")
    file.write_bytes(data)
    tracemalloc.start()
    table, (_, peak) = tables.load("x"), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20
    assert table is None


def test_a_table_whose_directory_has_lost_a_members_size_is_refused():
    """Zero is the right checksum of no bytes."""
    tables.save("x", {"names": Strings.of("abc")})
    data = bytearray((file := Path(tables._path("x"))).read_bytes())
    struct.pack_into("<3L", data, data.rindex(b"PK\1\2") + 16, 0, 0, 0)
    file.write_bytes(data)
    assert tables.load("x") is None


def test_a_refused_state_leaves_an_adaptive_size_alone():
    loader = stoker.Loader(Calling(9, int), stoker.AdaptiveBatchSize(2, memory=lambda: 0.5))
    before = loader.state_dict()
    for position, size in ((5000, 7), (0, 10**400)):
        sizes = {"pace": {"size": size}, "record": {}}
        with pytest.raises(ValueError, match="the state is damaged"):
            loader.load_state_dict(before | {"position": position, "sizes": sizes})
        assert loader.state_dict() == before


@pytest.mark.parametrize("grown_from", [-1000, 1, 2.5, 3.0, 50])
def test_an_adaptive_size_goes_back_only_to_one_that_the_rule_allows(grown_from):
    rule = stoker.AdaptiveBatchSize(4, 2, 6, memory=lambda: 0.9)
    loader = stoker.Loader(Calling(11, int), rule, num_workers=0)
    sizes = {"pace": {"size": 4, "grown_from": grown_from}, "record": {}}
    loader.load_state_dict(loader.state_dict() | {"sizes": sizes})
    assert [len(batch) for batch in loader] == [4, 3, 2, 2]


def test_a_streams_state_that_nothing_can_load():
    from fuzz.states import Stream

    next(batches := iter(loader := stoker.Loader(Stream(), 2)))
    (state := loader.state_dict())["streams"]["each"][0]["iterator"] = [1]
    batches.close()
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match="from other data"):
        list(loader)
