"""Sources map an index to a record. They know nothing of transforms or batches."""

from stoker._sources.arrays import Arrays
from stoker._sources.files import Files
from stoker._sources.formats.convnet import ConvnetBatches
from stoker._sources.formats.synthetic import Synthetic
from stoker._sources.opening import open
from stoker._sources.source import Record, Source

__all__ = ["Arrays", "ConvnetBatches", "Files", "Record", "Source", "Synthetic", "open"]
