"""The restricted unpickler builds what pickle does, or nothing."""

import collections
import os
import pickle

import numpy as np
import pytest
import torch
import writers as w
from support import make_jpeg, plain

import stoker
from stoker._sources.containers import unpickling

VALUES = {
    "containers": [{1, 2}, frozenset("a"), b"", b"\xff", bytearray(b"x"), None, (1.5, "é")],
    "arrays": [np.arange(6, dtype=kind).reshape(2, 3) for kind in ("u1", "<f4", "<i8", "f2")],
    "strides": [np.arange(24).reshape(2, 3, 4).transpose(axes) for axes in ((2, 1, 0), (1, 0, 2))],
    "odd": [
        np.zeros((0, 3)),
        np.array(5),
        np.array(["ab", "c"]),
        np.array([b"x"]),
        np.array([True]),
    ],
    "scalars": (np.int16(-3), np.float64(0.5), np.str_("x"), np.bool_(True)),
    "nested": {"k": np.array([[1, "a"], [None, 2.0]], object)},
}


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("name", VALUES)
def test_it_builds_what_pickle_does(name, protocol):
    assert plain(unpickling.loads(pickle.dumps(VALUES[name], protocol))) == plain(VALUES[name])


def test_byte_order_python_2_and_ordered_dicts():
    value = {"data": np.arange(300, dtype=">i4"), "n": np.uint8(200)}
    found = unpickling.loads(w.python2_pickle(collections.OrderedDict(value)))
    assert (found[b"data"].tolist(), found[b"n"]) == (list(range(300)), 200)


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize(
    "value",
    [
        Calls(eval, ("1",)),
        Calls(np.load, ("x",)),
        Calls(np.ndarray, ((1,), "O", b"pointer!")),
        Calls(np.zeros(1).__reduce_ex__(5)[0], (b"pointer!", np.dtype("O"), (1,), "C")),
        Calls(np.int8(0).__reduce__()[0], (np.dtype("O"), b"pointer!")),
        Calls(bytearray, (1 << 40,)),
        Calls(bytes, (1 << 40,)),
        np.zeros(1, [("field", "O")]),
        torch.zeros(1),
    ],
    ids=range(9),
)
def test_anything_else_is_refused(value):
    with pytest.raises((pickle.UnpicklingError, TypeError)):
        unpickling.loads(pickle.dumps(value))


def test_shared_parts_are_not_multiplied():
    value = [np.zeros(1)]
    for _ in range(100):
        value = [value, value]
    first, second = unpickling.loads(pickle.dumps(value))
    assert first is second


def test_no_format_runs_code_from_a_file(tmp_path, photos):
    call, jpeg = Calls(os.mkdir, (str(tmp_path / "ran"),)), make_jpeg(8, 8)
    harmful = pickle.dumps({"data": call})
    state = w.write_faster_imagefolder(photos, tmp_path / "a.lmdb")
    torch.save(call, f"{state}.pt")
    for path, options in [
        (state, {}),
        (w.write_folder2lmdb(tmp_path / "b", [(jpeg, call)]), {}),
        (w.write_files(tmp_path / "c", {"data_batch_1": harmful}), {}),
        (
            w.write_files(
                tmp_path / "d", {"data_batch_1": harmful, "batches.meta": w.convnet_meta()}
            ),
            {},
        ),
        (w.write_files(tmp_path / "e", {"data_batch_1": b"", "batches.meta": harmful}), {}),
        (w.write_tar(tmp_path / "f", {"x.jpg": jpeg, "x.pyd": harmful}), {"target": "pyd"}),
    ]:
        with pytest.raises(stoker.DataError, match=f"{path}.*mkdir"):
            stoker.open(path, **options).record(0)
    assert not (tmp_path / "ran").exists()
