"""Types and layouts of batches."""

import pytest
import torch
from support import MEAN, STD, Records, noise, redo
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import stoker
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.translate import make_plan

SCALED = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
USUAL = {
    "v1": [T.ToTensor(), T.Normalize(MEAN, STD)],
    "v2": [*SCALED, v2.Normalize(MEAN, STD), v2.ToPureTensor()],
    "converted": [T.PILToTensor(), T.ConvertImageDtype(torch.float32), T.Normalize(0.5, 0.5)],
}
ENDINGS = USUAL | {
    "nothing": [],
    "bytes": [T.PILToTensor()],
    "unit": [T.ToTensor()],
    "unscaled": [v2.PILToTensor(), v2.ToDtype(torch.float32)],
    "twice": [T.ToTensor(), T.Normalize(MEAN, STD, inplace=True), T.Normalize([0.1], [1e-3])],
    "half": [v2.ToImage(), v2.ToDtype(torch.float16, scale=True), v2.Normalize(MEAN, STD)],
    "double": [v2.ToImage(), v2.ToDtype(torch.float64, scale=True)],
    "integers": [v2.ToImage(), v2.ToDtype(torch.int32)],
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("ending", ENDINGS)
def test_output_is_torchvisions_to_the_last_bit(ending, dtype, channels_last, simd):
    images = [noise(300, 40, seed) for seed in range(3)]
    # With no crop the size is not known ahead, and samples are stacked afterwards.
    for crop in ([], [T.CenterCrop((9, 291))], [T.CenterCrop(5)]):
        steps = crop + ENDINGS[ending]
        loader = stoker.Loader(
            Records(images), 3, transform=steps, dtype=dtype, channels_last=channels_last
        )
        assert "Python" not in loader.explain()
        expected = torch.stack([redo(image, steps, []) for image in images])
        expected = expected.to(dtype) if dtype and expected.is_floating_point() else expected
        if channels_last:
            expected = expected.contiguous(memory_format=torch.channels_last)
        ours, _ = next(iter(loader))
        assert type(ours) is torch.Tensor
        torch.testing.assert_close(ours, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("ending", USUAL)
def test_the_usual_normalising_is_computed_not_looked_up(ending, dtype):
    steps = [T.CenterCrop(8), *USUAL[ending]]
    plan = make_plan(steps, InputSpec.pil_image(), dtype=dtype, channels_last=False, can_stack=True)
    assert plan.program.views[0].output().has_formula


def test_floats_are_never_cast_to_bytes(photos):
    images, _ = next(iter(stoker.Loader(photos, transform=T.CenterCrop(8), dtype=torch.uint8)))
    assert images.dtype == torch.uint8
    with pytest.raises(ValueError, match="PILToTensor"):
        stoker.Loader(photos, transform=[T.CenterCrop(8), T.ToTensor()], dtype=torch.uint8)


def test_a_batch_keeps_its_memory_while_any_view_lives(photos):
    loader = stoker.Loader(photos, 8, True, transform=T.RandomResizedCrop(224), drop_last=True)
    views, copies, addresses = [], [], []
    for epoch in range(12):
        for images, _ in loader:
            addresses.append(images.data_ptr())
            if epoch % 4 == 0:
                views.append(images[3, 1].numpy())
                copies.append(views[-1].copy())
    assert all((view == copy).all() for view, copy in zip(views, copies, strict=True))
    assert len(set(addresses)) < len(addresses)


@pytest.mark.parametrize("views", [lambda x: (x, x), lambda x: {"a": x, "b": x}])
def test_every_view_gets_the_dtype_and_layout(photos, views):
    steps = [T.CenterCrop(8), T.ToTensor(), views]
    batch, _ = next(
        iter(stoker.Loader(photos, 2, transform=steps, dtype=torch.float16, channels_last=True))
    )
    first, second = batch.values() if isinstance(batch, dict) else batch
    assert first.dtype == second.dtype == torch.float16
    assert first.stride(1) == second.stride(1) == 1


def test_images_of_different_sizes_are_named(photos):
    with pytest.raises(stoker.DataError, match=r"different sizes.*000\.jpg.*003\.jpg"):
        list(stoker.Loader(photos, 2))


def test_collate_fn_gets_what_dataloader_would_give_it(photos):
    dataset = ImageFolder(photos, T.Resize(20))
    ours = list(stoker.Loader(dataset, 5, collate_fn=list))
    assert ours == list(DataLoader(dataset, 5, collate_fn=list))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_pin_memory_without_a_device_warns(photos):
    with pytest.warns(UserWarning, match="pin_memory"):
        loader = stoker.Loader(photos, pin_memory=True)
    assert len(list(loader)) == 23


@pytest.mark.cuda
@pytest.mark.parametrize("steps", [[T.CenterCrop(8)], [T.CenterCrop(8), lambda image: image]])
def test_pinned_batches(photos, steps):
    pinned = stoker.Loader(photos, 4, transform=steps, pin_memory=True)
    for (images, labels), (plain, _) in zip(
        pinned, stoker.Loader(photos, 4, transform=steps), strict=True
    ):
        assert images.is_pinned()
        assert labels.is_pinned()
        assert torch.equal(images.cuda(non_blocking=True).cpu(), plain)
