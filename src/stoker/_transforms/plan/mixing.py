"""Translates torchvision's MixUp and CutMix, and timm's Mixup."""

from dataclasses import dataclass
from typing import Any

import torch
from torchvision.transforms import v2

from stoker._base.names import full_name, step_name
from stoker._transforms.native import Mix, params
from stoker._transforms.plan import settings
from stoker._transforms.plan.plan import NotNative, Placement
from stoker._transforms.plan.settings import is_plain, is_untouched

_TIMM_MIXERS = ("timm.data.mixup.Mixup", "timm.data.mixup.FastCollateMixup")


@dataclass(frozen=True)
class SoftLabels:
    """Turns a batch's labels into rows of scores, and mixes those as the images were mixed."""

    classes: int | None
    smoothing: float = 0.0
    multi_label: bool | None = None  # None: labels of two dimensions are used as they are

    def mixed(self, labels: Any, partners: list[int], shares: list[float]) -> torch.Tensor:
        rows = self._rows(labels)
        own = torch.tensor(shares, dtype=torch.float64, device=rows.device).unsqueeze(1)
        return rows[partners].mul_((1 - own).to(rows.dtype)).add_(rows * own.to(rows.dtype))

    def _rows(self, labels: Any) -> torch.Tensor:
        if not isinstance(labels, torch.Tensor) or labels.ndim not in (1, 2):
            raise ValueError("mix needs targets that are class numbers, or a row of scores each")
        if self.multi_label is None and labels.ndim == 2:
            return self._checked(labels if labels.is_floating_point() else labels.float())
        if self.multi_label:
            return self._checked(labels.float() * (1 - self.smoothing) + 0.5 * self.smoothing)
        if self.classes is None or labels.numel() != len(labels):
            raise ValueError("mix needs num_classes, and one class number for each sample")
        low, high = (int(bound) for bound in labels.aminmax())
        if low < 0 or high >= self.classes:
            label = low if low < 0 else high
            raise ValueError(f"mix has num_classes={self.classes}, but a label is {label}")
        off = self.smoothing / self.classes
        rows = torch.full((len(labels), self.classes), off, device=labels.device)
        return rows.scatter_(1, labels.long().view(-1, 1), 1 - self.smoothing + off)

    def _checked(self, rows: torch.Tensor) -> torch.Tensor:
        if rows.ndim != 2 or self.classes not in (None, rows.shape[1]):
            shape = tuple(rows.shape)
            raise ValueError(f"mix has num_classes={self.classes}, but the targets are {shape}")
        return rows


@dataclass(frozen=True)
class MixPlan:
    """How the loader's `mix` is applied: by the core, or by calling the user's object."""

    original: Any  # It is called on (images, labels) if there is no `native`.
    native: Mix | None
    labels: SoftLabels
    placement: Placement


def plan_mix(mix: Any, enabled: bool) -> MixPlan | None:
    """Plans `mix`. If it is off, a known mixer still gives soft labels, like timm."""
    if mix is None:
        return None
    if not callable(mix):
        raise TypeError(f"mix must be a callable such as v2.MixUp, not {mix!r}")
    try:
        native, labels = _timm(mix) if full_name(type(mix)) in _TIMM_MIXERS else _torchvision(mix)
    except NotNative as reason:
        placement = Placement(step_name(mix), False, str(reason))
        # A mixer with a switch of its own has had it set, and still makes the labels.
        called = enabled or hasattr(mix, "mixup_enabled")
        return MixPlan(mix, None, SoftLabels(None), placement) if called else None
    placement = Placement(step_name(mix), True, "" if enabled else "mixup_enabled is off")
    return MixPlan(mix, native if enabled else native.replace(probability=0.0), labels, placement)


def _timm(mix: Any) -> tuple[Mix, SoftLabels]:
    if "half" in mix.mode:
        raise ValueError("mix cannot be timm's 'half' mode, which would drop half the samples")
    if not is_untouched(mix):
        raise NotNative("it has replaced methods; without them it would be native")
    both = [(False, mix.mixup_alpha), (True, mix.cutmix_alpha)]
    methods = tuple(
        params.MixMethod(cuts, settings.positive(alpha)) for cuts, alpha in both if alpha > 0
    )
    if not methods:
        raise ValueError("mix needs one of mixup_alpha, cutmix_alpha and cutmix_minmax")
    switch = settings.probability(mix.switch_prob)
    native = params.Mix(
        methods=methods,
        weights=(1 - switch, switch) if len(methods) == 2 else (1.0,),
        probability=settings.probability(mix.mix_prob),
        mode=mix.mode if mix.mode in ("elem", "pair") else "batch",
        library="timm",
        cut_sides=None if mix.cutmix_minmax is None else settings.interval(mix.cutmix_minmax, 0, 1),
        corrects_share=bool(mix.correct_lam),
    )
    multi_label = bool(getattr(mix, "multi_label", False))
    return native, SoftLabels(mix.num_classes, mix.label_smoothing, multi_label)


def _torchvision(mix: Any) -> tuple[Mix, SoftLabels]:
    options, chances = (mix.transforms, mix.p) if is_plain(mix, v2.RandomChoice) else ([mix], [1])
    if not all(is_plain(option, v2.MixUp, v2.CutMix) for option in options):
        raise NotNative("v2.MixUp, v2.CutMix, a RandomChoice of them, and timm's Mixup are native")
    getters = {getattr(option._labels_getter, "__name__", "") for option in options}
    classes = {option.num_classes for option in options}
    if getters != {"_find_labels_default_heuristic"} or len(classes) > 1:
        raise NotNative("it has a labels_getter of its own, or several numbers of classes")
    methods = tuple(
        params.MixMethod(type(o) is v2.CutMix, settings.positive(o.alpha)) for o in options
    )
    weights = settings.weights(chances, len(methods))
    native = params.Mix(
        methods=methods,
        weights=weights,
        probability=1.0,
        mode="batch",
        library="v2",
        cut_sides=None,
        corrects_share=True,
    )
    return native, SoftLabels(classes.pop())
