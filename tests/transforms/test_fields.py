"""Fields move with their image as in torchvision's v2, and are never left behind."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import MEAN, STD, Calling, plain
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import BoundingBoxes, KeyPoints, Mask

import stoker
from stoker._base import fields
from stoker._base.fields import Fields, Masks, fields_in, on_canvas


def points(size, *shape):
    """Some of them lie outside the image."""
    generator = torch.Generator().manual_seed(size[0])
    return (torch.rand(*shape, 2, generator=generator) * 1.2 - 0.1) * torch.tensor(size[::-1])


def boxes(size, form="XYXY", dtype=torch.float32, **options):
    corners = points(size, 5, 2).sort(1).values.view(5, 4).to(dtype)
    made = BoundingBoxes(corners, format="XYXY", canvas_size=size, **options)
    return F.convert_bounding_box_format(made, new_format=form)


def mask(size, *count, dtype=torch.uint8):
    labels = torch.randint(100, (*count, *size), generator=torch.Generator().manual_seed(size[1]))
    return Mask(labels % 2 if dtype is torch.bool else labels, dtype=dtype)


def all_masks(size):
    dtypes = (torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool, torch.float32)
    return {"instances": mask(size, 5)} | {str(dtype): mask(size, dtype=dtype) for dtype in dtypes}


def all_kinds(size):
    rotated = torch.cat([boxes(size, "CXCYWH"), torch.arange(5.0).view(5, 1) * 30], 1)
    return all_masks(size) | {
        "no instances": mask(size, 0),
        "boxes": boxes(size),
        "labels": torch.arange(5),
        "nested": [{"points": KeyPoints(points(size, 5, 3), canvas_size=size)}, "text"],
        "unclamped": boxes(size, clamping_mode=None),
        "whole": boxes(size, "XYWH", torch.int64),
        "centred": boxes(size, "CXCYWH", torch.float64),
        "rotated": BoundingBoxes(rotated, format="CXCYWHR", canvas_size=size),
    }


class Noise:
    """A user's source of images of several sizes. `target(index, size)` makes their targets."""

    def __init__(self, target, count=6):
        self.target, self.count = target, count

    def __len__(self):
        return self.count

    def record(self, index):
        size = 37 + 6 * index, 70 - 5 * index
        pixels = np.random.default_rng(index).integers(0, 256, (*size, 3), np.uint8)
        return stoker.Record(pixels, self.target(index, size), f"noise-{index}")


def loader_of(data, steps, batch_size=3, **options):
    options = {"seed": 1, "num_workers": 0, **options}
    return stoker.Loader(data, batch_size, transform=steps, **options)


def samples_of(loader):
    return [pair for images, targets in loader for pair in zip(images, targets, strict=True)]


def by_v2(step, draws, sample):
    """Runs v2's own transform, with the random parameters taken from a trace."""
    name = type(step).__name__
    if name == "Compose":
        return in_turn(step.transforms, draws, sample)
    if not name.startswith(("Random", "Scale")):
        return step(*sample)
    drawn_by, drawn = draws.pop(0)
    assert drawn_by == name
    if name == "RandomChoice":
        return by_v2(step.transforms[drawn["index"]], draws, sample)
    if name == "RandomApply":
        return in_turn(step.transforms, draws, sample) if drawn["applied"] else sample
    if name == "RandomOrder":
        return in_turn([step.transforms[index] for index in drawn["order"]], draws, sample)
    if not drawn:  # RandomIoUCrop has left the image as it is.
        return sample
    if "Flip" in name:
        return type(step)(p=int(drawn["applied"]))(*sample)
    fixed = pickle.loads(pickle.dumps(step))
    if "applied" in drawn:
        fixed.p = drawn.pop("applied")
    if "is_within_crop_area" in drawn:
        drawn["is_within_crop_area"] = torch.tensor(drawn["is_within_crop_area"])
    if "coefficients" in drawn:
        del drawn["startpoints"], drawn["endpoints"]
    fixed.make_params = lambda inputs: (
        step.make_params(inputs) | drawn if name == "RandomCrop" else drawn
    )
    return fixed(*sample)


def in_turn(steps, draws, sample):
    for step in steps:
        sample = by_v2(step, draws, sample)
    return sample


def attributes(target):
    return fields.map_fields(target, lambda _, value: (vars(value), plain(value)))


def assert_native_and_equal_to_v2(source, steps, **options):
    loader = loader_of(source, steps, **options)
    assert ": Python" not in loader.explain()
    traces = [trace for step in range(len(loader)) for trace in loader.trace(0, step)]
    for (image, target), trace in zip(samples_of(loader), traces, strict=True):
        record = source.record(trace.index)
        sample = Image.fromarray(record.image), record.target
        for step in steps:
            sample = by_v2(step, trace.draws, sample)
        assert torch.equal(image, F.to_image(sample[0]))
        assert plain(attributes(target)) == plain(attributes(sample[1]))


FILL = {Mask: 99, "others": (1, 2, 3)}
FLIPS = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
PIPELINES = {
    "resized crop": [v2.RandomResizedCrop((30, 40)), *FLIPS],
    "resize": [v2.Resize(83, max_size=120), *FLIPS, v2.Resize((17, 29))],
    "exact resize": [v2.Resize((51, 23), InterpolationMode.NEAREST_EXACT), v2.Pad(2, fill=FILL)],
    "padded crop": [v2.RandomCrop(52, padding=(1, 2), pad_if_needed=True, fill=FILL), *FLIPS],
    "two fills": [v2.Pad((1, 2, 3, 4), fill=7), v2.Resize(50), v2.Pad((5, -3), fill=FILL)],
    "centre crop": [v2.Pad(1, fill=9), v2.CenterCrop((58, 55)), v2.Grayscale(3)],
    "containers": [
        v2.RandomApply([v2.Pad(4, fill=FILL)]),
        v2.RandomChoice([v2.CenterCrop(60), v2.Resize(20), v2.RandomHorizontalFlip()]),
    ],
    "target steps": [
        v2.RandomCrop(24),
        v2.ClampKeyPoints(),
        v2.Resize(31),
        v2.ToImage(),
        v2.ToDtype({Mask: torch.int64, "others": None}),
        v2.RandomHorizontalFlip(),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPELINES)
def test_every_kind_follows_native_steps_as_in_v2(name):
    assert_native_and_equal_to_v2(Noise(lambda _, size: all_kinds(size)), PIPELINES[name])


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
def test_masks_follow_every_mode_of_padding(mode):
    steps = [v2.Pad(2, fill=7), v2.RandomCrop(40, padding=(9, 4, 3, 6), padding_mode=mode)]
    assert_native_and_equal_to_v2(Noise(lambda _, size: all_masks(size)), steps)


def test_a_target_may_be_a_bare_mask():
    source = Noise(lambda _, size: mask(size))
    assert_native_and_equal_to_v2(source, PIPELINES["resized crop"], num_workers=2)


class Ramps:
    """Images of three rows and of many widths, with masks that number the columns."""

    def __len__(self):
        return 60

    def record(self, index):
        width = 1 + index**3 % 1333
        ramp = torch.arange(width, dtype=torch.int16).repeat(5, 3, 1)
        return stoker.Record(np.zeros((3, width, 3), np.uint8), [Mask(ramp[0]), Mask(ramp)])


@pytest.mark.parametrize("mode", [InterpolationMode.BILINEAR, InterpolationMode.NEAREST_EXACT])
@pytest.mark.parametrize("size", [(2, 42), (3, 125), (3, 126), (2, 800)])
def test_masks_are_resized_as_in_v2_at_any_size(size, mode):
    step = v2.Resize(size, mode)
    for index, (_, made) in enumerate(samples_of(loader_of(Ramps(), step, 60))):
        assert all(map(torch.equal, made, step(Ramps().record(index).target)))


@pytest.mark.parametrize(("dtype", "label"), [(torch.uint16, 65535), (torch.int64, 2**40 + 1)])
def test_wide_labels_keep_their_values(dtype, label):
    source = Noise(lambda _, size: Mask(torch.full(size, label, dtype=dtype)))
    for _, target in samples_of(loader_of(source, PIPELINES["resized crop"])):
        assert (target.dtype, np.unique(target.numpy()).tolist()) == (dtype, [label])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_fields_turn_with_the_exif_orientation(orientation):
    stored = Image.fromarray(np.arange(35, dtype=np.uint8).reshape(5, 7))
    target = Mask(stored), KeyPoints([[2, 1]], canvas_size=(5, 7))
    stored.getexif()[0x0112] = orientation
    upright = F.pil_to_tensor(ImageOps.exif_transpose(stored))
    turned, ((x, y),) = on_canvas(target, tuple(upright.shape[1:]), orientation)
    assert torch.equal(turned, upright)
    assert upright[0, y, x] == stored.getpixel((2, 1))


class Heat(tv_tensors.TVTensor):
    pass


@F.register_kernel(F.horizontal_flip, Heat)
def flip_heat(heat):
    return heat.flip(-1).as_subclass(Heat)


@pytest.mark.parametrize(
    ("target", "step", "reason"),
    [
        (mask, v2.RandomChoice([v2.Pad(1, fill=5), v2.CenterCrop(99)], [1, 0]), "one fill value"),
        (lambda size: mask(size).as_subclass(Heat), v2.RandomHorizontalFlip(1), "custom TVTensors"),
        (
            lambda size: (boxes(size), tv_tensors.Video(mask(size, 1, 1))),
            v2.RandomVerticalFlip(1),
            "videos in the target",
        ),
        (
            lambda size: [tv_tensors.Image(mask(size, dtype=torch.float32)), boxes(size)],
            v2.RandomVerticalFlip(1),
            "1 x H x W float32",
        ),
    ],
)
def test_a_step_that_a_field_cannot_follow_runs_in_python(target, step, reason):
    source = Noise(lambda _, size: target(size))
    loader = loader_of(source, step)
    assert reason in loader.explain()
    for index, (_, made) in enumerate(samples_of(loader)):
        record = source.record(index)
        assert plain(made) == plain(step(Image.fromarray(record.image), record.target)[1])


def late_mask(first):
    def target(index, size):
        return first(size) | ({"parts": mask(size, 2)} if index in (2, 4) else {})

    return Noise(target)


FIRST_TARGETS = [lambda size: {"boxes": boxes(size)}, lambda _: {"label": 1}]


@pytest.mark.parametrize("first", FIRST_TARGETS)
def test_a_later_field_moves_with_the_same_parameters(first):
    collate = stoker.detection.Collate()
    assert_native_and_equal_to_v2(late_mask(first), PIPELINES["padded crop"], collate_fn=collate)


@pytest.mark.parametrize("first", FIRST_TARGETS)
def test_a_later_field_follows_the_python_steps_too(first):
    steps = [v2.RandomHorizontalFlip(1), v2.JPEG(50), v2.RandomVerticalFlip(1)]
    source = late_mask(first)
    samples = samples_of(loader_of(source, steps, collate_fn=stoker.detection.Collate()))
    assert torch.equal(samples[4][1]["parts"], source.record(4).target["parts"].flip(-1, -2))


def test_a_later_field_changes_neither_the_plan_nor_a_resumed_run():
    def make(source=None):
        return loader_of(source or late_mask(FIRST_TARGETS[0]), PIPELINES["resized crop"], 2)

    explained = (whole := make()).explain()
    batches = iter(whole)
    seen = [next(batches), next(batches)]
    (resumed := make()).load_state_dict(whole.state_dict())
    assert plain(list(resumed)) == plain(list(batches))
    assert plain(whole.batch_at(0, 0)) == plain(seen[0])
    assert whole.explain() == explained
    uniform = make(Noise(lambda _, size: FIRST_TARGETS[0](size)))
    assert torch.equal(uniform.batch_at(0, 1)[0], seen[1][0])


@pytest.mark.parametrize(
    ("first", "step"),
    [
        (FIRST_TARGETS[0], v2.Pad(2, fill=(1, 2, 3))),
        (FIRST_TARGETS[1], v2.RandAugment()),
        (FIRST_TARGETS[1], v2.FiveCrop(9)),
    ],
)
def test_a_later_field_that_cannot_follow_the_plan_is_refused(first, step):
    message = rf"noise-2.*'parts'.*{type(step).__name__}.*give that sample the field"
    with pytest.raises(stoker.DataError, match=message):
        list(loader_of(late_mask(first), [v2.Resize((20, 20)), step]))


def test_a_mask_of_another_size_is_refused():
    source = Noise(lambda index, size: mask((9, 8) if index == 1 else size))
    with pytest.raises(stoker.DataError, match=r"noise-1.*annotations are for 8 x 9"):
        list(loader_of(source, v2.Resize(20)))


def test_a_mask_after_the_label_goes_with_its_image():
    pixels = torch.arange(16.0).view(1, 4, 4)
    data = Calling(1, lambda _: (pixels, 7, Mask(pixels)))
    ((images, labels, masks),) = loader_of(data, v2.RandomHorizontalFlip(1))
    assert (images.tolist(), labels.tolist()) == (masks.tolist(), [7])
    assert torch.equal(images[0], pixels.flip(-1))


class Squares:
    """A white square in each black image, with its box. Every third sample also has its mask."""

    def __len__(self):
        return 8

    def record(self, index):
        pixels = np.zeros((80, 90, 3), np.uint8)
        pixels[30 + index : 50, 35 : 52 + index] = 255
        box = [[35.0, 30 + index, 52 + index, 50]]
        target = {"boxes": BoundingBoxes(box, format="XYXY", canvas_size=(80, 90))}
        if index % 3 == 2:
            target["masks"] = Mask(pixels[None, :, :, 0] // 255)
        return stoker.Record(pixels, target, str(index))


def flip_both(image, annotations_of_any_name=None):
    return v2.RandomVerticalFlip(1)(image, annotations_of_any_name)


@pytest.mark.parametrize(
    "step",
    [
        v2.RandomResizedCrop(80, scale=(0.7, 1)),
        v2.RandomOrder([v2.Pad((9, 1)), v2.RandomHorizontalFlip(1)]),
        v1.RandomCrop(70, padding=3),
        v2.RandomZoomOut(side_range=(1, 1.5)),
        v2.ScaleJitter((80, 80), (0.8, 1.2)),
        v2.RandomAffine(0, translate=(0.2, 0.2)),
        flip_both,
        lambda *both: flip_both(*both),
        lambda image, target: (ImageOps.autocontrast(image), target),
    ],
)
def test_fields_stay_on_their_object_whatever_the_step(step):
    loader = loader_of(Squares(), [FLIPS[0], step, FLIPS[1]], 4)
    samples = samples_of(loader)
    assert sum("masks" in target for _, target in samples) == 2
    for image, target in samples:
        found = masks_to_boxes(image[:1] > 127)
        assert (found + torch.tensor([0, 0, 1, 1]) - target["boxes"]).abs().max() <= 1
        if "masks" in target:
            assert (masks_to_boxes(target["masks"]) - found).abs().max() <= 1
    assert plain(loader.batch_at(0, 0)[1]) == plain([target for _, target in samples[:4]])


def as_dataset(source):
    records = [source.record(index) for index in range(len(source))]
    return Calling(len(records), lambda i: (Image.fromarray(records[i].image), records[i].target))


@pytest.mark.parametrize(
    "step",
    [
        v1.RandAugment(),
        v1.Pad(2, padding_mode="edge"),
        v1.Lambda(ImageOps.mirror),
        v2.Lambda(ImageOps.mirror, Image.Image),
        v1.RandomApply([ImageOps.flip], 0.001),
        ImageOps.mirror,
        lambda image: image.resize((9, 9)),
        lambda image, target=None: image.rotate(180),
        lambda *images: images[0].rotate(180),
    ],
)
@pytest.mark.parametrize("data", [Squares(), as_dataset(Squares())], ids=["source", "dataset"])
def test_a_function_of_the_image_alone_is_refused(data, step):
    with pytest.raises(ValueError, match=r"lambda image, target: \(step\(image\), target\)"):
        list(loader_of(data, step))


def test_steps_that_are_known_to_move_no_pixels_need_not_take_the_target():
    steps = [
        flip_both,
        v1.RandomApply([v1.ColorJitter(0.1)]),
        stoker.ops.Cutout(2),
        v1.ToTensor(),
        v1.Normalize(MEAN, STD),
        v1.RandomErasing(value="random"),
    ]
    (_, target), *_ = samples_of(loader_of(Squares(), steps))
    assert target["boxes"].tolist() == [[35, 30, 52, 50]]


def test_fields_are_values():
    found = fields_in({"boxes": boxes((9, 9)), "more": [{"parts": mask((9, 9))}], "label": 3})
    assert found == Fields.of(boxes=fields.Boxes) | Fields.of(parts=Masks)
    assert {pickle.loads(pickle.dumps(found))} == {found}
    assert found.describe() == "boxes, 'parts' (masks)"
    assert not any(map(fields_in, [3, {"boxes": torch.ones(1, 4)}, Image.new("L", (2, 2))]))
