"""on_error, truncated files and EXIF orientation."""

import errno
import io
import shutil
import warnings
from urllib.error import URLError

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps
from support import (
    CROP_AND_FLIP,
    Calling,
    Records,
    encode,
    frozen,
    ids,
    make_jpeg,
    noise,
    photo_loader,
    plain,
    replay,
    resumed,
)
from torch.utils.data import SubsetRandomSampler
from torchvision import transforms as T
from torchvision.transforms import v2

import stoker
from stoker._engine import error_policy

pytestmark = pytest.mark.filterwarnings("ignore:.* is (skipped|replaced)")

BAD = {1: "a/003.jpg", 9: "b/004.jpg", 10: "b/007.jpg"}
PATHS = {
    "threads": {},
    "inline": {"num_workers": 0},
    "processes": {"transform": [*CROP_AND_FLIP, lambda image: image]},
    "targets": {"target_transform": abs},
}


@pytest.fixture(scope="module")
def damaged(photos, tmp_path_factory):
    root = shutil.copytree(photos, tmp_path_factory.mktemp("damaged") / "photos")
    for name, size in zip(BAD.values(), (0, 3000, 1), strict=True):
        (root / name).write_bytes((root / name).read_bytes()[:size])
    return root


def failing(*bad, size=12):
    def make(index):
        if index in bad:
            raise ValueError("no good")
        return index

    return Calling(size, make)


@pytest.mark.parametrize("path", PATHS)
def test_raise_names_the_file_the_index_and_the_cause(damaged, path):
    with pytest.raises(
        stoker.DataError, match=r"^cannot load .*a/003\.jpg \(sample 1\): the file is empty$"
    ):
        list(photo_loader(damaged, shuffle=False, **PATHS[path]))


@pytest.mark.parametrize("path", PATHS)
def test_skip_leaves_out_just_the_bad_samples(photos, damaged, path):
    whole, loader = photo_loader(photos), photo_loader(damaged, on_error="skip", **PATHS[path])
    for step, (images, labels) in enumerate(loader):
        traces = whole.trace(0, step)
        good = [slot for slot, trace in enumerate(traces) if trace.index not in BAD]
        assert frozen([(images, labels)]) == frozen(
            [[part[good] for part in whole.batch_at(0, step)]]
        )
        assert [trace.draws for trace in loader.trace(0, step)] == [
            traces[slot].draws for slot in good
        ]
    assert loader.stats().samples == 20


@pytest.mark.parametrize("path", PATHS)
def test_replace_puts_the_traced_sample_in_each_place(damaged, path):
    loader = photo_loader(damaged, shuffle=False, on_error="replace", **PATHS[path])
    batches = list(loader)
    assert frozen(batches) == frozen(photo_loader(damaged, shuffle=False, on_error="replace"))
    traces = [trace for step in range(len(loader)) for trace in loader.trace(0, step)]
    assert [i for i, trace in enumerate(traces) if trace.index != i] == list(BAD)
    for trace, image, label in zip(
        traces, *map(torch.cat, zip(*batches, strict=True)), strict=True
    ):
        original, expected = loader.dataset[trace.index]
        assert torch.equal(image, replay(original, CROP_AND_FLIP, trace.draws))
        assert label == expected


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("path", ["threads", "processes"])
def test_one_warning_a_list_in_the_stats_and_exact_resume(damaged, on_error, path):
    def make(**changes):
        return photo_loader(damaged, on_error=on_error, **PATHS[path] | changes)

    loader = make()
    with pytest.warns(UserWarning, match=r"\.jpg \(sample \d+\) is (skipped|replaced)") as caught:
        batches = [*loader, *loader]
    stats = loader.stats()
    assert (len(caught), stats.failed_samples) == (1, 6)
    assert set(stats.failures) == {f"{damaged / name} (sample {i})" for i, name in BAD.items()}
    assert "003.jpg (sample 1): the file is empty" in str(stats)
    assert frozen(resumed(make, 2, num_workers=0)) == frozen(batches)


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_mixing_and_views_take_only_good_samples(damaged, on_error):
    def batches(*last, **options):
        steps = [*CROP_AND_FLIP, T.ToTensor(), *last]
        return plain(list(photo_loader(damaged, transform=steps, on_error=on_error, **options)))

    mix, splits = v2.CutMix(num_classes=3), stoker.ops.Splits(2, T.RandomVerticalFlip(1))
    assert batches(mix=mix) == batches(lambda x: x, mix=mix)
    assert batches(splits) == batches(lambda x: x, splits)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_sets_own_errors(workers):
    def loader(on_error, batch_size):
        return stoker.Loader(
            failing(2, 3, 11), batch_size, on_error=on_error, seed=0, num_workers=workers
        )

    skipping = loader("skip", 2)
    assert [batch.tolist() for batch in skipping] == [[0, 1], [4, 5], [6, 7], [8, 9], [10]]
    assert (skipping.epoch, skipping.stats().failures["sample 3"]) == (1, "no good")
    replaced = ids(loader("replace", 5))
    assert replaced == ids(loader("replace", 1))
    assert (len(replaced), set(replaced)) == (12, set(range(12)) - {2, 3, 11})


def test_a_stand_in_comes_from_the_samplers_own_indices():
    sampler = SubsetRandomSampler(range(5))
    loader = stoker.Loader(
        failing(1, size=999), 2, sampler=sampler, on_error="replace", num_workers=0
    )
    assert {index for _ in range(9) for index in ids(loader)} == {0, 2, 3, 4}


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_ranks_stay_in_step(on_error, batch_size):
    def epoch(rank):
        loader = stoker.Loader(
            failing(0, 1, 6), batch_size, on_error=on_error, distributed=(rank, 2), num_workers=0
        )
        return [(batch.tolist(), loader.padding) for batch in loader]

    steps = [share for step in zip(epoch(0), epoch(1), strict=True) for share in step]
    assert len(steps) == 12 // batch_size
    assert all(batch for batch, _ in steps)
    real = [index for batch, padding in steps for index in batch[: len(batch) - padding]]
    assert real == [2, 3, 4, 5, 7, 8, 9, 10, 11] if on_error == "skip" else len(real) == 12


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize(
    ("size", "bad"), [(3, range(3)), (12, range(8)), (10**9, range(2000, 10**9))]
)
def test_it_gives_up_when_most_samples_fail(on_error, size, bad):
    dataset = Calling(size, lambda index: 1 // (index not in bad))
    with pytest.raises(stoker.DataError, match=r"most samples fail.*sample \d+: .*by zero"):
        list(stoker.Loader(dataset, 4, on_error=on_error, num_workers=0))


def test_a_run_of_bad_samples_is_not_most():
    loader = stoker.Loader(failing(*range(300), size=2000), 50, on_error="skip", num_workers=0)
    assert ids(loader) == list(range(300, 2000))


@pytest.mark.slow
@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
@pytest.mark.parametrize("path", ["threads", "processes", "dataset"])
@pytest.mark.parametrize("faults", [2, 99])
def test_a_transient_error_is_retried_and_never_skipped(monkeypatch, on_error, path, faults):
    monkeypatch.setattr(error_policy, "_RETRY_SECONDS", (0, 0, 0))
    left = [faults]

    class Flaky(Records):
        def record(self, index):
            if index == 2 and left[0]:
                left[0] -= 1
                raise OSError(errno.EIO, "Input/output error")
            return super().record(index)

    source = Flaky([noise(8, 8)] * 6)
    if path == "dataset":
        loader = stoker.Loader(Calling(6, lambda i: source.record(i).target), 2, on_error=on_error)
    else:
        loader = photo_loader(source, shuffle=False, on_error=on_error, **PATHS[path])
    if faults == 2:
        assert ids(loader) == list(range(6))
    else:
        with pytest.raises((OSError, stoker.DataError), match="Input/output error"):
            list(loader)


CUT = {
    "baseline": make_jpeg(120, 90),
    "progressive": make_jpeg(120, 90, progressive=True),
    **{format: encode(noise(120, 90), format) for format in ("PNG", "BMP", "GIF", "TIFF")},
}


@pytest.mark.parametrize("kind", CUT)
def test_truncated_files_are_accepted_on_request_as_pillow_accepts_them(kind, monkeypatch):
    source = Records(CUT[kind][: len(CUT[kind]) * tenths // 10] for tenths in (6, 9, 10))
    with pytest.raises(stoker.DataError, match="truncated"):
        list(stoker.Loader(source))
    loader = stoker.Loader(source, 3, allow_truncated=True)
    ((images, _),) = loader
    assert len(loader.trace(0, 0)) == 3
    assert not ImageFile.LOAD_TRUNCATED_IMAGES
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    for image, data in zip(images, source.images, strict=True):
        assert np.array_equal(image.permute(1, 2, 0), Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("workers", [0, 1])
def test_allow_truncated_reaches_a_data_set_that_calls_pillow(workers):
    dataset = Calling(1, lambda _: Image.open(io.BytesIO(CUT["baseline"][:1500])).convert("RGB"))
    assert len(list(stoker.Loader(dataset, allow_truncated=True, num_workers=workers))) == 1
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


def exif(orientation, endian="<"):
    data = Image.Exif()
    data[ExifTags.Base.Make], data[ExifTags.Base.Orientation] = "a long name", orientation
    data.endian = endian
    return data.tobytes()


def upright(data):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def check_upright(files, steps):
    loader = stoker.Loader(Records(files), transform=steps, exif_orientation=True, seed=0)
    for step, ((image,), _) in enumerate(loader):
        assert torch.equal(
            image, replay(upright(files[step]), steps, loader.trace(0, step)[0].draws)
        ), step
    return loader.stats().pillow_reasons


@pytest.mark.parametrize("steps", [[], CROP_AND_FLIP, [T.RandomCrop(17, 3)]], ids=len)
def test_every_orientation_is_applied_natively(steps, simd):
    files = [
        make_jpeg(131, 70, subsampling, orientation, exif=exif(orientation, "<>"[orientation % 2]))
        for orientation in range(10)
        for subsampling in ("4:4:4", "4:2:0", "grey")
    ]
    files += [make_jpeg(40, 24, exif=exif(6), progressive=True)]
    assert check_upright(files, steps) == {}


@pytest.mark.filterwarnings("ignore:Truncated File Read")
def test_orientation_is_pillows_wherever_it_is_kept():
    points_outside = exif(6).replace(b"\x0c\0\0\0", b"\xff\xff\0\0", 1)
    assert points_outside != exif(6)
    files = [
        encode(Image.fromarray(noise(40, 24)).convert("CMYK"), exif=exif(6)),
        make_jpeg(40, 24, xmp=b'<x tiff:Orientation="8"/>'),
        make_jpeg(40, 24, exif=points_outside),
        *(encode(noise(40, 24), format, exif=exif(5)) for format in ("PNG", "WEBP", "TIFF")),
    ]
    assert sum(check_upright(files, CROP_AND_FLIP).values()) == len(files) - 1  # PNG is native.


def test_orientation_is_off_by_default_and_never_applied_twice():
    source = Records([make_jpeg(40, 24, exif=exif(6))])
    assert stoker.Loader(source).batch_at(0, 0)[0].shape == (1, 3, 24, 40)
    loader = stoker.Loader(source, transform=ImageOps.exif_transpose, exif_orientation=True)
    assert loader.batch_at(0, 0)[0].shape == (1, 3, 40, 24)
    with pytest.raises(ValueError, match="exif_transpose in the dataset"):
        stoker.Loader(failing(), exif_orientation=True)


@pytest.mark.parametrize("sampler", [lambda: range(50), lambda: iter(range(50))])
def test_it_gives_up_on_a_samplers_share_of_a_large_data_set(sampler):
    dataset = failing(*range(50), size=5000)
    with pytest.raises(stoker.DataError, match="50 of the last 50"):
        list(stoker.Loader(dataset, 5, sampler=sampler(), on_error="skip", num_workers=0))


@pytest.mark.parametrize("native", [False, True])
def test_a_transient_error_is_known_inside_another_error(monkeypatch, native):
    monkeypatch.setattr(error_policy, "_RETRY_SECONDS", ())

    def fetch(index):
        if index == 0:  # Planning reads this one.
            return stoker.Record(noise(4, 4), 0) if native else 0
        raise RuntimeError("the download failed") from URLError(ConnectionResetError("reset"))

    source = type("Remote", (Records,), {"record": staticmethod(fetch)})([b""] * 2)
    loader = stoker.Loader(source if native else Calling(2, fetch), on_error="skip", transform=id)
    with pytest.raises((RuntimeError, stoker.DataError), match=r"cannot load|download failed"):
        list(loader)
    assert loader.stats().failed_samples == 0
