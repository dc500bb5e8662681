"""The last steps of a batch: the user's Python code, collating, and what happens on delivery."""

from typing import Any

from torch.utils.data import default_convert
from torch.utils.data._utils.pin_memory import pin_memory

from stoker.engine import collating
from stoker.engine.made import Made
from stoker.engine.mending import Mender
from stoker.engine.mixing import mixed_by_user, mixed_natively
from stoker.engine.work import Recipe
from stoker.order.step import Step
from stoker.plan.plan import applied
from stoker.seeding import Use, seeded


def transformed(recipe: Recipe, part: int, sample: Any) -> Any:
    """Applies the Python steps that are left."""
    steps, target_steps = recipe.plans[part].rest, recipe.target_transforms[part]
    if not steps and not target_steps:
        return sample
    image, *others = sample if isinstance(sample, tuple | list) else (sample,)
    image = applied(steps, image)
    if target_steps:
        if not others:
            raise ValueError("there is a target_transform, but the samples have no target")
        others[0] = applied(target_steps, others[0])
    return (image, *others) if others else image


def made_from(recipe: Recipe, step: Step, mender: Mender, samples: dict[int, Any]) -> Made:
    if not samples:
        return mender.made(None)
    return mender.made(collated(recipe, step, list(samples.values()), mender.label))


def empty_batch(recipe: Recipe, step: Step) -> Made:
    if recipe.output.collate_fn is None:
        raise ValueError("the batch sampler gave an empty batch, which needs a collate_fn")
    return Made(collated(recipe, step, [], str), 0)


def collated(recipe: Recipe, step: Step, samples: Any, label: collating.Labeller) -> Any:
    output = recipe.output
    if output.collate_fn is not None:
        with seeded(step.seed_for(Use.BATCH)):
            batch = output.collate_fn(samples if output.batched else samples[0])
    elif output.batched:
        batch = collating.collate(samples, label)
        batch = collating.with_views_joined(batch) if recipe.plan.joins_views else batch
    else:
        batch = default_convert(samples[0])
    return mixed_natively(recipe, step, collating.formatted(batch, output))


def delivered(recipe: Recipe, step: Step, made: Made) -> Made:
    """On the consumer's thread, since a mixer of the user's may use the accelerator or a model."""
    if not made.is_gap:
        made.batch = pinned(recipe, mixed_by_user(recipe, step, made.batch))
    return made


def pinned(recipe: Recipe, batch: Any) -> Any:
    return pin_memory(batch) if recipe.output.pinned else batch
