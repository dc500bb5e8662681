"""Code of the user's that changes no pixel does not take a loader off the native path."""

import numpy as np
import pytest
from PIL import Image
from support import CROP_AND_FLIP, Records, frozen, make_jpeg, noise, photo_loader, plain
from torch.utils.data import Subset, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import stoker
from stoker._base import host
from stoker._sources.libraries import classification

STEPS = [*CROP_AND_FLIP, T.ToTensor()]
calls = []


class Folder(ImageFolder):
    def __init__(self, root):
        super().__init__(root)
        self.samples = self.samples[::2]

    def describe(self):
        return "every other photo"


class Half(Subset):
    pass


def test_a_subclass_that_overrides_nothing_on_the_loading_path_is_native(photos):
    loader = photo_loader(Half(Folder(photos), range(8)), transform=STEPS)
    assert "written in place" in loader.explain()
    expected = photo_loader(Subset(ImageFolder(photos), range(0, 16, 2)), transform=STEPS)
    assert frozen(loader) == frozen(expected)


@pytest.mark.parametrize(
    ("name", "member"),
    [
        ("__getitem__", lambda self, index: ImageFolder.__getitem__(self, index)),
        ("__len__", lambda self: 3),
        ("transform", property(lambda self: None, lambda self, value: None)),
    ],
)
def test_a_subclass_that_does_runs_as_it_is(photos, name, member):
    dataset = type("Own", (ImageFolder,), {name: member})(photos)
    assert f"subclass of ImageFolder with its own {name}" in photo_loader(dataset).explain()


def test_a_state_from_when_the_subclass_ran_in_python_still_loads(photos, monkeypatch):
    dataset = Subset(Folder(photos), range(8))
    with monkeypatch.context() as patch:
        patch.setattr(classification, "as_source", lambda dataset: "it is a subclass")
        old = photo_loader(dataset, num_workers=0)
        batches = iter(old)
        next(batches)
        state, labels = old.state_dict(), next(batches)[1]
    new = photo_loader(dataset)
    new.load_state_dict(state)
    assert [own.tolist() for _, own in new] == [labels.tolist()]


def to_rgb(image):
    """It has a docstring."""
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image


class ToRgb:
    def __call__(self, image):
        return image.convert(mode="RGB")


class ToMode:
    mode = "RGB"

    def __call__(self, image):
        return image.convert(self.mode)


@pytest.mark.parametrize("step", [to_rgb, ToRgb(), T.Lambda(lambda image: image.convert("RGB"))])
def test_a_redundant_conversion_costs_nothing(photos, step):
    loader = photo_loader(photos, transform=[step, *STEPS])
    assert "written in place" in loader.explain()
    assert frozen(loader) == frozen(photo_loader(photos, transform=STEPS))


@pytest.mark.parametrize(
    "step",
    [
        lambda image: image.convert("L"),
        lambda image: calls.append(1) or image.convert("RGB"),
        lambda image: image.convert("RGB").rotate(1),
        ToMode(),
    ],
)
def test_a_function_that_may_do_more_is_called(photos, step):
    assert "written in place" not in photo_loader(photos, transform=[step, *STEPS]).explain()
    assert calls == []


@pytest.mark.parametrize(
    "options",
    [{"collate_fn": lambda samples: default_collate(samples)}, {"target_transform": lambda t: t}],
)
def test_functions_of_targets_and_batches_leave_the_pixels_to_threads(photos, options, monkeypatch):
    monkeypatch.setattr(host, "default_workers", lambda: 2)
    loader = photo_loader(photos, transform=STEPS, num_workers=None, **options)
    assert frozen(loader) == frozen(photo_loader(photos, transform=STEPS))
    assert "on 2 thread(s)" in loader.explain()
    assert len(loader.stats().python_seconds) == 1


def test_steps_that_share_a_name_are_told_apart(photos):
    first = T.Lambda(lambda image: image)
    others = [T.Lambda(lambda image: image), T.Lambda(lambda image: image)]
    loader = stoker.Loader(photos, 4, transform=[*STEPS, first, *others], num_workers=0)
    list(loader)
    line = first.lambd.__code__.co_firstlineno
    names = [f"Lambda (test_staying_native.py:{end}" for end in (f"{line})", f"{line + 1})")]
    assert list(loader.stats().python_seconds) == [*names, f"{names[1]} #2"]
    assert f"{names[0]}: Python" in loader.explain()


@pytest.mark.filterwarnings("ignore:.*is replaced")
@pytest.mark.parametrize("workers", [0, None])
def test_samples_that_a_collate_fn_keeps_stay_whole(workers):
    source = Records([make_jpeg(80, 60, seed=n) if n != 5 else b"bad" for n in range(16)])
    steps = [T.RandomResizedCrop(128), T.ToTensor()]
    options = {"transform": steps, "num_workers": workers, "on_error": "replace"}
    kept = list(photo_loader(source, collate_fn=list, **options))
    assert frozen(map(default_collate, kept)) == frozen(photo_loader(source, **options))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_native_steps_after_a_python_step_give_the_same_batch_in_place(mode, num_workers):
    """With lazy images they write into the batch, and without into memory of their own."""

    def through_numpy(image):
        return Image.fromarray(np.array(image.convert(mode))[::-1])

    steps = [through_numpy, T.RandomCrop(110), T.RandomHorizontalFlip(), T.ToTensor()]
    source = Records([noise(130, 120, seed) for seed in range(7)])
    options = {"transform": [*steps, T.RandomErasing(1)], "seed": 0, "num_workers": num_workers}
    lazy, eager = (stoker.Loader(source, 4, lazy_images=on, **options) for on in (True, False))
    assert plain(list(lazy)) == plain(list(eager))
