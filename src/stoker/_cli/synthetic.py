"""JPEGs that cost a decoder about what photos do."""

from pathlib import Path

import numpy as np
from PIL import Image

# Shapes, qualities and subsampling (0 is 4:4:4, 2 is 4:2:0) that are common on the web.
_SIZES = [(500, 375), (500, 375), (500, 333), (375, 500), (333, 500), (640, 480)]
_ENCODINGS = [(95, 0), (95, 0), (90, 2), (75, 2)]
_CLASSES = 10


def write_photo(root: Path, number: int) -> None:
    """Writes the same picture for the same number, into one of ten class folders."""
    rng = np.random.default_rng(number)
    quality, subsampling = _ENCODINGS[rng.integers(len(_ENCODINGS))]
    folder = root / f"class{number % _CLASSES}"
    folder.mkdir(parents=True, exist_ok=True)
    image = photo_like(*_SIZES[rng.integers(len(_SIZES))], rng)
    image.save(folder / f"{number:06}.jpg", quality=quality, subsampling=subsampling, optimize=True)


def photo_like(width: int, height: int, rng: np.random.Generator) -> Image.Image:
    """Noise at many scales, as in nature, with some edges, and with less detail in the colour."""
    regions = _clouds(width, height, rng, finest=32) > 0
    luma = 110 + 40 * regions + 14 * _clouds(width, height, rng, finest=1)
    luma += np.where(regions, 5, 1.5) * rng.standard_normal((height, width), np.float32)
    chroma = [128 + 7 * _clouds(width, height, rng, finest=4) for _ in range(2)]
    planes = [Image.fromarray(plane.clip(0, 255).astype(np.uint8)) for plane in (luma, *chroma)]
    return Image.merge("YCbCr", planes).convert("RGB")


def _clouds(width: int, height: int, rng: np.random.Generator, finest: int) -> np.ndarray:
    total = np.zeros((2, 2), np.float32)
    for step in (128, 64, 32, 16, 8, 4, 2):
        if step >= finest:
            total = _stretched(total, width // step + 2, height // step + 2)
            total = total + rng.standard_normal(total.shape, np.float32) * (step / 32) ** 0.3
    return _stretched(total, width, height)


def _stretched(values: np.ndarray, width: int, height: int) -> np.ndarray:
    return np.asarray(Image.fromarray(values).resize((width, height), Image.Resampling.BILINEAR))
