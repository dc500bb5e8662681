"""`loader.preview`."""

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from support import Calling, Records, encode, make_jpeg, noise
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from stoker._loader.preview import batch as previewing
from stoker._loader.preview.lettering import Lettering
from stoker.detection import Collate

NORMALIZE = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
FLOATS = [T.ToTensor(), NORMALIZE]
CROP = T.RandomResizedCrop(24)


@pytest.fixture
def shown(monkeypatch):
    """Previews a loader, and gives the cards and the title that were drawn."""
    drawn, draw = [], previewing.contact_sheet
    monkeypatch.setattr(previewing, "contact_sheet", lambda *a: drawn.append(a) or draw(*a))

    def preview(dataset, batch_size=4, at=(0, 0), **options):
        loader = stoker.Loader(dataset, batch_size, num_workers=0, seed=0, **options)
        assert isinstance(loader.preview(*at), Image.Image)
        return drawn.pop()

    return preview


def pixels(cards):
    return np.array([[np.asarray(view) for view in card.views] for card in cards]).astype(int)


def captions(cards):
    return [card.caption for card in cards]


def is_in(sheet, picture):
    sheet, picture = np.asarray(sheet), np.asarray(picture)
    height, width, _ = picture.shape
    corners = np.argwhere((sheet == picture[0, 0]).all(axis=2))
    return any(np.array_equal(sheet[y : y + height, x : x + width], picture) for y, x in corners)


def test_the_sheet_holds_that_very_batch_and_the_loader_does_not_move(photos):
    crop = T.RandomResizedCrop(160)
    loader = stoker.Loader(photos, 4, True, transform=[crop, *FLOATS], seed=3)
    plain = stoker.Loader(photos, 4, True, transform=crop, seed=3)
    state, sheet = loader.state_dict(), loader.preview(2, 1)
    assert all(is_in(sheet, image.permute(1, 2, 0)) for image in plain.batch_at(2, 1)[0])
    assert not is_in(sheet, plain.batch_at(2, 2)[0][0].permute(1, 2, 0))
    assert loader.state_dict() == state
    assert sheet._repr_png_().startswith(b"\x89PNG")


def test_cards_have_the_class_the_index_and_the_file(photos, shown):
    cards, title = shown(ImageFolder(photos, T.Compose([CROP, *FLOATS])), 9, (5, 1))
    assert captions(cards) == [*"bbbbbbbcc"]
    assert cards[0].footnote == "#9 004.jpg"
    assert title == "Epoch 5, step 1: 9 samples, 3 x 24 x 24, float32"


class Wrapped:
    def __init__(self, *steps):
        self.inner = T.Compose(steps)

    def __call__(self, image):
        return self.inner(image)


@pytest.mark.parametrize(
    ("steps", "options", "tolerance"),
    [
        ([T.ToTensor()], {}, 0),
        (FLOATS, {"channels_last": True}, 0),
        (FLOATS, {"dtype": torch.bfloat16}, 1),
        (FLOATS, {"device": "cpu"}, 0),
        ([*FLOATS, T.Normalize(0.5, 2.0)], {}, 0),
        ([Wrapped(*FLOATS)], {}, 0),
        ([v2.ToImage(), v2.ToDtype(torch.float32)], {}, 0),
        ([v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([120], [60])], {}, 0),
        ([np.array], {}, 0),
        (FLOATS, {"collate_fn": lambda samples: tuple(zip(*samples, strict=True))}, 0),
        (FLOATS, {"collate_fn": list}, 0),
        ([], {"collate_fn": list}, 0),
        (FLOATS, {"batch_hook": lambda batch: {"pixel_values": batch[0], "labels": batch[1]}}, 0),
    ],
)
@pytest.mark.parametrize("batch_size", [2, 3])
def test_any_form_of_batch_gives_the_pictures_back(
    photos, shown, steps, options, tolerance, batch_size
):
    expected, _ = shown(photos, batch_size, transform=CROP)
    cards, title = shown(photos, batch_size, transform=[CROP, *steps], **options)
    assert np.abs(pixels(cards) - pixels(expected)).max() <= tolerance
    assert captions(cards) == ["a"] * batch_size
    assert "stretched" not in title


def test_a_data_sets_own_transform_is_undone_too(photos, shown):
    class Own(ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index)

    expected, _ = shown(photos, transform=T.CenterCrop(24))
    cards, _ = shown(Subset(Own(photos, T.Compose([T.CenterCrop(24), *FLOATS])), range(4)))
    assert np.array_equal(pixels(cards), pixels(expected))
    assert captions(cards) == [*"aaaa"]


def test_unknown_scaling_is_stretched_and_said_so_and_nan_shows(shown):
    original = noise(16, 16)
    original[0, :2] = [[0] * 3, [255] * 3]
    images = torch.from_numpy(original).permute(2, 0, 1)[None] / 50 - 2
    images[0, 1, 5, 5] = torch.nan
    cards, title = shown(TensorDataset(images, torch.tensor([7])))
    original[5, 5] = (255, 0, 255)
    assert np.array_equal(cards[0].views[0], original)
    assert "levels stretched" in title
    assert "NaN" in title
    assert captions(cards) == ["7"]


def test_grey_and_unbatched_samples(shown):
    grey = noise(8, 8)[None, :, :, 0]
    steps = [T.ToTensor(), T.Normalize(0.13, 0.31)]
    cards, _ = shown(stoker.sources.Arrays(grey), None, transform=steps)
    assert np.array_equal(pixels(cards)[0, 0], np.stack([grey[0]] * 3, axis=2))
    assert captions(cards) == [""]


def test_each_view_has_its_own_normalising(photos, shown):
    other = [T.ToTensor(), T.Normalize(0.9, 0.1)]
    expected, _ = shown(photos, transform=stoker.ops.Views(CROP, CROP))
    cards, title = shown(photos, transform=stoker.ops.Views([CROP, *FLOATS], [CROP, *other]))
    assert pixels(cards).shape[:2] == (4, 2)
    assert np.array_equal(pixels(cards), pixels(expected))
    assert "2 views each" in title


def test_splits_and_crops_stay_with_their_sample(photos, shown):
    options = {"batch_size": 3, "at": (0, 2)}
    clean, _ = shown(photos, transform=T.CenterCrop(24), **options)
    splits = stoker.ops.Splits(3, T.RandomInvert(1), FLOATS)
    cards, _ = shown(photos, transform=[T.CenterCrop(24), splits], **options)
    assert np.array_equal(pixels(cards)[:, :1], pixels(clean))
    assert np.array_equal(pixels(cards)[:, 2:], 255 - pixels(clean))
    assert captions(cards) == [*"aab"]
    stack = [T.FiveCrop(24), lambda crops: torch.stack([T.PILToTensor()(c) for c in crops])]
    cards, _ = shown(photos, transform=stack, **options)
    assert np.array_equal(pixels(cards)[:, 4:], pixels(clean))


@pytest.mark.parametrize(
    "mix", [v2.CutMix(num_classes=3), timm.data.Mixup(1.0, label_smoothing=0.1, num_classes=3)]
)
def test_mixed_labels_are_given_as_shares(photos, shown, mix):
    options = {"transform": [CROP, *FLOATS], "mix": mix, "sampler": [0, 22]}
    cards, _ = shown(photos, 2, **options)
    share = stoker.Loader(photos, 2, seed=0, **options).trace(0, 0)[0].draws[-1][1]["lam"]
    assert set(cards[0].caption.split("\n")) == {f"{share:.0%} a", f"{1 - share:.0%} c"}


def test_other_targets(photos, shown):
    def caption(target):
        source = stoker.sources.Arrays(noise(8, 8)[None], [target])
        source.classes = ["cat", "dog", "hen"]
        return shown(source, collate_fn=Collate())[0][0].caption

    assert caption("a red bus") == "a red bus"
    assert caption(torch.tensor([1.0, 0.0, 1.0])) == "cat, hen"
    assert caption(torch.tensor([0.05, 0.9, 0.05])) == "dog"
    assert caption([2, 1]) == "hen, dog"
    assert caption(torch.tensor([1.5, -2.0])) == "1.5, -2"
    assert caption({"age": 2, "city": "Oslo"}) == "age: 2, city: Oslo"
    assert captions(shown(photos, 1, target_transform=lambda label: 2 - label)[0]) == ["2"]


def test_joined_data_sets_keep_their_own_names_and_normalising(photos, shown):
    first = ImageFolder(photos, T.Compose([T.CenterCrop(24), *FLOATS]))
    second = ImageFolder(photos, T.Compose([T.CenterCrop(24), T.ToTensor(), T.Normalize(0.2, 3)]))
    second.classes = ["x", "y", "z"]
    cards, _ = shown(ConcatDataset([first, second]), sampler=[0, 23])
    assert captions(cards) == ["a", "x"]
    assert np.array_equal(*pixels(cards))


class Scenes(Records):
    """Black, with a box for each white patch."""

    classes = ("cat", "dog")
    BOXES = ([[40.0, 60, 120, 200]], [], [[10.0, 30, 50, 90], [200, 100, 280, 180]])

    def __init__(self):
        super().__init__(np.zeros((240, 288 + 4 * i, 3), np.uint8) for i in range(3))
        for image, boxes in zip(self.images, self.BOXES, strict=True):
            for left, top, right, bottom in np.array(boxes, int):
                image[top:bottom, left:right] = 255

    def record(self, index):
        image, corners = self.images[index], torch.tensor(self.BOXES[index]).view(-1, 4)
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.shape[:2])
        return stoker.Record(image, {"boxes": boxes, "labels": torch.arange(len(boxes))})


@pytest.mark.parametrize("targets", ["list", "dict", "padded"])
@pytest.mark.parametrize("images", ["stacked", "list", "padded"])
@pytest.mark.parametrize("form", ["XYXY", "CXCYWH"])
def test_boxes_surround_their_objects_in_every_form(shown, targets, images, form):
    steps = [v2.RandomHorizontalFlip(1), v2.ConvertBoundingBoxFormat(form)]
    steps += [v2.CenterCrop((240, 288))] * (images == "stacked")
    cards, _ = shown(Scenes(), transform=steps, collate_fn=Collate(targets, images))
    assert captions(cards) == ["1 box", "0 boxes", "2 boxes"]
    assert [box.name for box in cards[2].marks.boxes] == ["cat", "dog"]
    for card in cards:
        painted = np.zeros_like(card.views[0])
        for (left, top), _, (right, bottom), _ in (np.int64(b.corners) for b in card.marks.boxes):
            painted[top:bottom, left:right] = 255
        assert np.array_equal(painted, card.views[0])


def test_boxes_masks_and_points_are_drawn_to_scale(shown):
    mask = torch.zeros(1, 100, 100, dtype=torch.uint8)
    mask[0, 80:, 80:] = 1
    target = {
        "boxes": torch.tensor([[20.0, 30, 60, 70]]),
        "masks": mask,
        "keypoints": torch.tensor([[[10.0, 90, 2], [90, 10, 0]]]),
    }
    dataset = Calling(1, lambda _: (torch.zeros(3, 100, 100), target))
    (card,), _ = shown(dataset, collate_fn=Collate())
    tile = Image.new("RGB", (300, 300))
    card.marks.draw(tile, 3, Lettering(11, ""))
    places = [(60, 150), (120, 210), (270, 270), (30, 270), (120, 150), (270, 30)]
    assert [any(tile.getpixel(place)) for place in places] == [True] * 4 + [False] * 2


def test_skipped_samples_are_left_out_and_counted(shown):
    source = Records([make_jpeg(40, 30), b"no picture", encode(noise(10, 50), "PNG")])
    cards, title = shown(source, on_error="skip", collate_fn=Collate())
    assert [(card.footnote, card.views[0].size) for card in cards] == [
        ("#0", (40, 30)),
        ("#2", (10, 50)),
    ]
    assert title.endswith("2 samples, sizes differ, uint8, 1 skipped")


def test_what_is_no_image_is_refused():
    with pytest.raises(TypeError, match=r"needs images.*\(4, 3072\)"):
        stoker.Loader("dummy-3072", 4).preview(0, 0)
    with pytest.raises(IndexError):
        stoker.Loader("dummy-3x8x8", 50_000).preview(0, 1)


def test_any_text_fits_its_width():
    text = "bad\udcff \x1b[2J 猫 naïve " + "a long caption " * 50
    lettering = Lettering(13, text)
    lines = lettering.wrapped(text, 120, 2)
    assert len(lines) == 2
    assert all(line.isprintable() and 60 < lettering.width(line) <= 120 for line in lines)
    assert lines[1].endswith("...")
