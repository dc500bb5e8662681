"""For detectors: batches of ragged targets, and RetinaNet's anchor matching."""

from stoker._engine.detection import Collate
from stoker._transforms.anchors import retinanet_anchors
from stoker._transforms.matching import MatchAnchors

__all__ = ["Collate", "MatchAnchors", "retinanet_anchors"]
