"""`stats()`, and its verdict on bottlenecks that are built here, each far larger than all else."""

import json
import re
import time

import pytest
from support import CROP_AND_FLIP, Calling, Records, encode, make_jpeg, noise, photo_loader
from torch.utils.data import IterableDataset
from torchvision import transforms as T

import stoker
from stoker._base import host
from stoker._base.stopwatch import NATIVE_STEPS
from stoker._loader.diagnosis import Setting, Times, diagnose


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(host, "default_workers", lambda: 2)


def verdict_on(loader, step_seconds=0, epochs=1):
    for _ in range(epochs):
        for _ in loader:
            time.sleep(step_seconds)
    stats = loader.stats()
    assert str(stats).endswith(stats.verdict)
    return stats.bottleneck, stats.verdict


def dawdle(value):
    time.sleep(0.03)
    return value


class SlowDisk(Records):
    def record(self, index):
        return dawdle(super().record(index))


def test_the_record_has_a_dict_form_and_a_readable_print():
    source = Records([make_jpeg(300, 200, quality=98), encode(noise(40, 40), "BMP")] * 4)
    loader = photo_loader(source, 3, cache="encoded", num_workers=0)
    assert (loader.stats().samples, loader.stats().bottleneck) == (0, "")
    verdict_on(loader, epochs=2)
    stats = loader.stats()
    assert json.loads(json.dumps(stats.as_dict()))["cache_hit_rate"] == 0.5
    assert (stats.samples, stats.batches, stats.batch_sizes) == (16, 6, [3, 3, 2] * 2)
    assert (stats.index_hits, stats.index_misses, stats.cache_samples) == (7, 1, 8)
    assert stats.pillow_files == {f"record {i}": "not a JPEG or PNG" for i in (1, 3, 5, 7)}
    assert min(stats.index_bytes, stats.cache_bytes, stats.process_bytes) > 0
    assert min(stats.stage_seconds[name] for name in ("huffman", "source", "pillow")) > 0
    for words in ("16 samples in 6 batches", "cache: 8 hits, 8 misses", "Pillow: 8 (not a JPEG"):
        assert words in str(stats)


@pytest.mark.slow
def test_a_slow_model(photos):
    loader = photo_loader(photos)
    assert verdict_on(loader, 0.2)[0] == "model"
    assert loader.stats().queue_depth > 1


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_disk(workers):
    loader = photo_loader(SlowDisk([make_jpeg(64, 64)] * 12), num_workers=workers)
    bottleneck, verdict = verdict_on(loader)
    assert bottleneck == "disk"
    assert "cache='encoded'" in verdict


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "advice"), [("JPEG", "'coefficients'"), ("TIFF", "Pillow")])
def test_slow_decoding(kind, advice):
    options = {"quality": 100} if kind == "JPEG" else {"compression": "tiff_lzw"}
    data = Records([encode(noise(1500, 1500), kind, **options)] * 24)
    steps = T.Resize((8, 8), T.InterpolationMode.NEAREST)
    list(photo_loader(Records(data.images[:1]), transform=steps))
    bottleneck, verdict = verdict_on(photo_loader(data, transform=steps))
    assert bottleneck == "decoding"
    assert advice in verdict


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "advice"), [(0, "num_workers to 2"), (2, "explain()")])
def test_a_slow_python_transform_is_named(photos, workers, advice):
    steps = [*CROP_AND_FLIP, lambda image: image, dawdle]
    bottleneck, verdict = verdict_on(photo_loader(photos, transform=steps, num_workers=workers))
    assert bottleneck == "python"
    assert "the Python transform dawdle" in verdict
    assert advice in verdict


def test_a_slow_data_set():
    _, verdict = verdict_on(stoker.Loader(Calling(12, dawdle), 2, num_workers=2))
    assert "the dataset's own Python code" in verdict


def test_a_stream_is_not_told_to_add_workers_without_sharding():
    class Slow(IterableDataset):
        def __iter__(self):
            return map(dawdle, range(3))

    assert "has to shard itself" in verdict_on(stoker.Loader(Slow()))[1]


def test_more_workers_are_no_cure_for_a_slow_batch_hook(photos):
    _, verdict = verdict_on(photo_loader(photos, 1, batch_hook=dawdle, num_workers=1))
    assert "the Python function batch_hook" in verdict
    assert "num_workers" not in verdict


@pytest.mark.parametrize(
    ("waits", "stages", "setting", "expected"),
    [
        ((3, 3), {}, {"restarts_processes": True}, "persistent_workers"),
        ((3, 3), {}, {}, "the model sets the pace"),
        ((8, 1), {"index": 9, "huffman": 4}, {}, "later epochs will be faster"),
        ((8, 1), {"inflate": 9, "huffman": 4}, {}, "PNG files; pass cache='decoded'"),
        ((8, 1), {"huffman": 1}, {"is_remote": True}, "the network"),
        ((8, 1), {"augment": 9, "huffman": 4}, {}, "the native transforms"),
        ((8, 1), {"cache": 14}, {"cache": "decoded", "cache_is_on_disk": True}, "a faster disk"),
        ((8, 1), {"huffman": 9}, {"has_actors": True}, "more actors"),
        ((8, 1), {}, {}, "the handling of batches"),
    ],
)
def test_the_other_verdicts(waits, stages, setting, expected):
    assert expected in str(diagnose(Times(10, *waits, stages, {}, {}), Setting(2, 2, 2, **setting)))


@pytest.mark.parametrize(
    ("options", "workers", "ahead"),
    [({}, 2, 16), ({"num_workers": 0}, 0, 0), ({"num_workers": 3, "transform": dawdle}, 3, 6)],
)
def test_stats_and_explain_agree_before_the_first_batch(photos, options, workers, ahead):
    loader = stoker.Loader(photos, 4, **options)
    assert (loader.stats().workers, loader.stats().queue_capacity) == (workers, ahead)
    words = (f" {workers} ", f"{ahead} batches ahead") if workers else ("the caller's thread",)
    assert all(word in loader.explain().splitlines()[-1] for word in words)


@pytest.mark.parametrize("stage", ["huffman", None])
def test_the_step_that_holds_native_steps_back_is_named(photos, stage):
    def convert(image):
        return image

    loader = photo_loader(
        photos, transform=[convert, *CROP_AND_FLIP, T.ToTensor()], lazy_images=False
    )
    list(loader)
    assert set(loader.stats().python_seconds) == {"convert", NATIVE_STEPS}
    plan = loader._state.plan()
    setting = Setting.of(plan, loader._state.engine.parallelism(plan))
    times = Times(10, 8, 1, {stage: 14} if stage else {}, {NATIVE_STEPS: 9}, {})
    assert "Remove convert or move it last" in str(diagnose(times, setting))


def test_before_the_first_batch_stats_follow_a_changed_transform(photos):
    dataset = stoker.open(photos)
    loader = stoker.Loader(dataset, 4, num_workers=2)
    dataset.transform = lambda image: image
    assert f"{loader.stats().queue_capacity} batches ahead" in loader.explain()


def test_the_docstring_describes_every_attribute():
    stats = stoker.Loader([0]).stats()
    described = re.findall(r"^ +(\w+) \(\w+\): ", type(stats).__doc__, re.MULTILINE)
    assert sorted(described) == sorted(stats.as_dict())
