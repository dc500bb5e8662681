"""Keeps a user's sampler and the loader in the same epoch, whichever of them is told."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from numbers import Integral
from typing import Any

from stoker._sampling.samplers import layers_of

_loader_is_calling = ContextVar("loader_is_calling", default=False)


class _SetEpoch:
    """Takes the place of a sampler's method, since nothing else shows that it has been called."""

    def __init__(self, sampler: Any) -> None:
        self._method = sampler.set_epoch
        epoch = getattr(sampler, "epoch", 0)
        self.epoch = max(int(epoch), 0) if isinstance(epoch, Integral) else 0  # whoever set it
        self.users_epoch = self.epoch
        self.users_calls = int(self.epoch > 0)

    def __call__(self, epoch: Any, *arguments: Any, **options: Any) -> Any:
        self.epoch = epoch
        if not _loader_is_calling.get():
            self.users_epoch, self.users_calls = epoch, self.users_calls + 1
        return self._method(epoch, *arguments, **options)


class Steering:
    def __init__(self, sampler: Any) -> None:
        layers = [layer for layer in layers_of(sampler) if hasattr(layer, "set_epoch")]
        self._setters = [_setter_of(layer) for layer in layers]
        self._calls_seen = [0] * len(layers)

    def set_epoch(self, epoch: int) -> None:
        self.users_epoch()  # It is overruled.
        self._set([epoch] * len(self._setters))

    def users_epoch(self) -> int | None:
        """The one that has been set on the sampler itself since we last looked."""
        seen, self._calls_seen = self._calls_seen, [s.users_calls for s in self._setters]
        called = (s for s, calls in zip(self._setters, seen, strict=True) if s.users_calls > calls)
        return next((int(setter.users_epoch) for setter in called), None)

    @contextlib.contextmanager
    def visiting(self, epoch: int) -> Iterator[None]:
        before = [setter.epoch for setter in self._setters]
        self._set([epoch] * len(before))
        try:
            yield
        finally:
            self._set(before)

    def _set(self, epochs: list[int]) -> None:
        token = _loader_is_calling.set(True)
        try:
            for setter, epoch in zip(self._setters, epochs, strict=True):
                setter(epoch)
        finally:
            _loader_is_calling.reset(token)


def _setter_of(sampler: Any) -> _SetEpoch:
    if isinstance(sampler.set_epoch, _SetEpoch):  # Another loader has it too.
        return sampler.set_epoch
    setter = _SetEpoch(sampler)
    with contextlib.suppress(AttributeError):  # It is frozen, or has slots.
        sampler.set_epoch = setter
    return setter
