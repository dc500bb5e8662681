"""COCO's targets, batches whose samples differ in size, and anchor matching."""

import json

import pytest
import torch
from coco_data import KEYS, SQUARE, TO_FLOATS, wrapped, write_coco
from PIL import Image, ImageOps
from support import MEAN, STD, plain
from torch.utils.data import DataLoader, Subset
from torchvision.models.detection import retinanet_resnet50_fpn
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.retinanet import _default_anchorgen
from torchvision.ops import box_iou, masks_to_boxes
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import stoker
from stoker.detection import Collate, MatchAnchors, retinanet_anchors

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("coco"))


def boxes_loader(data, steps, batch_size=4, **options):
    return stoker.Loader(
        data, batch_size, transform=steps, **{"seed": 1, "num_workers": 0, **options}
    )


def samples_of(loader):
    return [pair for images, targets in loader for pair in zip(images, targets, strict=True)]


def with_draws(step, draws, image, target):
    """v2's own transform, with its parameters from the trace."""
    name = type(step).__name__
    if not name.startswith("Random"):
        return step(image, target)
    drawn_by, drawn = draws.pop(0)
    assert drawn_by == name

    def moved(item):
        if isinstance(step, v2.RandomResizedCrop):
            return F.resized_crop(item, **drawn, size=step.size)
        if isinstance(step, v2.RandomCrop):
            padded = F.pad(item, step.padding) if step.padding else item
            return F.crop(padded, drawn["top"], drawn["left"], *step.size)
        flip = F.horizontal_flip if "Horizontal" in name else F.vertical_flip
        return flip(item) if drawn["applied"] else item

    return moved(image), target | {"boxes": moved(target["boxes"])}


def test_the_source_agrees_with_torchvision(shared_data):
    path = shared_data / "coco/annotations/instances_val2017.json"
    ours = stoker.open(path, images=shared_data / "coco/val2017")
    theirs = wrapped(path, keys=(*KEYS, "iscrowd"), images="../val2017")
    assert len(ours) == len(theirs) == len(stoker.open(path))
    for (image, target), (their_image, wanted) in zip(ours, theirs, strict=True):
        assert plain(image) == plain(their_image)
        assert target["image_id"] == wanted["image_id"]
        assert target["boxes"].tolist() == (wanted["boxes"].tolist() if "boxes" in wanted else [])
        for name in ("labels", "iscrowd"):
            assert target[name].tolist() == [int(n) for n in wanted.get(name, [])]
    assert ours.classes[1] == "person"


def test_labels_are_category_ids_unless_remapped(coco):
    as_is, remapped = (stoker.open(coco, remap=remap) for remap in (False, True))
    assert remapped.classes == ["car", "dog", "brush"]
    assert (as_is[1][1]["labels"].tolist(), remapped[1][1]["labels"].tolist()) == (
        [3, 18, 90],
        [0, 1, 2],
    )
    assert as_is.classes[18] == "dog"
    assert as_is[0][1]["boxes"].shape == (0, 4)


@pytest.mark.parametrize(
    "steps",
    [
        SQUARE,
        [v2.Resize(40, max_size=50), v2.RandomVerticalFlip()],
        [v2.RandomResizedCrop((30, 40)), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()],
        [v2.RandomCrop(44, padding=5), v2.Resize(61), v2.ClampBoundingBoxes()],
        [v2.Pad((1, 2, 3, 4)), v2.CenterCrop((70, 50)), v2.Grayscale(3)],
        [
            v2.ConvertBoundingBoxFormat("CXCYWH"),
            v2.RandomResizedCrop(32),
            v2.RandomHorizontalFlip(),
        ],
        [*SQUARE, *TO_FLOATS, v2.Normalize(MEAN, STD), v2.ToPureTensor()],
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_boxes_move_natively_as_in_v2(coco, steps, workers):
    source = stoker.open(coco)
    loader = boxes_loader(source, steps, shuffle=True, num_workers=workers)
    assert ": Python" not in loader.explain()
    assert "process" not in loader.explain()
    traces = [trace for step in range(3) for trace in loader.trace(0, step)]
    for (image, target), trace in zip(samples_of(loader), traces, strict=True):
        pair = source[trace.index]
        for step in steps:
            pair = with_draws(step, trace.draws, *pair)
        wanted = F.pil_to_tensor(pair[0]) if isinstance(pair[0], Image.Image) else pair[0]
        assert torch.equal(image, wanted)
        assert type(target["boxes"]) is type(pair[1]["boxes"])
        assert vars(target["boxes"]) == vars(pair[1]["boxes"])
        torch.testing.assert_close(target["boxes"], pair[1]["boxes"], rtol=0, atol=1e-4)
        assert torch.equal(target["labels"], pair[1]["labels"])
        assert len(target["iscrowd"]) == len(target["area"]) == len(target["labels"])


@pytest.mark.parametrize("keys", [KEYS, (*KEYS, "masks"), ("masks",), "all"])
def test_torchvision_s_wrapped_dataset_is_recognised(coco, keys):
    steps = v2.Compose([v2.Resize((40, 30)), v2.RandomHorizontalFlip(1), *TO_FLOATS])
    data = wrapped(coco, steps, keys)
    loader = boxes_loader(Subset(data, range(9)), None)
    assert "made in Python" not in loader.explain()
    for (image, target), (wanted_image, wanted) in zip(samples_of(loader), data, strict=True):
        assert torch.equal(image, wanted_image)
        assert plain(target) == plain(wanted)


@pytest.mark.parametrize("workers", [0, 2])
def test_masks_and_keypoints_go_with_their_image(coco, workers):
    flips = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
    steps = [v2.SanitizeBoundingBoxes(), v2.Resize((96, 96)), v2.SanitizeBoundingBoxes(), *flips]
    loader = boxes_loader(stoker.open(coco, masks=True, keypoints=True), steps, num_workers=workers)
    assert ": Python" not in loader.explain()
    targets = [target for _, target in samples_of(loader)]
    assert sum(len(target["masks"]) for target in targets) == 12
    for target in targets:
        boxes = target["boxes"].as_subclass(torch.Tensor)
        torch.testing.assert_close(masks_to_boxes(target["masks"]), boxes, rtol=0, atol=3)
        centres = target["keypoints"][:, 1].as_subclass(torch.Tensor)
        torch.testing.assert_close(centres, (boxes[:, :2] + boxes[:, 2:]) / 2, rtol=0, atol=1.01)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_default_device_changes_nothing(coco, is_wrapped):
    data = wrapped(coco) if is_wrapped else coco
    loader = boxes_loader(data, [*SQUARE, *TO_FLOATS], sample_hook=MatchAnchors())
    with torch.device("meta"):
        batch = loader.batch_at(0, 0)
    assert plain(batch) == plain(loader.batch_at(0, 0))


def in_own_hook(image, target):
    return MatchAnchors(high=0.6)(image, target)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("padded", {}),
        ("list", {"sample_hook": in_own_hook}),
        ("padded", {"cache": "transformed", "num_workers": 2}),
    ],
)
def test_matches_fit_the_padded_batch(coco, form, options):
    collate = Collate(form, "padded", size_divisible=8)
    options = {"sample_hook": MatchAnchors(high=0.6), "collate_fn": collate, **options}
    loader, checked = boxes_loader(coco, v2.Resize(60), shuffle=True, **options), 0
    for images, targets in [*loader, *loader]:
        anchors = retinanet_anchors(*images.shape[2:])
        for row in range(len(images)):
            target = targets[row] if form == "list" else {k: v[row] for k, v in targets.items()}
            boxes = target["boxes"][target.get("valid", ...)]
            wanted = torch.full((len(anchors),), -1)
            if len(boxes):
                wanted = Matcher(0.6, 0.4, True)(box_iou(boxes, anchors))
            assert torch.equal(target["matched_idxs"], wanted)
            checked += len(boxes)
    assert checked == 24


def test_padded_masks_have_the_size_of_the_padded_images(coco):
    collate = Collate("padded", "padded", size_divisible=32)
    loader = boxes_loader(stoker.open(coco, masks=True), None, collate_fn=collate)
    images, targets = next(iter(loader))
    assert targets["masks"].shape == (4, 3, *images.shape[2:])


@pytest.fixture
def with_masks(tmp_path):
    for folder, mode in (("images", "RGB"), ("masks", "L")):
        (tmp_path / folder).mkdir()
        for label, size in enumerate([(9, 4), (3, 6)], 1):
            Image.new(mode, size, label).save(tmp_path / folder / f"{label}.png")
    return tmp_path


@pytest.mark.parametrize("options", [{}, {"num_workers": 0}, {"cache": "transformed"}], ids=str)
def test_semantic_masks_are_padded_with_the_label_to_ignore(with_masks, options):
    collate = Collate(images="padded", size_divisible=4, ignore_index=255)
    loader = stoker.Loader(with_masks, 2, transform=v2.ToImage(), collate_fn=collate, **options)
    expected = torch.full((2, 8, 12), 255, dtype=torch.uint8)
    expected[0, :4, :9], expected[1, :6, :3] = 1, 2
    for images, masks in [*loader, *loader]:
        assert torch.equal(masks, expected)
        assert torch.equal(images[:, 0], expected.where(expected != 255, 0))


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        (None, {}, "pass ignore_index="),
        (-100, {}, "uint8 cannot hold ignore_index=-100"),
        (255, {"cache": "transformed", "batch_hook": list}, "cache level 'decoded'"),
    ],
)
def test_masks_are_never_padded_with_another_label(with_masks, label, options, message):
    collate = Collate(images="padded", ignore_index=label)
    with pytest.raises((TypeError, ValueError), match=message):
        list(stoker.Loader(with_masks, 2, collate_fn=collate, **options))


def test_padding_is_matched_to_no_box(coco):
    options = {"collate_fn": Collate("padded", "list"), "sample_hook": MatchAnchors()}
    images, targets = boxes_loader(coco, None, 9, **options).batch_at(0, 0)
    rows = zip(images, targets["matched_idxs"], strict=True)
    padding = [row[len(retinanet_anchors(*image.shape[1:])) :] for image, row in rows]
    assert torch.cat(padding).unique().tolist() == [-2]


@pytest.mark.parametrize(
    ("image", "shape", "message"),
    [
        ({"height": None}, [[1, 1, 9, 1, 9, 9]], "image 49: 'height' is None"),
        ({}, [], "has only boxes; drop masks=True"),
        ({}, {"size": [71, 85], "counts": [71 * 85]}, r"annotation 0: .* \[71, 85\]"),
        ({}, [1, 1, 9, 1, 9, 9], "annotation 0: .* polygon is no list"),
    ],
)
def test_masks_that_cannot_be_drawn_are_named(tmp_path, image, shape, message):
    document = json.loads((path := write_coco(tmp_path, 2)).read_text())
    document["images"][1].update(image)
    document["annotations"][0]["segmentation"] = shape
    path.write_text(json.dumps(document))
    with pytest.raises(stoker.DataError, match=message):
        stoker.open(path, masks=True)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_boxes_turn_with_the_exif_orientation(tmp_path, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    source = stoker.open(write_coco(tmp_path, 2, exif=exif), masks=orientation % 2)
    ((image, target), _) = samples_of(boxes_loader(source, None, exif_orientation=True))
    left, top, right, bottom = source[0][1]["boxes"][0].round().int().tolist()
    marked = Image.new("L", source[0][0].size)
    marked.paste(255, (left, top, right, bottom))
    marked.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(marked)
    assert target["boxes"][0].round().tolist() == list(upright.getbbox())
    assert target["boxes"].canvas_size == image.shape[1:] == upright.size[::-1]


def test_the_forms_of_a_batch(coco):
    def first(steps, *form, **options):
        return boxes_loader(coco, steps, collate_fn=Collate(*form, **options)).batch_at(0, 0)

    images, targets = boxes_loader(coco, None).batch_at(0, 0)
    counts, sizes = [len(t["boxes"]) for t in targets], [list(i.shape[1:]) for i in images]
    assert counts == [0, 3, 2, 1]
    assert plain(first(None, "dict")[1]["boxes"]) == plain([t["boxes"] for t in targets])
    padded, fields = first(None, "padded", "padded", size_divisible=32)
    assert (padded.shape, fields["boxes"].shape) == ((4, 3, 96, 128), (4, 3, 4))
    assert (fields["valid"].sum(1).tolist(), fields["image_size"].tolist()) == (counts, sizes)
    assert torch.equal(fields["boxes"][fields["valid"]], torch.cat([t["boxes"] for t in targets]))
    for image, whole, (height, width) in zip(images, padded, sizes, strict=True):
        assert torch.equal(whole[:, :height, :width], image)
        assert whole.sum() == image.sum()
    assert torch.equal(first(SQUARE)[0], torch.stack(first(SQUARE, "list", "list")[0]))


@pytest.mark.parametrize("form", [(), ("dict", "list"), ("padded", "padded")])
@pytest.mark.parametrize("cache", ["decoded", "transformed"])
@pytest.mark.parametrize("has_batch_hook", [False, True])
def test_caches_and_devices_change_no_target(coco, form, cache, has_batch_hook):
    options = {"shuffle": True, "collate_fn": Collate(*form), "sample_hook": MatchAnchors()}
    options["batch_hook"] = (lambda batch: batch) if has_batch_hook else None
    if has_batch_hook and cache == "transformed" and "padded" in form:
        del options["sample_hook"]  # The next test covers that.
    steps = [v2.Resize(24 if form else (24, 24)), *TO_FLOATS]
    cached = boxes_loader(coco, steps, cache=cache, device="cpu", **options)
    fresh = boxes_loader(coco, steps, **options)
    assert plain([*cached, *cached]) == plain([*fresh, *fresh])
    assert cached.stats().cache_hits == 9


def test_matches_that_a_cache_would_have_to_pad_are_refused(coco):
    options = {"collate_fn": Collate("padded", "padded"), "sample_hook": MatchAnchors()}
    with pytest.raises(ValueError, match=r"matched_idxs|MatchAnchors"):
        list(boxes_loader(coco, None, cache="transformed", batch_hook=lambda b: b, **options))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d["annotations"][2].update(bbox=[1, 2]), r"annotation 2: 'bbox' is \[1, 2\]"),
        (lambda d: d["annotations"][1].update(image_id=7), "there is no image 7"),
        (lambda d: d["images"][1].update(id=50), "several images have the id 50"),
        (lambda d: d["images"][1].update(width=5), r"1\.jpg.* annotations are for 5 x 85"),
        (lambda d: d["images"][1].update(file_name="gone.jpg"), r"gone\.jpg"),
        (lambda d: d.pop("images"), "list of 'images'"),
    ],
)
def test_bad_annotations_are_named(tmp_path, damage, message):
    path = write_coco(tmp_path, 3)
    damage(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    with pytest.raises(stoker.DataError, match=message):
        list(boxes_loader(path, SQUARE))


@pytest.mark.parametrize("size", [(800, 800), (801, 1333), (33, 7)])
def test_the_anchors_are_retinanet_s(size):
    maps = [torch.empty(1, 1, *(-(-side // 2**level) for side in size)) for level in range(3, 8)]
    (theirs,) = _default_anchorgen()(ImageList(torch.empty(1, 3, *size), [size]), maps)
    assert torch.equal(retinanet_anchors(*size), theirs)


def box_sets(anchors):
    generator = torch.Generator().manual_seed(0)
    corners = torch.rand(12, 2, generator=generator) * 700
    scattered = torch.cat([corners, corners + torch.rand(12, 2, generator=generator) ** 3 * 500], 1)
    yield scattered
    yield scattered.div(8).round() * 8  # ties between anchors
    yield torch.cat([scattered[:3], scattered[:3]])  # ties between boxes
    yield anchors[[0, 5000, -1]]
    yield torch.tensor([[5.0, 5, 5, 9], [100, 100, 300, 200]])  # It overlaps nothing.
    yield torch.tensor([[5e3, 5e3, 6e3, 6e3], [0, 0, 800, 800], [1, 1, 1.01, 1.01]])


@pytest.mark.parametrize("rule", [(0.5, 0.4, True), (0.7, 0.3, False)])
def test_matching_equals_torchvision_s(rule):
    anchors, image = retinanet_anchors(800, 800), torch.empty(3, 800, 800)
    assert len(anchors) == 120_087
    odd = anchors[torch.randperm(3000)] * torch.rand(3000, 1)
    for own, hook in ((anchors, MatchAnchors(None, *rule)), (odd, MatchAnchors(odd, *rule))):
        for boxes in box_sets(anchors):
            matches = hook(image, {"boxes": boxes})["matched_idxs"]
            assert torch.equal(matches, Matcher(*rule)(box_iou(boxes, own)))
        assert hook(image, {"boxes": torch.empty(0, 4)})["matched_idxs"].tolist() == [-1] * len(own)


@pytest.mark.slow
def test_retinanet_trains_with_the_loss_of_torchvision_s_own_loading(shared_data):
    path = shared_data / "coco/annotations/instances_val2017.json"
    steps = v2.Compose([v2.Resize((96, 96)), v2.RandomHorizontalFlip(1), *TO_FLOATS])
    data = Subset(wrapped(path, steps, images="../val2017"), range(6))
    nothing = {"boxes": torch.empty(0, 4), "labels": torch.empty(0, dtype=torch.int64)}
    theirs = DataLoader(
        data, 3, collate_fn=lambda s: ([i for i, _ in s], [nothing | t for _, t in s])
    )
    ours = boxes_loader(Subset(stoker.open(path), range(6)), steps, 3, sample_hook=MatchAnchors())
    model = retinanet_resnet50_fpn(weights_backbone=None, min_size=96, max_size=96)
    model.backbone.requires_grad_(False)
    optimizer = torch.optim.SGD(model.head.parameters(), 1e-3)
    matched, compute_loss = [], model.head.compute_loss
    model.head.compute_loss = lambda *given: matched.append(given[3]) or compute_loss(*given)
    for (images, targets), their_batch in zip(ours, theirs, strict=True):
        with torch.no_grad():
            wanted = model(*their_batch)
        losses = model(images, targets)
        torch.testing.assert_close(losses, wanted, rtol=1e-6, atol=0)
        assert plain(matched[-1]) == plain([target["matched_idxs"] for target in targets])
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
    assert len(matched) == 4
