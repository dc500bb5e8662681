"""Adapts a loader to the Lightning Trainer that is running it.

Lightning tells a loader nothing unless it is a DataLoader, which it would rebuild without stoker's
engine. So the Trainer is found on the call stack. Lightning is never imported.
"""

import functools
import sys
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from stoker._sampling.index_sampler import IndexSampler
from stoker._sampling.state import Phase

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FRAMES_TO_OVERFIT = 6


class LightningLink:
    """Remembers whether Lightning fetches one batch ahead, as it does if there is no length."""

    def __init__(self) -> None:
        self._fetcher: weakref.ref[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LightningLink, ()

    @property
    def holds_a_batch(self) -> bool:
        """Whether the batch delivered last has yet to be trained on."""
        return bool(self._fetcher and getattr(self._fetcher(), "batches", None))

    def start_epoch(self, index_sampler: IndexSampler) -> None:
        """Looks for a Trainer. It is called when an iterator is asked for its first batch."""
        self._fetcher, index_sampler.overfits = None, False
        for package, module, owner in _lightning_callers():
            if module == "loops.fetchers":
                self._fetcher = weakref.ref(owner)
            elif module.startswith("loops.") and hasattr(owner, "trainer"):
                index_sampler.overfits = owner.trainer.overfit_batches > 0
                # It fetches ahead before it calls set_epoch, and loads no state at an epoch's end.
                if module == "loops.fit_loop" and index_sampler.state.phase is Phase.READY:
                    index_sampler.set_epoch(owner.epoch_progress.current.processed)
                if index_sampler.options.distributed:
                    _count_samples_in_floats(package)
                return


def is_asking_to_overfit() -> bool:
    """Whether the caller is Lightning, about to rebuild any loader whose sampler shuffles."""
    frames = zip(_frames(), range(_FRAMES_TO_OVERFIT), strict=False)
    return any(frame.f_code.co_name == "_resolve_overfit_batches" for frame, _ in frames)


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _lightning_callers() -> Iterator[tuple[str, str, Any]]:
    """Yields the package, the module and the `self` of each of Lightning's methods on the stack."""
    for frame in _frames():
        name = str(frame.f_globals.get("__name__"))
        for package in _PACKAGES:
            if name.startswith(f"{package}.loops.") and "self" in frame.f_locals:
                yield package, name.removeprefix(f"{package}."), frame.f_locals["self"]


@functools.cache
def _count_samples_in_floats(package: str) -> None:
    """Makes `self.log(..., sync_dist=True)` exact when the ranks have unequal numbers of samples.

    Lightning divides the ranks' mean sum by their mean count, and takes the second mean in
    integers: 19 and 18 samples count as 18. DistributedSampler hides that by repeating samples.
    """
    results = sys.modules.get(f"{package}.trainer.connectors.logger_connector.result")
    if (metric := getattr(results, "_ResultMetric", None)) is None:
        return
    add_state = metric.add_state

    def add_float_state(self: Any, name: str, default: Any, *rest: Any, **options: Any) -> None:
        is_count = name == "cumulated_batch_size"
        add_state(self, name, default.float() if is_count else default, *rest, **options)

    metric.add_state = add_float_state
