"""A fast PyTorch data loader for images, with torchvision's pixels and exact resume."""

import importlib as _importlib
import typing as _typing

# Each name is imported at its first use, so that `stoker --help` need not wait for torch.
_HOMES = {
    "AdaptiveBatchSize": "_sampling.adaptive",
    "AspectBuckets": "_sampling.buckets",
    "Cache": "_engine.cache.settings",
    "DataError": "_base.errors",
    "Loader": "_loader.loader",
    "Record": "_sources.source",
    "Source": "_sources.source",
    "Trace": "_loader.trace",
    "blend": "_sources.blending",
    "decode": "_engine.decoding",
    "formats": "_sources.opening",
    "open": "_sources.opening",
    "pack": "_sources.packing.pack",
    "prefetch": "_engine.device.prefetch",
    "register_format": "_sources.opening",
    "repeat": "_sources.subsets",
    "split": "_sources.subsets",
}

__all__ = [
    "AdaptiveBatchSize",
    "AspectBuckets",
    "Cache",
    "DataError",
    "Loader",
    "Record",
    "Source",
    "Trace",
    "blend",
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
    from stoker._base.errors import DataError
    from stoker._engine.cache.settings import Cache
    from stoker._engine.decoding import decode
    from stoker._engine.device.prefetch import prefetch
    from stoker._loader.loader import Loader
    from stoker._loader.trace import Trace
    from stoker._sampling.adaptive import AdaptiveBatchSize
    from stoker._sampling.buckets import AspectBuckets
    from stoker._sources.blending import blend
    from stoker._sources.opening import formats, register_format
    from stoker._sources.packing.pack import pack
    from stoker._sources.subsets import repeat, split
    from stoker.sources import Record, Source, open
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
