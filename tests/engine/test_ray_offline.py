"""What the Ray executor does without a cluster: its settings, and how things are packed."""

import copy
import pickle
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import ImageOps
from support import CROP_AND_FLIP, noise, plain
from torch.utils.data import IterableDataset, TensorDataset
from torchvision import transforms as T

import stoker
from stoker._base.memory import BatchMemory
from stoker._engine.executors.ray import config
from stoker._engine.executors.ray.actor import Reply
from stoker.integrations import RayExecutor

FLOATS = [*CROP_AND_FLIP, T.ToTensor()]


def local(data, **options):
    return stoker.Loader(data, 4, seed=5, num_workers=0, **options)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": Stream()}, "executor needs samples that can be indexed"),
        ({"cache": "encoded"}, "cache level 'encoded'"),
        ({"cache": "coefficients"}, "cache level 'coefficients'"),
        ({"cache": "decoded"}, "cache level 'decoded'"),
        ({"executor": "dask"}, "executor must be None, 'ray' or"),
        ({"executor": 4}, "executor must be None, 'ray' or"),
        ({"executor": RayExecutor(0)}, "actors must be 1 or more"),
        ({"executor": RayExecutor(threads=1.5)}, "threads must be a whole number"),
        ({"executor": RayExecutor(start_timeout=0)}, "start_timeout must be above 0"),
        ({"executor": RayExecutor(options={"max_restarts": 2})}, "cannot have .*max_restarts"),
    ],
)
def test_what_cannot_work_is_refused_at_once(photos, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        local(**{"data": photos, "executor": "ray", **options})


def test_ray_is_needed_only_for_loops(photos, monkeypatch):
    loader = local(photos, transform=FLOATS, executor="ray")
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    assert "floats cross the network" in copy.deepcopy(loader).explain()
    assert plain(loader.batch_at(0, 1)) == plain(local(photos, transform=FLOATS).batch_at(0, 1))
    with pytest.raises(RuntimeError, match=r"call ray\.init"):
        next(iter(loader))
    tensors = local(TensorDataset(torch.arange(6)), executor="ray")
    assert [batch.tolist() for (batch,) in tensors] == [[0, 1, 2, 3], [4, 5]]
    assert "the executor is not used" in tensors.explain()
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"stoker\[ray\]"):
        local(photos, executor="ray")


@pytest.mark.parametrize(
    ("executor", "nodes", "options", "team"),
    [
        ("ray", [64] * 4, {}, (8, 4)),
        ("ray", [64] * 4, {"distributed": (0, 8)}, (4, 4)),
        ("ray", [16], {"transform": ImageOps.invert}, (8, 1)),
        ("ray", [1] * 6, {}, (3, 1)),
        ("ray", [], {}, (1, 1)),
        (RayExecutor(actors=16), [64], {}, (16, 2)),
        (RayExecutor(threads=16), [64], {"transform": ImageOps.invert}, (2, 16)),
    ],
)
def test_the_default_size_leaves_room(photos, executor, nodes, options, team):
    found = mock.Mock(free_resources=lambda: {"CPU": sum(nodes)}, node_cores=lambda: nodes)
    state = (loader := local(photos, executor=executor, **options))._state
    with mock.patch("stoker._engine.executors.ray.executor.Cluster", return_value=found):
        state.engine.executors.actors.measure_capacity(state.plan())
    assert "{} Ray actor(s) of {} thread(s)".format(*team) in loader.explain()


def test_a_received_tensor_has_the_storage_that_it_was_copied_into():
    """Pinned memory is safe from reuse during a transfer only if this holds."""
    block, images = torch.empty(1 << 17, dtype=torch.uint8), torch.rand(2, 1 << 14)
    with mock.patch.object(BatchMemory, "allocate", return_value=block):
        received = Reply.from_pieces(Reply(images, []).pieces(), BatchMemory(False, 0))
    assert torch.equal(received.outcome, images)
    assert received.outcome.untyped_storage() is block.untyped_storage()


def test_a_map_that_its_file_does_not_show_is_sent_by_value(tmp_path):
    np.save(tmp_path / "pixels.npy", noise(8, 8))
    private = np.load(tmp_path / "pixels.npy", mmap_mode="c")
    private[0] = 7
    stream, *buffers = config._pickled(private, None)
    assert (pickle.loads(stream, buffers=buffers)[0] == 7).all()
