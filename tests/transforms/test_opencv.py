"""cv2.imread and cv2.imdecode in the user's code, against OpenCV's own results."""

import threading

import cv2
import numpy as np
import pytest
from PIL import Image
from support import SUBSAMPLINGS, Calling, make_jpeg, plain

import stoker
from stoker._transforms.lazy import LazyImages, opencv
from stoker._transforms.render import RenderContext

IMREAD, IMDECODE = cv2.imread, cv2.imdecode
COLOUR_FLAGS = (
    cv2.IMREAD_COLOR,
    cv2.IMREAD_COLOR_RGB,
    cv2.IMREAD_UNCHANGED,
    cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH,
    cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION,
)
OTHER_FLAGS = (cv2.IMREAD_GRAYSCALE, cv2.IMREAD_ANYDEPTH, cv2.IMREAD_REDUCED_COLOR_2)


@pytest.fixture
def lazy(monkeypatch):
    """A block in which the run-time check is off, since it would hide faults."""
    monkeypatch.setattr(opencv, "_CHECKED_RESULTS", 0)
    with LazyImages(RenderContext()) as block:
        yield block


def native_calls(lazy):
    return lazy.counts.opencv_calls[True]


def outcome(function, *args, **kwargs):
    try:
        array = function(*args, **kwargs)
    except cv2.error as error:
        return str(error)
    if array is None:
        return None
    assert (array.flags.writeable, array.flags.c_contiguous) == (True, True)
    return type(array), array.dtype, array.shape, array.tobytes()


def differences(files, all_flags=COLOUR_FLAGS + OTHER_FLAGS):
    buffers = [np.frombuffer(file, np.uint8) for file in files]
    return [
        (number, flags)
        for number, buffer in enumerate(buffers)
        for flags in all_flags
        if outcome(cv2.imdecode, buffer, flags) != outcome(IMDECODE, buffer, flags)
    ]


def turned(orientation, subsampling="4:2:0", **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return make_jpeg(37, 21, subsampling, noisy=True, exif=exif, **options)


def test_usual_files_are_decoded_natively(lazy):
    files = [turned(n, kind) for n in range(10) for kind in ("4:2:0", "grey")]
    files += [make_jpeg(37, 21, kind, noisy=True) for kind in SUBSAMPLINGS]
    files += [turned(6, progressive=True)]
    assert differences(files, COLOUR_FLAGS) == []
    assert native_calls(lazy) == len(files) * len(COLOUR_FLAGS)
    assert differences(files, (*OTHER_FLAGS, cv2.IMREAD_COLOR | cv2.IMREAD_COLOR_RGB)) == []


def test_the_orientation_is_the_one_that_opencv_finds(lazy):
    xmp = b"http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation='3'/>"
    segment = b"\xff\xe1" + (len(xmp) + 2).to_bytes(2, "big") + xmp
    second = turned(8)[turned(8).index(b"\xff\xe1") : turned(8).index(b"\xff\xdb")]
    files = [
        file[:2] + extra + file[2:]
        for file in (turned(6), make_jpeg(37, 21))
        for extra in (segment, second)
    ]
    assert differences(files, [cv2.IMREAD_COLOR]) == []
    assert native_calls(lazy) == len(files)


def test_damaged_files_give_what_opencv_gives(lazy):
    rng, files = np.random.default_rng(0), [b"", b"\xff\xd8\xff"]
    for file in turned(6), turned(1, progressive=True), turned(3, restart_marker_blocks=2):
        files += [file[:length] for length in (30, 300, len(file) - 40, len(file) - 2)]
        for place in rng.integers(len(file), size=150):
            files.append(file[:place] + rng.bytes(1) + file[place + 1 :])
    assert differences(files, [cv2.IMREAD_COLOR]) == []
    assert 0 < native_calls(lazy) < len(files)


def test_real_files(lazy, shared_data):
    paths = [
        *sorted(shared_data.glob("odd/*.jp*g")),
        *sorted(shared_data.glob("imagenet/*/*"))[::20],
    ]
    files = [path.read_bytes() for path in paths if path.stat().st_size < 200_000]
    assert differences(files, [cv2.IMREAD_COLOR, cv2.IMREAD_UNCHANGED]) == []
    assert native_calls(lazy) > len(files)


def test_imread_takes_what_opencv_takes(lazy, tmp_path):
    (path := tmp_path / "фото.JPG").write_bytes(turned(6))
    (tmp_path / "folder.jpg").mkdir()
    Image.new("RGB", (3, 2), "red").save(tmp_path / "png.jpg", "PNG")

    def calls(imread):
        return [
            outcome(imread, str(path)),
            outcome(imread, path, cv2.IMREAD_UNCHANGED),
            outcome(imread, filename=str(path), flags=cv2.IMREAD_COLOR_RGB),
            outcome(imread, str(path), np.zeros((37, 21, 3), np.uint8)),
            outcome(imread, str(path), flag=1),
            outcome(imread, flags=1),
            outcome(imread, 3),
            *(outcome(imread, tmp_path / name) for name in ("no.jpg", "folder.jpg", "png.jpg")),
        ]

    assert calls(cv2.imread) == calls(IMREAD)
    assert native_calls(lazy) == 3


def test_opencv_is_untouched_elsewhere():
    buffer = np.frombuffer(turned(1), np.uint8)
    with LazyImages(RenderContext()) as lazy:
        (thread := threading.Thread(target=cv2.imdecode, args=(buffer, 1))).start()
        thread.join()
        kept = cv2.imdecode
    assert outcome(kept, buffer, 1) == outcome(IMDECODE, buffer, 1)
    assert not lazy.counts.opencv_calls
    assert (cv2.imread, cv2.imdecode) == (IMREAD, IMDECODE)


def test_a_build_that_decodes_differently_is_left_to_itself():
    def darker(buffer, flags):
        return IMDECODE(buffer, flags) // 2

    replacement = opencv.Reader(cv2).replacing(darker, "buf", np.ndarray.tobytes)
    buffer = np.frombuffer(make_jpeg(16, 16), np.uint8)
    with LazyImages(RenderContext()), pytest.warns(RuntimeWarning, match="differently") as caught:
        results = [replacement(buffer, 1) for _ in range(10)]
    assert plain(results) == plain([darker(buffer, 1)] * 10)
    assert len(caught) == 1


@pytest.mark.parametrize(("workers", "lazy_images"), [(0, True), (2, True), (0, False)])
def test_a_dataset_gets_opencvs_arrays(photos, workers, lazy_images):
    paths = sorted(photos.glob("*/*.jpg"))
    data = Calling(len(paths), lambda index: cv2.imread(str(paths[index])))
    with stoker.Loader(data, None, num_workers=workers, lazy_images=lazy_images) as loader:
        for array, path in zip(loader, paths, strict=True):
            assert np.array_equal(array, IMREAD(str(path)))
        assert loader.stats().opencv_decoded == len(paths) * lazy_images
