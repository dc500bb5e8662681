"""Where the user's code runs, and that no choice of workers changes what is trained on."""

import itertools
import os
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from support import CROP_AND_FLIP, Calling, loader_threads, plain

import stoker
from stoker._base import host, stopwatch


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(host, "default_workers", lambda: 2)


def test_a_dataset_runs_here_and_only_when_its_batch_is_asked_for():
    calls = []
    dataset = Calling(6, lambda index: calls.append((index, os.getpid())) or index)
    batches = iter(stoker.Loader(dataset, 2, worker_init_fn=pytest.fail))
    assert calls == []
    next(batches)
    assert calls == [(0, os.getpid()), (1, os.getpid())]


def test_native_work_takes_the_cores_while_a_python_step_runs_here(photos):
    threads = []

    def step(image):
        threads.append(threading.current_thread())
        return image

    with stoker.Loader(photos, 4, transform=[*CROP_AND_FLIP, step]) as loader:
        batches = iter(loader)
        next(batches)
        assert threads == [threading.current_thread()] * 4
        assert len(loader_threads()) >= 2
        assert (loader.num_workers, loader.stats().workers) == (2, 2)
        assert "with num_workers it runs in processes" in loader.explain()


class Drawing(torch.utils.data.Dataset):
    def __init__(self):
        self.python, self.numpy = random.Random(0), np.random.default_rng(0)
        self.torch = torch.Generator().manual_seed(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        own = torch.rand((), generator=self.torch, dtype=torch.float64).item()
        return torch.tensor([self.python.random(), self.numpy.random(), own], dtype=torch.float64)


def test_generators_that_a_dataset_holds_never_repeat_at_any_worker_count():
    loaders = [stoker.Loader(Drawing(), 3, seed=1, num_workers=count) for count in (None, 0, 2)]
    first, *others = [torch.cat([*loader, *loader]) for loader in loaders]
    assert len(first.unique()) == 2 * 12 * 3
    assert plain(others) == plain([first, first])


@pytest.mark.parametrize(
    ("workers", "seconds", "expected"), [(None, 0.25, 1), (None, 1e-4, 0), (0, 0.25, 0)]
)
def test_slow_code_on_the_callers_thread_is_pointed_out_once(
    monkeypatch, workers, seconds, expected
):
    clock = itertools.count(step=seconds).__next__
    monkeypatch.setattr(stopwatch, "perf_counter", clock)
    monkeypatch.setattr("time.perf_counter", clock)
    loader = stoker.Loader(Calling(32, int), 8, num_workers=workers)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        assert len([*loader, *loader]) == 8
    assert ["pass num_workers=2" in str(warning.message) for warning in given] == [True] * expected


@pytest.mark.slow
def test_pillows_settings_reach_spawned_workers(tmp_path, monkeypatch):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png", icc_profile=bytes(2 << 20))
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 4 << 20)
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    ((images, _),) = stoker.Loader(tmp_path, transform=lambda image: image, **options)
    assert images.shape == (1, 3, 4, 4)
