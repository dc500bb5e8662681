"""What lazy images promise besides equal pixels, which test_lazy_programs.py covers."""

import gc
import io
import itertools
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from inspect import getfullargspec, isfunction, signature

import field_recipes
import mask_recipes
import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFile, ImageFilter, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from support import encode, make_jpeg, noise
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.functional import to_tensor

from stoker._codecs import pillow
from stoker._transforms.lazy import LazyImages, deferred, hooks, transforms
from stoker._transforms.lazy import image as lazy_image
from stoker._transforms.lazy import pillow as recorded
from stoker._transforms.render import RenderContext

PHOTO = make_jpeg(120, 90)
NORMALIZE = v1.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))


@pytest.fixture
def lazy():
    made = LazyImages(RenderContext())
    if made.turned_off:
        pytest.skip(made.turned_off)
    return made


@pytest.fixture
def renders(lazy):
    """The source and the ops of each job that the core gets."""
    jobs, render_into = [], lazy.context.render_into

    def spy(source, ops, *rest):
        jobs.append(("pixels" if isinstance(source, np.ndarray) else "file", len(ops)))
        return render_into(source, ops, *rest)

    lazy.context.render_into = spy
    return jobs


def photo():
    return Image.open(io.BytesIO(PHOTO))


def is_lazy(image):
    return "_im" not in vars(image)


def seed(number):
    random.seed(number)
    torch.default_generator.manual_seed(number)


def tensors_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [torch.as_tensor(value)]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name.startswith("d") else [])
        for name in field_recipes.PILLOW_RECIPES
    ],
)
def test_recipes_stay_lazy_and_give_the_same_bytes(name, lazy, photos, tmp_path):
    samples = [(str(path), 0) for path in sorted(photos.glob("*/*"))[:4]]
    dataset = (
        field_recipes.RECIPES[name].build(field_recipes.Files(photos, samples, tmp_path)).dataset
    )
    for number, index in enumerate([*range(4)] * 2):
        seed(number)
        expected = tensors_in(dataset[index]), torch.get_rng_state(), random.getstate()
        seed(number)
        with lazy:
            actual = tensors_in(dataset[index])
        assert all(itertools.starmap(torch.equal, zip(actual, expected[0], strict=True)))
        assert torch.equal(torch.get_rng_state(), expected[1])
        assert random.getstate() == expected[2]
    counts = lazy.take_counts()
    assert (counts.opened, counts.stayed_lazy, counts.turned_off) == (8, 8, "")
    assert -1 not in lazy.shortcut_checks.values()


@pytest.mark.parametrize(
    "steps",
    [
        [v1.ToTensor(), NORMALIZE],
        [v2.ToImage(), v2.ToDtype(torch.float16, scale=True), v2.Normalize([0.5], [0.5])],
    ],
)
def test_a_whole_transform_is_one_job(steps, lazy, renders):
    class Mine(v1.Compose):
        def __call__(self, image):
            return super().__call__(ImageOps.exif_transpose(image).convert("RGB"))

    transform = Mine([lambda image: image.crop((5, 5, 50, 60)).resize((32, 32)), *steps])
    with lazy:
        result = transform(photo())
    assert renders == [("file", 2)]
    assert torch.equal(result, transform(photo()))


def test_views_share_one_decoding(lazy, renders):
    with lazy:
        for _ in range(2):
            renders.clear()
            image = photo()
            for side in (20, 30, 40):
                np.array(image.resize((side, side)))
        del image
    assert renders == [("file", 0), *[("pixels", 1)] * 3]


def test_small_crops_of_a_large_file_are_decoded_apart(lazy, renders):
    with lazy:
        image = photo()
        for left in (0, 40, 80):
            np.array(image.crop((left, 0, left + 16, 16)))
        del image
    assert renders == [("file", 1)] * 3


def test_an_image_that_is_already_decoded_is_copied_when_a_call_is_recorded(lazy):
    pixels = noise(40, 30)
    expected = Image.fromarray(pixels).resize((20, 20)).tobytes()
    with lazy:
        bmp, wrapped = Image.open(io.BytesIO(encode(pixels, "BMP"))), Image.fromarray(pixels)
        results = [bmp.resize((20, 20)), wrapped.resize((20, 20))]
        bmp.paste(0, (0, 0, 40, 30))
        pixels[:] = 0
        assert all(map(is_lazy, results))
        assert [result.tobytes() for result in results] == [expected] * 2
    assert lazy.take_counts().by_pillow == 1


def test_a_truncated_file_fails_where_pillow_fails(lazy, monkeypatch):
    cut = PHOTO[:-200]
    with lazy:
        image = Image.open(io.BytesIO(cut))
        with pytest.raises(OSError, match="truncated"):
            image.convert("RGB")
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        allowed = Image.open(io.BytesIO(cut)).convert("RGB")
    assert allowed == Image.open(io.BytesIO(cut)).convert("RGB")


def test_pillows_limit_on_pixels_holds(lazy, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with lazy, pytest.raises(Image.DecompressionBombError):
        photo()


def test_code_that_only_reads_headers_stops_reading_whole_files(lazy):
    files = [io.BytesIO(PHOTO) for _ in range(6)]
    with lazy:
        assert {Image.open(file).size for file in files} == {(120, 90)}
        assert files[-1].tell() < len(PHOTO) // 2
        assert is_lazy(photo().convert("RGB"))


def test_a_lazy_image_has_pillows_own_class(lazy):
    with lazy:
        opened = photo()
        assert (type(opened), type(opened.convert("L"))) == (JpegImageFile, Image.Image)
        assert is_lazy(opened)


def test_a_kept_image_becomes_ordinary_and_lets_go_of_the_file(lazy):
    with lazy:
        kept = photo().resize((8, 8))
        file = weakref.ref(kept._node.file)
        sent = pickle.dumps(photo().resize((8, 8)))
    gc.collect()
    assert file() is None
    assert vars(kept).keys() == vars(Image.new("L", (1, 1))).keys()
    assert kept == pickle.loads(sent) == photo().resize((8, 8))


def test_images_that_pile_up_in_one_block_get_their_pixels(lazy, monkeypatch):
    monkeypatch.setattr(lazy_image, "_MAX_BYTES_TAKEN", 2 * len(PHOTO))
    with lazy:
        kept = [photo().resize((8, 8)) for _ in range(20)]
        assert 0 < sum(map(is_lazy, kept)) <= 6


def test_other_threads_get_plain_pillow_and_can_use_a_lazy_image(lazy):
    with ThreadPoolExecutor(1) as pool, lazy:
        assert not pool.submit(lambda: is_lazy(photo().convert("RGB"))).result()
        image = photo().resize((30, 30)).filter(ImageFilter.GaussianBlur(1))
        handed = pool.submit(lambda: image.rotate(90).tobytes()).result()
    assert (
        handed == photo().resize((30, 30)).filter(ImageFilter.GaussianBlur(1)).rotate(90).tobytes()
    )


def test_the_libraries_are_untouched_afterwards(lazy):
    owners = [Image, Image.Image, ImageFile.ImageFile, ImageOps, ImageEnhance.Color]
    owners += [v1.Compose, v1.Resize, v1.functional, v1._functional_pil, v2.Transform, v2.Compose]

    def everything():
        kernels = v2.functional._utils._KERNEL_REGISTRY.values()
        tables = [*(dict(vars(owner)) for owner in owners), *map(dict, kernels)]
        functions = [each for table in tables for each in table.values() if isfunction(each)]
        return tables, Image.OPEN["JPEG"], [(each.__code__, dict(vars(each))) for each in functions]

    photo().convert("RGB").resize((5, 5))
    before = everything()
    with pytest.raises(ZeroDivisionError), lazy:  # noqa: PT012
        photo().load()
        assert everything() != before
        raise ZeroDivisionError
    assert everything() == before


def test_code_that_makes_no_image_gets_no_hooks_on_methods(lazy):
    code = Image.Image.resize.__code__
    with LazyImages(RenderContext()):
        photo()
    with lazy:
        assert Image.Image.resize.__code__ is code


def test_hooked_functions_can_be_pickled_and_inspected(lazy):
    functions = [ImageOps.invert, Image.Image.convert, to_tensor, v2.functional.resize_mask]

    def facts():
        return pickle.dumps(functions), [(signature(f), getfullargspec(f)) for f in functions]

    before = facts()
    with lazy:
        photo()
        assert facts() == before


def test_calls_with_options_are_recorded(lazy, renders):
    def work():
        mask = torch.from_numpy(noise(120, 90)[..., 0].copy())
        image = ImageOps.equalize(ImageOps.autocontrast(photo(), preserve_tone=False))
        return (
            v2.functional.resize_mask(mask, [40], max_size=45),
            v2.functional.to_dtype_image(v2.functional.pil_to_tensor(image), scale=True),
        )

    with lazy:
        results = work()
    assert all(map(torch.equal, results, work()))
    assert renders == [("pixels", 1), ("file", 2), ("pixels", 0)]


def test_a_wrapper_that_a_program_adds_later_runs_once(lazy, monkeypatch):
    crop, expected = Image.Image.crop, np.array(photo().crop((1, 1, 5, 5)))
    with lazy:
        photo()
        monkeypatch.setattr(Image.Image, "crop", lambda self, box: crop(self, [n + 1 for n in box]))
        assert np.array_equal(photo().crop((0, 0, 4, 4)), expected)
    assert not lazy.turned_off


def interrupt_once(monkeypatch, owner, name):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, name, interrupt)


def test_kept_images_survive_an_interrupt_while_they_get_their_pixels(lazy, monkeypatch):
    interrupt_once(monkeypatch, lazy_image, "make_pixels")
    with pytest.raises(KeyboardInterrupt), lazy:
        kept = [photo().resize((8, 8)) for _ in range(2)]
    assert kept[0] == photo().resize((8, 8))
    with lazy:
        pass
    assert not hasattr(Image.Image, "__getattr__")
    assert kept[1] == kept[0]


def test_an_interrupt_while_the_hooks_go_in_is_made_good(lazy, monkeypatch):
    with lazy:
        photo()
    interrupt_once(monkeypatch, hooks.CodeHook, "install")
    with pytest.raises(KeyboardInterrupt), lazy:
        pass
    with lazy:
        assert is_lazy(photo().resize((8, 8)))
    assert not hasattr(Image.Image, "__getattr__")


def test_a_function_that_was_imported_by_name_is_recorded(lazy):
    memory = torch.zeros(3, 90, 120)
    lazy.allocate = lambda *_: memory
    with lazy:
        assert to_tensor(photo()) is memory
    assert torch.equal(memory, to_tensor(photo()))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_transforms_can_be_scripted_while_the_hooks_are_in(lazy):
    with lazy:
        tensor = v1.ToTensor()(photo())
        assert torch.equal(torch.jit.script(NORMALIZE)(tensor), NORMALIZE(tensor))


@pytest.mark.slow
def test_transforms_can_be_compiled_with_the_hooks_in_and_out(lazy):
    def floats(pixels):
        return v2.functional.normalize(v2.functional.to_dtype(pixels, scale=True), [0.5], [0.2])

    pixels = v1.PILToTensor()(photo())
    compiled = torch.compile(floats, backend="eager", fullgraph=True)
    expected = compiled(pixels)
    with lazy:
        photo()
        assert torch.equal(compiled(pixels), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*is deprecated")
def test_a_trace_and_vmap_see_every_call(lazy):
    images = torch.rand(2, 3, 8, 8)
    with lazy:
        NORMALIZE(to_tensor(photo()))
        traced = torch.jit.trace(NORMALIZE, images[0], check_trace=False)
        assert torch.equal(traced(images[1]), NORMALIZE(images[1]))
        assert torch.equal(torch.vmap(NORMALIZE)(images), NORMALIZE(images))


def test_what_a_program_overrides_or_hooks_is_still_called(lazy):
    class Corner(v1.RandomResizedCrop):
        @staticmethod
        def get_params(*_):
            return 0, 0, 10, 10

    class Doubled(v1.ToTensor):
        def __call__(self, image):
            return 2 * super().__call__(image)

    watched = v1.Normalize([0.5], [0.5])
    watched.register_forward_hook(lambda module, inputs, output: output + 1)
    for steps in [Corner(8), Doubled(), NORMALIZE], [v1.ToTensor(), watched]:
        with lazy:
            actual = v1.Compose(steps)(photo())
        assert torch.equal(actual, v1.Compose(steps)(photo()))


@pytest.mark.parametrize("name", ["resized_crop", "to_tensor"])
def test_a_function_that_a_program_has_replaced_is_always_called(name, monkeypatch):
    original, calls = getattr(v1.functional, name), []

    def counted(*arguments, **named):
        calls.append(name)
        return original(*arguments, **named)

    monkeypatch.setattr(v1.functional, name, counted)
    transform = v1.Compose([v1.RandomResizedCrop(8), v1.ToTensor()])
    with LazyImages(RenderContext()):
        for _ in range(10):
            transform(photo())
    assert len(calls) == 10


def test_two_images_from_one_array_are_not_taken_for_each_other(lazy):
    rows = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)

    def blended(one, other):
        return Image.blend(ImageEnhance.Color(one).enhance(0), other, 0.5).tobytes()

    with lazy:
        actual = blended(*(lazy.image(row, pillow.DecodeOptions()) for row in rows))
    assert actual == blended(*map(Image.fromarray, rows))


def test_a_normalize_may_be_changed_between_samples(lazy):
    transform = v1.Compose([v1.ToTensor(), v1.Normalize([0.5, 0.5, 0.5], [1, 1, 1])])
    for mean in np.linspace(0, 1, 8).tolist():
        transform.transforms[1].mean[1] = mean
        with lazy:
            actual = transform(photo())
        assert torch.equal(actual, transform(photo()))


@pytest.mark.parametrize("finish", [np.array, v1.ToTensor()])
def test_a_difference_gives_pillows_result_and_turns_laziness_off(finish, lazy, monkeypatch):
    monkeypatch.setitem(recorded._FILTERS, Image.LANCZOS, "box")
    with lazy:
        for _ in range(10):  # The first results are past, so only the new kind of call is checked.
            finish(photo().resize((30, 30)))
        waiting = photo().resize((20, 20), Image.LANCZOS)
        with pytest.warns(RuntimeWarning, match="turned lazy images off.*lanczos resize"):
            result = finish(photo().resize((30, 30), Image.LANCZOS))
        assert not is_lazy(photo().convert("RGB"))
    assert np.array_equal(result, finish(photo().resize((30, 30), Image.LANCZOS)))
    assert waiting == photo().resize((20, 20), Image.LANCZOS)
    assert "lanczos resize" in lazy.take_counts().turned_off


def test_a_shortcut_that_draws_differently_is_never_used(lazy, monkeypatch):
    monkeypatch.setattr(transforms.Draws, "below", lambda self, end: 0)
    crop = v1.RandomResizedCrop(16)
    seed(0)
    with lazy:
        actual = [crop(photo()) for _ in range(10)]
    seed(0)
    assert actual == [crop(photo()) for _ in range(10)]


def test_a_call_that_forces_the_pixels_is_reported_with_its_line(lazy):
    def load():
        photo().convert("RGB").split()

    with lazy:
        load()
        np.array(photo())
        np.array(photo().resize((9, 9)))
    counts = lazy.take_counts()
    assert (counts.opened, counts.stayed_lazy) == (3, 1)
    first, second = counts.forced
    assert first[:3] == ("Image.split", __file__, load.__code__.co_firstlineno + 1)
    assert second.call == "numpy.array"


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("upright", [False, True])
def test_a_stored_file_becomes_the_image_that_pillow_would_give(orientation, upright, lazy):
    tags = Image.Exif()
    tags[0x0112] = orientation
    options = pillow.DecodeOptions(exif_orientation=upright)
    for file in make_jpeg(40, 24, exif=tags), make_jpeg(40, 24, "grey", exif=tags):
        with lazy:
            image = lazy.image(file, options)
            assert is_lazy(image)
        expected = pillow.rgb_image(file, options)
        assert (image.size, image.info) == (expected.size, expected.info)
        assert image.tobytes() == expected.tobytes()


def test_a_tensor_is_written_where_the_worker_asks(lazy):
    batch = torch.zeros(2, 3, 90, 120)
    lazy.allocate = lambda *_: batch[1]
    for convert in v1.Compose([v1.ToTensor(), NORMALIZE]), v1.ToTensor():
        with lazy:
            convert(photo())
        assert torch.equal(batch[1], convert(photo()))


def png(mode, **options):
    picture = Image.fromarray(noise(120, 90)).convert("L" if mode == "I;16" else "RGB")
    return encode(picture.convert(mode), "PNG", **options)


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "RGBA", "LA"])
def test_a_png_file_is_converted_and_cropped_in_one_job(mode, lazy, renders):
    def work():
        return np.array(Image.open(io.BytesIO(file)).convert("RGB").crop((3, 4, 50, 20)))

    file = png(mode)
    with lazy:
        result = work()
    assert np.array_equal(result, work())
    assert renders == [("pixels", 2) if mode == "P" else ("file", 1)]
    assert lazy.take_counts().stayed_lazy == 1


@pytest.mark.parametrize("upright", [False, True])
def test_a_stored_png_file_becomes_the_image_that_pillow_would_give(upright, lazy):
    tags, options = Image.Exif(), pillow.DecodeOptions(exif_orientation=upright)
    tags[0x0112] = 6
    files = [png(mode, exif=tags) for mode in ("RGB", "L", "P", "RGBA", "LA", "1", "I;16")]
    for file in *files, png("P", transparency=3), png("RGB", transparency=(1, 2, 3), exif=tags):
        with lazy:
            image = lazy.image(file, options)
        expected = pillow.rgb_image(file, options)
        assert (image.size, image.info) == (expected.size, expected.info)
        assert image.tobytes() == expected.tobytes()
    assert lazy.take_counts().declined == ["1-bit PNG", "16-bit PNG"]


def test_a_large_png_file_is_left_to_pillow(lazy, monkeypatch):
    monkeypatch.setattr(lazy_image, "_MAX_PNG_PIXELS", 120 * 90 - 1)
    file = png("RGB")
    with lazy:
        assert not is_lazy(Image.open(io.BytesIO(file)).crop((0, 0, 9, 9)))
        assert not is_lazy(lazy.image(file, pillow.DecodeOptions()))
    assert lazy.take_counts().declined == ["very large image"]


def test_a_new_palette_counts_before_and_after_loading(lazy):
    def work(mode, loads):
        image = Image.open(io.BytesIO(files[mode]))
        image = image.copy() if loads else image
        image.putpalette(bytes(range(255, 0, -1)), "BGR")
        return image.resize((30, 20)).convert("RGB").tobytes()

    files = {mode: png(mode) for mode in "LP"}
    for case in itertools.product("LP", [False, True]):
        with lazy:
            result = work(*case)
        assert result == work(*case)


RECIPES = mask_recipes.Recipes((40, 160), 64)


@pytest.mark.parametrize("way", RECIPES.ways)
def test_an_image_and_its_mask_give_the_same_tensors(way, lazy):
    def work():
        seed(0)
        pairs = ((photo().convert("RGB"), Image.open(io.BytesIO(mask))) for _ in range(8))
        return [tensor for pair in pairs for tensor in RECIPES.ways[way](*pair)]

    mask = png("P")
    with lazy:
        results = work()
    for result, expected in zip(results, work(), strict=True):
        assert (type(result), result.dtype) == (type(expected), expected.dtype)
        assert torch.equal(result, expected)
    assert not lazy.turned_off
    assert lazy.take_counts().stayed_lazy == 16


def test_a_compose_on_tensors_is_one_job_for_the_image_and_one_for_the_mask(lazy, renders):
    moves = [v2.Resize(200), v2.RandomHorizontalFlip(1), v2.RandomCrop(64)]
    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.5])]
    compose = v2.Compose([v2.ToImage(), *moves, *floats])
    with lazy:
        compose(photo(), tv_tensors.Mask(noise(120, 90)[..., 0].copy()))
        compose(photo())
    assert renders == [("file", 3), ("pixels", 3), ("file", 3)]


def test_a_transform_of_the_users_is_given_real_tensors(lazy):
    seen = []

    def look(image, mask):
        seen.append((image.numpy().copy(), mask.numpy().copy()))
        return image, mask

    compose = v2.Compose([v2.ToImage(), v2.Resize(50), look, v2.Resize(20)])
    mask = tv_tensors.Mask(noise(120, 90)[..., 0].copy())
    with lazy:
        compose(photo(), mask)
    compose(photo(), mask)
    assert all(map(np.array_equal, *seen))


def test_a_method_that_a_program_has_set_is_given_real_tensors(lazy):
    resize, devices = v2.Resize(20), []
    resize.check_inputs = lambda inputs: devices.append(inputs[0].device.type)
    with lazy:
        v2.Compose([v2.ToImage(), resize])(photo())
    assert devices == ["cpu"]


def test_a_mask_that_becomes_an_image_gets_a_channel(lazy):
    compose = v2.Compose([v2.Resize((20, 30)), v2.ToPureTensor(), v2.ToImage()])
    with lazy:
        photo()
        assert compose(tv_tensors.Mask(noise(120, 90)[..., 0].copy())).shape == (1, 20, 30)


def test_a_crop_of_a_mask_is_still_a_view_of_it(lazy):
    mask = tv_tensors.Mask(torch.zeros(90, 120, dtype=torch.uint8))
    with lazy:
        _, cropped = v2.Compose([v2.Resize(90), v2.CenterCrop(10)])(photo(), mask)
    cropped += 1
    assert mask.sum() == 100


def test_a_difference_in_a_mask_gives_torchs_result(lazy, monkeypatch):
    def wrong_flip(source):
        result = deferred._flip(source, "horizontal_flip")
        result.node.ops.clear()
        return result

    monkeypatch.setitem(deferred._KERNELS, "horizontal_flip", wrong_flip)
    mask = tv_tensors.Mask(noise(120, 90)[..., 0].copy())
    with lazy, pytest.warns(RuntimeWarning, match="turned lazy images off.*flip of a Mask"):
        _, flipped = v2.Compose([v2.RandomHorizontalFlip(1)])(photo(), mask)
    assert torch.equal(flipped, mask.flip(-1))
