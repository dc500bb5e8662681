"""Datasets and transforms in the styles of well-known training code, for field.py and the tests.

Each is written as its authors would write it, for DataLoader. `RECIPES[name].build(files)` gives
the dataset and the arguments that belong with it. Packages that only some recipes use are imported
by those recipes.
"""

import io
import random
import tarfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from torch.utils.data import Dataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as F
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC, LANCZOS = T.InterpolationMode.BICUBIC, T.InterpolationMode.LANCZOS


@dataclass(frozen=True)
class Files:
    """The images that a recipe trains on."""

    root: Path  # A folder of class folders.
    samples: list[tuple[str, int]]  # Paths and labels. A path may come more than once.
    scratch: Path  # An empty folder, for recipes that store the images in another form.


@dataclass(frozen=True)
class Job:
    """A dataset, and what else its loader needs."""

    dataset: Any
    options: dict[str, Any] = field(default_factory=lambda: {"shuffle": True})
    # For a loader that takes `transform=`: a dataset with no transform, and the transform.
    apart: tuple[Any, Any] | None = None


def image_folder(files: Files, transform: Any = None) -> ImageFolder:
    dataset = ImageFolder(files.root, transform)
    dataset.samples = dataset.imgs = list(files.samples)
    dataset.targets = [label for _, label in files.samples]
    return dataset


def normalised() -> T.Compose:
    return T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)])


def crop_and_flip() -> T.Compose:
    return T.Compose(
        [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    )


class Photos(Dataset):
    """The Dataset of most tutorials."""

    def __init__(self, samples, transform):
        self.samples, self.transform = samples, transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        image = Image.open(path).convert("RGB")
        return self.transform(image), label


def crop(files: Files) -> Job:
    return Job(Photos(files.samples, crop_and_flip()))


def resize(files: Files) -> Job:
    steps = [T.Resize((224, 224)), T.ToTensor(), T.Normalize(MEAN, STD)]
    return Job(Photos(files.samples, T.Compose(steps)))


class TrainingPreset:
    """An object round a Compose, as in torchvision's reference scripts."""

    def __init__(self, size):
        self.transforms = v2.Compose(
            [
                v2.RandomResizedCrop(size, antialias=True),
                v2.RandomHorizontalFlip(0.5),
                v2.PILToTensor(),
                v2.ToDtype(torch.float, scale=True),
                v2.Normalize(MEAN, STD),
                v2.ToPureTensor(),
            ]
        )

    def __call__(self, image):
        return self.transforms(image)


def preset(files: Files) -> Job:
    return Job(image_folder(files, TrainingPreset(224)))


def to_rgb(image):
    return image.convert("RGB")


class Captions(Dataset):
    """Images with tokenised text, as CLIP's trainers read them from a table."""

    def __init__(self, samples, transform):
        self.paths = [path for path, _ in samples]
        self.captions = [f"a photo of class {label}" for _, label in samples]
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = self.transform(Image.open(self.paths[index]))
        codes = list(self.captions[index].encode())
        tokens = torch.zeros(77, dtype=torch.long)
        tokens[: len(codes)] = torch.tensor(codes)
        return image, tokens


def clip(files: Files) -> Job:
    steps = [
        T.RandomResizedCrop(224, scale=(0.9, 1.0), interpolation=BICUBIC),
        to_rgb,
        T.ToTensor(),
        T.Normalize((0.481, 0.458, 0.408), (0.269, 0.261, 0.276)),
    ]
    return Job(Captions(files.samples, T.Compose(steps)))


class Instances(Dataset):
    """Upright photos in a dict, as the scripts that fine-tune diffusion models load them."""

    def __init__(self, samples, size):
        self.samples = samples
        self.transform = T.Compose(
            [
                T.Resize(size, interpolation=LANCZOS),
                T.RandomCrop(size),
                T.RandomHorizontalFlip(),
                T.ToTensor(),
                T.Normalize([0.5], [0.5]),
            ]
        )

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        image = ImageOps.exif_transpose(Image.open(path))
        if image.mode != "RGB":
            image = image.convert("RGB")
        return {"pixel_values": self.transform(image), "label": label}


def lanczos(files: Files) -> Job:
    return Job(Instances(files.samples, 512))


def centre_square(image, size):
    """Halves a large image with a box filter, resizes it, and cuts out the middle with NumPy."""
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), resample=Image.BOX)
    scale = size / min(image.size)
    image = image.resize(tuple(round(side * scale) for side in image.size), resample=Image.BICUBIC)
    pixels = np.array(image)
    top, left = (pixels.shape[0] - size) // 2, (pixels.shape[1] - size) // 2
    return Image.fromarray(pixels[top : top + size, left : left + size])


def dit(files: Files) -> Job:
    steps = [
        T.Lambda(partial(centre_square, size=256)),
        T.RandomHorizontalFlip(),
        T.ToTensor(),
        T.Normalize([0.5] * 3, [0.5] * 3, inplace=True),
    ]
    return Job(image_folder(files, T.Compose(steps)))


class PillowBlur:
    def __init__(self, p=1.0, radii=(0.1, 2.0)):
        self.p, self.radii = p, radii

    def __call__(self, image):
        if random.random() > self.p:
            return image
        return image.filter(ImageFilter.GaussianBlur(radius=random.uniform(*self.radii)))


class Solarize:
    def __init__(self, p=1.0):
        self.p = p

    def __call__(self, image):
        return ImageOps.solarize(image) if random.random() < self.p else image


def colour_distortion() -> T.Compose:
    jitter = T.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.2, hue=0.1)
    return T.Compose([T.RandomApply([jitter], p=0.8), T.RandomGrayscale(p=0.2)])


class TwoViews:
    def __init__(self, first, second):
        self.first, self.second = first, second

    def __call__(self, image):
        return [self.first(image), self.second(image)]


def moco(files: Files) -> Job:
    def view(*effects):
        return T.Compose(
            [
                T.RandomResizedCrop(224, scale=(0.2, 1.0)),
                *colour_distortion().transforms,
                *effects,
                T.RandomHorizontalFlip(),
                *normalised().transforms,
            ]
        )

    first = view(T.RandomApply([PillowBlur()], p=1.0))
    second = view(T.RandomApply([PillowBlur()], p=0.1), T.RandomApply([Solarize()], p=0.2))
    return Job(image_folder(files, TwoViews(first, second)))


class MultiCrop:
    """DINO's two large views and eight small ones."""

    def __init__(self):
        def view(size, scale, *effects):
            return T.Compose(
                [
                    T.RandomResizedCrop(size, scale=scale, interpolation=BICUBIC),
                    T.Compose([T.RandomHorizontalFlip(), *colour_distortion().transforms]),
                    *effects,
                    normalised(),
                ]
            )

        self.first = view(224, (0.4, 1.0), PillowBlur(1.0))
        self.second = view(224, (0.4, 1.0), PillowBlur(0.1), Solarize(0.2))
        self.local = view(96, (0.05, 0.4), PillowBlur(0.5))

    def __call__(self, image):
        return [self.first(image), self.second(image), *(self.local(image) for _ in range(8))]


def dino(files: Files) -> Job:
    return Job(image_folder(files, MultiCrop()))


class SometimesBlur(T.RandomApply):
    def __init__(self, p):
        super().__init__([T.GaussianBlur(kernel_size=9, sigma=(0.1, 2.0))], p=p)


class MultiCropDict:
    """DINOv2's views. Geometry and colour are separate calls, and the blur is torchvision's."""

    def __init__(self):
        def geometry(size, scale):
            cut = T.RandomResizedCrop(size, scale=scale, interpolation=BICUBIC)
            return T.Compose([cut, T.RandomHorizontalFlip()])

        def colour(*effects):
            return T.Compose([colour_distortion(), *effects, normalised()])

        self.large, self.small = geometry(224, (0.32, 1.0)), geometry(96, (0.05, 0.32))
        self.first = colour(SometimesBlur(1.0))
        self.second = colour(SometimesBlur(0.1), T.RandomSolarize(threshold=128, p=0.2))
        self.local = colour(SometimesBlur(0.5))

    def __call__(self, image):
        return {
            "global_crops": [self.first(self.large(image)), self.second(self.large(image))],
            "local_crops": [self.local(self.small(image)) for _ in range(8)],
        }


class EncodedPhotos(Photos):
    """Reads the bytes first, as datasets that are stored in archives do."""

    def __getitem__(self, index):
        path, label = self.samples[index]
        with open(path, "rb") as file:
            data = file.read()
        try:
            image = Image.open(io.BytesIO(data)).convert(mode="RGB")
        except Exception as error:
            raise RuntimeError(f"cannot read sample {index}") from error
        return self.transform(image), label


def dinov2(files: Files) -> Job:
    return Job(EncodedPhotos(files.samples, MultiCropDict()))


def flip_pair(image, boxes):
    width = image.width
    boxes = boxes[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1]) + torch.tensor([width, 0] * 2)
    return F.hflip(image), boxes


def resize_pair(image, boxes, shorter, longest=None):
    width, height = image.size
    scale = shorter / min(width, height)
    if longest is not None:
        scale = min(scale, longest / max(width, height))
    resized = F.resize(image, [round(height * scale), round(width * scale)])
    return resized, boxes * torch.tensor([resized.width / width, resized.height / height] * 2)


def crop_pair(image, boxes, least, most):
    width = random.randint(least, min(image.width, most))
    height = random.randint(least, min(image.height, most))
    top, left, height, width = T.RandomCrop.get_params(image, (height, width))
    boxes = (boxes - torch.tensor([left, top] * 2)).clamp(min=0)
    boxes = torch.minimum(boxes, torch.tensor([width, height] * 2))
    return F.crop(image, top, left, height, width), boxes


class Objects(Dataset):
    """DETR's augmentation, by functions of an image and its boxes. The boxes are made up."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        image = Image.open(path).convert("RGB")
        boxes = torch.tensor([[0.1, 0.2, 0.6, 0.7], [0.4, 0.3, 0.9, 0.8]])
        boxes *= torch.tensor(image.size * 2)
        if random.random() < 0.5:
            image, boxes = flip_pair(image, boxes)
        if random.random() < 0.5:
            image, boxes = resize_pair(image, boxes, random.choice([400, 500, 600]))
            image, boxes = crop_pair(image, boxes, 384, 600)
        image, boxes = resize_pair(image, boxes, random.choice(range(480, 801, 32)), 1333)
        boxes = boxes / torch.tensor(image.size * 2)
        target = {"boxes": boxes, "labels": torch.full((len(boxes),), label)}
        return F.normalize(F.to_tensor(image), MEAN, STD), target


def as_tuples(batch):
    return tuple(zip(*batch, strict=True))


def detr(files: Files) -> Job:
    return Job(Objects(files.samples), {"shuffle": True, "collate_fn": as_tuples})


def web_dataset(files: Files) -> Job:
    import webdataset as wds

    shards = [str(files.scratch / f"shard-{number}.tar") for number in range(4)]
    for number, shard in enumerate(shards):
        with tarfile.open(shard, "w") as archive:
            for key, (path, label) in enumerate(files.samples[number :: len(shards)]):
                for suffix, data in ("jpg", Path(path).read_bytes()), ("cls", b"%d" % label):
                    member = tarfile.TarInfo(f"{number}-{key}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    dataset = wds.WebDataset(shards, shardshuffle=False).decode("pil").to_tuple("jpg", "cls")
    return Job(dataset.map_tuple(crop_and_flip(), int), {})


def transform_rows(rows, transform):
    pixels = [transform(image.convert("RGB")) for image in rows["image"]]
    return {"pixel_values": pixels, "label": rows["label"]}


def stack_rows(rows):
    pixels = torch.stack([row["pixel_values"] for row in rows])
    return {"pixel_values": pixels, "labels": torch.tensor([row["label"] for row in rows])}


def hugging_face(files: Files) -> Job:
    import datasets

    columns = {
        "image": [{"bytes": Path(path).read_bytes(), "path": None} for path, _ in files.samples],
        "label": [label for _, label in files.samples],
    }
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    dataset = dataset.with_transform(partial(transform_rows, transform=crop_and_flip()))
    return Job(dataset, {"shuffle": True, "collate_fn": stack_rows})


def albumentations_crop_and_flip():
    import albumentations as A
    from albumentations.pytorch import ToTensorV2

    return A.Compose(
        [A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), A.Normalize(MEAN, STD), ToTensorV2()]
    )


class OpenCVPhotos(Photos):
    """The Dataset of most Kaggle notebooks."""

    def __getitem__(self, index):
        import cv2

        path, label = self.samples[index]
        image = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)
        return self.transform(image=image)["image"], label


def opencv(files: Files) -> Job:
    return Job(OpenCVPhotos(files.samples, albumentations_crop_and_flip()))


def call_with_array(image, transform):
    return transform(image=np.array(image))["image"]


def albumentations(files: Files) -> Job:
    """ImageFolder cannot call an `A.Compose`, so DataLoader's users put an adapter between."""
    transform = albumentations_crop_and_flip()
    adapted = image_folder(files, partial(call_with_array, transform=transform))
    return Job(adapted, apart=(image_folder(files), transform))


class Readings(Dataset):
    """Rows of numbers with noise added. It opens no image."""

    def __init__(self, count):
        self.rows = np.random.default_rng(0).random((count, 100), dtype=np.float32)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = torch.from_numpy(self.rows[index])
        return row + 0.1 * torch.randn_like(row), index % 10


def no_images(files: Files) -> Job:
    return Job(Readings(len(files.samples)))


@dataclass(frozen=True)
class Recipe:
    title: str
    build: Callable[[Files], Job]
    batch_size: int = 64
    batches: int = 16  # In an epoch of the benchmark, which DataLoader runs in about two seconds.


PILLOW_RECIPES = {
    "crop": Recipe("Crop, flip, normalise", crop),
    "resize": Recipe("`Resize((224, 224))`", resize),
    "preset": Recipe("A wrapper round a v2 `Compose`", preset),
    "clip": Recipe("CLIP", clip),
    "lanczos": Recipe("Lanczos to 512", lanczos, 16),
    "dit": Recipe("DiT", dit, 32),
    "moco": Recipe("MoCo v3", moco, 16),
    "dino": Recipe("DINO", dino, 8),
    "dinov2": Recipe("DINOv2", dinov2, 8),
    "detr": Recipe("DETR", detr, 4, 48),
}
RECIPES = PILLOW_RECIPES | {
    "webdataset": Recipe("The `webdataset` library", web_dataset),
    "huggingface": Recipe("Hugging Face's `with_transform`", hugging_face),
    "opencv": Recipe("`cv2.imread`, albumentations crop and flip", opencv),
    "albumentations": Recipe("That `A.Compose` as `transform=` on a folder", albumentations),
    "no-images": Recipe("A Dataset that opens no image", no_images, 256, 128),
}
