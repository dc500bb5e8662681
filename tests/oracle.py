"""What torchvision and timm make of an image, given the draws of a trace."""

import numpy as np
import torch
from PIL import Image, ImageFilter
from timm.data import auto_augment as timm_policies
from timm.data import transforms as timm_transforms
from torchvision import transforms as T
from torchvision.transforms import autoaugment, v2
from torchvision.transforms import functional as F1
from torchvision.transforms.v2 import functional as F2

FACTORS = ("Brightness", "Color", "Contrast", "Sharpness")
SOMETIMES = {
    "RandomHorizontalFlip": lambda F, step, x: F.hflip(x),
    "RandomVerticalFlip": lambda F, step, x: F.vflip(x),
    "RandomGrayscale": lambda F, step, x: F.rgb_to_grayscale(x, F.get_dimensions(x)[0]),
    "RandomInvert": lambda F, step, x: F.invert(x),
    "RandomAutocontrast": lambda F, step, x: F.autocontrast(x),
    "RandomEqualize": lambda F, step, x: F.equalize(x),
    "RandomPosterize": lambda F, step, x: F.posterize(x, step.bits),
    "RandomSolarize": lambda F, step, x: F.solarize(x, step.threshold),
    "RandomAdjustSharpness": lambda F, step, x: F.adjust_sharpness(x, step.sharpness_factor),
}


def as_tensors(result):
    if isinstance(result, tuple):
        return tuple(map(as_tensors, result))
    return F1.pil_to_tensor(result) if isinstance(result, Image.Image) else result


def replay(image, steps, draws):
    oracle = Oracle(draws)
    result = oracle.run(steps, image)
    assert not oracle.draws
    return as_tensors(result)


def functional(step):
    return F2 if isinstance(step, v2.Transform) else F1


def is_torchvision(step):
    return type(step).__module__.startswith("torchvision")


def mode(interpolation):
    return T.InterpolationMode(interpolation)


class Oracle:
    """It has a method for each random class. Any other step is just called."""

    def __init__(self, draws):
        self.draws = list(draws)

    def take(self, name):
        found, drawn = self.draws.pop(0)
        assert found == name
        return drawn

    def run(self, step, image):
        if step is None:
            return image
        if isinstance(step, list | tuple | torch.nn.ModuleList):
            for inner in step:
                image = self.run(inner, image)
            return image
        kind = type(step).__name__
        if kind in SOMETIMES:
            applied = self.take(kind)["applied"]
            return SOMETIMES[kind](functional(step), step, image) if applied else image
        return getattr(self, kind, lambda step, image: step(image))(step, image)

    def Compose(self, step, image):
        return self.run(step.transforms, image)

    def RandomApply(self, step, image):
        return self.run(step.transforms, image) if self.take("RandomApply")["applied"] else image

    def RandomChoice(self, step, image):
        return self.run(step.transforms[self.take("RandomChoice")["index"]], image)

    def RandomOrder(self, step, image):
        return self.run([step.transforms[i] for i in self.take("RandomOrder")["order"]], image)

    def Views(self, step, image):
        return self._views(step.transforms, image)

    def Splits(self, step, image):
        return self._views([step.finish] + [[step.augment, step.finish]] * (step.count - 1), image)

    def _views(self, transforms, image):
        views = []
        for index, transform in enumerate(transforms):
            if self.draws[:1] == [("View", {"index": index})]:
                self.take("View")
            views.append(self.run(transform, image))
        return tuple(views)

    def RandomResizedCrop(self, step, image):
        drawn = dict(self.take("RandomResizedCrop"))
        interpolation = mode(drawn.pop("interpolation", step.interpolation))
        size = [step.size] * 2 if isinstance(step.size, int) else step.size
        options = {"interpolation": interpolation, "antialias": getattr(step, "antialias", True)}
        return functional(step).resized_crop(image, **drawn, size=size, **options)

    RandomResizedCropAndInterpolation = RandomResizedCrop

    def ResizeKeepRatio(self, step, image):
        chance = getattr(step, "random_scale_prob", 0) + getattr(step, "random_aspect_prob", 0)
        if not chance and not isinstance(step.interpolation, tuple):
            return step(image)
        return self._resize(image)

    ResizeToSequence = ResizeKeepRatio

    def RandomResizedCropToSequence(self, step, image):
        return self._resize(F1.crop(image, **self.take("Crop")))

    def _resize(self, image):
        drawn = self.take("Resize")
        return F1.resize(image, drawn["size"], mode(drawn["interpolation"]))

    def RandomCrop(self, step, image):
        drawn = self.take("RandomCrop")
        if functional(step) is F2:
            params = step.make_params([image]) | drawn
            return step.transform(image, params)
        fixed = T.RandomCrop(
            step.size, step.padding, step.pad_if_needed, step.fill, step.padding_mode
        )
        fixed.get_params = lambda padded, size: (drawn["top"], drawn["left"], *size)
        return fixed(image)

    def RandomCropOrPad(self, step, image):
        place = self.take("RandomCropOrPad").values()
        return timm_transforms.crop_or_pad(image, *place, *step.size, step.fill, step.padding_mode)

    def ColorJitter(self, step, image):
        drawn = self.take("ColorJitter")
        assert sorted(drawn["order"]) == [0, 1, 2, 3]
        for i in drawn["order"]:
            name = ("brightness", "contrast", "saturation", "hue")[i]
            assert (drawn[name] is None) == (getattr(step, name) is None)
            if drawn[name] is not None:
                image = getattr(functional(step), f"adjust_{name}")(image, drawn[name])
        return image

    def GaussianBlur(self, step, image):
        drawn = self.take("GaussianBlur")
        if not is_torchvision(step):
            return (
                image.filter(ImageFilter.GaussianBlur(drawn["radius"]))
                if drawn["applied"]
                else image
            )
        sigma = drawn["sigma"]
        return functional(step).gaussian_blur(image, list(step.kernel_size), [sigma, sigma])

    def RandomRotation(self, step, image):
        angle = self.take("RandomRotation")["angle"]
        options = (mode(step.interpolation), step.expand, step.center, step.fill)
        return functional(step).rotate(image, angle, *options)

    def RandomAffine(self, step, image):
        options = {
            "interpolation": mode(step.interpolation),
            "fill": step.fill,
            "center": step.center,
        }
        return functional(step).affine(image, **self.take("RandomAffine"), **options)

    def RandomPerspective(self, step, image):
        drawn = self.take("RandomPerspective")
        if not drawn["applied"]:
            return image
        if functional(step) is F2:
            return step.transform(image, {"coefficients": drawn["coefficients"]})
        points = drawn["startpoints"], drawn["endpoints"]
        return F1.perspective(image, *points, step.interpolation, step.fill)

    def RandomZoomOut(self, step, image):
        drawn = dict(self.take("RandomZoomOut"))
        return step.transform(image, drawn) if drawn.pop("applied") else image

    def _with_v2s_parameters(self, step, image):
        """These steps trace just what their `make_params` returns."""
        return step.transform(image, self.take(type(step).__name__))

    RandomResize = RandomShortestSize = ScaleJitter = RandomIoUCrop = _with_v2s_parameters
    RandomPhotometricDistort = RandomChannelPermutation = _with_v2s_parameters

    def RandomErasing(self, step, image):
        for region in self.take(type(step).__name__)["regions"]:
            *box, value = region.values()
            value = torch.tensor(value)
            image = F2.erase(image, *box, value[:, None, None] if value.ndim == 1 else value)
        return image

    Cutout = RandomErasing

    def RandAugment(self, step, image):
        return self._ops(step, self.take(type(step).__name__)["ops"], image)

    TrivialAugmentWide = AutoAugment = RandAugment

    def AugMix(self, step, image):
        drawn = self.take("AugMix")
        share = np.float32(drawn["share"])
        weights = np.float32([chain["weight"] for chain in drawn["chains"]])
        is_pil = isinstance(image, Image.Image)
        if is_torchvision(step) and is_pil:
            image = F1.pil_to_tensor(image)
        chains = [self._ops(step, chain["ops"], image) for chain in drawn["chains"]]
        if not is_torchvision(step):
            return timm_mix(step, image, chains, weights, share)
        mix = torch.tensor(1 - share) * image
        for weight, chain in zip(weights * share, chains, strict=True):
            mix.add_(torch.tensor(weight) * chain)
        return F1.to_pil_image(mix.to(torch.uint8)) if is_pil else mix.to(torch.uint8)

    AugMixAugment = AugMix

    def _ops(self, step, ops, image):
        for op in ops:
            image = (torchvision_op if is_torchvision(step) else timm_op)(step, image, **op)
        return image


def torchvision_op(step, image, name, value, interpolation=None):
    magnitude = value - (name in FACTORS)
    if functional(step) is F1:
        return autoaugment._apply_op(image, name, magnitude, step.interpolation, step.fill)
    if name == "Solarize":
        return F2.solarize(image, value)
    return step._apply_image_or_video_transform(
        image, name, magnitude, step.interpolation, step._fill
    )


def timm_op(step, image, name, value, interpolation="nearest"):
    if hasattr(step, "config"):
        fill = step.fill
    else:
        fill = (step.policy[0] if hasattr(step, "policy") else step.ops)[0].kwargs["fillcolor"]
    arguments = [] if timm_policies.LEVEL_TO_ARG[name] is None else [value]
    if name in ("Posterize", "Solarize", "SolarizeAdd"):
        assert value == int(value)
        arguments = [int(value)]
    resample = timm_transforms.str_to_pil_interp(interpolation)
    return timm_policies.NAME_TO_OP[name](image, *arguments, fillcolor=fill, resample=resample)


def timm_mix(step, image, chains, weights, share):
    """timm's own mixing, with one op that hands out the finished chains."""
    blended = "-b1" in step.config if hasattr(step, "config") else step.blended
    waiting = iter(chains)
    mixer = timm_policies.AugMixAugment([lambda _: next(waiting)], depth=1)
    return (mixer._apply_blended if blended else mixer._apply_basic)(image, weights, share)
