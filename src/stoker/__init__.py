"""A fast PyTorch data loader for images, with torchvision's pixels and exact resume."""

from stoker import ops, sources
from stoker.errors import DataError
from stoker.loader import Loader
from stoker.sources import Record, Source, open
from stoker.trace import Trace

__all__ = ["DataError", "Loader", "Record", "Source", "Trace", "open", "ops", "sources"]
