"""The pixels and the conditioning of ResizeToBucket, wherever it runs."""

import numpy as np
import pytest
import torch
from coco_data import write_coco
from PIL import Image, ImageOps
from support import Calling, Records, encode, frozen, make_jpeg, noise, pillow_image, plain
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import stoker
from stoker.ops import ResizeToBucket, Views

SIZES = [(16, 40), (24, 32), (32, 32), (40, 16)]
SHAPES = [(90, 31), (64, 49), (33, 35), (9, 30), (51, 50), (200, 9), (32, 32), (41, 28)]
FILES = [make_jpeg(*shape, seed=seed) for seed, shape in enumerate(SHAPES)]
FILES[3] = encode(noise(*SHAPES[3]), "PNG")
IMAGES = Records(FILES)


def bucketed(dataset, steps, **options):
    buckets = stoker.AspectBuckets(2, SIZES)
    return stoker.Loader(dataset, buckets, True, transform=steps, seed=2, **options)


def covering(image, size, filter=Image.BILINEAR):
    scale = max(size[0] / image.height, size[1] / image.width)
    return image.resize((round(image.width * scale), round(image.height * scale)), filter)


def centred(image, size, filter=Image.BILINEAR):
    return F.pil_to_tensor(F.center_crop(covering(image, size, filter), list(size)))


def samples(loader):
    found = [sample for images, targets in loader for sample in zip(images, targets, strict=True)]
    assert len(found) == len(loader.dataset)
    return found


def unchanged(image):
    return image.copy()


@pytest.mark.parametrize("filter", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("before", [[], [unchanged]], ids=["native", "after Python"])
def test_the_pixels_are_pillows_resize_and_a_centred_crop(filter, before):
    loader = bucketed(IMAGES, [*before, ResizeToBucket(interpolation=filter), T.PILToTensor()])
    assert ("written in place" in loader.explain()) == (not before)
    for image, label in samples(loader):
        source = pillow_image(FILES[label])
        assert torch.equal(
            image, centred(source, image.shape[1:], Image.Resampling[filter.upper()])
        )


def test_a_trace_has_the_random_crop():
    loader, corners = bucketed(IMAGES, [ResizeToBucket("random"), T.ToTensor()]), set()
    for epoch in range(3):
        for step, (images, _) in enumerate(loader):
            for image, trace in zip(images, loader.trace(epoch, step), strict=True):
                ((_, drawn),) = trace.draws
                scaled = covering(pillow_image(FILES[trace.index]), image.shape[1:])
                assert drawn.pop("size") == [scaled.height, scaled.width]
                assert torch.equal(image, T.ToTensor()(F.crop(scaled, **drawn)))
                corners.add((trace.index, drawn["top"], drawn["left"]))
    assert len(corners) > 12


def own_dataset(steps):
    return Calling(len(FILES), lambda i: (T.Compose(steps)(pillow_image(FILES[i])), i))


def retrying(steps):
    def load(index):
        while True:
            try:
                return own_dataset(steps)[index]
            except:  # noqa: E722
                index = (index + 1) % len(FILES)

    return Calling(len(FILES), load)


class InBatches(torch.utils.data.Subset):
    def __init__(self, steps):
        super().__init__(own_dataset(steps), range(len(FILES)))

    def __getitems__(self, indices):
        return [self.dataset[index] for index in indices]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda steps: (IMAGES, [*steps, torch.clone]), {"num_workers": 2}),
        (lambda steps: (IMAGES, [unchanged, *steps]), {"num_workers": 2, "lazy_images": False}),
        (lambda steps: (IMAGES, lambda image: T.Compose(steps)(image)), {}),
        (lambda steps: (IMAGES, [T.RandomChoice(steps[:1]), *steps[1:]]), {}),
        (lambda steps: (own_dataset(steps), None), {"num_workers": 2}),
        (lambda steps: (own_dataset([]), steps), {}),
        (lambda steps: (own_dataset([np.array]), steps), {}),
        (lambda steps: (retrying(steps), None), {}),
        (lambda steps: (InBatches(steps), None), {}),
        (
            lambda steps: (IMAGES, steps),
            {"collate_fn": lambda s: torch.utils.data.default_collate(s)},
        ),
        (lambda steps: (IMAGES, steps), {"device": "cpu", "num_workers": 2}),
        (lambda steps: (IMAGES, steps), {"cache": "decoded"}),
        (lambda steps: (IMAGES, steps), {"cache": "transformed"}),
        (lambda steps: (IMAGES, [*steps, torch.clone]), {"cache": "transformed"}),
    ],
)
def test_the_batches_are_the_same_wherever_it_runs(make, options):
    steps = [ResizeToBucket(), T.ToTensor(), T.Normalize([0.5], [0.5])]
    loader, native = bucketed(*make(steps), **options), bucketed(IMAGES, steps)
    for _ in range(1 if "num_workers" in options else 2):
        assert plain(list(loader)) == plain(list(native))


def test_a_cache_on_disk_is_not_taken_for_one_of_other_buckets(photos, tmp_path):
    for sizes in ([(8, 16)], [(16, 8)]):
        cached, uncached = (
            stoker.Loader(
                photos, stoker.AspectBuckets(8, sizes), transform=ResizeToBucket(), cache=cache
            )
            for cache in (stoker.Cache("transformed", directory=tmp_path), None)
        )
        assert frozen(cached) == frozen(uncached)


def test_later_steps_and_views_follow_each_buckets_size():
    steps = [ResizeToBucket(), Views(T.Pad(2), T.CenterCrop(20))]
    for (padded, cropped), labels in bucketed(IMAGES, steps):
        size = [side - 4 for side in padded.shape[2:]]
        expected = torch.stack([centred(pillow_image(FILES[label]), size) for label in labels])
        assert torch.equal(padded, F.pad(expected, 2))
        assert torch.equal(cropped, F.center_crop(expected, 20))


@pytest.mark.parametrize("before", [[], [unchanged]], ids=["native", "after Python"])
def test_a_tensor_is_resized_by_torchvision(before):
    loader = bucketed(IMAGES, [*before, v2.ToImage(), ResizeToBucket(interpolation="bicubic")])
    assert ("written in place" in loader.explain()) == (not before)
    for image, label in samples(loader):
        source, size = pillow_image(FILES[label]), list(image.shape[1:])
        scaled = F.resize(F.to_image(source), covering(source, size).size[::-1], Image.BICUBIC)
        assert torch.equal(image, F.center_crop(scaled, size))


@pytest.mark.parametrize("before", [[], [lambda image, target: (image, target)]])
def test_boxes_and_masks_follow(tmp_path, before):
    dataset = stoker.open(write_coco(tmp_path), masks=True)
    for image, target in samples(bucketed(dataset, [*before, ResizeToBucket(), v2.ToImage()])):
        source, original = dataset[int(target["image_id"]) - 42]
        size = list(image.shape[1:])
        steps = v2.Compose([v2.Resize(covering(source, size).size[::-1]), v2.CenterCrop(size)])
        _, expected = steps(source, original)
        assert isinstance(target["boxes"], tv_tensors.BoundingBoxes)
        assert torch.equal(target["boxes"], expected["boxes"])
        assert torch.equal(target["masks"], expected["masks"])


CONDITIONING = ResizeToBucket("random", conditioning=True)
FLIPS = [T.RandomHorizontalFlip(), v2.RandomVerticalFlip()]


@pytest.mark.parametrize(
    ("dataset", "steps", "options"),
    [
        (IMAGES, [CONDITIONING, *FLIPS], {}),
        (IMAGES, [*FLIPS, CONDITIONING, unchanged], {"num_workers": 2}),
        (IMAGES, [unchanged, *FLIPS, CONDITIONING], {}),
        (IMAGES, [CONDITIONING, *FLIPS], {"cache": "transformed"}),
        (own_dataset([*FLIPS, CONDITIONING]), None, {}),
        (InBatches([*FLIPS, CONDITIONING]), None, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:the transform is random")
def test_the_conditioning_says_where_the_crop_is_in_the_flipped_image(dataset, steps, options):
    loader, seen = bucketed(dataset, steps, **options), 0
    for images, targets in [*loader, *loader]:
        assert list(targets) == ["target", "original_size", "crop_top_left", "target_size"]
        columns = (column.tolist() for column in targets.values())
        for image, label, original, corner, size in zip(images, *columns, strict=True):
            source = pillow_image(FILES[label])
            assert (original, size) == ([source.height, source.width], list(image.shape[1:]))
            views = [source, ImageOps.flip(source)]
            views += [ImageOps.mirror(view) for view in views]
            crops = [
                F.pil_to_tensor(F.crop(covering(view, size), *corner, *size)) for view in views
            ]
            assert any(torch.equal(image, crop) for crop in crops)
            seen += 1
    assert seen == 2 * len(FILES)


def test_the_parts_of_a_blend_must_agree_on_conditioning(photos):
    parts = [ImageFolder(photos, step) for step in (ResizeToBucket(), CONDITIONING)]
    with pytest.raises(ValueError, match="conditioning=True in part 1 and not in part 0"):
        bucketed(stoker.blend(parts, [1, 1]), None)


def test_the_conditioning_joins_a_target_or_a_sample_that_is_a_dict(photos):
    keys = ["text", "original_size", "crop_top_left", "target_size"]
    folder = ImageFolder(photos, CONDITIONING, lambda label: {"text": str(label)})
    assert list(bucketed(folder, None).batch_at(0, 0)[1]) == keys
    dicts = Calling(2, lambda i: {"text": np.array(CONDITIONING(pillow_image(FILES[i])))})
    assert list(bucketed(dicts, None).batch_at(0, 0)) == keys


@pytest.mark.parametrize(
    ("dataset", "steps", "message"),
    [
        (IMAGES, [CONDITIONING, T.CenterCrop(8)], "CenterCrop moves the pixels"),
        (IMAGES, [CONDITIONING, unchanged, FLIPS[0]], "RandomHorizontalFlip moves the pixels"),
        (IMAGES, [unchanged, CONDITIONING, FLIPS[0]], "RandomHorizontalFlip moves the pixels"),
        (IMAGES, Views(CONDITIONING, CONDITIONING), "several"),
        (own_dataset([T.Resize((8, 8))]), None, "no stoker.ops.ResizeToBucket"),
    ],
)
def test_a_transform_that_cannot_be_right_is_refused(dataset, steps, message):
    with pytest.raises(ValueError, match=message):
        bucketed(dataset, steps)
