"""The same views from PIL and torchvision in a DataLoader, as the methods' authors make them."""

import io
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from PIL import Image, ImageFilter, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from outrigger.data.views import View
from outrigger.models.encoder_spec import IMAGENET_MEAN, IMAGENET_STD


def pil_transform(view: View) -> transforms.Compose:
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


class Photos(Dataset[list[Tensor]]):
    def __init__(self, paths: Sequence[Path], sides: int, views: Sequence[View]) -> None:
        self.paths, self.sides = paths, sides
        self.pipelines = [pil_transform(view) for view in views]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> list[Tensor]:
        """A photograph stands for both sides of a pair."""
        files = (io.BytesIO(self.paths[index].read_bytes()) for _ in range(self.sides))
        images = (Image.open(file).convert("RGB") for file in files)
        return [pipeline(image) for image in images for pipeline in self.pipelines]

    def batches(self, rows: int, workers: int, device: torch.device) -> Iterator[list[Tensor]]:
        """One endless epoch, so that the workers never start again."""
        sampler = RandomSampler(self, replacement=True, num_samples=1 << 40)
        pin = device.type == "cuda"
        return iter(DataLoader(self, rows, sampler=sampler, num_workers=workers, pin_memory=pin))
