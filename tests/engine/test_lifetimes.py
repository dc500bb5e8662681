"""Nothing outlives its use: no worker after its trainer, and no batch after its last reference."""

import contextlib
import gc
import multiprocessing
import os
import re
import signal
import threading
import weakref

import confined
import psutil
import pytest
import torch
from support import Calling, eventually, ids, make_jpeg, photo_loader
from torchvision import transforms as T

import stoker
from stoker._base.memory import BatchMemory

FORK = multiprocessing.get_context("fork")


def is_dead(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.filterwarnings("ignore:.*lists any further")
@pytest.mark.parametrize("stop", ["finish", "break"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("policy", ["skip", "replace", "raise"])
def test_failed_samples_leak_no_batch(tmp_path, monkeypatch, no_collector, policy, workers, stop):
    for i in range(16):
        (tmp_path / f"{i:02}.jpg").write_bytes(b"junk" if i % 8 == 5 else make_jpeg(16, 16))
    blocks, allocate = [], BatchMemory.allocate

    def watched(memory, size):
        blocks.append(weakref.ref(block := allocate(memory, size)))
        return block

    monkeypatch.setattr(BatchMemory, "allocate", watched)
    steps = [T.Resize((8, 8)), T.ToTensor()]
    loader = stoker.Loader(tmp_path, 4, transform=steps, on_error=policy, num_workers=workers)
    for _ in range(3):
        try:
            for _ in loader:
                if stop == "break":
                    break
        except stoker.DataError:
            assert policy == "raise"
    loader.close()
    assert len(blocks) >= 3
    assert [block for block in blocks if block() is not None] == []


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_during_a_fork_strands_no_worker(sent):
    def leave(*_):
        raise SystemExit

    def run():
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.signal(sent, leave)
        os.register_at_fork(before=lambda: signal.pthread_kill(threading.get_ident(), sent))
        loader = stoker.Loader(Calling(8, int), 2, num_workers=2)
        with pytest.raises(SystemExit):
            list(loader)
        assert psutil.Process().children() == []

    confined.run(run)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux can signal a closed pipe with SIGKILL")
def test_a_worker_that_holds_the_gil_dies_with_its_trainer():
    heard, told = os.pipe()

    def stuck(index):
        os.write(told, b"!")
        re.match("(a+)+$", "a" * 60 + "b")

    trainer = confined.started(lambda: list(stoker.Loader(Calling(8, stuck), num_workers=2)))
    assert os.read(heard, 1) + os.read(heard, 1) == b"!!"
    workers = psutil.Process(trainer.pid).children()
    trainer.kill()
    try:
        eventually(lambda: all(map(is_dead, workers)))
    finally:
        for worker in workers:
            if not is_dead(worker):
                worker.kill()
        trainer.join()
        os.close(heard)
        os.close(told)
    assert len(workers) == 2


def test_workers_outlive_the_thread_that_started_them():
    batches = iter(stoker.Loader(Calling(12, int), 2, num_workers=2))
    (thread := threading.Thread(target=next, args=(batches,))).start()
    thread.join()
    assert ids(batches) == list(range(2, 12))


@pytest.mark.parametrize("workers", [None, 1])
def test_a_batch_that_a_forked_child_holds_is_never_overwritten(photos, workers):
    def compare(images, copy):
        epoch_is_over.wait()
        assert (images.numpy() == copy).all()

    epoch_is_over, steps = FORK.Event(), [T.Resize((256, 256)), T.PILToTensor(), lambda x: x]
    batches = iter(photo_loader(photos, 2, transform=steps, num_workers=workers))
    images, _ = next(batches)
    child = FORK.Process(target=compare, args=(images, images.numpy().copy()))
    child.start()
    del images
    assert sum(len(labels) for _, labels in batches) == 21
    epoch_is_over.set()
    assert confined.ending(child) == 0


def test_cuda_is_not_touched_before_the_workers_are_forked(monkeypatch):
    calls = []

    def note(name, result=None):
        children = multiprocessing.active_children
        return lambda *_: calls.append((name, len(children()))) or result

    monkeypatch.setattr("stoker._loader.arguments.can_pin", bool)
    monkeypatch.setattr(torch.cuda, "current_device", note("current_device", 0))
    monkeypatch.setattr(torch.cuda, "set_device", note("set_device"))
    monkeypatch.setattr(torch, "set_num_threads", note("set_num_threads"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    assert ids(stoker.Loader(Calling(2, int), 2, num_workers=2, pin_memory=True)) == [0, 1]
    assert calls == [("current_device", 2), ("set_device", 2), ("set_num_threads", 2)]


class FailingStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        raise OSError


def test_an_error_from_a_worker_does_not_keep_the_iterator_alive():
    iterator = weakref.ref(batches := iter(stoker.Loader(FailingStream(), num_workers=1)))
    gc.disable()
    try:
        with contextlib.suppress(OSError):
            next(batches)
        del batches
        assert iterator() is None
    finally:
        gc.enable()
