"""`device=` and `stoker.prefetch`. All but the stream calls is the same code on every device."""

import collections.abc
import contextlib
import dataclasses
import itertools

import pytest
import torch
from support import CROP_AND_FLIP, MEAN, STD, Calling, photo_loader, plain, resumed
from timm.data import Mixup, create_transform
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision import transforms as T
from torchvision.transforms import v2

import stoker
from stoker._base import tensors
from stoker._engine.device import transfer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
FLOATS = (*CROP_AND_FLIP, T.ToTensor(), T.Normalize(MEAN, STD))
RECIPES = {
    "bytes": {},
    "floats": {"transform": FLOATS},
    "half": {"transform": FLOATS, "dtype": torch.float16, "channels_last": True},
    "erased": {"transform": [*FLOATS, T.RandomErasing(0.7, value=(1, 2, 3))]},
    "noise": {"transform": [*FLOATS, T.RandomErasing(0.7, value="random")], "channels_last": True},
    "timm": {"transform": create_transform(32, is_training=True, re_prob=0.8, re_mode="pixel")},
    "mixup": {"transform": FLOATS, "mix": v2.MixUp(num_classes=3)},
    "mixed bytes": {"mix": v2.MixUp(num_classes=3)},
    "cutmix": {"transform": FLOATS, "mix": v2.CutMix(num_classes=3), "channels_last": True},
    "timm mix": {
        "transform": FLOATS,
        "dtype": torch.bfloat16,
        "drop_last": True,
        "mix": Mixup(0.8, 1.0, mode="elem", num_classes=3),
    },
    "own mix": {"transform": FLOATS, "mix": lambda images, labels: (images * 2, labels)},
    "views": {"transform": stoker.ops.Views(FLOATS, [T.Resize((8, 8)), T.ToTensor()])},
    "python": {"transform": [*FLOATS, lambda image: image + 1], "mix": v2.MixUp(num_classes=3)},
    "unbatched": {"transform": FLOATS, "batch_size": None},
}
Pair = collections.namedtuple("Pair", "image weight")


@dataclasses.dataclass(frozen=True)
class Box:
    data: torch.Tensor
    note: str


def tensors_in(batch):
    return [t for t in torch.utils._pytree.tree_leaves(batch) if isinstance(t, torch.Tensor)]


def byte_images(count=6):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, 3, 9, 8), dtype=torch.uint8, generator=generator)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_device_makes_what_the_host_does(photos, device, recipe):
    options = {"num_workers": 0, **RECIPES[recipe]}
    theirs, ours = photo_loader(photos, **options), photo_loader(photos, device=device, **options)
    for expected, batch in zip(
        [*theirs, theirs.batch_at(3, 1)], [*ours, ours.batch_at(3, 1)], strict=True
    ):
        for wanted, tensor in zip(tensors_in(expected), tensors_in(batch), strict=True):
            assert (tensor.device.type, tensor.stride()) == (device, wanted.stride())
            torch.testing.assert_close(tensor.cpu(), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["half", "noise", "timm mix", "views"])
def test_only_bytes_cross_to_the_device(photos, recipe, monkeypatch):
    crossed, copy = [], transfer.copy_to
    monkeypatch.setattr(transfer, "copy_to", lambda t, device: crossed.append(t) or copy(t, device))
    loader = photo_loader(photos, device="meta", **RECIPES[recipe])
    assert {tensor.device.type for tensor in tensors_in(list(loader))} == {"meta"}
    assert {tensor.dtype for tensor in crossed if tensor.ndim == 4} == {torch.uint8}
    assert "bytes become floats there" in loader.explain()


@pytest.mark.filterwarnings("ignore:.*lists any further")
@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_erasing_and_mixing_follow_the_samples_that_are_left(photos, policy):
    source = stoker.open(photos)

    class Damaged:
        def __len__(self):
            return 23

        def record(self, index):
            record = source.record(index)
            return record._replace(image=b"junk") if index % 5 == 0 else record

    options = {**RECIPES["noise"], "mix": v2.CutMix(num_classes=3), "on_error": policy}
    on_device = photo_loader(Damaged(), device="cpu", **options)
    assert plain(list(on_device)) == plain(list(photo_loader(Damaged(), **options)))


def test_the_state_counts_batches_delivered(photos):
    def make():
        return photo_loader(photos, transform=FLOATS, device="cpu")

    loader = make()
    whole = plain([*loader, *loader])
    assert [plain(resumed(make, after)) for after in (1, 5, 6)] == [whole] * 3


def test_a_stream_resumes_too():
    class Numbers(IterableDataset):
        def __iter__(self):
            return iter(range(9))

    batches = resumed(lambda: stoker.Loader(Numbers(), 2, device="cpu"), 2)
    assert torch.cat(batches).tolist() == [*range(9)] * 2


def test_an_error_waits_for_its_own_batch():
    loader = stoker.Loader(Calling(4, lambda i: 6 // (i - 2)), device="cpu", num_workers=0)
    loop = iter(loader)
    assert [next(loop).item(), next(loop).item()] == [-3, -6]
    with pytest.raises(ZeroDivisionError):
        next(loop)
    assert loader.state_dict()["position"] == 2
    assert [batch.item() for batch in loop] == [6]


def test_a_closed_loop_gives_nothing_more(photos):
    loop = iter(loader := photo_loader(photos, device="cpu"))
    next(loop)
    loader.close()
    with pytest.raises(RuntimeError, match="closed"):
        next(loop)


def test_the_batch_hook_runs_here_after_the_step_before(photos):
    steps = []

    def hook(batch):
        return {"device": batch[0].device.type, "steps": len(steps), "draw": torch.rand(())}

    loader = photo_loader(photos, device="meta", batch_hook=hook, target_transform=lambda n: n)
    for batch in loader:
        steps.append(batch)
    assert [(b["device"], b["steps"]) for b in steps] == [("meta", i) for i in range(6)]
    assert loader.batch_at(0, 2)["draw"] == steps[2]["draw"] != steps[3]["draw"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_nested_batches_and_fields_that_stay_on_the_host(wrapped):
    one = torch.ones(2)
    batch = [Pair(one, one), {"id": one, "in": [{"id": one, "x": one}]}, Box(one, "a"), one, "text"]
    options = {"device": "meta", "on_host": ["id", "weight", 3]}
    loader = stoker.Loader([0], collate_fn=lambda _: batch, num_workers=0, **options)
    ((pair, fields, box, last, text),) = stoker.prefetch([batch], **options) if wrapped else loader
    assert (type(pair), type(box), box.note, text) == (Pair, Box, "a", "text")
    assert all(t.is_meta for t in (pair.image, fields["in"][0]["x"], box.data))
    assert all(t.is_cpu for t in (pair.weight, fields["id"], fields["in"][0]["id"], last))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("as_floats", [False, True])
def test_prefetch_normalises_as_torchvision_does(device, as_floats):
    images, labels = byte_images(), torch.arange(6)
    inner = DataLoader(TensorDataset(images / 255 if as_floats else images, labels), 4)
    outer = stoker.prefetch(inner, device, MEAN, STD, channels_last=True)
    assert (len(outer), outer.sampler, outer.dataset) == (2, inner.sampler, inner.dataset)
    for _ in range(2):
        made, targets = (torch.cat(field).cpu() for field in zip(*outer, strict=True))
        torch.testing.assert_close(made, T.Normalize(MEAN, STD)(images / 255), rtol=0, atol=1e-6)
        assert made.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(targets, labels)


@pytest.mark.parametrize(
    "erase", [1.0, stoker.ops.RandomErasing(1.0), T.RandomErasing(1.0), v2.RandomErasing(1.0)]
)
def test_prefetch_erases_each_image_in_a_place_of_its_own(erase):
    torch.manual_seed(0)
    images = torch.ones(8, 3, 32, 32)
    (batch,) = stoker.prefetch([{"label": 1, "image": images}], "cpu", erase=erase)
    holes = batch["image"] == 0
    assert holes.flatten(1).any(1).all()
    assert len(holes.unique(dim=0)) == 8
    assert images.all()


class Wrapper(collections.abc.MutableMapping):
    """Its shallow copies share one dict."""

    def __init__(self, **fields):
        self.fields = fields

    def __getitem__(self, name):
        return self.fields[name]

    def __setitem__(self, name, value):
        self.fields[name] = value

    def __delitem__(self, name):
        del self.fields[name]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


@pytest.mark.parametrize(
    ("make", "take"),
    [
        (lambda x: (x.numpy(), x), lambda b: b),
        (lambda x: Box(x, x), lambda b: (b.data, b.note)),
        (lambda x: Wrapper(mask=x, image=x), lambda b: (b["image"], b["mask"])),
        (lambda x: [{"mask": x, "image": x}] * 2, lambda b: (b[1]["image"], b[1]["mask"])),
        (lambda x: [{"mask": x, "image": x}, 1], lambda b: (b[0]["image"], b[0]["mask"])),
        (lambda x: [[x, x], x], lambda b: (b[0][1], b[1])),
    ],
)
def test_prefetch_finds_the_images_and_leaves_its_input_alone(make, take):
    pixels = byte_images()
    for batch in stoker.prefetch([make(pixels)] * 2, "cpu", 0.5, 0.25):
        images, other = take(batch)
        assert torch.equal(images, (pixels / 255 - 0.5) / 0.25)
        assert other is pixels


def test_positions_may_count_from_the_end():
    (batch,) = stoker.prefetch([[torch.ones(1)] * 3], "meta", on_host=[-1])
    assert [field.is_meta for field in batch] == [True, True, False]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_batch_made_ahead_under_inference_mode_can_be_trained_on(photos, wrapped):
    loader = photo_loader(photos, transform=FLOATS, device="cpu")
    loop = iter(stoker.prefetch(loader, "cpu", 0.5) if wrapped else loader)
    with torch.inference_mode():
        next(loop)
    assert not any(tensor.is_inference() for tensor in tensors_in(list(loop)))


def test_prefetch_takes_any_iterable():
    assert list(stoker.prefetch([], "cpu")) == list(stoker.prefetch(DataLoader([]), "cpu")) == []
    endless = stoker.prefetch(map(torch.tensor, itertools.count()), "cpu")
    assert [n.item() for n in itertools.islice(endless, 3)] == [0, 1, 2]
    assert not hasattr(endless, "sampler")
    with pytest.raises(TypeError):
        len(endless)
    failing = iter(stoker.prefetch((1 // n for n in (1, 0)), "cpu"))
    assert next(failing) == 1
    with pytest.raises(ZeroDivisionError):
        next(failing)


def test_prefetch_keeps_the_state_of_the_batch_delivered(photos):
    loader = photo_loader(photos)
    whole = plain([*loader, *loader])
    assert plain(resumed(lambda: stoker.prefetch(photo_loader(photos), "cpu"), 2)) == whole


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stoker.Loader([1], device="gpu"), "no device 'gpu'"),
        (lambda: stoker.prefetch([], "cpu", std=[1, 0, 1]), "std cannot be"),
        (lambda: list(stoker.prefetch([byte_images()], "cpu", [0, 0])), "do not fit"),
        (lambda: list(stoker.prefetch([torch.ones(4)], "cpu", MEAN)), "N x C x H x W"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


class LoggingStreams:
    """In the place of `torch.cuda`."""

    def __init__(self):
        self.log, self.current, self.selected = [], "main", None
        self.events = itertools.count()

    def current_device(self):
        return 0

    def device_count(self):
        return 1

    def Stream(self, index):
        return self

    current_stream = Stream

    @contextlib.contextmanager
    def device(self, index):
        self.selected = index
        yield
        self.selected = None

    @contextlib.contextmanager
    def stream(self, stream):
        # On leaving, torch would select the device before, and make a context on it.
        assert self.selected == 0
        self.current = "side"
        yield
        self.current = "main"

    def note(self, *what):
        self.log.append((self.current, *what))

    def record_event(self):
        self.note("record", event := next(self.events))
        return event

    def wait_event(self, event):
        self.note("wait", event)


def test_a_batch_is_copied_ahead_on_the_side_and_waited_for_alone(monkeypatch):
    streams = LoggingStreams()
    monkeypatch.setattr(tensors, "streams_of", lambda device: streams)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: streams.note("pin") or self)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: streams.note("claim"))
    for step, _ in enumerate(stoker.Loader(range(2), device="meta")):
        streams.note("model", step)
    sent = [[("side", "pin"), ("side", "record", step)] for step in range(2)]
    used = [[("main", "wait", step), ("main", "claim"), ("main", "model", step)] for step in (0, 1)]
    assert streams.log == sent[0] + sent[1] + used[0] + used[1]


def test_only_dense_tensors_are_pinned_and_only_for_a_device_that_exists(monkeypatch):
    streams, strides = LoggingStreams(), []
    monkeypatch.setattr(tensors, "streams_of", lambda device: streams)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: strides.append(t.stride()) or t)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    batch = Wrapper(expanded=torch.ones(3).expand(2, 3), sliced=torch.ones(2, 9)[:, :3])
    (moved,) = stoker.prefetch([batch], "meta")
    assert (strides, moved["sliced"].is_meta, batch["sliced"].is_cpu) == ([(3, 1)] * 2, True, True)
    with pytest.raises(ValueError, match="finds 1"):
        stoker.prefetch([], "meta:1")


def test_what_a_hook_has_moved_to_a_device_is_not_pinned(monkeypatch):
    pinned = []
    monkeypatch.setattr("stoker._loader.arguments.can_pin", bool)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: pinned.append(t.device.type) or t)
    for hook in (lambda batch: batch.to("meta"), torch.neg):
        list(stoker.Loader([1], pin_memory=True, batch_hook=hook))
    assert pinned == ["cpu"]


@pytest.mark.cuda
@pytest.mark.parametrize("busy", ["model", "copies"])
def test_no_buffer_is_reused_while_a_slow_stream_still_needs_it(photos, busy):
    options = {"transform": [T.RandomResizedCrop(256), T.ToTensor()]}
    data, sums = stoker.repeat(stoker.open(photos), 200), []
    side = transfer._side_stream(torch.cuda, torch.cuda.current_device())
    for images, _ in photo_loader(data, device="cuda", **options):
        with torch.cuda.stream(side) if busy == "copies" else contextlib.nullcontext():
            torch.cuda._sleep(20_000_000)
        sums.append(images.double().sum())
    expected = [images.double().sum() for images, _ in photo_loader(data, **options)]
    torch.testing.assert_close(torch.stack(sums).cpu(), torch.stack(expected))


@pytest.mark.cuda
def test_a_cache_and_an_adaptive_size_on_cuda(photos):
    options = {"transform": [T.Resize((16, 16)), T.ToTensor()], "shuffle": False}
    size = stoker.AdaptiveBatchSize(2, maximum=8, threshold=1, memory="device")
    loader = photo_loader(photos, size, cache=stoker.Cache("transformed", device="cuda"), **options)
    expected = torch.cat([images for images, _ in photo_loader(photos, **options)])
    for _ in range(2):
        assert torch.equal(torch.cat([images for images, _ in loader]), expected.cuda())
    assert (loader.stats().cache_hits, loader.batch_size) == (23, 8)
    assert loader.stats().device_bytes >= expected.nbytes
