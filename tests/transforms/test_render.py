"""The classes made from the op table, and the rendering of single images in a context."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from support import encode, make_jpeg, noise
from torchvision import transforms as T

import stoker
from stoker import _core
from stoker._base.stopwatch import NATIVE_STEPS, Collected
from stoker._codecs.pillow import RESAMPLING, DecodeOptions
from stoker._storage.cache.folder import IndexLocation
from stoker._transforms.native import BLACK_BORDER, Normalising, View, ops, params
from stoker._transforms.plan.plan import applied
from stoker._transforms.plan.translate import python_plan
from stoker._transforms.render import RenderContext, current_context

BICUBIC = Image.Resampling.BICUBIC


def plan_of(*steps, channels=3):
    return _core.Plan(
        (), [(steps, View((), channels, torch.uint8, None, Normalising(), True).output())]
    )


def pixels_of(views):
    ((data, height, width),) = views
    return data.reshape(height, width, -1)


def rgb(file):
    return np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))


def test_an_op_takes_its_fields_by_name_or_position():
    crop = ops.Crop(1, 2, (3, 4), BLACK_BORDER)
    assert ops.Crop.fields == ("top", "left", "size", "border")
    assert crop == ops.Crop(1, border=BLACK_BORDER, size=(3, 4), left=2)
    assert (crop.top, crop.left, crop.border.mode) == (1, 2, "constant")
    assert crop.replace(left=5) == ops.Crop(1, 5, (3, 4), BLACK_BORDER) != crop


def test_an_op_is_a_value():
    op = ops.RandomApply(0.5, (ops.CenterCrop((3, 4), BLACK_BORDER),))
    assert {op, copy.deepcopy(op), pickle.loads(pickle.dumps(op))} == {op}
    assert eval(repr(op), vars(ops) | vars(params)) == op
    assert ops.CenterCrop((3, 4), BLACK_BORDER) != ops.RandomCropOrPad((3, 4), BLACK_BORDER)
    with pytest.raises(AttributeError):
        op.probability = 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.Flip(True), "Flip lacks its field probability"),
        (lambda: ops.Flip(True, None, p=1), "Flip takes only the fields horizontal, probability"),
        (lambda: ops.Flip(True, None, 3), "Flip takes only the fields"),
        (lambda: ops.Resize((1, 2, 3), "box", RESAMPLING), r"Resize.size cannot be \(1, 2, 3\)"),
        (lambda: ops.Resize((1, 2), "area", RESAMPLING), "Resize.filter cannot be 'area'"),
        (lambda: ops.Resize((1, 2), None, RESAMPLING), "Resize.filter cannot be None"),
        (lambda: params.Border("edge", (0, 0, 256)), "Border.fill cannot be"),
        (lambda: ops.RandomApply(1, [BLACK_BORDER]), "RandomApply.ops cannot be"),
        (lambda: plan_of(None), "expected a list of ops"),
    ],
)
def test_a_wrong_field_is_named(make, message):
    with pytest.raises(TypeError, match=message):
        make()


def test_a_container_has_the_traits_of_the_ops_inside_it():
    erase = ops.RandomErasing(
        1, (0, 1), (1, 2), (1, 2), 2, params.Eraser("const", (0, 0, 0), 3, True)
    )
    pad = ops.Pad((1, 2, 3, 4), params.Border("edge", (0, 0, 0)))
    traits = ("moves_pixels", "warps", "repeats_border", "erases", "needs_batch_slot")

    def traits_of(*inner):
        outer = ops.RandomChoice((1,), ((ops.RandomApply(0.5, inner),),))
        return {name for name in traits if getattr(outer, name)}

    assert traits_of(ops.GaussianBlur((3, 3), (1, 1))) == set()
    assert traits_of(erase) == {"erases", "needs_batch_slot"}
    assert traits_of(pad) == {"moves_pixels", "repeats_border"}
    assert traits_of(ops.Rotate(5, "nearest", False, None, (0, 0, 0))) == {"moves_pixels", "warps"}
    assert ops.RandomApply(1, (pad,)).output_size((10, 20)) == (16, 24)
    assert ops.RandomApply(0.5, (pad,)).output_size((10, 20)) is None


def explicit_ops(mode):
    """Pairs of an op with given parameters and the Pillow call that it stands for."""
    reference = params.Reference("v1", False, mode == "L")
    matrix, fill = (0.9, 0.2, -3, -0.1, 1.1, 2), (9, 9, 9) if mode == "L" else (9, 80, 200)
    colour = fill[0] if mode == "L" else fill

    def adjust(effect, value):
        return ops.Adjust("", None, effect, value, reference)

    return [
        (ops.Crop(-2, 5, (30, 90), BLACK_BORDER), lambda image: image.crop((5, -2, 95, 28))),
        (
            ops.Resize((19, 70), "bicubic", RESAMPLING),
            lambda image: image.resize((70, 19), BICUBIC),
        ),
        (ops.Resize((50, 33), "nearest", RESAMPLING), lambda image: image.resize((33, 50), 0)),
        (ops.Flip(True, None), ImageOps.mirror),
        (adjust("Contrast", 1.3), lambda image: ImageEnhance.Contrast(image).enhance(1.3)),
        (adjust("Color", 0.4), lambda image: ImageEnhance.Color(image).enhance(0.4)),
        (adjust("Sharpness", 2), lambda image: ImageEnhance.Sharpness(image).enhance(2)),
        (adjust("Equalize", 0), ImageOps.equalize),
        (adjust("GaussianBlur", 1.7), lambda image: image.filter(ImageFilter.GaussianBlur(1.7))),
        (
            ops.Rotate(33.3, "nearest", True, None, fill),
            lambda image: image.rotate(33.3, expand=True, fillcolor=colour),
        ),
        (
            ops.Affine(matrix, (41, 37), "bicubic", fill),
            lambda image: image.transform((37, 41), 0, matrix, BICUBIC, fillcolor=colour),
        ),
    ]


@pytest.mark.parametrize(("stored", "mode"), [("RGB", "RGB"), ("L", "L"), ("L", "RGB")])
def test_ops_with_given_parameters_equal_pillow(stored, mode, simd):
    """Grey pixels go through the core as one channel, also when the transform sees them as RGB."""
    source, context = Image.fromarray(noise(67, 45)).convert(stored), RenderContext(simd=simd)
    pairs, rng = explicit_ops(mode), np.random.default_rng(0)
    for length in [1] * 20 + [4] * 20:
        chosen, expected = (
            [pairs[i] for i in rng.integers(len(pairs), size=length)],
            source.convert(mode),
        )
        for _, call in chosen:
            expected = call(expected)
        plan = plan_of(*(op for op, _ in chosen), channels=len(mode))
        found = pixels_of(context.render_pixels(np.atleast_3d(source), plan))
        assert np.array_equal(found, np.atleast_3d(expected)), chosen


def test_a_file_goes_to_the_decoder_for_its_leading_bytes():
    context = RenderContext()
    jpeg, png, bmp = (encode(noise(40, 30), kind) for kind in ("JPEG", "PNG", "BMP"))
    for file, by_pillow in [(jpeg, False), (bmp, True), (png, False), (jpeg, False)]:
        views, info = context.render_file(file, plan_of())
        assert np.array_equal(pixels_of(views), rgb(file))
        assert (info is not None) == by_pillow


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("kind", ["4:2:0", "grey", "PNG", "BMP"])
def test_a_context_uses_its_cache(tmp_path, level, kind, simd):
    (tmp_path / "cache").touch()
    cache = _core.CacheStore.open(simd, str(tmp_path / "cache"), False, 1, 4, 1 << 20, 4)
    context = RenderContext(cache=cache, cache_level=level, simd=simd)
    first, second = (
        encode(noise(40, 30, seed), kind) if kind.isupper() else make_jpeg(40, 30, kind, seed)
        for seed in (0, 1)
    )
    for file, key in [(first, (0, 7)), (first, (0, 7)), (second, None), (second, (0, 8))]:
        views, _ = context.render_file(file, plan_of(), cache_key=key)
        assert np.array_equal(pixels_of(views), rgb(file))
    counters = context.take_counters()
    assert (counters.cache_hits, counters.cache_misses) == (1, 2)


def test_decode_uses_the_current_context_of_its_thread():
    exif = Image.Exif()
    exif[0x0112] = 6
    file = make_jpeg(200, 120, noisy=True, exif=exif)
    context = RenderContext(IndexLocation("test", 1), DecodeOptions(exif_orientation=True))
    elsewhere = []
    with context.as_current():
        assert [stoker.decode(file).shape for _ in range(3)] == [(3, 200, 120)] * 3
        thread = threading.Thread(target=lambda: elsewhere.append(stoker.decode(file).shape))
        thread.start()
        thread.join()
    assert elsewhere == [stoker.decode(file).shape] == [(3, 120, 200)]
    assert current_context() is not context
    counters = context.take_counters()
    assert (counters.index_hits, counters.index_misses) == (2, 1)


def test_native_steps_among_python_ones_are_timed_as_native():
    def to_mode(image):
        return image.convert(mode)

    calls = python_plan([to_mode, T.CenterCrop(8)], may_get_pil=True).rest
    for mode, name in [("RGB", NATIVE_STEPS), ("RGBA", "CenterCrop")]:  # noqa: B007
        with Collected() as seconds:
            applied(calls, Image.new("L", (9, 9)))
        assert set(seconds) == {"to_mode", name}
