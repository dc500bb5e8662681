"""Writes images with masks or boxes, in the layouts of the real datasets."""

import io

import numpy as np
import torch
from PIL import Image
from support import encode, make_jpeg, noise
from torchvision import tv_tensors
from writers import write_files, zip_of

VOC_NAMES = ["2008_000003", "2007_000032", "2010_000002", "2007_000123", "2009_000001"]
VOC_SPLITS = {"train": VOC_NAMES[:3], "val": VOC_NAMES[3:], "trainval": VOC_NAMES}


def labels(width, height, seed=0, values=(0, 1, 2, 255)):
    """Returns blocks of 5 x 5 pixels with random labels."""
    blocks = np.random.default_rng(seed).choice(values, (height // 5 + 1, width // 5 + 1))
    whole = blocks.repeat(5, 0).repeat(5, 1)[:height, :width]
    return whole.astype(np.uint8 if max(values) < 256 else np.uint16)


def png(pixels):
    return encode(pixels, "PNG")


def palette_png(values):
    image = Image.fromarray(values)
    image.putpalette(noise(256, 1).tobytes())
    return png(image)


def write_masks(root, count=5, images="images/{}.jpg", masks="masks/{}.png", first=0):
    """Sample `i` is 40 + i pixels wide and 30 high, and has `labels` of seed `i`."""
    files = {}
    for i in range(first, first + count):
        files[images.format(f"{i:02}")] = make_jpeg(40 + i, 30, seed=i)
        files[masks.format(f"{i:02}")] = png(labels(40 + i, 30, i))
    return write_files(root, files)


def voc_xml(size, objects):
    """Each object is a name, four corners and whether it is difficult. A person has a head."""

    def box(corners):
        named = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
        return f"<bndbox>{''.join(f'<{tag}>{value}</{tag}>' for tag, value in named)}</bndbox>"

    head = f"<part><name>head</name>{box((2, 2, 4, 4))}</part>"
    rows = [
        f"\t<object><name>{name}</name><pose>Left</pose>{head * (name == 'person')}"
        f"<difficult>{int(difficult)}</difficult>{box(corners)}</object>\n"
        for name, corners, difficult in objects
    ]
    sides = "<width>{}</width><height>{}</height><depth>3</depth>".format(*size)
    return f"<annotation>\n\t<size>{sides}</size>\n{''.join(rows)}</annotation>\n".encode()


def write_voc(root):
    """Returns the folder of the year. One image is in no split, and has no mask."""
    files = {}
    for i, name in enumerate([*VOC_NAMES, "2012_000001"]):
        size = 60 + i, 50 - i
        objects = [("person", (1, 1, *size), False), ("dog", (10 + i, 12, 30, 40), True)]
        files[f"JPEGImages/{name}.jpg"] = make_jpeg(*size, seed=i)
        files[f"Annotations/{name}.xml"] = voc_xml(size, objects[: 2 - i % 2])
        if name in VOC_NAMES:
            files[f"SegmentationClass/{name}.png"] = palette_png(labels(*size, i, (0, 12, 15, 255)))
            files[f"SegmentationObject/{name}.png"] = palette_png(labels(*size, i))
    for split, names in VOC_SPLITS.items():
        text = "".join(f"{name}\n" for name in names).encode()
        files[f"ImageSets/Segmentation/{split}.txt"] = files[f"ImageSets/Main/{split}.txt"] = text
        files[f"ImageSets/Main/dog_{split}.txt"] = text.replace(b"\n", b" -1\n")
    return write_files(root / "VOCdevkit/VOC2012", files)


def write_cityscapes(root):
    files = {}
    cities = [("train", "aachen"), ("train", "aachen"), ("train", "bad-honnef"), ("val", "lindau")]
    for i, (split, city) in enumerate(cities):
        name = f"{split}/{city}/{city}_{i:06}_000019"
        ids = labels(64, 32, i, (0, 7, 8, 24, 26, 33))
        instances = np.where(ids >= 24, ids.astype(np.uint16) * 1000, ids)
        files[f"leftImg8bit/{name}_leftImg8bit.png"] = png(noise(64, 32, i))
        files[f"gtFine/{name}_gtFine_labelIds.png"] = png(ids)
        files[f"gtFine/{name}_gtFine_instanceIds.png"] = png(instances)
        files[f"gtFine/{name}_gtFine_color.png"] = png(noise(64, 32))
        files[f"gtFine/{name}_gtFine_polygons.json"] = b"{}"
    return write_files(root, files | {"README": b"", "license.txt": b""})


def write_yolo(root, config=None, images="images/{}", annotations="labels/{}"):
    """Each split has images of 80 x 40: one with two boxes, one with none, and one with no file."""
    files = {}
    for split in ("train", "val"):
        for i, name in enumerate("abc"):
            files[f"{images.format(split)}/{split}_{name}.jpg"] = make_jpeg(80, 40, seed=i)
        start = f"{annotations.format(split)}/{split}"
        files[f"{start}_a.txt"] = b"1 0.5 0.5 0.25 0.5\n0 0.125 0.25 0.25 0.5\n"
        files[f"{start}_b.txt"] = b""
    config = config or "train: images/train\nval: images/val\ntest:\nnames:\n  0: cat\n  1: dog\n"
    return write_files(root, files | {"data.yaml": config.encode()})


# The paths of an image and of its annotation.
LAYOUTS = {
    "masks": ("images/{}.jpg", "masks/{}.png"),
    "zipped masks": ("images/{}.jpg", "masks/{}.png"),
    "ade20k": ("images/training/{}.jpg", "annotations/training/{}.png"),
    "cityscapes": ("leftImg8bit/val/a/{}_leftImg8bit.jpg", "gtFine/val/a/{}_gtFine_labelIds.png"),
    "voc": ("JPEGImages/{}.jpg", "Annotations/{}.xml"),
    "yolo": ("images/{}.jpg", "labels/{}.txt"),
}


def write_layout(name, images, root):
    """Annotates some image files. Returns the path to open, and each file with its target."""
    files, samples = {"objectInfo150.txt": b""} if name == "ade20k" else {}, []
    for i, image in enumerate(images):
        paths, size = (path.format(f"{i:03}") for path in LAYOUTS[name]), _size_of(image)
        if name in ("voc", "yolo"):
            annotation, target = _one_box(name, i, *size)
        else:
            annotation, target = png(mask := labels(*size, i)), tv_tensors.Mask(mask)
        files |= zip(paths, (image, annotation), strict=True)
        samples.append((image, target))
    write_files(root, files)
    return zip_of(root, root.with_suffix(".zip")) if name == "zipped masks" else root, samples


def _size_of(image):
    return Image.open(io.BytesIO(image)).size


def _one_box(format, index, width, height):
    """The box is the upper left quarter, and the label is 3."""
    corners = [0.0, 0.0, width / 2, height / 2]
    target = {
        "boxes": tv_tensors.BoundingBoxes([corners], format="XYXY", canvas_size=(height, width)),
        "labels": torch.tensor([3]),
        "iscrowd": torch.tensor([0]),
        "area": torch.tensor([width * height / 4]),
        "image_id": index,
    }
    if format == "yolo":
        return b"3 0.25 0.25 0.5 0.5", target
    xml = voc_xml((width, height), [("bird", corners, True)])
    return xml, target | {"difficult": torch.tensor([1])}
