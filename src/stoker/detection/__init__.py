"""For detectors: batches of ragged targets, and RetinaNet's anchor matching."""

from stoker.detection.anchors import retinanet_anchors
from stoker.detection.collate import Collate
from stoker.detection.matching import MatchAnchors

__all__ = ["Collate", "MatchAnchors", "retinanet_anchors"]
