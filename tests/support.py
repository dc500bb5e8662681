"""Test data, and torchvision as the oracle."""

import ctypes
import io
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image
from torchvision import transforms as T

import stoker
from stoker._cli.workloads import photo_like

ROOT = Path(__file__).resolve().parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROP_AND_FLIP = (T.RandomResizedCrop(32), T.RandomHorizontalFlip())
SUBSAMPLINGS = ("4:4:4", "4:2:2", "4:2:0", "4:4:0", "grey")


def examples(count):
    """Settings for a seeded property test."""
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def skip_or_fail_in_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file, format, **options
    )
    return file.getvalue()


def make_jpeg(width, height, subsampling="4:2:0", seed=0, noisy=False, **options):
    if subsampling == "4:4:0":
        # Pillow cannot write it. A 4:2:2 file of the transposed size has as many MCUs and blocks,
        # so only the frame header needs changing; the picture comes out in shuffled tiles.
        data = bytearray(make_jpeg(height, width, "4:2:2", seed, noisy, **options))
        frame = data.index(b"\xff\xc0\x00\x11\x08")
        data[frame + 5 : frame + 9] = height.to_bytes(2, "big") + width.to_bytes(2, "big")
        data[frame + 11] = 0x12
        return bytes(data)
    if noisy:
        image = Image.fromarray(noise(width, height, seed))
    else:
        image = photo_like(width, height, np.random.default_rng(seed))
    if subsampling == "grey":
        return encode(image.convert("L"), **options)
    return encode(image, subsampling=subsampling, **options)


def write_photos(root, count, seed=0):
    for i in range(count):
        folder = root / "abc"[i % 3]
        folder.mkdir(parents=True, exist_ok=True)
        data = make_jpeg(200 + 3 * i, 180 - i, SUBSAMPLINGS[i % 4], seed * 1000 + i, quality=95)
        (folder / f"{i:03}.jpg").write_bytes(data)
    return root


class Records:
    """A source of images held in memory; the label is the index."""

    def __init__(self, images):
        self.images = list(images)

    def __len__(self):
        return len(self.images)

    def record(self, index):
        return stoker.Record(self.images[index], index, f"record {index}")


def pillow_image(image):
    if isinstance(image, np.ndarray):
        return Image.fromarray(image)
    data = image if isinstance(image, bytes) else Path(image).read_bytes()
    decoded = Image.open(io.BytesIO(data))
    if decoded.mode.startswith("I;16"):
        decoded = Image.fromarray((np.asarray(decoded) // 256).astype(np.uint8))
    return decoded.convert("RGB")


def replay(image, steps, draws):
    import oracle  # Only now, since it imports timm, which the tests' subprocesses can do without.

    return oracle.replay(image, steps, draws)


def redo(image, steps, draws):
    """What torchvision or timm makes of an image, given a trace's draws."""
    return replay(pillow_image(image), steps, draws)


def original(dataset, trace):
    if isinstance(dataset, Records):
        return pillow_image(dataset.images[trace.index])
    return pillow_image(trace.name) if trace.name else dataset[trace.index][0]


def redone_epoch(loader, steps):
    """Runs an epoch, and yields each image beside the oracle's, with its trace."""
    epoch, count = loader.epoch, 0
    for step, (images, _) in enumerate(loader):
        samples = zip(*images, strict=True) if isinstance(images, list) else images
        for ours, trace in zip(samples, loader.trace(epoch, step), strict=True):
            theirs = replay(original(loader.dataset, trace), steps, trace.draws)
            pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
            for mine, expected in pairs:
                assert (mine.dtype, mine.shape) == (expected.dtype, expected.shape)
                yield mine, expected, trace
            count += 1
    assert count == len(loader.dataset)


def check_epoch(loader, steps):
    """Runs an epoch, and demands the oracle's bytes for every sample."""
    for ours, theirs, trace in redone_epoch(loader, steps):
        assert torch.equal(ours, theirs), trace


def native_loader(dataset, steps, batch_size=1, **options):
    loader = stoker.Loader(dataset, batch_size, transform=steps, **{"seed": 3, **options})
    assert ": Python" not in loader.explain(), loader.explain()
    return loader


def check_native(dataset, steps, **options):
    check_epoch(native_loader(dataset, steps, **options), steps)


def varied_images(count=12):
    """Smooth, noisy, flat and two-tone pictures, at sizes around the vector widths."""
    sizes = [(70, 45), (33, 64), (129, 17), (31, 31), (16, 50), (3, 4), (300, 21)]
    images = []
    for i in range(count):
        width, height = sizes[i % len(sizes)]
        pixels = noise(width, height, i)
        smooth = np.asarray(photo_like(width, height, np.random.default_rng(i)))
        kinds = (smooth, pixels, smooth // 3 + 60, pixels // 128 * 255, pixels * 0 + i)
        images.append(kinds[i % len(kinds)])
    return Records(images)


def photo_loader(root, batch_size=4, **options):
    options = {"shuffle": True, "transform": CROP_AND_FLIP, "seed": 7, "num_workers": 2, **options}
    return stoker.Loader(root, batch_size, **options)


PHOTO_ORDERS = ("plain", "buckets", "blend", "blend in buckets")


def ordered_loader(order, root, batch_size=4, **options):
    """A photo loader with one of PHOTO_ORDERS. An epoch of the blend ends inside both rounds."""
    if "blend" in order:
        source = stoker.open(root)
        root = stoker.blend(
            [torch.utils.data.Subset(source, [4, 9, 20]), source], [1, 2], length=21
        )
    if "buckets" in order:
        batch_size = stoker.AspectBuckets(batch_size, [(28, 32), (24, 32), (20, 32)])
        options = {"transform": [stoker.ops.ResizeToBucket("random"), CROP_AND_FLIP[1]]} | options
    return photo_loader(root, batch_size, **options)


def frozen(batches):
    """Batches as plain values that compare exactly."""
    return [(images.numpy().tobytes(), labels.tolist()) for images, labels in batches]


def ids(batches):
    """Of batches of numbers, or the labels of (images, labels)."""
    return [
        n for batch in batches for n in (batch[1] if isinstance(batch, list) else batch).tolist()
    ]


def plain(value):
    """A batch of any structure as values that compare exactly, types included."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.to_dense().tolist()
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if isinstance(value, Image.Image):
        return value.size, value.tobytes()
    if isinstance(value, dict):
        return type(value), {key: plain(item) for key, item in value.items()}
    return (type(value), *map(plain, value)) if isinstance(value, list | tuple) else value


class Calling(torch.utils.data.Dataset):
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


def global_draws(*_):
    return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


def resumed(make, after, **changes):
    """Two epochs, with a new loader taking over after some batches by way of JSON."""
    first = make()
    batches = list(itertools.islice(first, after))
    second = make(**changes)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    while second.epoch < 2:
        batches += second
    return batches


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def torchrun(ranks, script, *arguments):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=1",
        f"--nproc-per-node={ranks}",
    ]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command += ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    return subprocess.run(
        [*command, ROOT / "tests" / "jobs" / script, *map(str, arguments)],
        env=os.environ
        | {
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
        },
        capture_output=True,
        text=True,
        timeout=400,
    )


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("stoker")]


def start_python(code, *arguments):
    prelude = "import sys, stoker, support\n"
    return subprocess.Popen(
        [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)],
        cwd=ROOT / "tests",
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, timeout=120):
    """Its output, provided that it ended well."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def records(source):
    return [source.record(index) for index in range(len(source))]


def targets(source):
    return [record.target for record in records(source)]


def obey_permissions():
    """Without its capabilities even root obeys the permission bits. There is no way back."""
    if os.geteuid() == 0:
        header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, nothing) == 0
