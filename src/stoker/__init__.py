"""A fast PyTorch data loader for images, with torchvision's pixels and exact resume."""

import importlib as _importlib
import typing as _typing

# Each name is imported at its first use, so that `stoker --help` need not wait for torch.
_HOMES = {
    "AdaptiveBatchSize": "order.adaptive",
    "Cache": "cache.settings",
    "DataError": "errors",
    "Loader": "loader",
    "Record": "sources.source",
    "Source": "sources.source",
    "Trace": "trace",
    "decode": "decoding",
    "formats": "sources.registry",
    "open": "sources.opening",
    "pack": "packing.pack",
    "prefetch": "prefetching",
    "register_format": "sources.registry",
    "repeat": "sources.subsets",
    "split": "sources.subsets",
}

__all__ = [
    "AdaptiveBatchSize",
    "Cache",
    "DataError",
    "Loader",
    "Record",
    "Source",
    "Trace",
    "decode",
    "detection",
    "formats",
    "integrations",
    "open",
    "ops",
    "pack",
    "prefetch",
    "recipes",
    "register_format",
    "repeat",
    "sources",
    "split",
]

if _typing.TYPE_CHECKING:
    from stoker import detection, integrations, ops, recipes, sources
    from stoker.cache.settings import Cache
    from stoker.decoding import decode
    from stoker.errors import DataError
    from stoker.loader import Loader
    from stoker.order.adaptive import AdaptiveBatchSize
    from stoker.packing.pack import pack
    from stoker.prefetching import prefetch
    from stoker.sources import Record, Source, open
    from stoker.sources.registry import formats, register_format
    from stoker.sources.subsets import repeat, split
    from stoker.trace import Trace
else:  # A type checker that saw these would let any misspelt name pass.

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            value = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
            return globals().setdefault(name, value)
        if name.isidentifier() and not name.startswith("__"):
            try:
                return _importlib.import_module(f"{__name__}.{name}")
            except ModuleNotFoundError as error:
                if error.name != f"{__name__}.{name}":
                    raise
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
