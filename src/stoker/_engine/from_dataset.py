"""Batches from a dataset that makes its own samples."""

from typing import Any

import torch
from torch.utils.data import Subset

from stoker._base.errors import add_note, sample_label, transient_error
from stoker._base.indices import checked_indices
from stoker._base.seeding import Use, seeded
from stoker._base.stopwatch import IN_THE_DATA_SET, timed
from stoker._codecs import pillow
from stoker._engine import collating
from stoker._engine.assembly import finished_batch, made_from, transformed
from stoker._engine.made import Made
from stoker._engine.mending import Mender
from stoker._engine.mixing import mixed_natively
from stoker._engine.work import Recipe, TensorRows
from stoker._sampling.batch_indices import BatchIndices


def batch_from_dataset(recipe: Recipe, dataset: Any, step: BatchIndices) -> Made:
    with pillow.truncated_files_allowed(recipe.decoding.allow_truncated):
        if recipe.output.batched and _fetches_batches(dataset):
            return _fetched_together(recipe, dataset, step)
        mender = Mender(recipe, step, _Items(recipe, dataset.__getitem__, step.keys()))
        return made_from(recipe, step, mender, mender.gather(range(len(step.indices))))


def batch_from_container(recipe: Recipe, dataset: Any, step: BatchIndices) -> Made:
    """With no code of the user's, there is nothing to seed and no sample that could be bad."""
    keys = step.keys()
    batch = finished_batch(
        recipe, step, [dataset[key] for key in keys], lambda slot: sample_label(keys[slot], "")
    )
    return Made(batch, len(keys), step.padding)


def batch_from_tensors(recipe: Recipe, data: TensorRows, step: BatchIndices) -> Made:
    _, rows = data.index_map.resolve(checked_indices(step.indices, data.index_map.size))
    index = torch.from_numpy(rows)
    parts = [tensor.index_select(0, index.to(tensor.device)) for tensor in data.tensors]
    batch = mixed_natively(recipe, step, collating.formatted(parts, recipe.output))
    return Made(batch, len(rows), step.padding)


class _Items:
    def __init__(self, recipe: Recipe, fetch: Any, keys: list[Any], fetched: Any = None) -> None:
        self._recipe = recipe
        self._fetch = fetch
        self._keys = keys
        self._fetched = fetched

    def first(self, slot: int) -> Any:
        if self._fetched is None:
            return self.again(slot, self._keys[slot])
        return transformed(self._recipe, 0, self._fetched[slot])

    def again(self, slot: int, index: Any) -> Any:
        return transformed(self._recipe, 0, timed(IN_THE_DATA_SET, self._fetch, index))

    def name(self, slot: int) -> str:
        return ""


def _fetches_batches(dataset: Any) -> bool:
    # Subset's __getitems__ is only a loop, which would hide the samples from their seeding.
    while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


def _fetched_together(recipe: Recipe, dataset: Any, step: BatchIndices) -> Made:
    """The result may be a finished batch, for a collate_fn to pass on, and not a list of samples.

    If it fails, the samples are tried one by one to find those that are bad.
    """
    keys = step.keys()
    has_steps = bool(recipe.plan.rest or recipe.works_on_targets)

    def fetch_one(index: Any) -> Any:
        fetched = dataset.__getitems__([index])
        return fetched[0] if has_steps else None

    def fetch_all(indices: list[Any]) -> Any:
        with seeded(step.seed_for(Use.OPENING)):
            return timed(IN_THE_DATA_SET, dataset.__getitems__, indices)

    try:
        fetched, failure = fetch_all(list(keys)), None
    except Exception as error:
        fetched, failure = None, error
    mender = Mender(recipe, step, _Items(recipe, fetch_one, keys, fetched))
    samples = mender.gather(range(len(keys))) if has_steps or failure else {}
    if failure and not (mender.has_failures or transient_error(failure)):
        add_note(failure, f"while loading the samples {keys} together; each loads alone")
        raise failure
    if has_steps or not mender.kept():
        return made_from(recipe, step, mender, samples)
    fetched = fetch_all(mender.indices()) if failure else fetched
    return mender.made(finished_batch(recipe, step, fetched, mender.label))
