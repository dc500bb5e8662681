"""Random programs of Pillow and torchvision calls give the same results with lazy images.

Each program is a function of its seed. For a long run, set STOKER_LAZY_SECONDS to the CPU seconds
that each test should take, and STOKER_LAZY_SEED to the first seed.
"""

import copy
import hashlib
import io
import itertools
import os
import pickle
import random
import re
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat
from support import SUBSAMPLINGS, encode, make_jpeg, noise
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

sys.path.append(str(Path(__file__).parents[2]))

from fuzz.odd_pngs import odd_png
from stoker._transforms.lazy import LazyImages
from stoker._transforms.render import RenderContext

SECONDS = float(os.environ.get("STOKER_LAZY_SECONDS", 0))
FIRST_SEED = int(os.environ.get("STOKER_LAZY_SEED", 0))
MAX_PIXELS = 600_000
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def digest(data):
    return hashlib.md5(data).hexdigest()


def describe(value):
    """Returns all that a program can see of a value, in a form that compares."""
    if isinstance(value, Image.Image):
        header = [getattr(value, name, None) for name in ("format", "filename", "layer", "tile")]
        look = type(value), value.mode, value.size, repr(value.info), repr(header)
        colours = value.palette and (value.palette.mode, bytes(value.palette.palette))
        return *look, colours, digest(value.tobytes()), value.getpalette(), value.readonly
    if isinstance(value, torch.Tensor):
        strides = [step for step, side in zip(value.stride(), value.shape, strict=True) if side > 1]
        data = value.as_subclass(torch.Tensor).double().numpy().tobytes()
        return type(value), value.dtype, value.shape, strides, digest(data)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.flags.writeable, digest(value.tobytes())
    if isinstance(value, (list, tuple)):
        return [describe(item) for item in value]
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    return repr(value)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {re.sub('0x[0-9a-fA-F]+', '', str(error))}"


class Program:
    """Opens files, and makes random calls on the images that it has so far."""

    def __init__(self, seed, paths):
        self.rng, self.paths = random.Random(seed), paths
        self.images, self.accessors, self.log = [], [], []
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)

    def kinds(self):
        kinds = [self.geometry] * 4 + [self.colour] * 3 + [self.library] * 4
        return kinds + [self.to_tensor] * 2 + [self.unrecorded, self.in_place, self.look]

    def run(self):
        kinds = self.kinds()
        for _ in range(self.rng.randint(2, 14)):
            if not self.images or self.rng.random() < 0.07:
                name, result = "open", outcome(self.open)
            else:
                image = self.images[-1] if self.rng.random() < 0.7 else self.one(*self.images)
                name, call = self.one(*self.one(*kinds)(image).items())
                result = outcome(call)
            if isinstance(result, Image.Image):
                known = [number for number, kept in enumerate(self.images) if kept is result]
                self.log.append((name, type(result), result.mode, result.size, known))
                if 0 < result.width * result.height <= MAX_PIXELS:
                    self.images.append(result)
            else:
                self.log.append((name, outcome(describe, result)))
        self.images = [image for image in self.images if self.rng.random() < 0.4] + self.images[-1:]
        self.look_at(self.images[:: self.one(-1, 2, 100)])
        self.log.append(("generators", random.random(), torch.rand(1).item()))

    def look_at(self, images):
        self.log += [("image", outcome(describe, image)) for image in images]

    def finish(self):
        self.look_at(self.images)
        self.log += [("access", outcome(access.__getitem__, (0, 0))) for access in self.accessors]
        return self.log

    def one(self, *choices):
        return self.rng.choice(choices)

    def open(self):
        path, way = self.one(*self.paths), self.rng.randrange(9)
        if way < 2:
            return Image.open(path if way else str(path))
        if way < 4:
            return Image.open(io.BytesIO(path.read_bytes()))
        if way == 4:
            with Image.open(path) as image:
                self.one(image.load, image.load, image.getexif)()
            return image
        with open(path, "rb") as file:
            image = Image.open(file)
            return image if way == 5 and self.rng.random() < 0.2 else image.convert("RGB")

    def size(self):
        side = lambda: self.one(self.rng.randint(1, 90), self.rng.randint(1, 9), 32)  # noqa: E731
        return self.one(
            *[(side(), side())] * 12, [side(), side()], (0, 5), (4.0, 4), (np.int64(7), 9)
        )

    def box(self, image):
        def span(side):
            low, high = sorted(self.rng.randint(0, side) for _ in range(2))
            spans = (low - 5, high + 7), (low + 0.5, high + 1.5), (high, low), (side + 3, side + 9)
            return self.one(*[(low, high + 1)] * 8, (0, side), (0, side), *spans)

        (left, right), (top, bottom) = span(image.width), span(image.height)
        return left, top, right, bottom

    def fill(self):
        return self.one(None, 0, 128, (9, 99, 199), (7,), "red", 70000, (1, 2, 3, 4), (300, 0, -1))

    def factor(self):
        return self.one(*[self.rng.uniform(0, 2)] * 6, 0, 1, 1.0, -0.7, 40.5, np.float32(0.3))

    def geometry(self, image):
        one, uniform, fill = self.one, self.rng.uniform, self.fill()
        size, box, resample = self.size(), self.box(image), one(None, *range(6), 2, 3, 9)
        warp = one(0, 2, 3, 0, 2, 3, 1)
        angle = one(uniform(-400, 400), uniform(-30, 30), 0, 90, 180, 270, 45)
        slant = [1, uniform(-0.4, 0.4), one(0, uniform(-9, 9)), 0, 1, one(0, 3, 0.5)]
        matrix = one([uniform(-1.5, 1.5) for _ in range(6)], slant, (2, 0, -3, 0, 0.5, 1))
        centre, shift = one(None, None, (3, 4.5)), one(None, None, (2, -1))
        return {
            "copy": image.copy,
            "crop": lambda: image.crop(one(box, box, list(box), None)),
            "resize": lambda: image.resize(one(size, size, image.size), resample),
            "resize by name": lambda: image.resize(size=size, resample=Image.Resampling.BILINEAR),
            "resize a box": lambda: image.resize(size, resample, box),
            "keep a box": lambda: image.resize((box[2] - box[0], box[3] - box[1]), resample, box),
            "transpose": lambda: image.transpose(one(*Image.Transpose, 7)),
            "rotate": lambda: image.rotate(angle, warp, one(0, 1), centre, shift, fill),
            "affine": lambda: image.transform(size, Image.AFFINE, matrix, warp, fillcolor=fill),
            "expand": lambda: ImageOps.expand(image, one(3, (1, 4), (0, 2, 5, 1), -1), fill or 0),
            "pad": lambda: ImageOps.pad(image, size, color=fill, centering=(uniform(-1, 2), 0.5)),
            "fit": lambda: ImageOps.fit(image, size, resample, one(0, 0.1)),
            "contain": lambda: one(ImageOps.contain, ImageOps.cover)(image, size),
            "mirror": lambda: one(ImageOps.mirror, ImageOps.flip)(image),
            "exif_transpose": lambda: ImageOps.exif_transpose(image),
        }

    def colour(self, image):
        one, factor, bands = self.one, self.factor(), len(image.getbands())
        enhancer = getattr(ImageEnhance, one("Brightness", "Contrast", "Color", "Sharpness"))
        table = [self.rng.randrange(256) for _ in range(256 * bands)]
        radius = one(self.rng.uniform(0, 3), self.rng.uniform(0, 3), 0, 2, 25, (1, 2))

        def enhance_after_a_change():
            made = enhancer(image)
            image.putpixel((0, 0), 200)
            return made.enhance(factor)

        return {
            "convert": lambda: image.convert(one("RGB", "RGB", "L", "L", None)),
            "enhance": lambda: enhancer(image).enhance(factor),
            "enhance twice": lambda: [
                made.enhance(x) for made in [enhancer(image)] for x in (0.5, 2)
            ],
            "enhance after a change": enhance_after_a_change,
            "blur": lambda: image.filter(ImageFilter.GaussianBlur(radius)),
            "table": lambda: image.point(one(table, table[:256], np.array(table))),
            "function": lambda: image.point(lambda level: level * factor - random.random()),
            "solarize": lambda: ImageOps.solarize(image, one(128, 0, 256, 77.5)),
            "posterize": lambda: ImageOps.posterize(image, self.rng.randint(0, 9)),
            "levels": lambda: one(ImageOps.invert, ImageOps.equalize, ImageOps.grayscale)(image),
            "autocontrast": lambda: ImageOps.autocontrast(image, *one((), (), (2,))),
        }

    def library(self, image):
        one, T = self.one, self.one(v1, v2)
        mode = one(*map(v1.InterpolationMode, ("nearest", "bilinear", "bicubic", "lanczos", "box")))
        ratio, side = one((0.75, 4 / 3), (3, 4), [0.1, 0.2]), self.rng.randint(1, 70)
        border = one("constant", "edge", "reflect", "symmetric")
        makers = {
            "RandomResizedCrop": lambda: T.RandomResizedCrop(side, ratio=ratio, interpolation=mode),
            "Resize": lambda: T.Resize(one(side, (side, 20), [side]), mode, one(None, None, 80)),
            "CenterCrop": lambda: T.CenterCrop(one(side, (9, side))),
            "RandomCrop": lambda: T.RandomCrop(
                side, one(None, 4), one(False, True), one(0, 0, 9), one("constant", border)
            ),
            "Pad": lambda: T.Pad(one(2, [1, 3], (4, 0, 1, 2), -1, [50]), one(0, (1, 2, 3)), border),
            "flip": lambda: one(T.RandomHorizontalFlip, T.RandomVerticalFlip)(one(0.5, 1)),
            "ColorJitter": lambda: T.ColorJitter(0.4, one(0, 0.8), 0.4, one(0, 0.1, 0.5)),
            "grey": lambda: one(T.RandomGrayscale(0.7), T.Grayscale(one(1, 3))),
            "GaussianBlur": lambda: T.GaussianBlur(one(3, 9, (5, 7), 23)),
            "RandomAffine": lambda: T.RandomAffine(30, (0.1, 0.1), (0.8, 1.2), 10, mode, 50),
            "RandomRotation": lambda: T.RandomRotation(180, mode, one(False, True)),
            "RandomPerspective": lambda: T.RandomPerspective(p=1),
            "policy": lambda: one(T.RandAugment, T.TrivialAugmentWide, T.AutoAugment)(),
            "effect": lambda: one(T.RandomSolarize(99, 1), T.RandomAdjustSharpness(2, 1)),
            "gamma": lambda: lambda image: T.functional.adjust_gamma(image, 0.7),
            "FiveCrop": lambda: T.FiveCrop(min(image.size) // 2 + 1),
            "timm": lambda: timm.data.rand_augment_transform("rand-m9-n3-mstd0.5-inc1", {}),
        }

        def nested(depth=0):
            steps = [one(*makers.values())() for _ in range(self.rng.randint(1, 3))]
            if depth < 2:
                steps.insert(one(0, 1), one(nested, lambda _: ImageOps.mirror)(depth + 1))
            return T.RandomApply(steps, 0.7) if depth and one(False, True) else T.Compose(steps)

        composed = {f"Compose {number}": nested for number in range(8)}
        return {name: lambda make=make: make()(image) for name, make in (makers | composed).items()}

    def to_tensor(self, image):
        one = self.one
        numbers = one((MEAN, STD), ([0.5], [0.5]), (torch.tensor(MEAN), np.array(STD)), (MEAN, [0]))
        dtype = one(torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.int16)
        first = [v1.ToTensor(), v1.Normalize(*numbers, inplace=one(False, True))]
        second = [v1.PILToTensor(), v1.ConvertImageDtype(dtype), v1.Normalize(*numbers)]
        third = [one(v2.ToImage, v2.PILToTensor)(), v2.ToDtype(dtype, scale=one(True, True, False))]
        third += [v2.Normalize(*numbers), v2.ToPureTensor()]
        steps = one(first, second, third)[: one(1, 2, 4, 4)]

        def one_by_one():
            value = image
            for step in steps:
                value = step(value)
            return value

        return {
            "Compose": lambda: one(v1, v2).Compose([v1.RandomHorizontalFlip(), *steps])(image),
            "one by one": one_by_one,
            "array": lambda: one(np.array, np.asarray)(image),
            "through an array": lambda: Image.fromarray(np.array(image)[1:, :: one(1, -1)]),
        }

    def unrecorded(self, image):
        one, other = self.one, self.one(*self.images)
        return {
            "other mode": lambda: image.convert(one("RGBA", "P", "HSV", "F", "1", "CMYK", "?")),
            "filter": lambda: image.filter(one(ImageFilter.SHARPEN, ImageFilter.BoxBlur(1))),
            "split": lambda: image.split()[0],
            "reduce": lambda: image.reduce(2),
            "reducing_gap": lambda: image.resize((5, 7), reducing_gap=one(1.5, 3, 9)),
            "blend": lambda: Image.blend(image, other, 0.3),
            "difference": lambda: ImageChops.difference(image, other),
            "pickle": lambda: pickle.loads(pickle.dumps(image)),
            "copy module": lambda: one(copy.copy, copy.deepcopy)(image),
            "save": lambda: Image.open(io.BytesIO(encode(image, one("PNG", "JPEG")))),
        }

    def in_place(self, image):
        one, other = self.one, self.one(*self.images)

        def write_through_load():
            self.accessors.append(image.load())
            if one(False, True):
                self.accessors[-1][0, 0] = 77

        return {
            "paste": lambda: image.paste(one(other, 90), (1, 1, 1 + other.width, 1 + other.height)),
            "putpixel": lambda: image.putpixel((0, 0), 200),
            "putalpha": lambda: image.putalpha(100),
            "putpalette": lambda: image.putpalette(bytes(range(48)), one("RGB", "BGR", "RGBA")),
            "draw": lambda: ImageDraw.Draw(image).line((0, 0, 30, 20), "white"),
            "thumbnail": lambda: image.thumbnail((20, 20)),
            "draft": lambda: image.draft(one("L", "RGB"), (16, 16)),
            "exif_transpose in place": lambda: ImageOps.exif_transpose(image, in_place=True),
            "info": lambda: image.info.update(one({"note": [1]}, {"transparency": 0})),
            "new info": lambda: setattr(image, "info", {}),
            "load": write_through_load,
            "close": one(image.close, image.verify),
        }

    def look(self, image):
        other = self.one(*self.images)
        return {
            "read info": lambda: repr(image.info),
            "getexif": lambda: dict(image.getexif()),
            "getpixel": lambda: image.getpixel((0, 0)),
            "statistics": lambda: ImageStat.Stat(image).mean,
            "equality": lambda: image == other,
            "attribute": lambda: getattr(
                image, self.one("quantization", "bits", "n_frames", "text")
            ),
        }


class ProgramWithMasks(Program):
    """Calls v2 on an image and a mask together, as PIL images and as tensors of every layout."""

    def kinds(self):
        return [self.together] * 5 + [self.geometry]

    def mask(self, image):
        one = self.one
        values = noise(*image.size)[..., 0] // one(1, 16)
        makers = [
            lambda: Image.fromarray(values),
            lambda: image.copy() if image.mode == "P" else tv_tensors.Mask(values),
            lambda: tv_tensors.Mask(image),
            lambda: tv_tensors.Mask(values[None]),
            lambda: tv_tensors.Mask(values, dtype=one(torch.int64, torch.int32, torch.bool)),
            lambda: tv_tensors.Mask(values.astype(np.int64) * one(1, 300, -1)),
            lambda: tv_tensors.Mask(torch.tensor(values.T.copy()).T),
            lambda: tv_tensors.Mask(np.stack([values] * one(2, 3))),
            lambda: tv_tensors.BoundingBoxes(
                [[0, 0, 1, 1]], format="XYXY", canvas_size=values.shape
            ),
        ]
        return one(*makers)()

    def move(self):
        one, side = self.one, self.rng.randint(2, 70)
        filters = [*["bilinear"] * 4, "nearest", "bicubic", "nearest-exact", "box"]
        how = {"interpolation": v1.InterpolationMode(one(*filters)), "antialias": one(1, 1, 0) > 0}
        fill = one(0, 7.0, 300, 0.5, {tv_tensors.Mask: 255, "others": one(0, (1, 2, 3), None)})
        border = one("constant", "constant", "constant", "edge")
        makers = [
            lambda: v2.Resize(one(side, (side, 20), (1, side)), **how),
            lambda: v2.RandomResize(side, 2 * side, **how),
            lambda: v2.RandomShortestSize([side, 30], 50, **how),
            lambda: v2.ScaleJitter((side + 20, 50), (0.5, 2), **how),
            lambda: v2.RandomResizedCrop(side, **how),
            lambda: v2.RandomCrop(side, one(None, 3), one(True, True, False), fill, border),
            lambda: v2.RandomCrop(side, pad_if_needed=True, fill=fill),
            lambda: v2.CenterCrop(one(side, (9, 6))),
            lambda: v2.Pad(one(2, [1, 3], (4, 0, 1, 2), -1, 0), fill, border),
            lambda: one(v2.RandomHorizontalFlip, v2.RandomVerticalFlip)(one(0.5, 1)),
            lambda: one(v2.ColorJitter(0.4, 0.4), v2.Identity(), v2.Compose([v2.ToImage()])),
        ]
        return one(*makers)()

    def together(self, image):
        one, floats = self.one, self.one(torch.float32, torch.float32, torch.float16, torch.uint8)
        types = one(floats, {tv_tensors.Mask: torch.int64, "others": floats})
        steps = [self.move() for _ in range(self.rng.randint(1, 4))]
        steps.insert(one(0, 0, 1, 9, 9), one(v2.ToImage(), v2.ToImage(), v2.PILToTensor()))
        ending = [v2.ToDtype(types, one(True, True, False))]
        ending += [v2.Normalize(*one((MEAN, STD), ([0.5], [0.25])), inplace=one(False, True))]
        steps += [*ending, v2.ToPureTensor(), self.move()][: one(0, 1, 2, 3, 3, 4)]
        compose = v2.Compose(steps)

        def one_by_one():
            values = image, self.mask(image)
            for step in steps:
                values = step(*values)
            return values

        return {
            "two inputs": lambda: compose(image, self.mask(image)),
            "in RGB": lambda: compose(image.convert("RGB"), self.mask(image)),
            "a dict": lambda: compose({"image": image, "mask": self.mask(image), "name": "a"}),
            "one input": lambda: compose(image),
            "wrapped": lambda: compose(tv_tensors.Image(image), self.mask(image)),
            "planar": lambda: compose(v2.functional.to_image(np.array(image)), self.mask(image)),
            "one by one": one_by_one,
        }


def check_programs(paths, count, kind=Program):
    lazy, start = LazyImages(RenderContext()), time.process_time()
    for seed in itertools.count(FIRST_SEED):
        if time.process_time() - start > SECONDS and seed >= FIRST_SEED + count:
            break
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            plain = kind(seed, paths)
            plain.run()
            plain.finish()
            with lazy:
                recorded = kind(seed, paths)
                recorded.run()
            recorded.finish()
        assert not lazy.turned_off, f"seed {seed}: {lazy.turned_off}"
        for step, (ours, theirs) in enumerate(zip(recorded.log, plain.log, strict=False)):
            assert ours == theirs, f"seed {seed}, after {[entry[0] for entry in plain.log[:step]]}"
    assert -1 not in lazy.shortcut_checks.values()
    assert lazy.take_counts().stayed_lazy > 0
    print(f"{seed - FIRST_SEED} programs")


@pytest.fixture(autouse=True)
def _needs_lazy_images():
    if reason := LazyImages(RenderContext()).turned_off:
        pytest.skip(reason)


def small_files():
    for number, subsampling in enumerate(SUBSAMPLINGS):
        yield make_jpeg(40 + 13 * number, 90 - 11 * number, subsampling, number)
    yield make_jpeg(64, 48, progressive=True, comment=b"note", dpi=(30, 30))
    for orientation in (1, 3, 6, 7):
        tags = Image.Exif()
        tags[0x0112] = orientation
        yield make_jpeg(50, 37, seed=orientation, exif=tags)
    whole = make_jpeg(70, 70, noisy=True)
    yield from (whole[:-700], whole[:100], whole[:900] + b"\xff\xd3" + whole[900:])
    picture = Image.fromarray(noise(31, 45))
    yield encode(picture.convert("CMYK"))
    yield from (encode(picture.convert(mode), "PNG") for mode in ("RGB", "L", "P", "RGBA"))
    yield encode(picture, "PNG", transparency=(1, 2, 3))


def saved(files, folder):
    for number, data in enumerate(files):
        (folder / f"{number:02}").write_bytes(data)
    return sorted(folder.iterdir())


@pytest.mark.slow
def test_programs_on_small_files(tmp_path):
    check_programs(saved(small_files(), tmp_path), 400)


@pytest.mark.slow
def test_programs_on_png_files_of_every_kind(tmp_path):
    rng = random.Random(FIRST_SEED)
    files = [odd_png(rng) for _ in range(150)]
    check_programs(saved([*files, *(data[:-20] for data in files[:10])], tmp_path), 300)


@pytest.mark.slow
def test_programs_with_masks(tmp_path):
    picture = Image.fromarray(noise(150, 120))
    files = [encode(picture.convert(mode), "PNG") for mode in ("RGB", "L", "P")]
    check_programs(saved([*files, make_jpeg(40, 57)], tmp_path), 60, ProgramWithMasks)


@pytest.mark.slow
def test_programs_on_photos_and_odd_files(shared_data):
    def is_small(path):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            size = outcome(lambda: Image.open(path).size)
        return isinstance(size, str) or size[0] * size[1] <= MAX_PIXELS

    photos = sorted(shared_data.glob("imagenet/*/*"))[::8]
    odd = sorted(path for path in shared_data.glob("odd/**/*") if path.is_file())
    check_programs(list(filter(is_small, photos + odd)), 60)
