"""Digits that are upright in training and rotated in the shifted test set."""

import shutil
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from kernwerk import Data, Dataset, KernwerkError, Shape, Split
from kernwerk.utils import permutation, validate_settings
from kernwerk_plugins.datasets._files import cache_folder, data_folders

_MNIST_TRAINING_IMAGES = 60_000
_Degrees = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Digits(Dataset):
    """scikit-learn's 8×8 digits, tested upright and rotated. They need no download.

    Args:
        max_angle: Each shifted test image is rotated by a uniform random angle within ± this many degrees.
        holdout: The fraction of the images that is held out for testing, above 0.
    """

    @validate_settings
    def __init__(self, max_angle: _Degrees = 45.0, holdout: float = 0.25) -> None:
        self.max_angle, self.holdout = max_angle, holdout

    def load(self, seed: int) -> Data:
        from sklearn.datasets import load_digits

        digits = load_digits()
        rows = Split(torch.from_numpy(digits.images)[:, None], torch.from_numpy(digits.target).long())
        train, test = rows.hold_out(self.holdout, seed)
        if test is None:
            raise KernwerkError("data.holdout must be above 0, or there are no digits to rotate.")
        credit = "optical digits (Alpaydin and Kaynak, UCI), as scikit-learn ships them"
        return _with_rotated_target(train, test, self.max_angle, seed, credit)


class RotatedMNIST(Dataset):
    """MNIST: `n` random upright images to train on, and the test images upright and rotated.

    Args:
        n: The number of training images, up to 60,000.
        max_angle: Each shifted test image is rotated by a uniform random angle within ± this many degrees.
        root: The folder that holds MNIST/raw. By default `KERNWERK_DATA`. Missing files are downloaded to the
            cache.
    """

    @validate_settings
    def __init__(
        self,
        n: Annotated[int, Field(ge=1, le=_MNIST_TRAINING_IMAGES)] = 10_000,
        max_angle: _Degrees = 45.0,
        root: str | None = None,
    ) -> None:
        self.n, self.max_angle, self.root = n, max_angle, root

    def load(self, seed: int) -> Data:
        train, test = _load_mnist(self.root)
        chosen = permutation(len(train), seed)[: self.n]
        return _with_rotated_target(
            train[chosen], test, self.max_angle, seed, "MNIST (LeCun, Cortes, Burges)"
        )


def _rotate(images: Tensor, degrees: Tensor) -> Tensor:
    """Turn each (channels, side, side) image anticlockwise by its own angle, interpolating bilinearly."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    rotations = torch.stack([cos, -sin, 0 * cos, sin, cos, 0 * cos], 1).reshape(-1, 2, 3)
    grid = functional.affine_grid(rotations, list(images.shape), align_corners=False)
    return functional.grid_sample(images.to(grid.dtype), grid, align_corners=False)


def _with_rotated_target(train: Split, test: Split, max_angle: float, seed: int, credit: str) -> Data:
    degrees = (2 * torch.rand(len(test), generator=torch.Generator().manual_seed(seed)) - 1) * max_angle
    shape = Shape(tuple(train.inputs.shape[1:]), tuple(range(10)), classification=True)
    note = f"Data: {credit}. The shifted test set has the test images, each turned by up to {max_angle:g}°."
    return Data(shape, train, test, Split(_rotate(test.inputs, degrees), test.targets), [note])


def _load_mnist(root: str | None) -> list[Split]:
    folders = data_folders(root)
    try:
        from torchvision.datasets import MNIST
    except (ImportError, RuntimeError) as error:
        raise KernwerkError(
            f"torchvision does not import ({error}). Install the one for your torch."
        ) from error

    archives = [name for name, _ in MNIST.resources]
    unpacked = [
        f for f in folders if all((f / "MNIST/raw" / n.removesuffix(".gz")).is_file() for n in archives)
    ]
    if not unpacked:  # torchvision unpacks beside the archives, and the user's folder may be read-only.
        cache = cache_folder() / "MNIST/raw"
        cache.mkdir(parents=True, exist_ok=True)
        for archive in (folders[0] / "MNIST/raw" / name for name in archives):
            if archive.is_file() and archive.parent != cache:
                shutil.copyfile(archive, cache / archive.name)
    folder = unpacked[0] if unpacked else cache_folder()
    try:
        parts = [MNIST(str(folder), train=train, download=not unpacked) for train in (True, False)]
    except (RuntimeError, OSError) as error:
        raise KernwerkError(
            f"Could not download or read MNIST. Put {', '.join(archives)} from {MNIST.mirrors[0]} "
            f"into DIR/MNIST/raw and add data.root=DIR; if {folder / 'MNIST'} is damaged, delete it."
        ) from error
    return [Split(part.data[:, None], part.targets) for part in parts]
