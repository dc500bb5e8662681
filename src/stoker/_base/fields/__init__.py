"""The fields of a target that must move with its image, such as boxes and masks.

Each kind of field is one subclass of `Kind`. Any other value is opaque and passes through.
"""

from stoker._base.fields.coordinates import Boxes, KeyPoints
from stoker._base.fields.kinds import Kind, Motion, Move, StepTraits, like
from stoker._base.fields.pixels import Images, Masks, Moved, PilImages
from stoker._base.fields.targets import Field, Fields, fields_in, first_of, map_fields, on_canvas

__all__ = [
    "Boxes",
    "Field",
    "Fields",
    "Images",
    "KeyPoints",
    "Kind",
    "Masks",
    "Motion",
    "Move",
    "Moved",
    "PilImages",
    "StepTraits",
    "fields_in",
    "first_of",
    "like",
    "map_fields",
    "on_canvas",
]
