"""From image files to a model's inputs, in the same way in training and in `predict`."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from kernwerk._data.lazy import LazySplit
from kernwerk._data.reading import seeded, workers_fork, wrap_user_error
from kernwerk._errors import KernwerkError
from kernwerk._instantiate import TARGET, instantiate, is_target
from kernwerk.utils import list_some, warn

if TYPE_CHECKING:
    from PIL.Image import Image

# The ImageNet convention: resize to 256 pixels, then crop 224.
RESIZE_OVER_CROP = 256 / 224
# ImageNet's 0.08 suits runs of millions of images. A small folder would mostly show fragments.
_MIN_CROP_AREA = 0.5
# Enough that some pixel is likely to be dark, which the check for normalisation relies on.
_COMPARED_IMAGES = 8
# A worker has a cost of starting, which only enough images repay.
_MAX_WORKERS, _IMAGES_PER_WORKER = 8, 200
# One that is not forked first imports torch.
_IMAGES_PER_SPAWNED_WORKER = 2000

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".pbm"),
)
_SYSTEM_NAMES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")

Transform = Callable[[Any], Any]


@dataclass(frozen=True)
class ImagePreprocessing:
    """Turns image files into (3, size, size) inputs. As `Data.images`, it is stored with the model.

    Attributes:
        size: The side of the centre crop, after the shorter side is resized to 256/224 times this.
        mean: The mean of red, green and blue, on a scale from 0 to 1. The default is ImageNet's.
        std: Their standard deviations, likewise.
        transform: A config with a `_target_` that builds a function of an RGB PIL image. If the function
            returns a tensor, that is the input. If it returns an image, that is resized, cropped and
            normalised as usual.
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
        groups: Tensor | None = None,
    ) -> LazySplit:
        """Make a split that reads image files on demand.

        Args:
            files: The paths of n images.
            targets: Class indices, (n,), or numbers, (n, outputs).
            augment: The augmentation of training batches. True is a random crop of at least half the area and
                a random horizontal flip. A config is used like `transform`, and before it.
            workers: The number of decoding processes. "auto" leaves a core for training, and starts none for
                few files, or where each would run the calling script again, as on Windows and macOS.
            groups: Each image's group, such as its domain, as (n,) integers from 0.

        Raises:
            KernwerkError: If a file cannot be read as an image.
        """
        from torchvision.transforms import v2  # Slow to import.

        _check_images(files)
        custom = [] if self.transform is None else [_build_transform(self.transform, "data.transform")]
        resize = [v2.Resize(round(self.size * RESIZE_OVER_CROP)), v2.CenterCrop(self.size)]
        to_floats = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
        normalise = v2.Compose([*to_floats, v2.Normalize(list(self.mean), list(self.std))])
        plain = ImageFiles(
            files, (targets,) if groups is None else (targets, groups), [*custom, *resize, normalise]
        )
        augmented = None
        if augment is True:
            crop = v2.RandomResizedCrop(self.size, scale=(_MIN_CROP_AREA, 1.0))
            rest = plain.transforms if custom else [normalise]
            augmented = replace(plain, transforms=[crop, v2.RandomHorizontalFlip(), *rest])
        elif augment is not False:
            augmented = replace(
                plain, transforms=[_build_transform(augment, "data.train_transform"), *plain.transforms]
            )
            _check_same_scale(plain, augmented)
        count, least = _automatic_workers(len(files)) if workers == "auto" else (workers, 0)
        key = _files_hash(files)
        return LazySplit(
            plain,
            augmented=augmented,
            targets=targets,
            groups=groups,
            workers=count,
            key=key,
            _items_per_worker=least,
        )


@dataclass(frozen=True)
class ImageFiles(Dataset[tuple[Tensor, ...]]):
    files: Sequence[str]
    #: The targets, and the groups if there are any.
    labels: tuple[Tensor, ...]
    #: They are applied in turn, until one gives a tensor.
    transforms: list[Transform]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        image: Any = _open_image(self.files[index])
        try:
            for transform in self.transforms:
                image = transform(image)
                if isinstance(image, Tensor):
                    break
        except Exception as error:
            raise wrap_user_error(error, f"Transforming {self.files[index]}") from error
        return image.as_subclass(Tensor), *(each[index] for each in self.labels)


def _check_same_scale(plain: ImageFiles, augmented: ImageFiles) -> None:
    """Reject a training transform that ends in `ToTensor`, and so skips the normalisation."""
    few = range(0, len(plain), -(-len(plain) // _COMPARED_IMAGES))
    with seeded(0):
        plain_min, augmented_min = (
            min(images[index][0].min() for index in few) for images in (plain, augmented)
        )
    if augmented_min >= 0 > plain_min + 1:
        raise KernwerkError(
            "data.train_transform gives tensors that are not normalised, while other images are. Let it "
            "return an image, or end it with Normalize."
        )


def _build_transform(config: Any, key: str) -> Transform:
    transform = instantiate(config, key) if is_target(config) else None
    if not callable(transform):
        raise KernwerkError(
            f"{key} must build a function of an image, as {{{TARGET}:torchvision.transforms.v2.RandAugment}} "
            "does. To name a plain function, add _partial_:true."
        )
    return transform


def _files_hash(files: Sequence[str]) -> str:
    """A hash of the files' names and sizes, which is the same for a copy of the folder."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(os.fsencode(f"{os.path.basename(file)}/{os.path.getsize(file)}/"))
    return digest.hexdigest()


def _automatic_workers(files: int) -> tuple[int, int]:
    """The number of workers, and the fewest images for which a pass starts one."""
    if not (workers_fork() or _is_command_line()):  # The script may lack a `__main__` guard.
        return 0, 0
    least = _IMAGES_PER_WORKER if workers_fork() else _IMAGES_PER_SPAWNED_WORKER
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    spare = cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    return max(min(spare, _MAX_WORKERS, files // least), 0), least


def _is_command_line() -> bool:
    """Whether the program is the `kernwerk` command, `python -m kernwerk` or one of their ranks."""
    module = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    return "kernwerk" in (Path(sys.argv[0]).stem, module.partition(".")[0])


def find_images(path: str | Path) -> list[str]:
    """List the image files in a folder and its subfolders, sorted. A single image lists itself.

    Each path begins with `path`. Hidden files and system files such as `Thumbs.db` are skipped. Other files
    that are not images are counted in a warning.

    Raises:
        KernwerkError: If the path does not exist, or holds no image.
    """
    root = Path(path).expanduser()
    if root.is_file():
        return [str(root)]
    if not root.is_dir():
        raise KernwerkError(f"There is no folder {path}. Check the path.")
    images: list[str] = []
    others: list[str] = []
    _walk(str(root), (), images, others)
    if not images:
        example = (
            f" {others[0]} is not an image such as a JPEG or PNG; convert or unpack it." if others else ""
        )
        raise KernwerkError(f"{path} holds no image.{example}")
    if others:
        warn(f"Left out {len(others):,} of the files in {path}, which are not images, such as {others[0]}.")
    return images


def _walk(folder: str, ancestors: tuple[str, ...], images: list[str], others: list[str]) -> None:
    real = os.path.realpath(folder)
    if real in ancestors:  # A symlink cycle.
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise KernwerkError(f"{folder} cannot be listed: {error.strerror}. Check its permissions.") from error
    for entry in entries:
        name = entry.name.lower()
        if name.startswith(".") or name in _SYSTEM_NAMES:
            continue
        if entry.is_dir():
            _walk(entry.path, (*ancestors, real), images, others)
        else:
            (images if name.endswith(IMAGE_SUFFIXES) else others).append(entry.path)


def _check_images(files: Sequence[str]) -> None:
    """Check the files' headers, so that a broken test image is found before training."""
    from PIL import Image

    broken = []
    for file in files:
        try:
            Image.open(file).close()
        except Exception:  # Each decoder has errors of its own.
            broken.append(file)
    if len(broken) == 1:
        _open_image(broken[0])
    if broken:
        listed = list_some(broken, 3)
        raise KernwerkError(
            f"{len(broken):,} files cannot be read as images: {listed}. Replace or remove them."
        )


def _open_image(file: str) -> Image:
    """Decode as a viewer would: upright, in 8-bit RGB, with transparency on white."""
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode[0] in "IF":  # Pillow would clip these at 255.
            image = Image.fromarray(_to_uint8(np.asarray(image), file))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except KernwerkError:
        raise
    except Exception as error:  # Each decoder has errors of its own.
        reason = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
        raise KernwerkError(f"{file} cannot be read as an image: {reason}. Replace or remove it.") from error


def _to_uint8(values: np.ndarray, file: str) -> np.ndarray:
    white = 1 if values.dtype.kind == "f" else 2**16 - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise KernwerkError(f"{file} has values outside 0 to {white}. Save it with 8 or 16 bits a channel.")
    return (values * (255 / white)).round().astype(np.uint8)
