"""Measures the peak memory and CPU time of loading one photo of 100 megapixels. Linux only."""

import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from torchvision import transforms as T

import stoker
from stoker._cli.workloads import photo_like


def write_photo(folder, progressive):
    tile = np.asarray(photo_like(1000, 1000, np.random.default_rng(0)))
    (tags := Image.Exif())[ExifTags.Base.Orientation] = 6
    photo = Image.fromarray(np.tile(tile, (10, 10, 1)))
    photo.save(folder / "photo.jpg", quality=95, progressive=progressive, exif=tags)


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(folder, upright):
    os.environ["STOKER_CACHE_DIR"] = str(folder.parent / f"cache-{folder.name}-{upright}")
    steps = [T.Resize((224, 224)), T.ToTensor()]
    loader = stoker.Loader(folder, transform=steps, exif_orientation=upright, num_workers=0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, start = megabytes("VmRSS"), time.process_time()
    list(loader)
    seconds, growth = time.process_time() - start, megabytes("VmHWM") - before
    decoder = "Pillow" if loader.stats().pillow_reasons else "native"
    print(f"{folder.name}, exif_orientation={upright}: {growth:.0f} MB, {seconds:.2f} s, {decoder}")


def in_own_process(function, *arguments):
    """Memory that an earlier step freed would hide the growth of a later one."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        for coding in ("baseline", "progressive"):
            (folder := Path(root, coding)).mkdir()
            in_own_process(write_photo, folder, coding == "progressive")
            for upright in (False, True):
                in_own_process(measure, folder, upright)
