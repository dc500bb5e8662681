"""Adapts a loader to the Lightning Trainer that is running it.

- If the loader has no length, Lightning fetches one batch ahead. `state_dict()` leaves that batch
  out, so it is trained on after a resume.
- Of several training loaders, Lightning restarts the shorter ones within its epoch, and on resuming
  sets them all to its own epoch. Give them one length with `stoker.repeat` to resume exactly.
- `overfit_batches` turns `shuffle` off for that run. With a sampler of your own it raises a
  ValueError, because Lightning can replace the sampler only of a DataLoader.
- `self.log(..., sync_dist=True)` averages the ranks' sample counts as integers, which is wrong when
  they differ. A loader with `distributed` makes Lightning keep those counts as floats in its
  process, so the logged mean is the mean over all samples.
"""

# Lightning tells a loader nothing unless it is a DataLoader, which it would rebuild without
# stoker's engine. So the Trainer is found on the call stack.

import functools
import sys
from typing import Any

from stoker._base.callers import lightning_callers
from stoker._sampling.index_sampler import IndexSampler
from stoker._sampling.state import Phase


def adapt_to_trainer(index_sampler: IndexSampler) -> None:
    """Looks for a Trainer. It is called when an iterator is asked for its first batch."""
    caller = next((each for each in lightning_callers() if hasattr(each.owner, "trainer")), None)
    index_sampler.overfits = caller is not None and caller.owner.trainer.overfit_batches > 0
    if caller is None:
        return
    # It fetches ahead before it calls set_epoch, and loads no state at an epoch's end.
    if caller.module == "fit_loop" and index_sampler.state.phase is Phase.READY:
        index_sampler.set_epoch(caller.owner.epoch_progress.current.processed)
    if index_sampler.options.distributed:
        _count_samples_in_floats(caller.package)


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
