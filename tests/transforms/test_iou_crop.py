"""RandomIoUCrop, whose draw depends on the sample's boxes, and the SSD recipe around it."""

import itertools

import pytest
import torch
from PIL import Image
from scipy import stats
from support import encode, noise, plain, resumed
from test_fields import Noise, assert_native_and_equal_to_v2, boxes, loader_of, mask, samples_of
from torchvision import tv_tensors
from torchvision.ops import box_iou
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import BoundingBoxes

import stoker

SSD = [
    v2.ToImage(),
    v2.RandomPhotometricDistort(),
    v2.RandomZoomOut(fill={tv_tensors.Image: (123, 117, 104), "others": 0}),
    v2.RandomIoUCrop(),
    v2.RandomHorizontalFlip(),
    v2.SanitizeBoundingBoxes(),
    v2.ToDtype(torch.float32, scale=True),
]


def annotated(form="XYXY", dtype=torch.float32, count=8, **options):
    def target(_, size):
        made = boxes(size, form, dtype, **options)
        return {"boxes": made, "labels": torch.arange(5), "masks": mask(size, 5)}

    return Noise(target, count)


def zipped(batch):
    return tuple(zip(*batch, strict=True))


@pytest.mark.parametrize("form", ["XYXY", "XYWH", "CXCYWH"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("clamping", ["soft", None])
def test_the_ssd_recipe_is_v2s(form, dtype, clamping):
    source = annotated(form, dtype, clamping_mode=clamping)
    assert_native_and_equal_to_v2(source, [v2.Resize(50), *SSD], collate_fn=zipped)


def test_the_crop_is_drawn_for_the_boxes_where_earlier_steps_have_put_them():
    before = [v2.RandomZoomOut(), v2.RandomResize(40, 90), v2.RandomCrop(35)]
    before += [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
    source = annotated(count=12)
    moved = samples_of(loader_of(source, before))
    traces = loader_of(source, [*before, v2.RandomIoUCrop(sampler_options=[0.2])], 12).trace(0, 0)
    crops = [(own["boxes"], t.draws[-1][1]) for (_, own), t in zip(moved, traces, strict=True)]
    assert sum(bool(drawn) for _, drawn in crops) > 6
    for corners, drawn in filter(lambda pair: pair[1], crops):
        start = torch.tensor([drawn["left"], drawn["top"]])
        end = start + torch.tensor([drawn["width"], drawn["height"]])
        centres = (corners[:, :2] + corners[:, 2:]) / 2
        is_within = ((start < centres) & (centres < end)).all(1)
        assert is_within.tolist() == drawn["is_within_crop_area"]
        assert box_iou(corners[is_within], torch.cat([start, end])[None].float()).max() >= 0.2


class Repeating:
    def __init__(self, image, target, count):
        self.image, self.target, self.count = image, target, count

    def __len__(self):
        return self.count

    def record(self, index):
        return stoker.Record(self.image, self.target, f"sample-{index}")


@pytest.mark.slow
def test_the_crops_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    step, pixels = v2.RandomIoUCrop(trials=5), noise(200, 120)
    target = BoundingBoxes(
        [[9.0, 9, 120, 90], [150, 60, 190, 110]], format="XYXY", canvas_size=(120, 200)
    )
    ours = [
        t.draws[0][1] for t in loader_of(Repeating(pixels, target, 3000), step, 3000).trace(0, 0)
    ]
    theirs = [step.make_params([Image.fromarray(pixels), target]) for _ in range(1000)]
    for name in ("top", "left", "height", "width"):
        columns = ([drawn.get(name, -1) for drawn in each] for each in (ours, theirs))
        assert stats.ks_2samp(*columns, method="asymp").pvalue > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        {"num_workers": 2, "target_transform": dict},  # This one takes processes.
        {"cache": stoker.Cache("decoded")},
        {"batch_size": 3, "persistent_workers": True, "num_workers": 1},
    ],
)
def test_workers_caches_and_resuming_change_nothing(options):
    def make(**changes):
        return loader_of(annotated(), SSD, shuffle=True, collate_fn=zipped, **changes)

    expected = plain(resumed(make, 0))
    loader = make(**options)
    assert plain([*loader, *loader]) == expected
    assert plain(resumed(make, 2, **options)) == expected


@pytest.mark.parametrize("orientation", [2, 6, 7])
def test_the_crop_is_drawn_for_the_upright_image(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = encode(noise(60, 40), "PNG", exif=exif)
    target = BoundingBoxes([[2.0, 3, 20, 17]], format="XYXY", canvas_size=(40, 60))
    turned = loader_of(Repeating(stored, target, 6), None, exif_orientation=True)
    image, upright = samples_of(turned)[0]
    step = v2.RandomIoUCrop(sampler_options=[0.1])
    expected = loader_of(Repeating(image.permute(1, 2, 0).numpy(), upright, 6), step)
    loader = loader_of(Repeating(stored, target, 6), step, exif_orientation=True)
    assert plain(list(loader)) == plain(list(expected))
    assert loader.trace(0, 1) == expected.trace(0, 1)


def test_a_sample_that_no_crop_suits_is_left_as_it_is():
    """torchvision would raise for the second, and never return for the others."""

    def target(index, size):
        corners = torch.tensor([[0.0, 0, 1, 1]])[: index == 0]
        return (
            {} if index == 1 else {"boxes": BoundingBoxes(corners, format="XYXY", canvas_size=size)}
        )

    source = Noise(target, 3)
    loader = loader_of(source, v2.RandomIoUCrop(sampler_options=[0.9]))
    for index, (image, _) in enumerate(samples_of(loader)):
        assert torch.equal(image, F.to_image(source.record(index).image))


@pytest.mark.parametrize("before", [v2.RandomRotation(9), v2.SanitizeBoundingBoxes()])
def test_it_runs_in_python_after_a_step_that_the_core_does_not_follow(before):
    loader = loader_of(annotated(), [before, v2.RandomIoUCrop()])
    assert "RandomIoUCrop: Python (it needs the target's boxes" in loader.explain()
    assert len(samples_of(loader)) == 8


def test_rotated_boxes_are_refused_as_in_v2():
    rotated = BoundingBoxes([[9.0, 9, 5, 5, 30]], format="CXCYWHR", canvas_size=(20, 20))
    with pytest.raises(stoker.DataError, match=r"sample 0.*rotated"):
        list(loader_of(Repeating(noise(20, 20), rotated, 2), v2.RandomIoUCrop()))


def test_images_that_are_kept_are_never_written_over():
    """Large images of varying sizes lie in memory that is reused once they are dropped."""
    target = BoundingBoxes([[9.0, 9, 150, 150]], format="XYXY", canvas_size=(200, 200))
    loader = loader_of(Repeating(noise(200, 200), target, 40), SSD[:5] + SSD[6:], 2, num_workers=2)
    kept = [(images[0], images[0].clone()) for images, _ in itertools.chain(loader, loader)]
    del loader
    assert all(torch.equal(*pair) for pair in kept)
