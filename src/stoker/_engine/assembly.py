"""The last steps of a batch in its worker: the user's Python code, and collating."""

from typing import Any

from torch.utils.data import default_convert

from stoker._base.fields import geometry_in
from stoker._base.seeding import Use, seeded
from stoker._base.stopwatch import timed
from stoker._engine import collating
from stoker._engine.made import Made
from stoker._engine.mending import Mender
from stoker._engine.mixing import mixed_natively
from stoker._engine.work import Recipe
from stoker._sampling.batch_indices import BatchIndices
from stoker._transforms.plan.boxes import OnPair
from stoker._transforms.plan.plan import TransformPlan, applied


def transformed(recipe: Recipe, part: int, sample: Any) -> Any:
    """Applies the Python steps that are left."""
    plan, on_target = recipe.plans[part], recipe.target_transforms[part] or recipe.sample_hook
    if not plan.rest and not on_target:
        return sample
    image, *others = sample if isinstance(sample, tuple | list) else (sample,)
    if not others:
        if on_target:
            raise ValueError("the samples have no target for target_transform or sample_hook")
        return applied(plan.rest, image)
    if plan.rest and geometry_in(others[1:]):
        image, others = _after_rest(plan, image, others)
    else:
        image, others[0] = _after_rest(plan, image, others[0])
    return (image, finished_target(recipe, part, image, others[0]), *others[1:])


def finished_target(recipe: Recipe, part: int, image: Any, target: Any) -> Any:
    target = applied(recipe.target_transforms[part], target)
    if recipe.sample_hook is None:
        return target
    if (target := timed("sample_hook", recipe.sample_hook, image, target)) is None:
        raise TypeError("sample_hook returned None; it has to return the target")
    return target


def made_from(recipe: Recipe, step: BatchIndices, mender: Mender, samples: dict[int, Any]) -> Made:
    if not samples:
        return mender.made(None)
    return mender.made(finished_batch(recipe, step, list(samples.values()), mender.label))


def finished_batch(
    recipe: Recipe, step: BatchIndices, samples: Any, label: collating.Labeller
) -> Any:
    output = recipe.output
    if not output.loose:
        return mixed_natively(recipe, step, collated(recipe, step, samples, label))
    if not isinstance(samples, list):
        raise ValueError("a 'transformed' cache needs __getitems__ to return a list of samples")
    if output.users_collate or not output.batched:
        return samples
    return [collating.formatted(collating.with_tensors(sample), output) for sample in samples]


def empty_batch(recipe: Recipe, step: BatchIndices) -> Made:
    if recipe.output.users_collate is None:
        raise ValueError("the batch sampler gave an empty batch, which needs a collate_fn")
    return Made(mixed_natively(recipe, step, collated(recipe, step, [], str)), 0)


def collated(recipe: Recipe, step: BatchIndices, samples: Any, label: collating.Labeller) -> Any:
    output = recipe.output
    if collate_fn := output.users_collate:
        with seeded(step.seed_for(Use.BATCH)):
            batch = timed("collate_fn", collate_fn, samples if output.batched else samples[0])
    elif output.batched:
        batch = collating.collate(samples, label, output.ragged)
        batch = collating.with_views_joined(batch) if recipe.plan.joins_views else batch
    else:
        batch = default_convert(samples[0])
    return collating.formatted(batch, output)


def _after_rest(plan: TransformPlan, image: Any, target: Any) -> Any:
    if plan.target_steps is not None:
        return applied(plan.rest, (image, target))
    if plan.rest and geometry_in(target):  # from a dataset that makes its own samples
        return applied(map(OnPair, plan.steps), (image, target))
    return applied(plan.rest, image), target
