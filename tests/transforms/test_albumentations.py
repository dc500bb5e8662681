"""An albumentations pipeline as a transform, against the same pipeline called on whole images."""

import copy
import io

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from coco_data import KEYS, wrapped, write_coco
from PIL import Image
from support import make_jpeg, noise, plain
from torch.testing import assert_close
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from stoker._transforms.albumentations.step import AlbumentationsStep
from stoker._transforms.lazy import LazyImages
from stoker._transforms.render import RenderContext

WIDTH, HEIGHT = 80, 64
FILE = make_jpeg(WIDTH, HEIGHT, noisy=True)
CORNERS = np.array([[2, 4, 12, 10], [30, 20, 60, 50], [70, 52, 78, 62]], np.float32)
SEEDS = range(12)  # more than the step checks for itself


def photo():
    return Image.open(io.BytesIO(FILE))


def seeded(pipeline, seed):
    pipeline.set_random_seed(seed)
    return pipeline


def equal(found, expected):
    assert type(found) is type(expected)
    assert_close(found, expected, rtol=0, atol=0)


def boxes(corners=CORNERS):
    return tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(HEIGHT, WIDTH))


def with_boxes(*steps, format="pascal_voc", labels=("labels",), **options):
    params = A.BboxParams(format, label_fields=list(labels), min_visibility=0.3)
    return A.Compose(list(steps), bbox_params=params, **options)


class Unreadable(Image.Image):
    """An image of which only crops have pixels."""

    def __init__(self, image):
        super().__init__()
        self._mode, self._size, self.crop = image.mode, image.size, image.crop

    @property
    def __array_interface__(self):
        pytest.fail("the whole image was read")


CROPS = [
    A.RandomCrop(20, 30),
    A.CenterCrop(21, 31),
    A.Crop(3, 5, 40, 50),
    A.RandomResizedCrop((24, 24), interpolation=cv2.INTER_CUBIC),
    A.RandomSizedCrop((10, 40), (24, 24), interpolation=cv2.INTER_LANCZOS4),
    A.RandomCropFromBorders(),
    A.CropNonEmptyMaskIfExists(16, 16),
    A.RandomCropNearBBox(),
    A.BBoxSafeRandomCrop(),
    A.RandomSizedBBoxSafeCrop(24, 24),
    A.AtLeastOneBBoxRandomCrop(32, 32),
]


@pytest.mark.parametrize("crop", CROPS, ids=lambda crop: type(crop).__name__)
def test_a_leading_crop_reads_only_its_window(crop):
    pipeline = with_boxes(crop, A.HorizontalFlip(), A.Normalize(), ToTensorV2())
    target = {"bboxes": CORNERS, "labels": np.arange(3), "mask": noise(WIDTH, HEIGHT)[..., 0]}
    target |= {"cropping_bbox": [30, 20, 60, 50]} if type(crop) is A.RandomCropNearBBox else {}
    step = AlbumentationsStep(pipeline)
    for seed in SEEDS:
        expected = seeded(pipeline, seed)(image=np.array(photo()), **target)
        seeded(pipeline, seed)
        image, moved = step(Unreadable(photo()) if seed > 5 else photo(), target)
        equal(image, expected["image"])
        assert all(np.array_equal(moved[name], expected[name]) for name in target)


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize(
    "pipeline",
    [
        A.Compose([A.RandomCrop(20, 20, p=0.5), A.InvertImg()]),
        A.Compose([A.RandomCrop(20, 20)], p=0.5),
        A.Compose([A.RandomCrop(70, 20, pad_if_needed=True, border_mode=cv2.BORDER_REFLECT)]),
        A.Compose([A.Rotate(p=1), A.RandomCrop(20, 20)]),
        A.Compose([]),
        A.OneOf([A.RandomCrop(20, 20), A.Blur()]),
        A.VerticalFlip(),
    ],
    ids=range(7),
)
def test_other_pipelines_get_the_whole_image(pipeline, mode):
    step, image = AlbumentationsStep(pipeline), photo().convert(mode)
    for seed in SEEDS:
        expected = seeded(pipeline, seed)(image=np.array(image))["image"]
        seeded(pipeline, seed)
        equal(step(image), expected)


def test_a_crop_that_reads_outside_its_window_is_noticed(monkeypatch):
    monkeypatch.setattr(A.RandomCrop, "apply", lambda self, image, **_: image[::4, ::4])
    step = AlbumentationsStep(A.Compose([A.RandomCrop(8, 8)]))
    for _ in SEEDS:
        equal(step(photo()), np.array(photo())[::4, ::4])


@pytest.mark.parametrize("ours", ["XYXY", "XYWH", "CXCYWH"])
@pytest.mark.parametrize("theirs", ["pascal_voc", "coco", "yolo", "albumentations"])
def test_boxes_keep_their_format_and_take_their_rows_along(ours, theirs):
    steps = A.Crop(20, 10, 80, 64), A.HorizontalFlip(p=1), ToTensorV2()
    target = {
        "boxes": v2.ConvertBoundingBoxFormat(ours)(boxes()),
        "names": ["a", "b", "c"],
        "labels": torch.tensor([1, 2, 2**40 + 1]),
        "masks": tv_tensors.Mask(torch.arange(3).view(3, 1, 1).expand(3, HEIGHT, WIDTH)),
        "image_id": 4,
    }
    pipeline = with_boxes(*steps, format=theirs, labels=["names"], strict=True)
    _, moved = AlbumentationsStep(pipeline)(photo(), target)
    assert (moved["boxes"].format.value, moved["boxes"].canvas_size) == (ours, (54, 60))
    corners = v2.ConvertBoundingBoxFormat("XYXY")(moved["boxes"])
    assert_close(corners.data, torch.tensor([[20.0, 10, 50, 40], [2, 42, 10, 52]]))
    assert (moved["names"], moved["labels"].tolist()) == (["b", "c"], [2, 2**40 + 1])
    equal(moved["masks"], tv_tensors.Mask(target["masks"][1:, :54, :60]))
    assert (moved["image_id"], len(target["boxes"])) == (4, 3)


@pytest.mark.parametrize("count", [0, 3])
def test_fields_equal_albumentations_own_results(count):
    pipeline = with_boxes(
        *(A.RandomResizedCrop((32, 40)), A.Affine(rotate=(-20, 20)), ToTensorV2()),
        keypoint_params=A.KeypointParams("yx", label_fields=["joints"]),
        additional_targets={"roads": "mask"},
    )
    mask, points = noise(WIDTH, HEIGHT)[..., 0], CORNERS[:count].reshape(-1, 2)
    labels = {"labels": np.arange(count), "joints": np.arange(2 * count)}
    target = {
        "boxes": boxes(CORNERS[:count]),
        "points": tv_tensors.KeyPoints(points, canvas_size=(HEIGHT, WIDTH)),
        "classes": tv_tensors.Mask(mask, dtype=torch.int64),
        "roads": tv_tensors.Mask(mask > 99),
        "masks": tv_tensors.Mask(torch.zeros(count, HEIGHT, WIDTH, dtype=torch.uint8)),
    } | {name: torch.from_numpy(values) for name, values in labels.items()}
    arrays = {
        "bboxes": CORNERS[:count],
        "keypoints": points[:, ::-1],
        "mask": np.int32(mask),
        **labels,
    }
    step = AlbumentationsStep(pipeline)
    for seed in SEEDS:
        expected = seeded(pipeline, seed)(
            image=np.array(photo()), roads=np.uint8(mask > 99), **arrays
        )
        seeded(pipeline, seed)
        image, moved = step(photo(), target)
        equal(image, expected["image"])
        assert moved["boxes"].tolist() == np.float32(expected["bboxes"]).tolist()
        assert moved["points"].flip(-1).tolist() == expected["keypoints"].tolist()
        assert all(moved[name].tolist() == list(expected[name]) for name in labels)
        equal(moved["classes"], tv_tensors.Mask(expected["mask"].long()))
        equal(moved["roads"], tv_tensors.Mask(expected["roads"].bool()))
        assert moved["masks"].shape == (len(moved["boxes"]), 32, 40)


def test_grouped_keypoints_keep_their_places():
    points = tv_tensors.KeyPoints(CORNERS.reshape(3, 2, 2), canvas_size=(HEIGHT, WIDTH))
    target = {"boxes": boxes(), "keypoints": points, "visibility": torch.full((3, 2), 2)}
    pipeline = with_boxes(A.Crop(35, 0, 80, 64), labels=[], keypoint_params=A.KeypointParams("xy"))
    _, moved = AlbumentationsStep(pipeline)(photo(), target)
    assert moved["keypoints"].tolist() == [[[0, 0], [25, 50]], [[35, 52], [43, 62]]]
    assert moved["visibility"].tolist() == [[0, 2], [2, 2]]
    del target["visibility"]
    with pytest.raises(ValueError, match="remove_invisible=False"):
        AlbumentationsStep(pipeline)(photo(), target)


MASK = np.zeros((HEIGHT, WIDTH), np.uint8)
FLIP = A.Compose([A.HorizontalFlip()])


@pytest.mark.parametrize(
    ("pipeline", "target", "message"),
    [
        (FLIP, {"boxes": boxes()}, "bbox_params"),
        (FLIP, {"bboxes": CORNERS}, "bbox_params"),
        (FLIP, {"keypoints": CORNERS[:, :2]}, "keypoint_params"),
        (FLIP, {"depth": MASK}, "may be a mask or an image"),
        (FLIP, photo(), "may be a mask or an image"),
        (FLIP, [tv_tensors.Mask(MASK), tv_tensors.Mask(MASK)], "additional_targets"),
        (FLIP, {"inner": {"boxes": boxes()}}, "at the top of a dict"),
        (with_boxes(*FLIP), {"boxes": boxes()}, "label_fields names 'labels'"),
        (with_boxes(*FLIP), [{"bbox": [1, 2, 3, 4]}], "has no tv_tensors.BoundingBoxes"),
    ],
    ids=range(9),
)
def test_no_part_of_a_target_is_left_behind(pipeline, target, message):
    with pytest.raises(ValueError, match=message):
        AlbumentationsStep(pipeline)(photo(), target)


@pytest.mark.parametrize(
    ("steps", "size"),
    [
        ([A.RandomResizedCrop((8, 9)), A.Affine(), A.OneOf([A.Blur()]), ToTensorV2()], (8, 9)),
        ([A.Resize(8, 8), A.RandomRotate90()], (8, 8)),
        ([A.Resize(8, 9), A.RandomRotate90()], None),
        ([A.Resize(8, 8, p=0.5)], None),
        ([A.Resize(8, 8), A.Affine(fit_output=True)], None),
        ([A.Resize(8, 8), A.RandomScale()], None),
    ],
)
def test_the_size_of_the_results_is_known_where_it_is_fixed(steps, size):
    assert AlbumentationsStep(A.Compose(steps)).output_size(None) == size


@pytest.mark.parametrize(
    "ending",
    [
        [A.Normalize()],
        [A.Normalize(0.5, 0.25)],
        [A.Normalize((0, 1, 2), (3, 4, 5), max_pixel_value=1)],
        [A.Normalize(p=0.5)],
        [A.Normalize(normalization="min_max")],
        [A.ToFloat(), A.Normalize(max_pixel_value=1)],
    ],
    ids=range(6),
)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_lazy_images_change_no_result(ending, mode):
    pipeline = with_boxes(A.RandomResizedCrop((24, 27)), *ending, ToTensorV2())
    target = {"bboxes": CORNERS, "labels": np.arange(3), "mask": noise(WIDTH, HEIGHT)[..., 0]}
    array = np.array(photo().convert(mode))

    def results():
        step = AlbumentationsStep(seeded(pipeline, 0))
        pairs = [step(photo().convert(mode), target) for _ in SEEDS]
        called = [pipeline(image=array, **target) for _ in SEEDS]
        images = [image for image, _ in pairs] + [result["image"] for result in called]
        return plain([pairs, called]), [image.stride() for image in images if len(image) > 1]

    with LazyImages(RenderContext()) as lazy:
        found = results()
    assert found == results()
    assert (lazy.counts.stayed_lazy, lazy.turned_off) == (len(SEEDS), "")


def crop_and_flip():
    steps = [A.RandomResizedCrop((24, 24)), A.HorizontalFlip(), A.Normalize(), ToTensorV2()]
    return A.Compose(steps)


def test_a_loader_gives_what_the_pipeline_makes_of_whole_images(photos, monkeypatch):
    pipeline, states = crop_and_flip(), []
    run = AlbumentationsStep._run
    monkeypatch.setattr(
        AlbumentationsStep, "_run", lambda *a: states.append(copy.deepcopy(pipeline)) or run(*a)
    )
    data = ImageFolder(photos)
    loader = stoker.Loader(data, None, transform=pipeline, num_workers=0, seed=1)
    for _ in range(2):
        states.clear()
        samples = list(loader)
        for (image, label), state, (whole, its) in zip(samples, states, data, strict=True):
            equal(image, state(image=np.array(whole))["image"])
            assert label == its
    assert "only the window of its RandomResizedCrop" in str(loader.explain())


def test_workers_and_lazy_images_change_nothing(photos):
    def epochs(**options):
        with stoker.Loader(ImageFolder(photos, crop_and_flip()), 4, seed=1, **options) as loader:
            return [torch.cat([images.clone() for images, _ in loader]) for _ in range(2)]

    first, second = epochs(num_workers=0, lazy_images=False)
    assert not torch.equal(first, second)
    equal(epochs(num_workers=2), [first, second])


def test_a_loader_moves_coco_targets(tmp_path):
    data = wrapped(write_coco(tmp_path), keys=(*KEYS, "area", "masks"))
    pipeline = with_boxes(A.CenterCrop(40, 48), A.HorizontalFlip(p=1), ToTensorV2())
    ((images, targets),) = stoker.Loader(data, len(data), transform=pipeline, num_workers=0)
    assert images.shape == (len(data), 3, 40, 48)
    for image, moved, (whole, target) in zip(images, targets, data, strict=True):
        if "boxes" not in target:
            assert moved == target
            continue
        corners, rows = target["boxes"].numpy(), np.arange(len(target["boxes"]))
        expected = pipeline(image=np.array(whole), bboxes=corners, labels=rows)
        equal(image, expected["image"])
        assert moved["boxes"].tolist() == np.float32(expected["bboxes"]).tolist()
        assert moved["area"] == [target["area"][row] for row in expected["labels"]]
        assert moved["masks"].shape == (len(moved["labels"]), 40, 48)


def test_a_loader_passes_plain_targets_and_dicts():
    mask, flip = noise(WIDTH, HEIGHT)[..., 0], A.Compose([A.HorizontalFlip(p=1)])
    for sample, key in ((photo(), mask), 1), ({"image": photo(), "mask": mask}, "mask"):
        (batch,) = stoker.Loader([sample], 1, transform=flip, num_workers=0)
        assert batch[key][0].tolist() == mask[:, ::-1].tolist()


def test_a_pipeline_that_makes_no_tensors_gives_a_batch_with_its_channels_last(tmp_path):
    data, pipeline = wrapped(write_coco(tmp_path)), with_boxes(A.Resize(8, 9))
    images, _ = next(iter(stoker.Loader(data, 4, transform=pipeline, num_workers=0)))
    assert (images.shape, images.dtype) == ((4, 8, 9, 3), torch.uint8)
