"""timm's policies, from its configuration strings."""

import math
import re
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, replace

from stoker._transforms.native import policies
from stoker._transforms.native.op import Op
from stoker._transforms.ops import policy_tables as tables
from stoker._transforms.ops.crops import filters_named
from stoker._transforms.ops.step import PilStep
from stoker._transforms.plan import settings
from stoker._transforms.plan.input_spec import InputSpec
from stoker._transforms.plan.plan import NotNative
from stoker._transforms.plan.timm.augmentations import Style, augmentation

_SECTION = re.compile(r"([a-z]+)(\d+\.?\d*)")
_WHOLE_KEYS = ("m", "n", "inc", "mmax", "w", "d", "b")
_UNIFORM_ABOVE = 100  # A larger mstd means a uniform magnitude, for RandAugment.


@dataclass(frozen=True)
class _Policy(PilStep):
    config: str
    _: KW_ONLY
    interpolation: str = "random"
    fill: int | tuple[int, ...] = (124, 116, 104)  # ImageNet's mean colour

    def _name(self, allowed: Collection[str]) -> str:
        name = self.config.split("-")[0]
        if name not in allowed:
            raise NotNative(f"{self.config!r} does not start with {' or '.join(allowed)}")
        return name

    def _numbers(self, sections: list[str], **defaults: float) -> dict[str, float]:
        """timm passes over a section that it cannot read; here that is an error."""
        for section in sections:
            match = _SECTION.fullmatch(section)
            if (
                not match
                or match[1] not in defaults
                or (match[1] in _WHOLE_KEYS and "." in section)
            ):
                keys = ", ".join(defaults)
                raise NotNative(f"cannot read {section!r} in {self.config!r}; the keys are {keys}")
            defaults[match[1]] = float(match[2])
        return defaults

    def _style(self, given: InputSpec, deviation: float) -> Style:
        given.require_pil()
        fill = self.fill
        if given.levels.channels == 1 and isinstance(fill, tuple):
            fill = round(sum(fill) / len(fill))
        filters = filters_named(self.interpolation, settings.WARP_FILTERS)
        return Style(filters, given.colour(fill), given.dialect("timm"), deviation)


@dataclass(frozen=True)
class RandAugment(_Policy):
    """From a string such as "rand-m9-mstd0.5-inc1".

    The keys are m (magnitude), mstd, mmax, n (ops an image), p (the chance of each), inc (every op
    grows with the magnitude) and t (another set of ops: t3a, t3aw or tweights). `interpolation`
    and `fill` are for the warps; "random" is bilinear or bicubic.
    """

    config: str = "rand-m9-mstd0.5"

    def _lower(self, given: InputSpec) -> Op:
        self._name(["rand"])
        sections = self.config.split("-")[1:]
        sets = [section[1:] for section in sections if section[1:] in ("3a", *tables.WEIGHTED)]
        numbered = [section for section in sections if section not in [f"t{s}" for s in sets]]
        keys = self._numbers(numbered, m=10, mstd=0, mmax=10, n=2, p=0.5, inc=0)
        style = self._style(given, math.inf if keys["mstd"] > _UNIFORM_ABOVE else keys["mstd"])
        style = replace(style, most=settings.number(keys["mmax"] or 10, 0, 1000))
        weighted = tables.WEIGHTED.get(sets[0], {}) if sets else {}
        usual = tables.RAND_INCREASING if keys["inc"] else tables.RAND
        names = weighted or (tables.RAND_3A if sets else usual)
        chance, magnitude = settings.probability(keys["p"]), settings.number(keys["m"])
        return policies.RandAugment(
            "RandAugment",
            tuple(augmentation(name, chance, magnitude, style) for name in names),
            tuple(weighted.values()),
            settings.whole(int(keys["n"]), 0, len(weighted) or settings.MAX_SIDE),
        )


@dataclass(frozen=True)
class AutoAugment(_Policy):
    """From "v0", "v0r", "original", "originalr" or "3a", perhaps with "-mstd0.5"."""

    config: str = "v0"

    def _lower(self, given: InputSpec) -> Op:
        table = tables.AUTO[self._name(tables.AUTO)]
        style = self._style(given, self._numbers(self.config.split("-")[1:], mstd=0)["mstd"])
        return policies.AutoAugment(
            tuple(tuple(augmentation(*entry, style) for entry in policy) for policy in table)
        )


@dataclass(frozen=True)
class AugMix(_Policy):
    """From a string such as "augmix-m5-w4-d2".

    The keys are m (the most magnitude), mstd, w (chains), d (ops a chain), a (alpha) and b (blend
    the chains in one by one).
    """

    config: str = "augmix"

    def _lower(self, given: InputSpec) -> Op:
        self._name(["augmix"])
        keys = self._numbers(self.config.split("-")[1:], m=3, mstd=math.inf, w=3, d=-1, a=1, b=0)
        style = replace(self._style(given, keys["mstd"]), shift_fraction=0.3)
        magnitude = settings.number(keys["m"])
        return policies.AugMix(
            tuple(augmentation(name, 1.0, magnitude, style) for name in tables.AUGMIX),
            settings.whole(int(keys["w"]), 1),
            settings.whole(int(keys["d"]), -1),
            settings.positive(keys["a"]),
            "timm_blended" if keys["b"] else "timm",
        )
