"""A fast PyTorch data loader for images, with torchvision's pixels and exact resume."""

from stoker import detection, integrations, ops, sources
from stoker.cache.settings import Cache
from stoker.decoding import decode
from stoker.device.prefetch import prefetch
from stoker.errors import DataError
from stoker.loader import Loader
from stoker.order.adaptive import AdaptiveBatchSize
from stoker.packing.pack import pack
from stoker.sources import Record, Source, open
from stoker.sources.registry import formats, register_format
from stoker.sources.subsets import repeat, split
from stoker.trace import Trace

__all__ = [
    "AdaptiveBatchSize",
    "Cache",
    "DataError",
    "Loader",
    "Record",
    "Source",
    "Trace",
    "decode",
    "detection",
    "formats",
    "integrations",
    "open",
    "ops",
    "pack",
    "prefetch",
    "register_format",
    "repeat",
    "sources",
    "split",
]
