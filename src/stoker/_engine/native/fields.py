"""Takes masks and second images through the core, and the rest of a target through its steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data._utils.collate import collate, default_collate_fn_map
from torchvision import tv_tensors

from stoker import _core
from stoker._base.errors import DataError
from stoker._base.fields import Images, Kind, Masks, Moved, like, map_fields
from stoker._base.indices import Indices
from stoker._base.memory import Memory
from stoker._codecs import pillow
from stoker._codecs.masks import LabelTable, decode_mask
from stoker._engine.collating import Labeller
from stoker._sources.field_files import (
    FieldFile,
    FileInBatch,
    ImageFile,
    InstanceFile,
    MaskFile,
    UnconvertedFile,
    Unread,
    masks_of,
    naming,
    unread_in,
)
from stoker._sources.shapes import Shapes
from stoker._sources.source import Record
from stoker._transforms.fields import FieldPlan, converted
from stoker._transforms.native import Size, View
from stoker._transforms.plan.plan import ImageType, NotNative, TransformPlan

# The types that the core converts labels to, by its names for them.
_DTYPES = {name: getattr(torch, name) for name in ("uint8", "int16", "int32", "int64", "float32")}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# The core only copies labels, so it takes these as another type of their size.
_COPIED_AS = _NAMES | {
    **dict.fromkeys((torch.bool, torch.int8), "uint8"),
    **{torch.uint16: "int16", torch.uint32: "int32", torch.uint64: "int64"},
}


class _SecondImage(NamedTuple):
    """How one form of second image is made."""

    plan: _core.Plan
    view: View
    image_type: ImageType


@dataclass
class _Submitted:
    """A field that the core has been asked to make."""

    source: Unread
    work: _core.Field | None
    place: np.ndarray | None  # Its row of a stack.
    # What else the result needs of a file that only Python decodes: its ids, or the whole image.
    decoded: Any = None


@dataclass
class BatchFields:
    """The fields that the core makes for one batch. It points into them, so they outlive it."""

    plans: "Sequence[PixelFields]"  # By source.
    parts: Indices  # Each slot's source.
    by_slot: list[list[_Submitted]] = field(default_factory=list)
    stacks: list[torch.Tensor] = field(default_factory=list)

    def plan(self, slot: int) -> "PixelFields":
        return self.plans[int(self.parts[slot])]

    def with_results(self, slot: int, target: Any) -> Any:
        """Puts what the core has made in the place of a target's files and shapes."""
        if not (self.by_slot and self.by_slot[slot]):
            return target
        submitted, plan = iter(self.by_slot[slot]), self.plan(slot)
        return map_fields(
            target, lambda _, own: plan.result(next(submitted)) if isinstance(own, Unread) else own
        )

    def whole_stack(self, targets: Sequence[Any]) -> torch.Tensor | None:
        """Returns the collated targets, if each is just a file and all of them are in one stack."""
        plan = self.plans[0].plan
        if len(self.stacks) != 1 or not all(isinstance(target, FieldFile) for target in targets):
            return None
        if any(own is not self.plans[0] for own in self.plans) or not plan.only_converts_targets:
            return None
        stack, is_mask = self.stacks[0], isinstance(targets[0], MaskFile)
        form = (None, *stack.shape[-2:], _NAMES[stack.dtype] if is_mask else "uint8")
        for (own,) in self.by_slot:
            source, made = own.source, own.work and own.work.result()
            if not (made and made[0] is None and made == form and _are_alike(source, targets[0])):
                return None
        if is_mask:
            stack = converted(plan.conversions, stack.as_subclass(tv_tensors.Mask))
        return stack.as_subclass(torch.Tensor)

    def are_those_of(self, targets: Sequence[Any]) -> bool:
        """Whether these targets, which may have been edited since, still have the same ones."""
        return all(
            [_identity(own.source) for own in submitted] == list(map(_identity, unread_in(target)))
            for submitted, target in zip(self.by_slot, targets, strict=False)
        )

    def collated(self, targets: list[Any], label: Labeller) -> Any:
        """Does what `default_collate` does, but copies nothing that is in its stack already."""
        _check_alike(targets, label)
        default = default_collate_fn_map[torch.Tensor]

        def stacked(tensors: list[torch.Tensor], *, collate_fn_map: Any) -> Any:
            rows = [tensor.as_subclass(torch.Tensor) for tensor in tensors]
            whole = (stack for stack in self.stacks if _are_rows_of(stack, rows))
            if (found := next(whole, None)) is not None:
                return found
            if any(row.dtype is not rows[0].dtype for row in rows):  # Masks of 8 and of 16 bits.
                return torch.stack(rows)
            return default(tensors, collate_fn_map=collate_fn_map)

        return collate(targets, collate_fn_map=default_collate_fn_map | {torch.Tensor: stacked})


class PixelFields:
    """What one plan does to masks and second images. The core points into it while it works."""

    def __init__(self, plan: TransformPlan) -> None:
        assert isinstance(plan, FieldPlan)
        self.plan = plan
        self._mask_plans: dict[tuple[type, torch.dtype | None], _core.MaskPlan | None] = {}
        self._second_images: dict[str, _SecondImage] = {}
        self._tables: dict[LabelTable | None, _core.LabelTable] = {None: _core.LabelTable()}

    def submit(
        self, batch: _core.Batch, slot: int, source: Unread, place: np.ndarray | None
    ) -> _Submitted:
        if isinstance(source, Shapes):
            if source.problem or not source.count:
                return _Submitted(source, None, None)
            work = batch.add_shapes(slot, self._file_plan, source.packed, source.count, source.size)
            return _Submitted(source, work, None)
        # These two have no path, so the core's thread calls `supply_field`.
        if isinstance(source, InstanceFile):
            if any(fill for fill, _ in self.plan.mask_rules(tv_tensors.Mask)):
                return _Submitted(source, None, None)
            plan = self._mask_plan(tv_tensors.Mask, torch.int32)
            assert plan is not None
            return _Submitted(source, batch.add_mask_file(slot, plan, self._table(None)), None)
        if isinstance(source, UnconvertedFile):
            work = batch.add_image_file(slot, self._second_image(source.mode).plan)
            return _Submitted(source, work, None)
        if isinstance(source, MaskFile):
            work = batch.add_mask_file(slot, self._file_plan, self._table(source.labels))
        else:
            work = batch.add_image_file(slot, self._second_image("RGB").plan)
        if isinstance(source.file, Record):
            assert isinstance(source.file.image, bytes)
            work.set_bytes(source.file.image)
        elif isinstance(source.file, FileInBatch):
            records, row = source.file
            work.set_path(records.paths[row])
            if records.spans is not None:
                work.set_span(records.spans[row])
        else:
            work.set_path(source.file)
        if place is not None:
            work.set_place(place)
        return _Submitted(source, work, place)

    def stacked_form(self, source: Unread, size: Size) -> tuple[tuple[int, ...], Any] | None:
        """Returns the shape and the dtype that a field will probably have, if it is a tensor."""
        if isinstance(source, MaskFile):
            is_wide = source.labels is not None and not source.labels.fits_bytes
            dtype = self._label_dtype or (torch.int32 if is_wide else torch.uint8)
            return (1,) * source.has_channel + size, dtype
        if isinstance(source, ImageFile):
            _, view, image_type = self._second_image("RGB")
            return None if image_type is ImageType.PIL else ((view.channels, *size), view.dtype)
        return None

    def result(self, submitted: _Submitted) -> Any:
        """Returns what the core has made of a field, or the field itself if it has left it."""
        source, work, decoded = submitted.source, submitted.work, submitted.decoded
        if work is None or (made := work.result()) is None:
            return source
        data, height, width, labels = made
        items = torch.from_numpy(submitted.place if data is None else data)
        if isinstance(source, InstanceFile):
            pixels = items.view(torch.int32).view(height, width).numpy()
            masks = converted(self.plan.conversions, masks_of(pixels, _above_padding(decoded)))
            return {"masks": Moved(masks), "labels": source.labels_of(decoded)}
        if isinstance(source, UnconvertedFile):
            if decoded.mode != source.mode:
                return source
            image = self._as_image(self._second_image(source.mode), items, (height, width))
            return Moved(_with_details_of(decoded, image))
        if isinstance(source, ImageFile):
            return Moved(self._as_image(self._second_image("RGB"), items, (height, width)))
        count = [source.count] if isinstance(source, Shapes) else []
        count += [1] if isinstance(source, MaskFile) and source.has_channel else []
        masks = items.view(_DTYPES[labels]).view(*count, height, width)
        return Moved(converted(self.plan.conversions, masks.as_subclass(tv_tensors.Mask)))

    def moved(self, mover: _core.FieldMover, batch: _core.Batch, slot: int, target: Any) -> Any:
        """Moves the masks and second images that are in memory, on this thread."""

        def move(kind: type[Kind], value: Any) -> Any:
            if issubclass(kind, Masks) and self.plan.moves_masks:
                return self._moved_masks(mover, batch, slot, value)
            if issubclass(kind, Images) and self.plan.image_steps:
                return self._moved_image(mover, batch, slot, value, kind.form(value))
            return value

        return map_fields(target, move)

    def _moved_masks(
        self, mover: _core.FieldMover, batch: _core.Batch, slot: int, value: Any
    ) -> Any:
        """Labels are converted first only if a fill needs that, since wide ones cost more."""
        conversions, masks = self.plan.conversions, value
        # v2 pads bool with True for any fill but 0, so the order of those steps matters.
        if self._mask_plan(type(masks), masks.dtype) is None and masks.dtype is not torch.bool:
            conversions, masks = conversions[1:], converted(conversions[:1], masks)
        plan, data = self._mask_plan(type(value), masks.dtype), masks.as_subclass(torch.Tensor)
        if plan is None or not (data.is_cpu and data.numel()) or data.requires_grad:
            return value
        name, planes = _COPIED_AS[data.dtype], data.reshape(-1, *data.shape[-2:]).contiguous()
        made = mover.masks(batch, slot, plan, planes.view(_DTYPES[name]).numpy(), name)
        assert made is not None
        items = torch.from_numpy(made[0]).view(data.dtype).view(*data.shape[:-2], *made[1:3])
        return Moved(converted(conversions, like(masks, items, made[1:3])))

    def _moved_image(
        self, mover: _core.FieldMover, batch: _core.Batch, slot: int, image: Any, form: str
    ) -> Moved:
        second = self._second_image(form)
        if isinstance(image, Image.Image):
            pixels = _pixels_of(image)
        else:
            pixels = image.as_subclass(torch.Tensor).permute(1, 2, 0).numpy()
        if (made := mover.image(batch, slot, second.plan, pixels)) is None:
            height, width = batch.image_sizes()[slot]
            raise ValueError(
                f"it is {width} x {height}, but an image in its target is {pixels.shape[1]} x "
                f"{pixels.shape[0]}; resize both to one size before any crop or warp"
            )
        result = self._as_image(second, torch.from_numpy(made[0]), made[1:3])
        return Moved(_with_details_of(image, result))

    @staticmethod
    def _as_image(second: _SecondImage, items: torch.Tensor, size: Size) -> Any:
        _, view, image_type = second
        if image_type is ImageType.PIL:
            return image_type.image(view, items.numpy(), *size)
        tensor = items.view(view.dtype).view(view.channels, *size)
        return tensor.as_subclass(tv_tensors.Image) if image_type is ImageType.TV_IMAGE else tensor

    @property
    def _label_dtype(self) -> torch.dtype | None:
        """The dtype that the first conversion gives a mask, if the core can write it."""
        dtypes = self.plan.conversions[0].dtype if self.plan.conversions else {}
        dtype = dtypes.get(tv_tensors.Mask, dtypes.get("others"))
        return dtype if dtype in _NAMES else None

    @property
    def _file_plan(self) -> _core.MaskPlan:
        plan = self._mask_plan(tv_tensors.Mask, None)
        assert plan is not None
        return plan

    def _mask_plan(self, of: type, dtype: torch.dtype | None) -> _core.MaskPlan | None:
        """Returns None if the core cannot move or fill such masks. A file's dtype is None."""
        if (key := (of, dtype)) not in self._mask_plans:
            rules = self.plan.mask_rules(of)
            written = None if dtype else _NAMES.get(self._label_dtype)
            fills = [0, *(fill for fill, _ in rules)]
            is_native = dtype is None or all(_holds(dtype, fill) for fill in fills)
            self._mask_plans[key] = _core.MaskPlan(rules, written) if is_native else None
        return self._mask_plans[key]

    def _second_image(self, form: str) -> _SecondImage:
        if form not in self._second_images:
            try:
                view, image_type = self.plan.second_image(form)
            except NotNative as reason:
                raise ValueError(
                    f"{reason}. The transform was planned for the dataset's first sample, which "
                    "has no such image in its target"
                ) from None
            plan = _core.Plan((), [(view.ops, view.output())])
            self._second_images[form] = _SecondImage(plan, view, image_type)
        return self._second_images[form]

    def _table(self, labels: LabelTable | None) -> _core.LabelTable:
        """A worker process gets a copy with each batch, which becomes the key, to compare fast."""
        if (table := self._tables.pop(labels, None)) is None:
            assert labels is not None
            others = labels.others if isinstance(labels.others, int) else None
            table = _core.LabelTable(
                *(labels.keys.tolist(), labels.labels.tolist(), labels.has_colours),
                *(others, labels.others == "keep", labels.fits_bytes),
            )
        self._tables[labels] = table
        return table


def submit_fields(
    fields: BatchFields,
    batch: _core.Batch,
    targets: Sequence[Any],
    size: Size | None,
    memory: Memory,
) -> None:
    """Adds the files and shapes in the targets to a batch.

    With a `size`, each file of the first target gets a stack, into which all the samples write.
    """
    sources = list(map(unread_in, targets))
    places: list[np.ndarray | None] = []
    for source in sources[0]:
        if size is None or (form := fields.plan(0).stacked_form(source, size)) is None:
            places.append(None)
            continue
        shape, dtype = form
        block = memory.allocate(len(targets) * math.prod(shape) * dtype.itemsize)
        fields.stacks.append(block.view(dtype).view(-1, *shape))
        places.append(block.numpy().reshape(len(targets), -1))
    for slot, own in enumerate(sources):
        plan = fields.plan(slot)
        rows = [None if place is None else place[slot] for place in places] + [None] * len(own)
        each = zip(own, rows, strict=False)
        fields.by_slot.append([plan.submit(batch, slot, source, row) for source, row in each])


def supply_field(
    worker: _core.Worker, fields: BatchFields, slot: int, decoding: pillow.DecodeOptions
) -> tuple[str, str] | None:
    """Gives the core a file that it cannot read or decode. Returns its name and why, for Pillow."""
    assert worker.field is not None
    submitted = [own for own in fields.by_slot[slot] if own.work][worker.field]
    file = submitted.source
    assert isinstance(file, FieldFile)
    with naming(file):
        if isinstance(file, InstanceFile):
            pixels, submitted.decoded = file.pixels_and_ids()
            worker.supply_field_labels(_above_padding(pixels)[None], "int32")
            return None
        if isinstance(file, UnconvertedFile):
            image = submitted.decoded = file.load(decoding)
            # One of another mode is made again afterwards, with a plan for that mode.
            worker.supply_field_pixels(
                _pixels_of(image if image.mode == file.mode else Image.new(file.mode, image.size))
            )
            return None
        encoded = file.read()
        if not worker.declined and worker.supply_field_bytes(encoded):
            return None
        fallback = file.name, worker.declined
        if isinstance(file, MaskFile):
            labels = decode_mask(encoded, file.labels)
            worker.supply_field_labels(labels[None], labels.dtype.name)
        else:
            worker.supply_field_pixels(np.asarray(pillow.decode_rgb(encoded, decoding)))
    return fallback


def _above_padding(ids: np.ndarray) -> np.ndarray:
    """Adds one, since padding is 0 and belongs to no instance."""
    raised: np.ndarray = np.add(ids, 1, dtype=np.int32)
    return raised


def _pixels_of(image: Image.Image) -> np.ndarray:
    return np.asarray(image).reshape(image.height, image.width, -1)


def _with_details_of(original: Any, result: Any) -> Any:
    """Gives a PIL image that the core has made the `info` and the palette of its original."""
    if isinstance(result, Image.Image) and isinstance(original, Image.Image):
        result.info = original.info.copy()
        if original.mode == "P":
            result.putpalette(original.getpalette() or [])
    return result


def _check_alike(targets: list[Any], label: Labeller) -> None:
    is_field = [isinstance(target, torch.Tensor) and target.ndim > 1 for target in targets]
    if any(is_field) and not all(is_field):
        first, other = is_field.index(True), is_field.index(False)
        raise DataError(
            f"targets of different kinds cannot share a batch: {label(first)} has a mask or an "
            f"image, and {label(other)} has {type(targets[other]).__name__}; pass a collate_fn"
        )


def _identity(source: Unread) -> Any:
    if isinstance(source, Shapes) or not isinstance(source.file, FileInBatch):
        return source
    return source.name


def _are_alike(first: Unread, second: Unread) -> bool:
    has_channel = getattr(first, "has_channel", None) == getattr(second, "has_channel", None)
    return type(first) is type(second) and has_channel


def _holds(dtype: torch.dtype, fill: float) -> bool:
    """Whether the core can move masks of this dtype, and pad them with this value."""
    if dtype not in _COPIED_AS or dtype.is_floating_point:
        return dtype in _COPIED_AS
    if dtype is torch.bool:
        return fill in (0, 1)
    return torch.iinfo(dtype).min <= fill <= min(torch.iinfo(dtype).max, 1 << 53)


def _are_rows_of(stack: torch.Tensor, rows: list[torch.Tensor]) -> bool:
    start, step = stack.data_ptr(), stack.stride(0) * stack.element_size()
    form = stack.dtype, stack.shape[1:], True
    return len(rows) == len(stack) and all(
        row.data_ptr() == start + number * step
        and (row.dtype, row.shape, row.is_contiguous()) == form
        for number, row in enumerate(rows)
    )
