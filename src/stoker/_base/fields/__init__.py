"""The fields of a target that must move with its image, such as boxes and masks.

A field is known by its type, at any depth of dicts, lists and tuples. Any other value, such as a
plain tensor, passes through. A step's random parameters are drawn once for each sample, and each
field comes out as torchvision's v2 would make it with those parameters.

| Field | Follows these steps natively |
|---|---|
| `BoundingBoxes` and `KeyPoints` | Crops, resizes, flips, warps and constant padding |
| `Mask`, of H x W or N x H x W | The same, and padding of every mode |
| A second image: `tv_tensors.Image`, or a PIL image | v2's native steps |
| Your own subclass of `TVTensor` | Steps that move no pixels |
| `Video`, beside another field | None |

Masks are moved by nearest neighbour, so palette indices and wide labels keep their values. As in
v2, a single `fill` pads every field, and a dict gives each type its own. Where a warp falls exactly
between two pixels of a mask, torch's choice depends on the CPU, and stoker's is the same on all. A
flip does not swap the left and the right keypoints of a body.

A second image is native if it is grey or RGB, of 8 bits. Conversions, `Normalize` and v2's colour
changes apply to it too, while v1's colour changes and the loader's `dtype` and `channels_last`
apply only to the first. It has the first image's size, unless a resize gives both one size before
any crop or warp. v1's conversions pass a grey or palette PIL image by, since it may be a mask.

A PIL image with no other field beside it is a second image if a step of v2 moves pixels and there
is no `target_transform`. Otherwise it passes through. It is an error if a random step of v1 would
leave it behind, or if it is grey and a step would interpolate or recolour it, since it may be a
mask. Make it a `tv_tensors.Mask` or a `tv_tensors.Image` to say which it is.

`SanitizeBoundingBoxes` and the other steps that change only the target run between the native
ones. Dropping a box also drops its `iscrowd`, `area`, `difficult` and keypoints. Any other v2
transform, or a function that takes and returns `(image, target)`, runs in Python, as do the steps
after it. An unknown function of the image alone is an error.

The loader learns the fields before the first batch, from the format or from the first record of
your own source, and never changes its plan after that. A later sample may have other fields, which
move with its image. If one cannot follow a step that was planned as native, the error names the
sample, the field and the step. Give the first record that field too, if need be an empty one.
"""

from stoker._base.fields.coordinates import Boxes, KeyPoints
from stoker._base.fields.kinds import Kind, Motion, Move, StepTraits, like
from stoker._base.fields.pixels import Images, Masks, Moved, PilImages
from stoker._base.fields.targets import (
    Field,
    Fields,
    fields_in,
    first_of,
    map_fields,
    on_canvas,
    possible_fields_in,
)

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
    "possible_fields_in",
]
