"""Worker processes: errors that say what happened, and nothing that hangs or is left behind."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import Calling, eventually, finish, ids, loader_threads, start_python
from torch.utils.data import default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet18_Weights

import stoker
from stoker._engine.executors import processes

LINUX = pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")


@pytest.fixture(autouse=True)
def _no_earlier_workers():
    gc.collect()
    assert multiprocessing.active_children() == []


def numbers(make=int, size=8, **options):
    return stoker.Loader(Calling(size, make), 2, **{"num_workers": 2, **options})


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (ValueError("no good"), ValueError, "no good"),
        (KeyError("label"), KeyError, "label"),
        (FileNotFoundError(2, "No such file", "x.jpg"), FileNotFoundError, "x.jpg"),
        (Awkward("this", "that"), RuntimeError, "Awkward: this and that"),
    ],
)
def test_an_exception_arrives_with_its_traceback_and_sample(error, kind, words):
    def fragile(index):
        if index == 5:
            raise error
        return index

    batches = iter(numbers(fragile))
    assert ids([next(batches), next(batches)]) == [0, 1, 2, 3]
    with pytest.raises(kind, match="sample 5") as caught:
        next(batches)
    assert words in str(caught.value)
    assert "in fragile" in str(caught.value.__cause__)
    assert multiprocessing.active_children() == []
    assert ids(batches) == [6, 7]


def test_a_plain_message_gains_the_sample_and_the_traceback():
    with pytest.raises(ZeroDivisionError) as caught:
        list(numbers(lambda i: 1 / (i - 3)))
    assert all(words in str(caught.value) for words in ("sample 3", "in worker 1", "1 / (i - 3)"))


def test_a_failing_init_and_a_result_that_cannot_cross_are_errors():
    with pytest.raises(ZeroDivisionError):
        list(numbers(worker_init_fn=lambda number: 1 / 0, on_error="skip"))
    with pytest.raises(TypeError, match="pickle"):
        list(numbers(collate_fn=lambda samples: iter(n for n in samples)))


@pytest.mark.parametrize(
    ("die", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL.*memory"),
        (lambda: os._exit(3), "status 3"),
        (lambda: sys.exit(4), "status 4"),
    ],
)
def test_a_dead_worker_is_an_error_and_loses_no_batch(tmp_path, die, words):
    def make(index):
        if index == 4 and not (tmp_path / "mended").exists():
            die()
        return index

    loader = numbers(make, on_error="skip")
    batches, seen = iter(loader), []
    with pytest.raises(RuntimeError, match=f"worker 0 .* has died.*{words}"):
        seen.extend(batches)
    assert multiprocessing.active_children() == []
    (tmp_path / "mended").touch()
    assert ids(seen) + ids(batches) == list(range(8))


def test_timeout():
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        list(numbers(lambda _: time.sleep(600), timeout=0.2, persistent_workers=True))
    assert multiprocessing.active_children() == []


def test_timeout_holds_for_threads_too(photos):
    dataset = ImageFolder(photos)
    dataset.samples *= 4000
    steps = [T.Resize(1500), T.Resize((2, 2))]
    with pytest.raises(RuntimeError, match="timed out"):
        list(stoker.Loader(dataset, len(dataset), transform=steps, num_workers=1, timeout=0.1))


def test_workers_end_with_their_loop_or_their_loader():
    for persistent in (False, True):
        loader = numbers(persistent_workers=persistent)
        pids = []
        for _ in range(2):
            for _ in loader:
                pids.append({child.pid for child in multiprocessing.active_children()})
                break
        assert (len(pids[0]), pids[0] == pids[1]) == (2, persistent)
        assert ids(loader) == list(range(8))
        assert len(multiprocessing.active_children()) == 2 * persistent
        del loader
        assert multiprocessing.active_children() == loader_threads() == []


@pytest.mark.parametrize("persistent", [False, True])
def test_two_loops_at_once(persistent):
    loader = numbers(shuffle=True, seed=0, persistent_workers=persistent)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    unbroken = numbers(shuffle=True, seed=0, num_workers=0)
    assert [ids(first), ids(second)] == [ids(unbroken), ids(unbroken)]


def test_workers_leave_by_themselves_when_an_epoch_ends(monkeypatch):
    monkeypatch.setattr(processes, "_JOIN_SECONDS", 20)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "kill", None)
    assert all(ids(numbers()) == list(range(8)) for _ in range(5))


def big(index):
    return torch.full((100_000,), index), index


def test_kept_batches_stay_whole_and_hold_no_descriptor():
    before = psutil.Process().num_fds()
    kept = list(numbers(big, 400))
    assert psutil.Process().num_fds() <= before
    assert all(torch.equal(rows[:, -1], index) for rows, index in kept)


def test_a_batch_that_the_worker_still_holds_is_not_overwritten():
    remembered = []

    def collate(samples):
        remembered.append(default_collate(samples))
        return remembered[-1][0], remembered[0][0][0, 0]

    assert {first.item() for _, first in numbers(big, 60, num_workers=1, collate_fn=collate)} == {0}


@pytest.mark.slow
@LINUX
@pytest.mark.parametrize("collate_fn", [None, lambda samples: default_collate(samples)])
def test_memory_is_reused_and_none_is_in_dev_shm(collate_fn):
    blocks, labels = set(), []
    for rows, index in numbers(big, 200, num_workers=1, collate_fn=collate_fn):
        labels.append(index)
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, _, _, _, inode, *name = line.split()
            if int(span.split("-")[0], 16) <= rows.data_ptr() < int(span.split("-")[1], 16):
                assert name[0] == "/memfd:stoker-batch"
                blocks.add(inode)
    assert 0 < len(blocks) < 10


@pytest.mark.slow
@LINUX
def test_a_list_of_files_is_held_once_however_far_the_epoch_is(photos, tmp_path):
    """Reading a forked list of strings writes their reference counts, and so copies them all."""
    dataset = ImageFolder(photos, lambda image: 0)
    tiny = tmp_path / "tiny.ppm"
    tiny.write_bytes(b"P6 1 1 255\nabc")
    dataset.samples = [(f"{tiny.parent}/{tiny.name}", 1000 + i) for i in range(1_000_000)]
    private = []
    for step, _ in enumerate(stoker.Loader(dataset, 100, True, num_workers=4)):
        if step in (12, 120):
            workers = [psutil.Process(child.pid) for child in multiprocessing.active_children()]
            private.append(sum(worker.memory_full_info().uss for worker in workers))
        if step == 120:
            break
    # The 10,000 samples in between lie on 120 MB of pages. The parent's copy is the one.
    assert len(workers) == 4
    assert private[1] - private[0] < 20e6


def test_inside_a_daemon_the_code_runs_on_the_callers_thread():
    def run(results):
        results.put((ids(numbers()), numbers().explain()))

    results = multiprocessing.get_context("fork").SimpleQueue()
    process = multiprocessing.get_context("fork").Process(target=run, args=[results], daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 0
    found, explained = results.get()
    assert found == list(range(8))
    assert "a daemon cannot start processes" in explained


STUCK = """
    import multiprocessing, signal, time
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: print("saving a checkpoint"))
    dataset = support.Calling(99, lambda i: time.sleep(600 * (i > 1)) or i)
    loader = stoker.Loader(dataset, num_workers=2, persistent_workers=True, pin_memory=True)
    batches = iter(loader)
    next(batches)
    print(*[child.pid for child in multiprocessing.active_children()], flush=True)
"""


@pytest.mark.slow
def test_a_script_that_breaks_off_exits_at_once():
    assert all(map(is_dead, map(int, finish(start_python(STUCK)).split())))


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_workers_die_with_their_parent(sent):
    process = start_python(STUCK + "    list(batches)")
    pids = list(map(int, process.stdout.readline().split()))
    assert len(pids) == 2
    for pid in [*pids, process.pid] if sent == signal.SIGINT else [process.pid]:
        os.kill(pid, sent)  # A terminal sends Ctrl-C to them all.
    _, errors = process.communicate(timeout=60)
    eventually(lambda: all(map(is_dead, pids)))
    assert errors.count("KeyboardInterrupt") == (sent == signal.SIGINT)


NOTEBOOK = """
import collections, multiprocessing, sys, torch, stoker
from PIL import Image
from torchvision import transforms as T

print("the script runs")
Image.MAX_IMAGE_PIXELS = None
Sample = collections.namedtuple("Sample", "value epoch")
context = multiprocessing.get_context(sys.argv[2])

class Cell(torch.utils.data.Dataset):
    def __init__(self):
        self.values, self.epoch = torch.arange(4), context.Value("i", 0)
        self.shared = torch.zeros(1).share_memory_()
        self.change = lambda value: value + torch.rand(())
    def __len__(self):
        return 4
    def __getitem__(self, index):
        assert Image.MAX_IMAGE_PIXELS is None
        return Sample(self.change(self.values[index]), self.epoch.value + int(self.shared))

def both(dataset, **options):
    return [stoker.Loader(dataset, 4, seed=0, num_workers=n, **options) for n in (0, 1)]

options = {"multiprocessing_context": context, "persistent_workers": True}
dataset = Cell()
here, there = both(dataset, **options)
for epoch in range(2):
    dataset.epoch.value, dataset.shared[0] = epoch, epoch
    (ours,), (theirs,) = there, here
    assert type(ours) is Sample and ours.epoch.tolist() == [2 * epoch] * 4
    assert torch.equal(ours.value, theirs.value)
assert not dataset.values.is_shared()
if sys.argv[2] == "spawn":
    steps = [T.RandomResizedCrop(8), lambda image: image.rotate(9), T.ColorJitter(1), T.ToTensor()]
    here, there = both(sys.argv[1], transform=steps, **options)
    assert all(torch.equal(a[0], b[0]) for a, b in zip(here, there, strict=True))
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_lambdas_and_a_scripts_classes_need_no_main_guard(photos, tmp_path, method):
    (tmp_path / "script.py").write_text(NOTEBOOK)
    command = [sys.executable, tmp_path / "script.py", photos, method]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout, result.stderr) == (0, "the script runs\n", "")


def test_a_rank_that_handles_sigterm_can_exit_with_live_workers():
    def rank():
        signal.signal(signal.SIGTERM, lambda *_: None)
        rank.loader = numbers(persistent_workers=True)
        list(rank.loader)

    process = multiprocessing.get_context("fork").Process(target=rank)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_a_worker_sees_its_own_subprocesses_fail():
    before = signal.signal(signal.SIGCHLD, lambda *_: None)  # DataLoader sets one.
    try:
        assert ids(numbers(lambda _: subprocess.run(["false"]).returncode, 2)) == [1, 1]
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_a_worker_uses_one_thread_in_torch_and_in_opencv():
    import cv2

    def threads(index):
        cv2.resize(picture, (999, 999))
        return max(torch.get_num_threads(), cv2.getNumThreads())

    picture, before = torch.zeros(999, 512, 3, dtype=torch.uint8).numpy(), cv2.getNumThreads()
    cv2.resize(picture, (999, 999))  # This starts OpenCV's threads, which a fork does not copy.
    assert ids(numbers(threads, 2, timeout=60)) == [1, 1]
    assert cv2.getNumThreads() == before


@pytest.mark.parametrize("kind", ["preset", "albumentations"])
def test_persistent_workers_stay_until_a_step_is_replaced(photos, kind):
    import albumentations as A

    def make():
        if kind == "preset":
            return ResNet18_Weights.DEFAULT.transforms(crop_size=8, resize_size=8)
        return A.Compose([A.Resize(8, 8)])

    def workers():
        list(loader)
        return [child.pid for child in multiprocessing.active_children()]

    steps = [make(), lambda image: image]
    with stoker.Loader(
        photos, 8, transform=steps, num_workers=1, persistent_workers=True
    ) as loader:
        first = workers()
        assert (len(first), workers()) == (1, first)
        loader.transform = [steps[0], lambda image: image]
        assert workers() != first
