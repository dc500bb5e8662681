"""stoker.decode."""

import pytest
import torch
from support import (
    CROP_AND_FLIP,
    MEAN,
    STD,
    Calling,
    encode,
    make_jpeg,
    noise,
    pillow_image,
    plain,
    resumed,
)
from timm.data import create_transform
from torchvision import transforms as T

import stoker
from stoker._codecs import pillow
from stoker._engine import decoding

JPEG = make_jpeg(300, 200, quality=95)


@pytest.mark.parametrize(
    "data", [JPEG, make_jpeg(90, 70, progressive=True), encode(noise(70, 90), "PNG")], ids=len
)
@pytest.mark.parametrize(
    "transform",
    [
        T.Compose([]),
        T.Compose([T.Resize(50), T.CenterCrop(40), T.ToTensor(), T.Normalize(MEAN, STD)]),
        T.Compose([T.Resize(50), lambda image: image.rotate(9), T.Grayscale()]),
        T.FiveCrop(20),
        create_transform(48),
    ],
)
def test_it_gives_what_the_transform_makes_of_pillows_image(data, transform, tmp_path):
    (tmp_path / "file").write_bytes(data)
    expected = transform(pillow_image(data))
    if not isinstance(expected, torch.Tensor):
        as_tensor = T.functional.pil_to_tensor
        expected = (
            tuple(map(as_tensor, expected)) if isinstance(expected, tuple) else as_tensor(expected)
        )
    for given in (
        data,
        bytearray(data),
        memoryview(data),
        tmp_path / "file",
        str(tmp_path / "file"),
    ):
        torch.testing.assert_close(stoker.decode(given, transform), expected, rtol=0, atol=0)


def test_it_is_native_and_keeps_an_index(monkeypatch, cache):
    monkeypatch.setattr(pillow, "decode_rgb", None)
    first = stoker.decode(JPEG)
    (index,) = (cache / "index").glob("*.index")
    size = index.stat().st_size
    assert torch.equal(stoker.decode(JPEG), first)
    assert index.stat().st_size == size
    stoker.decode(make_jpeg(300, 200, seed=1, quality=95))
    assert index.stat().st_size > size


def test_a_transform_is_translated_once_and_again_when_it_changes(monkeypatch):
    translated, translate = [], decoding.make_plan
    monkeypatch.setattr(
        decoding, "make_plan", lambda *a, **k: translated.append(1) or translate(*a, **k)
    )
    recipe = create_transform(31, True, auto_augment="rand-m9", re_prob=0.5)
    crop = T.CenterCrop(13)
    steps = [T.RandomApply([crop], 1), T.ToTensor()]
    for _ in range(3):
        stoker.decode(JPEG, recipe), stoker.decode(JPEG, steps)
    assert len(translated) == 2
    crop.size = (5, 6)
    assert stoker.decode(JPEG, steps).shape == (3, 5, 6)
    for value in range(3):
        assert stoker.decode(JPEG, T.RandomApply([lambda _, value=value: value], 1)) == value


@pytest.mark.slow
def test_inside_a_data_set_its_draws_resume_exactly():
    def make(num_workers=2):
        dataset = Calling(6, lambda _: stoker.decode(JPEG, CROP_AND_FLIP))
        return stoker.Loader(dataset, 2, seed=0, num_workers=num_workers)

    loader = make()
    batches = [*loader, *loader]
    assert len(torch.cat(batches).unique(dim=0)) == 12
    assert plain(resumed(make, 1, num_workers=0)) == plain(batches)


def test_errors_name_the_file_and_the_cause(tmp_path):
    with pytest.raises(stoker.DataError, match=r"gone\.jpg: No such file"):
        stoker.decode(tmp_path / "gone.jpg")
    with pytest.raises(stoker.DataError, match=r"2,000 bytes: .*truncated"):
        stoker.decode(JPEG[:2000])
    with pytest.raises(TypeError, match="bytes-like"):
        stoker.decode(7)
