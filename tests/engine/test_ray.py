"""Batches from Ray actors, on a real cluster of several nodes on this host."""

import itertools
import os
import re
import runpy
import shutil
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import support
import torch
import writers
from annotated_data import write_masks
from coco_data import SQUARE, TO_FLOATS, wrapped, write_coco
from local_ray import add_node, local_cluster
from PIL import Image, ImageOps
from support import CROP_AND_FLIP, MEAN, STD, Calling, Records, eventually, global_draws, plain
from torch.utils.data import ConcatDataset, Subset, get_worker_info
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from stoker._base.stopwatch import NATIVE_STEPS
from stoker._engine.executors.ray.executor import ActorPool
from stoker.detection import MatchAnchors
from stoker.integrations import RayExecutor
from stoker.sources import Arrays

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

# Each of two nodes has one seat.
SEATED = {"num_cpus": 0, "resources": {"seat": 1}}
PAIR = RayExecutor(2, 2, options=SEATED, start_timeout=300)
FLOATS = [*CROP_AND_FLIP, T.ToTensor(), T.Normalize(MEAN, STD), T.RandomErasing(0.9)]
PIXELS = support.noise(40, 36 * 10).reshape(10, 36, 40, 3)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    nodes_cache = {"STOKER_CACHE_DIR": str(tmp_path_factory.mktemp("nodes"))}
    with mock.patch.dict(os.environ, nodes_cache), local_cluster() as cluster:
        for _ in range(2):
            add_seat(cluster)
        yield cluster


@pytest.fixture(scope="module")
def actors(cluster):
    yield (shared := ActorPool())
    shared.close()


@pytest.fixture
def remote(actors):
    """Makes loaders that all use the same two actors, since each takes seconds to start."""

    def make(data, batch_size=4, **options):
        loader = local(data, batch_size, executor=PAIR, **options)
        loader._state.engine.executors.actors = actors
        return loader

    return make


def local(data, batch_size=4, **options):
    return stoker.Loader(data, batch_size, **{"seed": 5, "num_workers": 0, **options})


def add_seat(cluster):
    return add_node(cluster, {"seat": 1}, num_cpus=1)


def epochs(loader, count=2):
    return [plain(batch) for _ in range(count) for batch in loader]


def numbered_by_process(count=8):
    return Calling(count, lambda index: (index, os.getpid()))


def processes_of(loader):
    return {pid for _, pids in loader for pid in pids.tolist()}


def both_actors(remote):
    loader = remote(numbered_by_process(), 1)
    deadline = time.monotonic() + PAIR.start_timeout
    while len(found := processes_of(loader)) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def with_bad_files(photos, folder):
    shutil.copytree(photos, folder)
    data = stoker.open(folder)
    Path(data.name(1)).write_bytes(b"no image")
    Path(data.name(9)).unlink()
    return data


def mapped_pixels(folder):
    np.save(folder / "pixels.npy", PIXELS)
    return np.load(folder / "pixels.npy", mmap_mode="r")


def changes_its_own_array():
    numbers = np.arange(10.0)
    return Calling(10, lambda i: np.add(numbers[i : i + 1], 0, out=numbers[i : i + 1]))


def jittered(image):
    return ImageOps.solarize(image, int(global_draws().sum() * 80))


def drawn_target(*arguments):
    return global_draws()


def kinds(photos, folder):
    """By name, what gives the data, and the loader's arguments."""
    crop, python = {"transform": CROP_AND_FLIP}, {"transform": [*CROP_AND_FLIP, jittered]}
    records = [file.read_bytes() for file in sorted(photos.glob("a/*"))]
    planar = np.ascontiguousarray(PIXELS.transpose(0, 3, 1, 2))
    mix = v2.RandomChoice([v2.MixUp(num_classes=3), v2.CutMix(num_classes=3)])
    boxes = [*SQUARE, *TO_FLOATS]
    adaptive = stoker.AdaptiveBatchSize(2, 1, 9, factor=2, memory=lambda: 0.1)
    buckets = stoker.AspectBuckets(4, [(28, 32), (20, 32)])

    def bad():
        return with_bad_files(photos, folder / "bad")

    return {
        "folder": (lambda: photos, {"transform": T.RandomResizedCrop(96), "batch_size": 12}),
        "ImageFolder": (lambda: ImageFolder(photos, T.Compose(FLOATS)), {"channels_last": True}),
        "tar": (lambda: writers.tar_of(photos, folder / "a.tar"), crop),
        "zip": (lambda: writers.zip_of(photos, folder / "a.zip", 8), crop),
        "arrays": (lambda: Arrays(PIXELS, range(10)), crop),
        "planar arrays": (lambda: Arrays(planar[::-1], torch.rand(10, 2)), python),
        "mapped arrays": (lambda: Arrays(mapped_pixels(folder)[2:, ::-1]), crop),
        "parts": (
            lambda: ConcatDataset([Subset(stoker.open(photos), [7, 2]), Arrays(PIXELS)]),
            crop,
        ),
        "Source": (lambda: Records(records), crop),
        "Source and Python": (lambda: Records(records), python),
        "Dataset": (lambda: Calling(9, global_draws), {}),
        "Dataset that writes": (changes_its_own_array, {}),
        "unbatched": (lambda: Subset(stoker.open(photos), [0, 5]), crop | {"batch_size": None}),
        "Python": (lambda: photos, python | {"target_transform": drawn_target}),
        "collate_fn": (lambda: photos, crop | {"collate_fn": lambda samples: samples[::-1]}),
        "hooks": (
            lambda: photos,
            crop | {"sample_hook": drawn_target, "batch_hook": lambda b: b[::-1]},
        ),
        "detection": (
            lambda: stoker.open(write_coco(folder)),
            {"transform": boxes, "sample_hook": MatchAnchors()},
        ),
        "instance masks": (
            lambda: stoker.open(write_coco(folder), masks=True),
            {"transform": boxes},
        ),
        "semantic masks": (
            lambda: stoker.open(write_masks(folder / "masks")),
            {"transform": boxes},
        ),
        "wrapped COCO": (lambda: wrapped(write_coco(folder), v2.Compose(boxes)), {}),
        "mix": (lambda: photos, {"transform": FLOATS, "mix": mix, "dtype": torch.bfloat16}),
        "device": (lambda: photos, {"transform": FLOATS, "mix": mix, "device": "cpu"}),
        "skip": (bad, crop | {"on_error": "skip"}),
        "replace": (bad, python | {"on_error": "replace"}),
        "adaptive": (lambda: photos, crop | {"batch_size": adaptive}),
        "blend in buckets": (
            lambda: stoker.blend([photos, Arrays(PIXELS)], [1, 2], length=20),
            {"batch_size": buckets, "transform": stoker.ops.ResizeToBucket(conditioning=True)},
        ),
        "rank": (lambda: photos, crop | {"distributed": (1, 3), "repeats": 2}),
        "cache": (lambda: photos, crop | {"cache": stoker.Cache("transformed", size=15)}),
    }


KINDS = list(kinds(Path(os.devnull), None))


@pytest.mark.filterwarnings("ignore:.*(is skipped|is replaced|has frozen it)")
@pytest.mark.parametrize("kind", KINDS)
def test_batches_and_counts_are_those_of_this_host(kind, remote, photos, tmp_path):
    make_data, options = kinds(photos, tmp_path)[kind]
    data = make_data()
    here, there = (make(data, shuffle=True, **options) for make in (local, remote))
    assert epochs(there) == epochs(here)
    assert "2 Ray actor(s) of 2 thread(s)" in there.explain()
    ours, theirs = here.stats(), there.stats()
    for name in ("batches", "samples", "failed_samples", "failures", "batch_sizes"):
        assert getattr(theirs, name) == getattr(ours, name)
    assert (theirs.cache_hits, theirs.workers) == (ours.cache_hits, 4)
    assert theirs.index_hits + theirs.index_misses == ours.index_hits + ours.index_misses
    # Samples for a cache leave an actor one by one, and not in a batch that the core has written.
    more = {NATIVE_STEPS} if kind == "cache" else set()
    assert theirs.python_seconds.keys() == ours.python_seconds.keys() | more


def test_actors_give_the_users_code_lazy_images(remote, photos):
    paths, steps = sorted(photos.glob("*/*")), T.Compose(FLOATS)
    data = Calling(len(paths), lambda index: steps(Image.open(paths[index]).convert("RGB")))
    loader = remote(data)
    assert epochs(loader) == epochs(local(data, lazy_images=False))
    assert loader.stats().lazy_stayed == 2 * len(paths)


def test_a_source_may_open_a_handle_on_first_use(remote, photos):
    path = next(photos.glob("*/*"))

    class Archive:
        file = None

        def __len__(self):
            return 4

        def record(self, index):
            self.file = self.file or path.open("rb")
            return stoker.Record(os.pread(self.file.fileno(), 1 << 20, 0), index)

    source = Archive()
    assert support.ids(remote(source, transform=CROP_AND_FLIP)) == [0, 1, 2, 3]
    assert source.file is None


def test_actors_fetch_urls_themselves(remote, photos, served):
    root, _, port = served
    writers.tar_of(photos, root / "for-ray.tar")
    data = stoker.open(f"http://127.0.0.1:{port}/for-ray.tar")
    with mock.patch("stoker._storage.remote.RemoteStorage.fetch", side_effect=AssertionError):
        batches = epochs(remote(data, transform=CROP_AND_FLIP))
    assert batches == epochs(local(root / "for-ray.tar", transform=CROP_AND_FLIP))


def test_boxes_may_turn_up_in_a_users_source(remote, tmp_path):
    coco = stoker.open(write_coco(tmp_path))
    records = support.records(coco)

    class Own:
        def __len__(self):
            return len(records)

        def record(self, index):
            return records[index]

    assert epochs(remote(Own(), transform=SQUARE)) == epochs(local(Own(), transform=SQUARE))


def test_states_pass_between_actors_and_this_host(remote, photos):
    options = {"shuffle": True, "transform": CROP_AND_FLIP}
    whole = epochs(local(photos, **options))
    for first, second in ((remote, local), (local, remote)):
        before, after = first(photos, **options), second(photos, seed=1, **options)
        batches = [plain(batch) for batch in itertools.islice(before, 2)]
        after.load_state_dict(before.state_dict())
        assert batches + epochs(after) == whole
        assert plain(before.batch_at(1, 3)) == whole[6 + 3]


def test_batches_are_the_users_own(remote, photos):
    loader = remote(photos, 8, transform=T.RandomResizedCrop(224))
    kept = [images.add_(1) for images, _ in loader]
    for images, labels in loader:
        images.zero_(), labels.resize_(100)
    expected = local(photos, 8, transform=T.RandomResizedCrop(224))
    assert all(torch.equal(a, b + 1) for a, (b, _) in zip(kept, expected, strict=True))


def test_actors_and_their_indexes_outlast_epochs_breaks_and_changes(remote, tmp_path):
    actors = both_actors(remote)
    data = ImageFolder(support.write_photos(tmp_path, 9, seed=77), T.CenterCrop(32))
    loader = remote(data)
    epochs(loader)
    stats = loader.stats()
    assert (stats.index_misses, stats.index_hits) == (9, 9)
    assert stats.index_bytes > 0
    assert stats.stage_seconds["huffman"] > 0
    next(iter(loader))
    data.transform = T.CenterCrop(16)
    del data.samples[5:]
    assert epochs(loader) == epochs(local(data))
    assert processes_of(remote(numbered_by_process(), 1)) == actors


def test_two_loops_at_once_each_keep_their_transform(remote, photos):
    data = ImageFolder(photos, T.CenterCrop(8))
    loader = remote(data, 1, prefetch_factor=1)
    first = iter(loader)
    next(first)
    data.transform = T.CenterCrop(12)
    sizes = [(a.shape[-1], b.shape[-1]) for (a, _), (b, _) in zip(first, loader, strict=False)]
    assert sizes == [(8, 12)] * 22


@pytest.mark.parametrize("persistent", [False, True])
def test_a_data_set_is_copied_afresh_unless_workers_are_persistent(remote, persistent):
    def start(number):
        get_worker_info().dataset.started = (number, time.time_ns())

    def make(index):
        info = get_worker_info()
        assert (info.dataset.started[0], info.num_workers) == (info.id, 2)
        return info.dataset.started[1]

    both_actors(remote)
    loader = remote(Calling(8, make), 1, worker_init_fn=start, persistent_workers=persistent)
    assert len({*support.ids(loader), *support.ids(loader)}) == (2 if persistent else 4)


def test_pixels_are_sent_once_and_a_memory_map_never(remote, tmp_path):
    import ray

    pixels = PIXELS.copy()
    loader = remote(Arrays(pixels), transform=[jittered])
    epochs(loader, 1)
    with mock.patch.object(ray, "put", wraps=ray.put) as put:
        epochs(loader, 1)
        epochs(remote(Arrays(mapped_pixels(tmp_path))), 1)
    assert 0 < sum(call.args[0].nbytes for call in put.call_args_list) < pixels.nbytes // 2
    pixels[:] = 0
    assert not any(images.any() for images, _ in remote(Arrays(pixels)))


def test_errors_keep_their_type_and_the_loop_goes_on(remote, photos, tmp_path):
    loop = iter(remote(Calling(3, lambda i: {0: 0, 2: 2}[i]), 1))
    assert next(loop) == 0
    with pytest.raises(KeyError) as caught:
        next(loop)
    assert "in Ray actor" in str(caught.value.__cause__)
    assert next(loop) == 2
    with pytest.raises(stoker.DataError, match=r"cannot load .*003\.jpg \(sample 1\)"):
        list(remote(with_bad_files(photos, tmp_path / "bad"), transform=CROP_AND_FLIP))
    with pytest.raises(IndexError):
        list(remote(photos, transform=CROP_AND_FLIP, sampler=[0, 99]))


@pytest.fixture
def two_hosts(photos, tmp_path, monkeypatch):
    """Relative paths lead to `here` in this process, and to `there` in an actor that has moved."""
    here, there = shutil.copytree(photos, tmp_path / "here" / "data").parent, tmp_path / "there"
    writers.tar_of(photos, here / "data.tar")
    shutil.copytree(here, there)
    monkeypatch.chdir(here)
    return SimpleNamespace(here=here, there=there, move=lambda _: os.chdir(there))


def test_relative_paths_mean_the_same_to_an_actor(remote, two_hosts):
    data = ImageFolder("data", T.CenterCrop(8))
    assert epochs(remote(data)) == epochs(local(data))


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
@pytest.mark.parametrize("kind", ["native", "Dataset", "Source"])
def test_a_file_that_a_host_lacks_is_never_taken_for_a_bad_one(remote, two_hosts, kind, on_error):
    folder = ImageFolder("data")
    paths = [path for path, _ in folder.samples]

    class Source:
        def __len__(self):
            return len(paths)

        def record(self, index):
            return stoker.Record(Path(paths[index]).read_bytes(), index)

    data = {"native": folder, "Dataset": Calling(23, folder.__getitem__), "Source": Source()}[kind]
    (two_hosts.there / paths[20]).unlink()
    options = {"transform": T.CenterCrop(8), "on_error": on_error}
    loop = iter(remote(data, worker_init_fn=two_hosts.move, **options))
    batches = list(itertools.islice(loop, 5))
    message = f"Ray actor . on .* does not see {paths[20]} .* there, No such file"
    with pytest.raises(stoker.DataError, match=message):
        next(loop)
    shutil.copy(paths[20], two_hosts.there / paths[20])
    assert epochs([*batches, *loop], 1) == epochs(local(data, **options), 1)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
@pytest.mark.parametrize("name", ["data", "data.tar"])
def test_a_host_with_another_copy_is_named(remote, two_hosts, name):
    for file in (two_hosts.there / "data").glob("*/*"):
        file.write_bytes(support.make_jpeg(16, 16))
    os.utime(two_hosts.there / "data.tar", (1, 1))
    options = {"transform": T.CenterCrop(8), "worker_init_fn": two_hosts.move}
    loader = remote(f"/proc/self/cwd/{name}", on_error="skip", **options)
    with pytest.raises(stoker.DataError, match=r"there, [\d,]+ bytes.*; here, [\d,]+ bytes"):
        next(iter(loader))


def test_a_node_that_is_killed_in_mid_epoch_loses_nothing(remote, cluster, photos):
    def slowly(image):
        time.sleep(0.02)
        return image

    before = both_actors(remote)
    # Batches this large wait in the node's own store, and are lost with it.
    options = {"shuffle": True, "transform": [T.RandomResizedCrop(224), slowly]}
    loop = iter(remote(photos, 1, **options))
    batches = list(itertools.islice(loop, 3))
    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
    with pytest.warns(UserWarning, match="was lost .* its batches are made again"):
        batches += loop
    assert support.frozen(batches) == support.frozen(local(photos, 1, **options))
    add_seat(cluster)
    assert len(both_actors(remote) & before) == 1


def test_closing_ends_the_actors(remote):
    loader = remote(numbered_by_process(), 1)
    loop = iter(loader)
    _, pid = next(loop)
    loader.close()
    eventually(lambda: is_gone(int(pid)))
    with pytest.raises(RuntimeError, match="closed"):
        next(loop)


@pytest.mark.filterwarnings("ignore:.*was lost")
def test_a_batch_that_crashes_every_actor_is_named(remote):
    loop = iter(remote(Calling(1, os._exit), 1))
    with pytest.raises(RuntimeError, match=r"3 actors in turn .* position 0 of epoch 0"):
        next(loop)


def test_actors_that_have_no_place_are_an_error(cluster, photos):
    executor = RayExecutor(2, 1, options={"resources": {"unheard of": 1}}, start_timeout=0.2)
    with pytest.raises(RuntimeError, match=r"0 of 2 Ray actors .* 0 unheard of free"):
        next(iter(local(photos, executor=executor)))
    executor = RayExecutor(1, 1000)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        next(iter(local(photos, executor=executor, timeout=0.2)))
    with pytest.raises(ValueError, match="colour"):
        next(iter(local(photos, executor=RayExecutor(options={"colour": 1}))))


def test_losing_the_last_node_is_an_error(cluster):
    node = add_node(cluster, {"last": 1}, num_cpus=0)
    executor = RayExecutor(1, options={"num_cpus": 0, "resources": {"last": 1}}, start_timeout=300)
    loader = local(numbered_by_process(1000), 1, executor=executor)
    loop = iter(loader)
    delivered = len([next(loop)])
    cluster.remove_node(node, allow_graceful=False)
    # The long patience above is for the start, on a busy machine.
    hurried = SimpleNamespace(monotonic=itertools.count(time.monotonic(), 200).__next__)
    with ExitStack() as stack:
        stack.enter_context(mock.patch("stoker._engine.executors.ray.cluster.time", hurried))
        stack.enter_context(pytest.raises(RuntimeError, match=r"0 of 1 Ray actors .* was lost"))
        for _ in loop:
            delivered += 1
    assert loader.state_dict()["position"] == delivered


def test_the_docs_run_and_actors_go_with_their_loader(cluster, tmp_path, monkeypatch):
    import ray

    support.write_photos(tmp_path / "imagenet" / "train", 6)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ray, "init", mock.Mock())
    page, names = (support.ROOT / "docs" / "ray.md").read_text(), {}
    first, *others = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(first, names)
    assert "1 Ray actor(s) of 1 thread(s)" in names["loader"].explain()
    assert names["loader"].stats().samples == 6
    eventually(lambda: ray.available_resources().get("CPU") == 1)
    del names["loader"]
    eventually(lambda: ray.available_resources().get("CPU") == 2)
    for block in others:
        exec(block, names)


def test_the_ray_train_example_trains_as_a_plain_loop_does(cluster, photos, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(support.ROOT / "examples")
    example = runpy.run_path(str(support.ROOT / "examples" / "with_ray_train.py"))
    common = example["common"]
    result = example["main"](photos, tmp_path, ranks=1)
    model = common.make_model(3)
    optimizer = common.make_optimizer(model)
    loader = local(common.open_parts(photos)[0], common.BATCH_SIZE, shuffle=True, seed=0)
    for images, labels in (batch for _ in range(common.EPOCHS) for batch in loader):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    saved = torch.load(Path(result.checkpoint.path, "state.pt"))
    torch.testing.assert_close(saved["model"], model.state_dict())
    assert saved["loader"] == loader.state_dict()


def test_what_cannot_be_pickled_is_named(remote, photos):
    lock = threading.Lock()

    def locked(value):
        with lock:
            return value

    with pytest.raises(TypeError, match=r"the transform .*locked.* cannot be pickled"):
        next(iter(remote(photos, transform=[locked])))
    with pytest.raises(TypeError, match=r"the dataset \(Calling\) .* cannot be pickled"):
        next(iter(remote(Calling(3, locked))))
