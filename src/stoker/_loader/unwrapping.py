"""`unwrap_dataset` for planning, which turns timm's AugMixDataset into views."""

from functools import partial

from stoker._sources import unwrapping
from stoker._sources.unwrapping import Leaf, Unwrapped
from stoker._transforms.ops.views import Views

__all__ = ["Leaf", "Unwrapped", "unwrap_dataset"]

unwrap_dataset = partial(unwrapping.unwrap_dataset, make_views=Views)
