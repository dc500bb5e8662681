"""A fast PyTorch data loader for images, with torchvision's pixels and exact resume."""

from stoker import integrations, ops, sources
from stoker.decoding import decode
from stoker.errors import DataError
from stoker.loader import Loader
from stoker.packing.pack import pack
from stoker.sources import Record, Source, open
from stoker.sources.registry import formats, register_format
from stoker.sources.subsets import repeat, split
from stoker.trace import Trace

__all__ = [
    "DataError",
    "Loader",
    "Record",
    "Source",
    "Trace",
    "decode",
    "formats",
    "integrations",
    "open",
    "ops",
    "pack",
    "register_format",
    "repeat",
    "sources",
    "split",
]
