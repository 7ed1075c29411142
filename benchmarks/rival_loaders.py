"""The same views from other libraries. Each function returns one that takes a list of JPEGs.

The two images of a pair are given as two JPEGs, and draw their crops separately: that is the
same work.
"""

import io
import os
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms

from outrigger.data.views import View
from outrigger.models.encoder_spec import IMAGENET_MEAN, IMAGENET_STD

Rival = Callable[[Sequence[bytes]], object]


def pil_transform(view: View) -> transforms.Compose:
    """The recipe of the methods' own programs. It ends with ToTensor and Normalize."""

    def blur(image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))

    def sometimes(p: float, step: Callable) -> list[Callable]:
        return [transforms.RandomApply([step], p)] if p else []

    how = transforms.InterpolationMode(view.interpolation)
    crop = (
        [transforms.RandomResizedCrop(view.size, view.crop_area, interpolation=how)]
        if view.crop_area
        else [transforms.Resize(view.size), transforms.RandomCrop(view.size)]
    )
    jitter = sometimes(view.jitter_p, transforms.ColorJitter(*view.jitter))
    grey = [transforms.RandomGrayscale(view.grey_p)] if view.grey_p else []
    return transforms.Compose(
        [
            *crop,
            *(grey + jitter if view.grey_first else jitter + grey),
            *sometimes(view.blur_p, blur),
            *sometimes(view.solarize_p, ImageOps.solarize),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )


def through_pil(pipelines: Sequence[Callable], images: Sequence[bytes]) -> list[Any]:
    opened = (Image.open(io.BytesIO(data)).convert("RGB") for data in images)
    return [pipeline(image) for image in opened for pipeline in pipelines]


def pil(views: Sequence[View]) -> Rival:
    pipelines = [pil_transform(view) for view in views]
    return lambda images: through_pil(pipelines, images)


def lightly(views: Sequence[View]) -> Rival:
    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing 1.5 asks its maker's server
    from lightly.transforms.byol_transform import BYOLView1Transform

    def transform(view: View) -> Callable:
        if view.crop_area is None:
            return pil_transform(view)  # lightly has no such view
        strengths = zip(("cj_bright", "cj_contrast", "cj_sat", "cj_hue"), view.jitter, strict=True)
        return BYOLView1Transform(
            input_size=view.size,
            min_scale=view.crop_area[0],
            cj_prob=view.jitter_p,
            random_gray_scale=view.grey_p,
            gaussian_blur=view.blur_p,
            solarization_prob=view.solarize_p,
            **dict(strengths),
        )

    pipelines = [transform(view) for view in views]
    for view, pipeline in zip(views, pipelines, strict=True):
        if view.crop_area:  # no argument sets the largest area
            pipeline.transform.transforms[0].scale = view.crop_area
    return lambda images: through_pil(pipelines, images)


def dali(views: Sequence[View]) -> Rival:
    """DALI's CPU operators on one thread, with every short cut that they offer.

    It hands over uint8, decodes only the crop of a lone view, and jitters in one linear pass,
    which neither clips between the steps nor turns the hue as HSV does.
    """
    from nvidia.dali import fn, pipeline_def, types

    def chance(p: float) -> Any:
        return fn.random.coin_flip(probability=p, dtype=types.BOOL)

    def around(centre: float, strength: float) -> Any:
        return fn.random.uniform(range=(centre - strength, centre + strength))

    def cropped(jpegs: Any, decoded: Any, view: View) -> Any:
        size, bilinear = (view.size, view.size), {"interp_type": types.INTERP_LINEAR}
        if view.crop_area is None:
            image = fn.resize(decoded, resize_shorter=view.size, **bilinear)
            return fn.crop(
                image, crop=size, crop_pos_x=around(0.5, 0.5), crop_pos_y=around(0.5, 0.5)
            )
        if len(views) == 1:
            image = fn.decoders.image_random_crop(jpegs, random_area=view.crop_area)
            return fn.resize(image, size=size, **bilinear)
        return fn.random_resized_crop(decoded, size=size, random_area=view.crop_area, **bilinear)

    def with_effects(image: Any, view: View) -> Any:
        brightness, contrast, saturation, hue = view.jitter
        if view.jitter_p:  # noqa: SIM102 (the inner `if` is DALI's, taken for each sample)
            if chance(view.jitter_p):
                image = fn.color_twist(
                    image,
                    brightness=around(1, brightness),
                    contrast=around(1, contrast),
                    saturation=around(1, saturation),
                    hue=around(0, 360 * hue),
                )
        if chance(view.grey_p):
            image = fn.saturation(image, saturation=0)
        if chance(view.blur_p):
            image = fn.gaussian_blur(image, sigma=fn.random.uniform(range=(0.1, 2)))
        if chance(view.solarize_p):
            image = fn.lookup_table(
                image,
                keys=list(range(256)),
                values=[min(level, 255 - level) for level in range(256)],
                dtype=types.UINT8,
            )
        return fn.flip(image, horizontal=fn.random.coin_flip())

    @pipeline_def(enable_conditionals=True)
    def graph() -> Any:
        jpegs = fn.external_source(name="jpegs", dtype=types.UINT8)
        decoded = fn.decoders.image(jpegs) if len(views) > 1 else None
        return tuple([with_effects(cropped(jpegs, decoded, view), view) for view in views])

    # With no prefetching, all its work falls within its own turn.
    in_step = {"exec_async": False, "exec_pipelined": False, "prefetch_queue_depth": 1}
    pipeline = graph(batch_size=64, num_threads=1, device_id=None, seed=0, **in_step)
    return lambda images: pipeline.run(jpegs=[np.frombuffer(data, np.uint8) for data in images])
