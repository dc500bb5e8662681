"""Masks and second images go through the core, and come out as torchvision's v2 makes them."""

import functools
import itertools
import math
import random
import shutil
import zipfile

import numpy as np
import pytest
import torch
from annotated_data import write_masks
from PIL import Image, ImageOps
from pycocotools import mask as coco_masks
from support import MEAN, STD, encode, make_jpeg, noise, plain, resumed
from test_fields import Noise, boxes, by_v2, loader_of, mask, points, samples_of
from torch.utils.data import ConcatDataset, Subset, default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import KeyPoints, Mask

import stoker
from stoker._base.fields import Fields, fields_in
from stoker._base.paired import parts_of
from stoker._codecs.masks import LabelTable, decode_mask
from stoker._sources.field_files import ImageFile, MaskFile
from stoker._sources.shapes import Shapes
from stoker._sources.stored import FileSource

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")  # from pycocotools

NEAREST, EXACT = InterpolationMode.NEAREST, InterpolationMode.NEAREST_EXACT
FILL = {Mask: 255, tv_tensors.Image: 9, "others": (1, 2, 3)}
TO_FLOATS = [
    v2.ToImage(),
    v2.ToDtype({tv_tensors.Image: torch.float32, Mask: torch.int64, "others": None}, scale=True),
    v2.Normalize(MEAN, STD),
]
SEGMENTATION = [
    v2.RandomResize(20, 70),
    v2.RandomHorizontalFlip(),
    v2.RandomCrop(40, pad_if_needed=True, fill=FILL),
]


class Files(FileSource):
    """JPEG files of several sizes. `make(folder, size)` gives a target and what it stands for."""

    def __init__(self, root, make, count=4, **saving):
        self.root, self.paths, self.targets, self.wanted = str(root), [], [], []
        for index in range(count):
            height, width = 37 + 6 * index, 70 - 5 * index
            (folder := root / str(index)).mkdir()
            self.paths.append(saved(folder / "image.jpg", make_jpeg(width, height, **saving)))
            target, wanted = make(folder, (height, width))
            self.targets.append(target)
            self.wanted.append(wanted)
        self.fields = fields_in(self.targets[0]) or Fields()

    def __len__(self):
        return len(self.paths)

    def locate(self, rows):
        return [self.paths[row] for row in rows], [self.targets[row] for row in rows]

    def sample(self, index):
        return Image.open(self.paths[index]).convert("RGB"), self.wanted[index]


def saved(path, data):
    path.write_bytes(data)
    return str(path)


def palette_file(folder, size):
    picture = Image.fromarray(mask(size).numpy())
    picture.putpalette(bytes(range(255, -1, -1)) * 3)
    return MaskFile(saved(folder / "palette.png", encode(picture, "PNG"))), mask(size)


def wide_file(folder, size):
    labels = mask(size, dtype=torch.int32) * 601
    data = encode(labels.numpy().astype(np.uint16), "PNG")
    return MaskFile(saved(folder / "wide.png", data)), Mask(labels)


def image_file(folder, size):
    path = saved(folder / "second.jpg", make_jpeg(*size[::-1], seed=1))
    return ImageFile(path), Image.open(path).convert("RGB")


def segmentations(size, seed=0):
    """Polygons that cross themselves and the border, and both forms of run lengths."""
    rng = np.random.default_rng([seed, *size])

    def polygon():
        corners = rng.uniform(-0.3, 1.3, (rng.integers(3, 12), 2)) * size[::-1]
        return corners.round(rng.integers(3)).ravel().tolist()

    pixels = (rng.random(size) < 0.2).astype(np.uint8)
    changes = np.flatnonzero(np.diff(pixels.ravel("F"), prepend=0))
    runs = np.diff(changes, prepend=0, append=pixels.size).tolist()
    text = coco_masks.encode(np.asfortranarray(1 - pixels))["counts"].decode()
    by_runs = [{"size": list(size), "counts": counts} for counts in (runs, text)]
    return [[polygon()], [polygon()], [polygon(), polygon(), polygon()], *by_runs]


def by_pycocotools(shape, size):
    if isinstance(shape, list):
        shape = coco_masks.merge(coco_masks.frPyObjects(shape, *size))
    elif isinstance(shape["counts"], list):
        shape = coco_masks.frPyObjects(shape, *size)
    return coco_masks.decode(shape)


def shapes(_, size, seed=0):
    each = segmentations(size, seed)
    masks = np.stack([by_pycocotools(shape, size) for shape in each])
    return Shapes.of([{"segmentation": shape} for shape in each]), Mask(masks)


def in_memory(make):
    return lambda _, size: (make(size), make(size))


def tensor_image(size):
    return F.to_image(noise(*size[::-1], seed=2))


PIXEL_KINDS = {
    "palette file": palette_file,
    "16-bit file": wide_file,
    "polygons and runs": shapes,
    "semantic mask": in_memory(lambda size: mask(size, dtype=torch.int64)),
    "instance masks": in_memory(lambda size: mask(size, 5)),
    "image file": image_file,
    "PIL image": in_memory(lambda size: Image.fromarray(noise(*size[::-1], seed=3))),
    "tensor image": in_memory(tensor_image),
}
KINDS = PIXEL_KINDS | {
    "boxes": in_memory(boxes),
    "labels": in_memory(lambda _: torch.arange(5)),
    "keypoints": in_memory(lambda size: KeyPoints(points(size, 5, 3), canvas_size=size)),
}


def together(kinds):
    def make(folder, size):
        pairs = {name: kind(folder, size) for name, kind in kinds.items()}
        return [{name: pair[side] for name, pair in pairs.items()} for side in (0, 1)]

    return make


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("kinds"), together(KINDS))


@pytest.fixture(scope="module")
def pixel_kinds(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("pixels"), together(PIXEL_KINDS))


@pytest.fixture(scope="module")
def semantic(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("semantic"), palette_file, 7)


def by_torchvision(source, loader, steps, step):
    """Returns the samples of one batch, as v2 makes them with the same parameters."""
    samples = []
    for trace in loader.trace(0, step):
        sample = source.sample(trace.index)
        for own in steps:
            sample = by_v2(own, trace.draws, sample)
        samples.append(sample)
    return samples


@functools.cache
def torch_warps_as_stoker():
    """On other CPUs torch fuses other multiplications, and rounds a rare coordinate otherwise."""
    grid, matrix = torch.linspace(-9, 9, 3000).view(1, -1, 3), torch.linspace(0.1, 1, 6).view(3, 2)
    x, y, z = (grid[0, :, axis, None] * matrix[axis] for axis in range(3))
    is_unfused = torch.equal(grid.bmm(matrix[None])[0], x + y + z)
    return is_unfused and torch.backends.cpu.get_cpu_capability() == "AVX2"


def share_to_match(steps):
    warps = (v2.RandomRotation, v2.RandomAffine, v2.RandomPerspective)
    has_warp = any(isinstance(part, warps) for part in parts_of(steps))
    return 0.99 if has_warp and not torch_warps_as_stoker() else 1


def are_equal(ours, theirs, share=1):
    """A batch has tensors in the place of PIL images."""
    theirs = F.pil_to_tensor(theirs) if isinstance(theirs, Image.Image) else theirs
    forms = [(type(own), own.dtype, own.shape, vars(own)) for own in (ours, theirs)]
    return forms[0] == forms[1] and (ours == theirs).sum() >= int(share * ours.numel())


def assert_fields_equal_v2(source, steps):
    loader = loader_of(source, steps, len(source), collate_fn=stoker.detection.Collate())
    assert ": Python" not in loader.explain()
    wanted, share = by_torchvision(source, loader, steps, 0), share_to_match(steps)
    for (image, target), (their_image, theirs) in zip(samples_of(loader), wanted, strict=True):
        assert torch.equal(image, F.to_image(their_image))
        assert [name for name in theirs if not are_equal(target[name], theirs[name], share)] == []


OPS = {
    "Resize": v2.Resize(83, max_size=120),
    "RandomResize": v2.RandomResize(20, 70),
    "RandomShortestSize": v2.RandomShortestSize([24, 50, 61], 75),
    "ScaleJitter": v2.ScaleJitter((48, 48), (0.2, 2)),
    "RandomResizedCrop": v2.RandomResizedCrop((30, 40)),
    "RandomCrop": v2.RandomCrop(52, padding=(1, 2), pad_if_needed=True, fill=FILL),
    "CenterCrop": v2.CenterCrop((44, 61)),
    "Pad": v2.Pad((1, 2, 3, 4), fill=FILL),
    "RandomZoomOut": v2.RandomZoomOut(FILL, (1, 1.7), p=0.8),
    "RandomIoUCrop": v2.RandomIoUCrop(),
    "RandomHorizontalFlip": v2.RandomHorizontalFlip(),
    "RandomVerticalFlip": v2.RandomVerticalFlip(),
    "RandomRotation": v2.RandomRotation(180, fill=FILL),
    "RandomRotation, expanded": v2.RandomRotation(50, expand=True, fill=FILL),
    "RandomRotation, square": v2.RandomRotation((90, 90), expand=True),
    "RandomRotation, off centre": v2.RandomRotation(30, center=(5, 9)),
    "RandomAffine": v2.RandomAffine(25, (0.2, 0.1), (0.6, 1.5), (-9, 9, -5, 5), fill=FILL),
    "RandomPerspective": v2.RandomPerspective(0.6, 0.8, NEAREST, fill=FILL),
}


@pytest.mark.parametrize("name", OPS)
def test_each_op_moves_each_kind_of_field_as_in_v2(every_kind, name):
    assert_fields_equal_v2(every_kind, [OPS[name]])


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
def test_pixel_fields_follow_each_mode_of_padding(pixel_kinds, mode):
    assert_fields_equal_v2(pixel_kinds, [v2.Pad((9, 4, 3, 6), padding_mode=mode), OPS["Resize"]])


@pytest.mark.parametrize("size", [(51, 23), (77, 93)])
def test_masks_get_the_filter_nearest_exact(tmp_path, size):
    kinds = {name: kind for name, kind in KINDS.items() if name != "tensor image"}
    assert_fields_equal_v2(Files(tmp_path, together(kinds), 2), [v2.Resize(size, EXACT)])


CHAINS = {
    "no steps": [],
    "warps among others": [
        *(OPS[name] for name in ("Pad", "RandomAffine", "RandomResize", "RandomPerspective")),
        v2.RandomCrop(44, pad_if_needed=True, fill=7),
    ],
    "large-scale jitter": [
        *(OPS[name] for name in ("ScaleJitter", "RandomCrop", "RandomHorizontalFlip")),
        v2.RandomCrop(20),
        *TO_FLOATS,
        v2.SanitizeBoundingBoxes(labels_getter=lambda pair: pair[1]["labels"]),
        v2.ToPureTensor(),
    ],
    "a fill that needs the conversion": [
        v2.ToImage(),
        v2.ToDtype({Mask: torch.int64, "others": None}),
        v2.Pad(3, fill={Mask: -100, "others": 0}),
    ],
    "colour, which only images get": [v2.Grayscale(), OPS["CenterCrop"]],
}


@pytest.mark.parametrize("name", CHAINS)
def test_fields_follow_chains_of_ops(every_kind, name, simd):
    assert_fields_equal_v2(every_kind, CHAINS[name])


@pytest.mark.parametrize("step", [v2.Pad(2, {Mask: -1}), v2.RandomRotation(9, fill={Mask: 256})])
def test_a_fill_that_a_mask_cannot_hold_is_named(semantic, step):
    for source in (semantic, Noise(lambda _, size: mask(size))):
        with pytest.raises(stoker.DataError, match=r"uint8, which cannot hold the fill.*ToDtype"):
            list(loader_of(source, step, 1))


def test_small_objects_follow_a_warp_to_a_wide_result(tmp_path):
    def small(_, size):
        squares = [
            [[x, y, x + 4, y, x + 4, y + 3, x, y + 3]] for x, y in [(-2, 9), (30, 0), (50, 33)]
        ]
        each = [*squares, squares[0] + squares[2]]
        masks = Mask(np.stack([by_pycocotools(shape, size) for shape in each]))
        return Shapes.of([{"segmentation": shape} for shape in each]), masks

    steps = [v2.Resize((60, 300)), OPS["RandomAffine"], v2.Pad(70, padding_mode="edge")]
    assert_fields_equal_v2(Files(tmp_path, together({"masks": small})), steps)


def test_a_second_image_gets_the_first_one_s_colour_parameters():
    steps = [v2.RandomResizedCrop(24), v2.ColorJitter(0.5, 0.5, 0.5, 0.2), *TO_FLOATS]
    source = Noise(lambda _, size: None)
    copies = Noise(lambda index, _: [Image.fromarray(source.record(index).image), mask(_)])
    for image, (second, _) in samples_of(loader_of(copies, [*steps, v2.RandomErasing(1)])):
        assert torch.equal(image, second)


def test_a_tensor_image_is_a_field_by_itself():
    source = Noise(lambda index, _: F.to_image(Noise(lambda *_: 0).record(index).image))
    loader = loader_of(source, [v2.RandomCrop(30), v2.RandomHorizontalFlip(), *TO_FLOATS])
    assert ": Python" not in loader.explain()
    assert all(torch.equal(images, seconds) for images, seconds in loader)


def test_a_second_image_of_another_size_is_resized_but_never_cropped():
    source = Noise(lambda _, size: tensor_image((2 * size[0], 2 * size[1])))
    steps = [v2.Resize((20, 30)), v2.CenterCrop(16)]
    for index, (_, second) in enumerate(samples_of(loader_of(source, steps))):
        assert torch.equal(second, v2.Compose(steps)(source.record(index).target))
    with pytest.raises(stoker.DataError, match=r"noise-0.*70 x 37.*target is 140 x 74"):
        list(loader_of(source, v2.CenterCrop(16)))


def test_a_step_of_v1_leaves_a_second_image_s_values_alone():
    source = Noise(lambda _, size: tensor_image(size))
    _, second = samples_of(loader_of(source, [v1.CenterCrop(9), v1.Grayscale(3)]))[0]
    assert torch.equal(second, F.center_crop(source.record(0).target, 9))


@pytest.mark.parametrize("size", [(1, 1), (2, 31), (40, 3), (97, 131)])
def test_shapes_are_painted_as_pycocotools_decodes_them(size):
    for seed in range(40):
        packed, wanted = shapes(None, size, seed)
        assert torch.equal(packed.painted(size), wanted)


def test_polygons_may_be_flat_short_or_far_outside():
    size, rng = (23, 31), np.random.default_rng(0)
    for scale in (0.3, 30, 3000):
        for count in (6, 7, 8, 40):
            for _ in range(15):
                shape = [(rng.integers(-4, 9, count) * scale / 4).tolist()]
                painted = Shapes.of([{"segmentation": shape}]).painted(size)
                assert np.array_equal(painted[0], by_pycocotools(shape, size))


def test_run_lengths_may_be_written_as_floats():
    shape = {"size": [2, 3], "counts": [1.0, 3.0, 2.0]}
    painted = Shapes.of([{"segmentation": shape}]).painted((2, 3))
    assert np.array_equal(painted[0], by_pycocotools(shape, (2, 3)))


def test_any_segmentation_is_painted_or_refused():
    rng, outcomes = random.Random(0), set()
    numbers = [0, 1, 2, 5, 6, -1, 2.5, 65000, 2**31, 2**70, 1e300, math.nan, None, "1", []]

    def some():
        return rng.choices(numbers[: rng.choice([5, 8, 15])], k=rng.randrange(9))

    for _ in range(3000):
        text = "".join(rng.choices("0123156OPo\0~é", k=rng.randrange(9)))
        runs = {"size": rng.choice([[2, 3], some()]), "counts": rng.choice([some(), text, None])}
        shape = rng.choice([[some(), some()], [runs], runs, some(), text, {}])
        packed = Shapes.of([{"id": 7, "segmentation": shape}])
        outcomes.add(bool(packed.problem))
        if packed.problem:
            assert packed.problem.startswith("annotation 7: bad 'segmentation'")
        elif packed.size in ((0, 0), (2, 3)):
            assert packed.painted((2, 3)).max() <= 1
    assert outcomes == {False, True}


def test_real_annotations_are_painted_as_pycocotools_decodes_them(shared_data):
    from pycocotools.coco import COCO

    path = shared_data / "coco" / "annotations" / "instances_val2017.json"
    coco, source = COCO(path), stoker.open(path, masks=True)
    for _, target in samples_of(loader_of(source, None)):
        notes = coco.imgToAnns[target["image_id"]]
        pairs = zip(target["masks"].numpy(), map(coco.annToMask, notes), strict=True)
        assert all(itertools.starmap(np.array_equal, pairs))


def grey(size):
    return Image.fromarray(mask(size).numpy() % 4 * 85)


def paletted(size):
    return grey(size).convert("RGB").quantize(4)


GREYS = LabelTable({(level,) * 3: level // 85 for level in (0, 85, 170, 255)})
FILES = {
    "1 bit": (lambda size: grey(size).convert("1"), {}, None),
    "2 bits": (paletted, {"bits": 2}, None),
    "transparent": (paletted, {"transparency": 1}, None),
    "grey as RGB": (lambda size: grey(size).convert("RGB"), {}, None),
    "grey as RGBA": (lambda size: grey(size).convert("RGBA"), {}, None),
    "grey with alpha": (lambda size: grey(size).convert("LA"), {}, None),
    "mapped": (grey, {}, LabelTable({85: 1, 255: 2})),
    "mapped beyond bytes": (grey, {}, LabelTable({85: 1000}, others=-1)),
    "16 bits, mapped": (lambda size: grey(size).convert("I;16"), {}, LabelTable({85: 1}, 0)),
    "colours": (lambda size: grey(size).convert("RGB"), {}, GREYS),
    "colours of a palette": (paletted, {}, GREYS),
    "TIFF": (grey, {"format": "TIFF"}, None),
}


@pytest.mark.parametrize("name", FILES)
def test_the_core_reads_the_labels_that_pillow_does(tmp_path, name):
    picture, saving, table = FILES[name]

    def make(folder, size):
        data = encode(picture(size), **{"format": "PNG"} | saving)
        return MaskFile(saved(folder / "mask", data), table), Mask(decode_mask(data, table))

    source = Files(tmp_path, make, 2)
    loader = loader_of(source, SEGMENTATION)
    ((_, masks),) = loader
    wanted = [target for _, target in by_torchvision(source, loader, SEGMENTATION, 0)]
    assert plain(masks) == plain(torch.stack(wanted))
    assert ("Pillow" in str(loader.stats())) == (name == "TIFF")


def test_masks_of_8_and_of_16_bits_share_a_batch(tmp_path):
    source = Files(tmp_path, lambda f, size: (wide_file if size[0] > 40 else palette_file)(f, size))
    _, masks = loader_of(source, v2.CenterCrop(9), 4).batch_at(0, 0)
    assert masks.tolist() == [F.center_crop(own, 9).tolist() for own in source.wanted]


@pytest.mark.parametrize("order", [1, -1])
def test_masks_and_labels_in_one_batch_are_named(semantic, photos, order):
    parts = [Subset(data, [0]) for data in (semantic, stoker.open(photos))][::order]
    with pytest.raises(stoker.DataError, match=r"image.jpg .* has a mask.*000.jpg .* has int"):
        list(loader_of(ConcatDataset(parts), v2.Resize((9, 9))))


def in_python(image, target):
    return image, target


@pytest.mark.parametrize(
    ("ending", "options"),
    [
        ([], {}),
        ([], {"num_workers": 2}),
        ([], {"cache": "decoded"}),
        ([], {"exif_orientation": True}),
        ([], {"target_transform": torch.clone}),
        ([], {"collate_fn": default_collate}),
        ([in_python], {}),
        pytest.param([in_python], {"num_workers": 2}, marks=pytest.mark.slow),
    ],
)
def test_batches_of_masks_are_the_same_in_every_mode(semantic, ending, options):
    steps = [*SEGMENTATION, *TO_FLOATS]
    reference = loader_of(semantic, steps, shuffle=True)
    wanted = [default_collate(by_torchvision(semantic, reference, steps, n)) for n in range(3)]

    def make():
        return loader_of(semantic, [*steps, *ending], shuffle=True, **options)

    loader = make()
    epochs = [*loader, *loader]
    for ours, theirs in [
        *zip(epochs, wanted, strict=False),
        (loader.batch_at(1, 1), epochs[4]),
        *zip(resumed(make, 2), epochs, strict=True),
    ]:
        assert all(itertools.starmap(are_equal, zip(ours, theirs, strict=True)))


def test_a_cache_of_finished_samples_keeps_their_masks(tmp_path):
    source = Files(tmp_path, palette_file)
    loader = loader_of(source, v2.CenterCrop(9), 4, cache="transformed")
    for _, masks in [*loader, *loader]:
        assert masks.tolist() == [F.center_crop(own, 9).tolist() for own in source.wanted]
    Image.new("L", (70, 37), 200).save(tmp_path / "0" / "palette.png")
    assert [masks[0].unique().tolist() for _, masks in loader] == [[200]]


@pytest.mark.parametrize(
    ("place", "options"),
    [
        ("stored.zip", {"cache": "decoded"}),
        ("deflated.zip", {"num_workers": 2}),
        ("data.tar", {}),
        ("http", {"cache": "decoded"}),
        pytest.param(
            "http", {"num_workers": 2, "target_transform": torch.clone}, marks=pytest.mark.slow
        ),
    ],
)
def test_masks_in_archives_and_on_servers_equal_local_ones(site, place, options):
    folder, address, _ = site
    root = write_masks(folder / "data")
    if place.endswith("zip"):
        method = zipfile.ZIP_DEFLATED if place == "deflated.zip" else zipfile.ZIP_STORED
        with zipfile.ZipFile(folder / place, "w", method) as archive:
            for file in root.glob("*/*"):
                archive.write(file, file.relative_to(root))
    else:
        shutil.make_archive(folder / "data", "tar", root)
    path = f"{address.rstrip('/')}/data.tar" if place == "http" else folder / place
    local, other = (loader_of(stoker.open(data), SEGMENTATION, **options) for data in (root, path))
    assert plain([*other, *other]) == plain([*local, *local])
    assert "Pillow" not in str(other.stats())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "truncated"),
        (lambda _: encode(grey((9, 8)), "PNG"), "is 8 x 9"),
        (lambda _: encode(noise(65, 43), "PNG"), "in colour"),
        (None, "No such file"),
    ],
)
def test_a_bad_mask_is_named_or_goes_with_its_image(tmp_path, damage, message):
    source, crop = Files(tmp_path, palette_file), v2.CenterCrop(30)
    images, masks = loader_of(source, crop, 4).batch_at(0, 0)
    path = tmp_path / "1" / "palette.png"
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(stoker.DataError, match=rf"1/image.jpg.*1/palette.png.*{message}"):
        list(loader_of(source, crop, 4))
    for mode in ("skip", "replace"):
        loader = loader_of(source, crop, 4, on_error=mode)
        with pytest.warns(match="palette.png"):
            ((our_images, our_masks),) = loader
        rows = [images.tolist().index(image) for image in our_images.tolist()]
        assert (len(rows), 1 in rows) == (3 + (mode == "replace"), False)
        assert torch.equal(our_masks, masks[rows])


def test_a_mask_that_is_edited_between_epochs_is_read_again(tmp_path):
    source = Files(tmp_path, palette_file)
    loader = loader_of(source, v2.CenterCrop(9), 4, num_workers=2)
    list(loader)
    Image.new("L", (70, 37), 200).save(tmp_path / "0" / "palette.png")
    assert [masks[0].unique().tolist() for _, masks in loader] == [[200]]
    Image.new("L", (70, 37), 201).save(tmp_path / "other.png")
    source.targets[0] = MaskFile(str(tmp_path / "other.png"))
    assert [masks[0].unique().tolist() for _, masks in loader] == [[201]]


@pytest.mark.parametrize(
    ("orientation", "cache"), [(1, None), (2, None), (3, "decoded"), (6, "coefficients"), (7, None)]
)
@pytest.mark.parametrize("make", [palette_file, wide_file, shapes])
def test_masks_turn_with_the_exif_orientation(tmp_path, make, orientation, cache):
    (exif := Image.Exif())[0x0112] = orientation
    source = Files(tmp_path, make, 2, exif=exif)
    loader = loader_of(source, v2.CenterCrop((30, 20)), exif_orientation=True, cache=cache)
    samples = samples_of(loader) + samples_of(loader)
    for (_, made), stored in zip(samples, source.wanted * 2, strict=True):
        plane = Image.fromarray(stored.reshape(-1, *stored.shape[-2:])[0].int().numpy())
        plane.getexif()[0x0112] = orientation
        wanted = F.center_crop(ImageOps.exif_transpose(plane), [30, 20])
        assert made.reshape(-1, 30, 20)[0].tolist() == np.array(wanted).tolist()


@pytest.mark.parametrize("start", [[], [in_python]], ids=["native", "python"])
@pytest.mark.parametrize("make", [palette_file, image_file])
def test_fields_follow_aspect_buckets(tmp_path, make, start):
    source = Files(tmp_path, make)
    steps = [*start, stoker.ops.ResizeToBucket(), v2.ToImage()]
    loader = loader_of(source, steps, stoker.AspectBuckets(2, [(16, 28), (24, 24)]))
    for step, (images, made) in enumerate(loader):
        height, width = images.shape[2:]
        for own, trace in zip(made, loader.trace(0, step), strict=True):
            wanted = source.wanted[trace.index]
            ratio = min(F.get_size(wanted)[0] / height, F.get_size(wanted)[1] / width)
            cover = [round(side / ratio) for side in F.get_size(wanted)]
            wanted = F.center_crop(F.resize(wanted, cover), [height, width])
            assert torch.equal(own, wanted if make is palette_file else F.to_image(wanted))


def test_fewer_large_samples_are_made_ahead(semantic):
    def depth(side):
        steps = [v2.Resize((side, side)), *TO_FLOATS]
        explained = loader_of(semantic, steps, 1, num_workers=2).explain()
        return int(explained.partition(" batches ahead")[0].split()[-1])

    assert (depth(224), depth(1024), depth(4096)) == (64, 10, 8)
