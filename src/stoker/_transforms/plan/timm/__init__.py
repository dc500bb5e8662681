"""Translates timm's transforms. They are known by name, so timm is never imported here."""

from stoker._transforms.plan.timm import policies, transforms

TRANSLATORS = transforms.TRANSLATORS | policies.TRANSLATORS

VALUE_STEPS = tuple(
    f"timm.data.transforms.{name}" for name in ("MaybeToTensor", "MaybePILToTensor", "ToTensor")
)
