"""Threads: the same batches at any count, errors in their place, and nothing left behind."""

import gc
import os
import shutil
import signal
import threading
import time

import confined
import psutil
import pytest
from support import (
    Records,
    encode,
    eventually,
    finish,
    frozen,
    loader_threads,
    make_jpeg,
    noise,
    photo_loader,
    start_python,
)
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import stoker
from stoker import _core
from stoker._base import host
from stoker._codecs import pillow


@pytest.fixture(autouse=True)
def _no_earlier_loaders():
    gc.collect()
    assert loader_threads() == []


class Counted(Records):
    """Counts the records read."""

    reads = 0

    def record(self, index):
        self.reads += 1
        return super().record(index)


def test_batches_are_the_same_at_any_worker_count(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "mixed")
    (root / "a/png.jpg").write_bytes(encode(noise(90, 70), "PNG"))
    (root / "c/progressive.jpg").write_bytes(make_jpeg(400, 300, progressive=True))
    loaders = [photo_loader(root, num_workers=workers) for workers in (0, 1, 2, 8)]
    first, *others = [[frozen(loader) for _ in range(3)] for loader in loaders]
    assert others == [first] * 3


def test_a_slow_sample_holds_up_no_other_thread(monkeypatch):
    source = Counted([encode(noise(8, 8), "BMP")] + [make_jpeg(8, 8)] * 11)
    decode = pillow.decode_rgb

    def decode_last(*arguments):
        eventually(lambda: source.reads == 12)
        return decode(*arguments)

    monkeypatch.setattr(pillow, "decode_rgb", decode_last)
    loader = stoker.Loader(source, 4, num_workers=2)
    source.reads = 0  # Planning has read one record, to find the target's fields.
    labels = [labels.tolist() for _, labels in loader]
    assert labels == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


@pytest.mark.parametrize(
    ("options", "ahead"), [({}, 2), ({"prefetch_factor": 3}, 6), ({"num_workers": 0}, 0)]
)
def test_work_ahead_is_bounded(options, ahead):
    source = Counted([noise(4, 4)] * 1000)
    batches = iter(stoker.Loader(source, 50, **{"num_workers": 2, **options}))
    assert source.reads == 1  # Planning reads one record, to find the target's fields.
    source.reads = 0
    next(batches)
    eventually(lambda: source.reads >= 50 * (1 + ahead))
    time.sleep(0.1)
    assert source.reads == 50 * (1 + ahead)


def test_work_goes_on_across_an_epochs_end(tmp_path, monkeypatch):
    for i in range(3):
        (tmp_path / f"{i}.bmp").write_bytes(encode(noise(8, 8), "BMP"))
    decoded, decode = [], pillow.decode_rgb
    monkeypatch.setattr(pillow, "decode_rgb", lambda *given: decoded.append(1) or decode(*given))
    loader = stoker.Loader(tmp_path, 3, num_workers=1, prefetch_factor=1)
    list(loader)
    threads = loader_threads()
    eventually(lambda: len(decoded) == 6)
    list(loader)
    eventually(lambda: len(decoded) == 9)
    assert loader_threads() == threads


def test_changes_between_loops_take_effect(photos):
    dataset = ImageFolder(photos, T.Compose([T.CenterCrop(8)]))
    loader = stoker.Loader(dataset, 4)

    def check():
        assert frozen(loader) == frozen(stoker.Loader(dataset, 4, num_workers=0))

    check()
    dataset.transform = T.Compose([T.CenterCrop(12)])
    check()
    dataset.transform.transforms[0].size = (5, 5)
    check()
    dataset.samples.reverse()
    check()
    dataset.samples[0] = (dataset.samples[0][0], 99)
    check()
    dataset.samples = dataset.samples[:6]
    check()


@pytest.mark.parametrize(
    "call", [stoker.Loader.state_dict, lambda it: it.trace(0, 3), lambda it: it.batch_at(0, 3)]
)
def test_a_source_that_shares_a_buffer_is_never_read_twice_at_once(call):
    class OneBuffer(Records):
        buffer = noise(4, 4)

        def record(self, index):
            self.buffer[:] = index
            time.sleep(0.001)
            return stoker.Record(self.buffer, index)

    loader = stoker.Loader(OneBuffer(range(120)), 8, num_workers=2)
    for images, labels in loader:
        call(loader)
        assert images[:, 0, 0, 0].tolist() == labels.tolist()


def test_two_iterators_each_run_their_own_epoch(photos):
    loader, unbroken = photo_loader(photos), photo_loader(photos)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert [frozen(first), frozen(second), frozen(loader)] == [frozen(unbroken) for _ in range(3)]


def test_an_empty_data_set_gives_an_empty_epoch():
    for loader in (
        stoker.Loader(Records([]), 4, True),
        stoker.Loader(Records([b""]), 2, drop_last=True),
    ):
        loader.load_state_dict(loader.state_dict())
        assert (len(loader), list(loader), list(loader)) == (0, [], [])


HARM = {
    "truncated": lambda file: os.truncate(file, 3000),
    "the file is empty": lambda file: os.truncate(file, 0),
    "not an image": lambda file: file.write_text("<html>"),
    "No such file": os.remove,
    "Is a directory": lambda file: (os.remove(file), os.mkdir(file)),
    "empty": lambda file: (os.remove(file), os.mkfifo(file)),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cause", HARM)
def test_an_error_comes_at_its_batch_and_names_the_file(photos, tmp_path, cause, workers):
    root = shutil.copytree(photos, tmp_path / "copy")
    batches = iter(photo_loader(root, shuffle=False, num_workers=workers))
    HARM[cause](root / "b/004.jpg")
    expected = frozen(photo_loader(photos, shuffle=False, num_workers=0))
    assert frozen([next(batches), next(batches)]) == expected[:2]
    with pytest.raises(stoker.DataError, match=rf"b/004\.jpg \(sample 9\): .*{cause}"):
        next(batches)
    assert loader_threads() == []
    assert frozen(batches) == expected[3:]


def test_a_name_cannot_drive_the_terminal(tmp_path):
    (tmp_path / "\x1b[2J.jpg").touch()
    with pytest.raises(stoker.DataError, match=r"\\x1b\[2J"):
        list(stoker.Loader(tmp_path))


def test_break_stops_the_threads(photos):
    loader = photo_loader(photos)
    for _ in loader:
        assert len(loader_threads()) == 2
        break
    assert loader_threads() == []


def test_dropping_the_loader_stops_the_threads(photos):
    loader = photo_loader(photos)
    list(loader)
    assert len(loader_threads()) == 2
    del loader
    assert loader_threads() == []


def test_close_stops_every_loop_and_a_new_loop_works(photos):
    with photo_loader(photos) as loader:
        list(loader)
        batches = iter(loader)
        next(batches)
    assert loader_threads() == []
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)
    assert len(list(loader)) == 6


@pytest.mark.slow
def test_no_memory_or_descriptor_is_left_behind(photos):
    def usage_after(loops):
        for _ in range(loops):
            next(iter(photo_loader(photos, 8, transform=T.RandomResizedCrop(448))))
        return psutil.Process().memory_info().rss, psutil.Process().num_fds()

    def check():
        memory, descriptors = usage_after(10)
        later_memory, later_descriptors = usage_after(50)
        assert later_descriptors == descriptors
        assert later_memory - memory < 20e6  # One batch is 5 MB.

    confined.run(check)  # Here, the threads of earlier tests may close connections meanwhile.


@pytest.fixture
def _ctrl_c_raises():
    """A shell starts background jobs with SIGINT ignored, and Python then leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.slow
@pytest.mark.usefixtures("_ctrl_c_raises")
@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_interrupts_a_batch_that_would_take_minutes(photos, workers):
    dataset = ImageFolder(photos)
    dataset.samples *= 4000
    steps = [T.Resize(1500), T.Resize((2, 2))]
    batches = iter(stoker.Loader(dataset, len(dataset), transform=steps, num_workers=workers))
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert loader_threads() == []


@pytest.mark.slow
def test_the_interpreter_exits_cleanly_with_work_in_flight(photos):
    code = """
        from torchvision import transforms as T
        native = iter(support.photo_loader(sys.argv[1], transform=T.Resize((900, 900))))
        bmps = support.Records([support.encode(support.noise(500, 500), "BMP")] * 999)
        through_pillow = iter(stoker.Loader(bmps, num_workers=4))
        next(native), next(through_pillow)
    """
    process = start_python(code, photos)
    assert process.communicate(timeout=120) == ("", "")
    assert process.returncode == 0


@pytest.mark.slow
def test_a_thread_that_outlasts_its_join_does_not_abort_the_exit(photos):
    code = """
        import time
        from torchvision import transforms as T
        from stoker._engine.native import threads

        class SlowToDie:
            def __del__(self, sleep=time.sleep):
                sleep(2)

        threads._JOIN_SECONDS = 0
        sys.modules["lingering"] = SlowToDie()  # It dies while the interpreter is exiting.
        steps = [T.Resize((7000, 7000)), T.Resize((2, 2))]
        batches = iter(support.photo_loader(sys.argv[1], 1, transform=steps))
        next(batches)
    """
    assert finish(start_python(code, photos)) == ""


@pytest.mark.slow
def test_a_forked_child_can_use_or_drop_the_loader(photos):
    code = """
        import os
        loader, idle = support.photo_loader(sys.argv[1]), support.photo_loader(sys.argv[1])
        expected, batches = support.frozen(idle), iter(loader)
        next(batches)
        child = os.fork()
        assert support.frozen(batches) == expected[1:]
        if child:
            assert os.waitpid(child, 0)[1] == 0
            print("both done")
    """
    assert finish(start_python(code, photos)) == "both done\n"


def test_stats_count_what_was_delivered(photos):
    loader = photo_loader(photos)
    list(loader), list(loader)
    stats = loader.stats()
    assert (stats.batches, stats.samples, stats.index_hits + stats.index_misses) == (12, 46, 46)
    assert 0 < stats.wait_share <= 1
    assert stats.as_dict()["stage_seconds"]["huffman"] > 0
    assert "46 samples in 12 batches" in str(stats)


def test_the_instruction_set_can_be_chosen_and_is_reported(photos, simd):
    assert f"{simd} kernels" in photo_loader(photos).explain()


def test_the_best_instruction_set_is_the_default_and_an_unknown_one_is_refused(photos, monkeypatch):
    assert f"{_core.instruction_sets()[0]} kernels" in photo_loader(photos).explain()
    monkeypatch.setenv("STOKER_SIMD", "mmx")
    with pytest.raises(ValueError, match=r"'mmx'.*plain"):
        photo_loader(photos)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cgroup": "0::/", "cpu.max": "max 100000"}, 64),
        ({"cgroup": "0::/job/step", "job/cpu.max": "250000 100000"}, 3),
        (
            {
                "cgroup": "2:cpu,cpuacct:/x",
                "cpu/cpu.cfs_quota_us": "400",
                "cpu/cpu.cfs_period_us": "100",
            },
            4,
        ),
        ({"cgroup": "2:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_cores_follow_affinity_and_cgroup_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in files.items():
        file = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text + "\n")
    assert host.usable_cores(tmp_path) == cores


def test_ranks_on_one_host_share_its_cores(photos, monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 48)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert stoker.Loader(photos).num_workers == 6


def test_many_workers_that_need_pillow_are_processes(photos, tmp_path):
    (tmp_path / "a").mkdir()
    for i in range(9):
        (tmp_path / f"a/{i}.webp").write_bytes(encode(noise(50, 40, i), "WEBP"))
    few, many = (photo_loader(tmp_path, num_workers=count) for count in (2, 3))
    assert "2 thread(s)" in few.explain()
    assert "3 process(es), since Pillow" in many.explain()
    assert frozen(many) == frozen(few)
    assert "3 thread(s)" in photo_loader(photos, num_workers=3).explain()


@pytest.mark.parametrize(("dtype", "workers"), [("u1", "3 thread(s)"), ("u2", "3 process(es)")])
def test_png_files_need_pillow_only_if_they_have_16_bits(tmp_path, dtype, workers):
    (tmp_path / "0.png").write_bytes(encode(noise(50, 40)[..., 0].astype(dtype), "PNG"))
    assert workers in photo_loader(tmp_path, num_workers=3).explain()
