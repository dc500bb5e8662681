"""What runs natively, what runs in Python, and that the result is the same either way."""

import functools
import random
import re

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from support import MEAN, STD, Records, frozen, make_jpeg, photo_loader, redo
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet50_Weights
from torchvision.transforms import v2

import stoker


class OffCentre(T.CenterCrop):
    def forward(self, image):
        return image.crop((0, 0, *self.size))


class Backwards(T.Compose):
    def __call__(self, image):
        return T.Compose(self.transforms[::-1])(image)


def hooked(step):
    step.register_forward_hook(lambda module, inputs, image: image.rotate(90))
    return step


def patched(step):
    step.forward = lambda image: image.resize((9, 9))
    return step


def assert_same_as_dataloader(dataset, atol=0):
    for ours, theirs in zip(stoker.Loader(dataset, 5), DataLoader(dataset, 5), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=atol)


CROP = T.CenterCrop(24)
IN_PYTHON = {
    "no native op": [CROP, v2.JPEG(50), T.ToTensor()],
    "subclass": [OffCentre(24), T.ToTensor()],
    "Backwards: Python": [Backwards([T.ToTensor(), T.Resize(9), CROP])],
    "hooks": [hooked(T.CenterCrop(24)), T.ToTensor()],
    "replaced methods": [patched(T.CenterCrop(24)), T.ToTensor()],
    "'nearest-exact'": [T.PILToTensor(), T.Resize((9, 9), T.InterpolationMode.NEAREST_EXACT)],
    "not in whole levels": [CROP, v2.ToImage(), v2.RandomRotation((20, 20), fill=0.6)],
    "no level becomes": [CROP, T.ToTensor(), T.Pad(2, fill=0.3)],
    "only as the last step": [CROP, T.ToTensor(), T.RandomErasing(0), T.RandomHorizontalFlip(1)],
    "for its <lambda>": [CROP, T.RandomApply([lambda x: x.rotate(5)], 1), T.ToTensor()],
    "always happens": [CROP, T.RandomApply([T.ToTensor()], 1)],
    "number of channels": [CROP, T.RandomChoice([T.Grayscale()]), T.ToTensor()],
    "float32; move it": [CROP, T.ToTensor(), T.Resize(9)],
    "CenterCrop: Python": [CROP, T.ToTensor(), T.Normalize(MEAN, STD), T.CenterCrop(30)],
    "resizes a tensor in floats": [T.PILToTensor(), T.Resize((9, 9))],
    "each channel": [CROP, T.ToTensor(), T.Normalize(torch.rand(3, 24, 24), 1.0)],
    "cannot write": [CROP, v2.ToImage(), v2.ToDtype(torch.int8)],
    "<lambda>: Python": [CROP, T.ToTensor(), lambda x: {"image": x, "mean": x.mean()}],
}


@pytest.mark.parametrize("reason", IN_PYTHON)
def test_other_steps_run_as_they_are_and_say_why(photos, reason):
    dataset = ImageFolder(photos, T.Compose(IN_PYTHON[reason]))
    assert reason in stoker.Loader(dataset).explain()
    assert_same_as_dataloader(dataset)


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.ToImage(), v2.Resize((50, 60))]),
        v2.Compose([v2.ToImage(), v2.CenterCrop(300), v2.RandomVerticalFlip(1)]),
        T.Compose([T.Compose([CROP, T.ToTensor()]), T.RandomHorizontalFlip(1)]),
        T.Compose([T.ToTensor(), T.Normalize(MEAN, STD), T.RandomHorizontalFlip(1), T.Compose([])]),
        torch.nn.Sequential(CROP, v2.Identity(), v2.ToImage()),
    ],
)
def test_native_in_any_nesting_and_after_a_conversion(photos, transform):
    dataset = ImageFolder(photos, transform)
    assert "Python" not in stoker.Loader(dataset).explain()
    for ours, theirs in zip(stoker.Loader(dataset), DataLoader(dataset), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("steps", "kind"),
    [([], Image.Image), ([T.ToTensor()], torch.Tensor), ([v2.ToImage()], tv_tensors.Image)],
)
def test_a_callable_gets_the_kind_of_input_it_would_have_had(photos, steps, kind):
    loader = stoker.Loader(photos, 4, transform=[CROP, *steps, lambda x: type(x) is kind])
    assert all(is_that_kind.all() for is_that_kind, _ in loader)


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_a_callable_sees_the_images_metadata(tmp_path, options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (tmp_path / "a").mkdir()
    (tmp_path / "a/turned.jpg").write_bytes(data := make_jpeg(40, 24, exif=exif, **options))
    steps = [T.Resize(12), ImageOps.exif_transpose, T.PILToTensor()]
    assert_same_as_dataloader(ImageFolder(tmp_path, T.Compose(steps)))
    assert next(iter(stoker.Loader(Records([data]), transform=steps)))[0].shape == (1, 3, 20, 12)


def test_a_callable_in_the_middle_gets_the_native_result_and_native_steps_follow(photos):
    before = [T.RandomResizedCrop(20), T.ColorJitter(0.4, 0.4), T.RandAugment()]
    after = [T.RandomInvert(1), T.Pad(3, padding_mode="edge"), T.ToTensor(), T.Normalize(MEAN, STD)]
    steps = [*before, ImageOps.flip, *after]
    loader = stoker.Loader(photos, 23, transform=steps)
    verdicts = re.findall(r"(\w+): (native|Python)", loader.explain())
    assert [name for name, where in verdicts if where == "Python"] == ["flip"]
    assert len(verdicts) == len(steps)
    for image, trace in zip(loader.batch_at(0, 0)[0], loader.trace(0, 0), strict=True):
        assert torch.equal(
            image,
            redo(trace.name, [*before, ImageOps.flip, T.Lambda(T.Compose(after))], trace.draws),
        )


@pytest.mark.parametrize(
    "change",
    [
        T.functional.pil_to_tensor,
        lambda x: x.convert("L"),
        lambda x: x.convert("RGBA"),
        lambda x: x.convert("P"),
    ],
)
def test_steps_after_a_callable_take_whatever_it_returns(photos, change):
    steps = [CROP, change, v2.Pad(2), v2.Resize(9, T.InterpolationMode.NEAREST), v2.ToImage()]
    assert_same_as_dataloader(ImageFolder(photos, T.Compose(steps)))


def test_random_steps_after_a_callable_are_a_function_of_position():
    def images(**options):
        steps = [CROP, ImageOps.flip, T.ColorJitter(0.5, 0.5), stoker.ops.Cutout(4)]
        loader = stoker.Loader(Records([make_jpeg(30, 30)] * 9), transform=steps, seed=1, **options)
        return torch.cat([batch for batch, _ in loader])

    assert torch.equal(images(batch_size=2), images(batch_size=9, num_workers=0))
    assert len(images().unique(dim=0)) == 9


def random_python_step(image):
    return image + random.random() + 10 * np.random.rand() + 100 * torch.rand(())


def test_python_randomness_is_a_function_of_position(photos):
    def images(epoch=0, batch_size=4, **options):
        steps = [T.RandomResizedCrop(8), T.ColorJitter(0.5), T.ToTensor(), random_python_step]
        loader = photo_loader(photos, batch_size, transform=steps, **options)
        loader.set_epoch(epoch)
        return torch.cat([batch for batch, _ in loader])

    first = images()
    assert torch.equal(first, images(batch_size=7, num_workers=0))
    assert len(torch.cat([first, images(epoch=1)])[:, 0, 0, 0].unique()) == 46


def test_the_callers_generators_are_left_alone(photos):
    def next_draws(run):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        run()
        return random.random(), np.random.rand(), torch.rand(()).item()

    loader = photo_loader(photos, transform=[CROP, T.ToTensor(), random_python_step])
    assert next_draws(lambda: list(loader)) == next_draws(lambda: None)


def test_an_error_in_a_callable_keeps_its_type_and_names_the_sample(photos):
    with pytest.raises(ZeroDivisionError) as caught:
        list(stoker.Loader(photos, transform=lambda image: 1 / 0))
    assert "000.jpg (sample 0)" in caught.value.__notes__[0]


def test_stop_iteration_in_a_callable_does_not_end_the_epoch_silently(photos):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(stoker.Loader(photos, transform=lambda image: next(iter([]))))


@pytest.mark.parametrize("rest", [[], [lambda x: x]])
def test_target_transform(photos, rest):
    steps = T.Compose([CROP, T.ToTensor(), *rest])
    assert_same_as_dataloader(ImageFolder(photos, steps, lambda label: torch.eye(3)[label]))


def test_data_sets_that_are_not_understood_make_their_own_samples(photos):
    class WithIndex(ImageFolder):
        def __getitem__(self, index):
            return *super().__getitem__(index), index

    steps = T.Compose([CROP, T.ToTensor()])
    for dataset in (
        WithIndex(photos, steps),
        ImageFolder(photos, steps, loader=lambda path: Image.open(path).convert("L")),
        Subset(WithIndex(photos, steps), [5, 1, 9]),
        [(torch.rand(2), label) for label in range(7)],
    ):
        assert "made in Python" in stoker.Loader(dataset).explain()
        assert_same_as_dataloader(dataset)


def test_transform_applies_to_such_a_data_set_too(photos):
    subset = list(ImageFolder(photos))
    assert frozen(stoker.Loader(subset, 4, transform=CROP)) == frozen(
        stoker.Loader(photos, 4, transform=CROP)
    )


def test_two_transforms_are_refused(photos):
    with pytest.raises(ValueError, match="already has a transform"):
        stoker.Loader(ImageFolder(photos, CROP), transform=CROP)


@pytest.mark.parametrize(("owner", "name"), [(T.Resize, "forward"), (T.functional, "resize")])
def test_a_wrapper_that_has_the_originals_name_is_run(photos, monkeypatch, owner, name):
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(lambda *given: original(*given).rotate(180))
    monkeypatch.setattr(owner, name, wrapper)
    assert_same_as_dataloader(ImageFolder(photos, T.Compose([T.Resize((9, 9)), T.ToTensor()])))


def test_a_method_replaced_on_the_class_is_run(photos, monkeypatch):
    monkeypatch.setattr(T.RandomResizedCrop, "get_params", staticmethod(lambda *_: (0, 0, 8, 8)))
    dataset = ImageFolder(photos, T.Compose([T.RandomResizedCrop(9), T.ToTensor()]))
    assert "replaced methods" in stoker.Loader(dataset).explain()
    assert_same_as_dataloader(dataset)


@pytest.mark.parametrize("before", [[], [T.Grayscale()]])
def test_a_callable_may_draw_on_its_image(photos, before):
    def mark(image):
        image.load()[0, 0] = 0
        return image

    assert_same_as_dataloader(ImageFolder(photos, T.Compose([CROP, *before, mark, T.ToTensor()])))


def test_the_transform_of_pretrained_weights_is_native(photos):
    dataset = ImageFolder(photos, ResNet50_Weights.DEFAULT.transforms())
    assert "Python" not in stoker.Loader(dataset).explain()
    assert_same_as_dataloader(dataset)


def test_steps_go_back_into_the_core_after_to_pil_image(photos):
    steps = [CROP, T.ToTensor(), T.ToPILImage(), T.Resize(9), T.ToTensor()]
    assert "Resize: native" in stoker.Loader(photos, transform=steps).explain()
    assert_same_as_dataloader(ImageFolder(photos, T.Compose(steps)))


def test_views_after_a_callable_are_native_and_share_no_memory(photos):
    def views(*before):
        fork = stoker.ops.Views(T.Normalize(0.5, 2, inplace=True), T.Normalize(1, 3, inplace=True))
        return stoker.Loader(photos, 5, transform=[CROP, *before, T.ToTensor(), fork]).batch_at(
            0, 0
        )

    torch.testing.assert_close(views(lambda x: x), views(), rtol=0, atol=0)
    steps = [ImageOps.flip, stoker.ops.Views(CROP, [CROP, T.RandomInvert(1)])]
    loader = stoker.Loader(photos, 5, transform=steps)
    assert "Views: native" in loader.explain()
    (plain, inverted), _ = loader.batch_at(0, 0)
    assert torch.equal(plain, 255 - inverted)


def test_erasing_with_splits_after_a_callable_is_refused(photos):
    steps = [CROP, ImageOps.flip, T.ToTensor(), stoker.ops.RandomErasing(1, splits=2)]
    with pytest.raises(ValueError, match="place in the batch"):
        stoker.Loader(photos, 4, transform=steps).batch_at(0, 0)
