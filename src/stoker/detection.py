"""Tools for detection: batches whose samples differ in size, and RetinaNet's anchor matching."""

from stoker._engine.detection import Collate
from stoker._transforms.matching import MatchAnchors, retinanet_anchors

__all__ = ["Collate", "MatchAnchors", "retinanet_anchors"]
