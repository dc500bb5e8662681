"""From an index to a record. Sources know nothing of transforms or batches."""

from stoker.sources.arrays import Arrays
from stoker.sources.formats.convnet_batches import ConvnetBatches
from stoker.sources.formats.synthetic import Synthetic
from stoker.sources.opening import open
from stoker.sources.source import Record, Source

__all__ = ["Arrays", "ConvnetBatches", "Record", "Source", "Synthetic", "open"]
