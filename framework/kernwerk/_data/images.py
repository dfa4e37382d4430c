"""From image files to a model's inputs, in the same way in training and in `predict`."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import Dataset

from kernwerk._data.errors import explained
from kernwerk._data.image_files import check_images, open_image
from kernwerk._data.lazy import LazySplit
from kernwerk._data.seeding import seeded
from kernwerk._errors import KernwerkError
from kernwerk._instantiate import TARGET, instantiate, is_target

_RESIZE_OVER_CROP = 256 / 224
# ImageNet's 0.08 suits runs of millions of images. A small folder would mostly show fragments.
_LEAST_CROPPED_AREA = 0.5
_COMPARED_IMAGES = 8
_MOST_WORKERS, _IMAGES_PER_WORKER = 8, 200

Transform = Callable[[Any], Any]


@dataclass(frozen=True)
class ImagePreprocessing:
    """What makes (3, size, size) inputs of image files. As `Data.images`, it is stored with the model.

    Args:
        size: The shorter side is resized to 256/224 of this, and the centre is cropped.
        mean: For red, green and blue, on a scale from 0 to 1. The default is ImageNet's.
        std: The same for the standard deviation.
        transform: A config with a `_target_`, which builds a function of an RGB PIL image. A tensor that it
            returns is the input. An image that it returns is resized, cropped and normalised as usual.
    """

    size: int = 224
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    transform: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.size < 1:
            raise KernwerkError(f"size must be at least 1 pixel, not {self.size}.")
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise KernwerkError("mean and std need three numbers each, and those of std must be positive.")

    def split(
        self,
        files: Sequence[str],
        targets: Tensor,
        augment: bool | dict[str, Any] = False,
        workers: int | Literal["auto"] = "auto",
    ) -> LazySplit:
        """These files as rows.

        Args:
            files: The paths of the images.
            targets: (files,) class indices or (files, outputs) numbers.
            augment: What training batches get. True is a random crop of at least half the area and a random
                horizontal flip. A config is used like `transform`, and before it.
            workers: The processes that decode. "auto" leaves a core for training, and starts none for few
                files.
        """
        from torchvision.transforms import v2  # It takes seconds.

        check_images(files)
        own = [] if self.transform is None else [_built(self.transform, "data.transform")]
        fit = [v2.Resize(round(self.size * _RESIZE_OVER_CROP)), v2.CenterCrop(self.size)]
        to_floats = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
        normalise = v2.Compose([*to_floats, v2.Normalize(list(self.mean), list(self.std))])
        plain = ImageFiles(files, targets, [*own, *fit, normalise])
        augmented = None
        if augment is True:
            crop = v2.RandomResizedCrop(self.size, scale=(_LEAST_CROPPED_AREA, 1.0))
            rest = plain.transforms if own else [normalise]
            augmented = ImageFiles(files, targets, [crop, v2.RandomHorizontalFlip(), *rest])
        elif augment is not False:
            augmented = ImageFiles(
                files, targets, [_built(augment, "data.train_transform"), *plain.transforms]
            )
            _check_same_scale(plain, augmented)
        count = _automatic_workers(len(files)) if workers == "auto" else workers
        return LazySplit(plain, augmented=augmented, targets=targets, workers=count, key=_key(files))


@dataclass(frozen=True)
class ImageFiles(Dataset[tuple[Tensor, Tensor]]):
    files: Sequence[str]
    targets: Tensor
    #: They are applied in turn, until one gives a tensor.
    transforms: list[Transform]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image: Any = open_image(self.files[index])
        try:
            for transform in self.transforms:
                if isinstance(image := transform(image), Tensor):
                    break
        except Exception as error:
            raise explained(error, f"Transforming {self.files[index]}") from error
        return image.as_subclass(Tensor), self.targets[index]


def _check_same_scale(plain: ImageFiles, augmented: ImageFiles) -> None:
    """A training transform that ends in `ToTensor` skips the normalisation that all other images get."""
    few = range(0, len(plain), -(-len(plain) // _COMPARED_IMAGES))
    with seeded(0):
        usual, trained = (min(rows[index][0].min() for index in few) for rows in (plain, augmented))
    if trained >= 0 > usual + 1:
        raise KernwerkError(
            "data.train_transform gives tensors that are not normalised, while other images are. Let it "
            "return an image, or end it with Normalize."
        )


def _built(config: Any, key: str) -> Transform:
    transform = instantiate(config, key) if is_target(config) else None
    if not callable(transform):
        raise KernwerkError(
            f"{key} must build a function of an image, as {{{TARGET}:torchvision.transforms.v2.RandAugment}} "
            "does. To name a plain function, add _partial_:true."
        )
    return transform


def _key(files: Sequence[str]) -> str:
    """Names and sizes, which a copy of the folder on another node or disk shares."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(os.fsencode(f"{os.path.basename(file)}/{os.path.getsize(file)}/"))
    return digest.hexdigest()


def _automatic_workers(files: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    spare = cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    return max(min(spare, _MOST_WORKERS, files // _IMAGES_PER_WORKER), 0)
