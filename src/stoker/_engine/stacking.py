"""Stacks the large tensors of a batch while its samples are being made.

Stacking at the end reads every sample back from main memory. Here each is copied into its row while
it is still in the CPU's cache, or a lazy image is rendered straight into that row.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map
from torchvision import tv_tensors

from stoker import _core
from stoker._base.host import instruction_set
from stoker._base.memory import Memory

# For smaller tensors, the Python that places them costs more than the copy that it saves. The
# second limit is for a whole sample that no lazy image is rendered into.
_LEAST_BYTES, _LEAST_COPIED = 1 << 15, 1 << 19
_ALIGNMENT = 64
_TYPES = (torch.Tensor, tv_tensors.Image)


class _Column(NamedTuple):
    """The memory for the tensors that have the same place in each sample."""

    stacked: torch.Tensor
    rows: tuple[torch.Tensor, ...]
    data: np.ndarray  # The same memory, as a row of bytes for each sample.

    def fits(self, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
        return self.rows[0].shape == shape and self.stacked.dtype is dtype


class _Copy(NamedTuple):
    """A tensor that has been copied into its row, and that a later sample may still change."""

    original: torch.Tensor
    version: int
    row: torch.Tensor

    def update(self) -> None:
        if self.original._version != self.version:
            self.row.copy_(self.original.as_subclass(torch.Tensor))


class Stacker:
    """Places the samples of one batch after another. Its batches equal those of default_collate.

    The first sample of a batch decides the columns. If a later one does not fit, or the user's code
    keeps a tensor that lies in the batch, that batch is stacked in the ordinary way. Such a tensor
    holds the memory of its whole batch, so no more rows are lent after it.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._simd = instruction_set()
        self._lends = True
        self._count = self._lendable = self._row = self._calls = 0
        self._reset(0, 0)

    @contextmanager
    def batch_of(self, count: int, lendable: int) -> Iterator[None]:
        """Covers the making of at most `count` samples. The first `lendable` rows may be lent."""
        self._reset(count if count > 1 else 0, lendable if self._lends else 0)
        try:
            yield
        finally:
            self._reset(0, 0)

    def allocate(
        self, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool
    ) -> torch.Tensor | None:
        """Lends the current sample's row, if the first sample ended up with this call's tensor."""
        call, self._calls = self._calls, self._calls + 1
        if channels_last or self._row >= min(self._count, self._lendable):
            return None
        if self._row == 0:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            self._call_at[tensor.data_ptr()] = call
            return tensor
        number = self._column_of.get(call)
        if number is None or not (column := self._columns[number]).fits(shape, dtype):
            return None
        data = column.data[self._row]  # The tensor and all its views keep this array alive.
        self._loans[self._row, number] = weakref.ref(data)
        return torch.from_numpy(data).view(dtype).view(shape)

    def place(self, sample: Any) -> Any:
        """Returns the sample with its large tensors replaced by rows of the batch."""
        if self._row >= self._count:
            return sample
        tensors = list(_large_tensors(sample))
        is_rendered = bool(tensors and self._call_at)
        if self._row == 0 and (is_rendered or sum(t.nbytes for t in tensors) >= _LEAST_COPIED):
            self._lay_out(tensors)
        row, columns = self._row, self._columns
        if not (tensors and len(tensors) == len(columns) and all(self._can_place(tensors))):
            self._count = 0
            return sample
        self._release_last_copies()
        rows = [column.rows[row] for column in columns]
        for tensor, own in zip(tensors, rows, strict=True):
            if tensor.data_ptr() != own.data_ptr():
                self._copy(tensor.as_subclass(torch.Tensor), own)
                if not tensor.is_inference():  # Those have no version.
                    self._last_copies.append(_Copy(tensor, tensor._version, own))
        self._row, self._calls = row + 1, 0
        return _with_rows(sample, iter(rows))

    def collate(self, samples: list[Any]) -> Any:
        """Does what default_collate does, with no copy of the columns that are complete."""
        self._release_last_copies()
        while self._kept_copies:
            self._kept_copies.pop().update()
        is_kept = any(loan() is not None for loan in self._loans.values())
        self._lends &= not is_kept
        if is_kept or not self._columns:
            return collate(samples, collate_fn_map=default_collate_fn_map)
        stack = default_collate_fn_map[torch.Tensor]

        def stacked(tensors: list[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
            for column in self._columns:
                if list(map(id, tensors)) == list(map(id, column.rows[: len(tensors)])):
                    return column.stacked[: len(tensors)]
            return stack(tensors, collate_fn_map=collate_fn_map)

        return collate(samples, collate_fn_map=default_collate_fn_map | {torch.Tensor: stacked})

    def _copy(self, tensor: torch.Tensor, row: torch.Tensor) -> None:
        """`ToImage` leaves the channels interleaved, and torch takes twice as long over those."""
        is_rgb = tensor.dtype is torch.float32 and tensor.ndim == 3 and len(tensor) == 3
        if is_rgb and tensor.stride() == (1, 3 * tensor.shape[2], 3):
            _core.copy_to_planes(self._simd, tensor.data_ptr(), row.data_ptr(), tensor.numel() // 3)
        else:
            row.copy_(tensor)

    def _reset(self, count: int, lendable: int) -> None:
        self._count = count if count and _has_usual_collation() else 0
        self._lendable = lendable
        self._row = 0
        self._columns: list[_Column] = []
        self._last_copies: list[_Copy] = []  # Those of the latest sample.
        self._kept_copies: list[_Copy] = []  # Earlier ones whose originals the user's code holds.
        self._calls = 0  # How often `allocate` has been called for the current sample.
        self._call_at: dict[int, int] = {}  # For the first sample: the call, by its address.
        self._column_of: dict[int, int] = {}  # By the call.
        self._loans: dict[tuple[int, int], weakref.ref[np.ndarray]] = {}  # By row and column.

    def _release_last_copies(self) -> None:
        """Frees the previous sample's tensors, and goes on watching those that stay alive."""
        watched = []
        while self._last_copies:
            copy = self._last_copies.pop()
            copy.update()
            watched.append((weakref.ref(copy.original), copy.original._version, copy.row))
            del copy
        for reference, version, row in watched:
            if (original := reference()) is not None:
                self._kept_copies.append(_Copy(original, version, row))

    def _lay_out(self, tensors: list[torch.Tensor]) -> None:
        count = self._count
        sizes = [count * tensor.nbytes + -count * tensor.nbytes % _ALIGNMENT for tensor in tensors]
        blocks = self._memory.allocate(sum(sizes)).split(sizes)
        for number, (tensor, block) in enumerate(zip(tensors, blocks, strict=True)):
            data = block[: count * tensor.nbytes]
            stacked = data.view(tensor.dtype).view(count, *tensor.shape)
            self._columns.append(
                _Column(stacked, stacked.unbind(), data.numpy().reshape(count, -1))
            )
            if (call := self._call_at.get(tensor.data_ptr())) is not None:
                self._column_of.setdefault(call, number)

    def _can_place(self, tensors: list[torch.Tensor]) -> Iterator[bool]:
        """A row that is on loan must not be written over, since the user's code can see it."""
        for number, (tensor, column) in enumerate(zip(tensors, self._columns, strict=True)):
            loan = self._loans.get((self._row, number))
            is_there = tensor.data_ptr() == column.rows[self._row].data_ptr()
            is_free = tensor.is_contiguous() if is_there else loan is None or loan() is None
            yield is_free and column.fits(tensor.shape, tensor.dtype)


def _has_usual_collation() -> bool:
    """Whether tensors are stacked, and not handed to a function that the user has registered."""
    function = default_collate_fn_map[torch.Tensor]
    module = getattr(getattr(function, "func", function), "__module__", "")
    is_usual = str(module).startswith(("torch.", "stoker."))
    return is_usual and tv_tensors.Image not in default_collate_fn_map


def _is_large(value: Any) -> bool:
    return (
        type(value) in _TYPES
        and value.layout is torch.strided
        and not value.is_nested
        and value.nbytes >= _LEAST_BYTES
        and value.is_cpu
        and not (value.requires_grad or value.is_quantized or value.is_conj() or value.is_neg())
    )


def _large_tensors(value: Any) -> Iterator[torch.Tensor]:
    if type(value) in (tuple, list, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _large_tensors(item)
    elif _is_large(value):
        yield value


def _with_rows(value: Any, rows: Iterator[torch.Tensor]) -> Any:
    if type(value) is dict:
        return {key: _with_rows(item, rows) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)([_with_rows(item, rows) for item in value])
    return next(rows) if _is_large(value) else value
