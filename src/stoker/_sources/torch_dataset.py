"""The two parts of torch that sources need as they are defined: a base class and a table.

After `do_without_torch` both are empty placeholders. So that this saves the import, the modules
that `stoker.open` loads import anything else of torch's inside the functions that use it.
"""

from typing import TYPE_CHECKING, Generic, TypeVar

from stoker._base.imports import is_torch_wanted

if TYPE_CHECKING or is_torch_wanted():
    from torch.utils.data import Dataset
    from torch.utils.data._utils.collate import default_collate_fn_map
else:

    class Dataset(Generic[TypeVar("Sample")]):
        pass

    default_collate_fn_map = {}

__all__ = ["Dataset", "default_collate_fn_map"]
