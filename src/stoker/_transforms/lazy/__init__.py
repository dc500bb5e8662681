"""Lazy images: the user's own Pillow and torchvision code, with its pixel work done by the core.

Inside a `LazyImages` block, a call such as `image.resize(...)` returns an ordinary `PIL.Image`
object that has no pixels yet, only a recipe for them. When pixels are needed, the whole recipe goes
through the core at once. A call that is not recorded makes the pixels and carries on in Pillow, so
the set of recorded calls affects only the speed.

    state           the calling thread's worker, and the counts that it reports
    recipe          recorded calls; rendering them, replaying them in Pillow, and comparing the two
    image           how a PIL image holds a recipe, and how it becomes an ordinary image again
    pillow          the recorded calls of Pillow
    torchvision     the recorded functions of torchvision
    tensors         conversion to a tensor and normalising, in the same pass
    deferred        inside a v2 Compose, resizes and crops of tensors too, such as masks
    transforms      Compose and the most used transforms, with the same draws and less dispatch
    opencv          cv2.imread and cv2.imdecode, with the core's JPEG decoder
    albumentations  Normalize and ToTensorV2, in one pass
    hooks           every attribute that is replaced, and putting them in and taking them out
    scope           `LazyImages`, the block
"""

from stoker._transforms.lazy.scope import LazyImages
from stoker._transforms.lazy.state import Forced, LazyCounts

__all__ = ["Forced", "LazyCounts", "LazyImages"]
