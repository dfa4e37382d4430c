"""The user's own images, in a folder for each class."""

import logging
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from kernwerk import (
    Data,
    Dataset,
    ImagePreprocessing,
    KernwerkError,
    LazySplit,
    Shape,
    check_choice,
    find_images,
)
from kernwerk.utils import warn

_SPLIT_NAMES = {"train", "test", "val", "valid", "validation"}


class ImageFolder(Dataset):
    """Your own images, in a folder for each class. They are read on demand.

    Args:
        path: The folder of the training images, laid out as `path/CLASS/**/IMAGE`.
        test_path: A second such folder, for the shifted test set. Its classes are matched by name.
        classes: The names of the classes to use, or how many to take in sorted order. By default, all.
        size: The side of the inputs in pixels, which have shape (3, size, size).
        mean: The mean of red, green and blue for normalisation, from 0 to 1. The default is ImageNet's.
        std: Their standard deviations. The default is ImageNet's.
        transform: A config with a `_target_` that builds a function of a PIL image, as in
            `ImagePreprocessing`.
        augment: Whether training batches are augmented: by `train_transform`, or by a random crop and flip.
        train_transform: A config with a `_target_`. It is used like `transform`, and before it.
        holdout: The random fraction of the training images that becomes the in-distribution test set.
        workers: The number of processes that decode images, on each rank. It does not affect the results.
    """

    def __init__(
        self,
        path: str,
        test_path: str | None = None,
        classes: int | list[str | int] | None = None,
        size: int = ImagePreprocessing.size,
        mean: Sequence[float] = ImagePreprocessing.mean,
        std: Sequence[float] = ImagePreprocessing.std,
        transform: dict[str, Any] | None = None,
        augment: bool = True,
        train_transform: dict[str, Any] | None = None,
        holdout: float = 0.0,
        workers: int | Literal["auto"] = "auto",
    ) -> None:
        if classes is not None and (classes if isinstance(classes, int) else len(set(classes))) < 2:
            raise KernwerkError(f"classes is {classes}, but must name or count at least 2.")
        self.path, self.test_path, self.classes = path, test_path, classes
        self.holdout, self.workers = holdout, workers
        self._images = ImagePreprocessing(size, tuple(mean), tuple(std), transform)
        self._augment = augment and (True if train_transform is None else train_transform)

    def load(self, seed: int) -> Data:
        found = _find_files_by_class(self.path)
        names = self._choose_classes(sorted(found))
        train, source = self._split(found, names, self._augment).hold_out(self.holdout, seed)
        count = sum(len(found[name]) for name in names)
        note = f"Data: {count:,} images of {len(names)} classes in {self.path}."
        if len(names) < len(found):
            note += f" Its other {len(found) - len(names)} classes are left out."
        logging.getLogger("kernwerk").info(note)
        shape = Shape(train.input_shape, tuple(names), classification=True)
        target = self._test_split(names)
        return Data(shape, train, source, target, [note], normalised=True, images=self._images)

    def _choose_classes(self, names: list[str]) -> list[str]:
        if isinstance(self.classes, list):
            wanted = sorted({_nfc(str(name)) for name in self.classes})
            for name in wanted:
                check_choice(f"class in {self.path}:", name, names)
            return wanted
        needed = self.classes or 2
        if len(names) < needed:
            raise KernwerkError(
                f"{self.path} has {len(names)} class folders with images, but {needed} are needed. Check "
                "data.path and data.classes."
            )
        return names[: self.classes]

    def _test_split(self, names: list[str]) -> LazySplit | None:
        if self.test_path is None:
            return None
        found = _find_files_by_class(self.test_path)
        if self.classes is None or not found.keys() & names:
            try:
                for name in found:
                    check_choice("class", name, names)
            except KernwerkError as error:
                raise KernwerkError(
                    f"{self.test_path} has a class that training lacks. {error} Rename its folder, or list "
                    "the classes to use in data.classes."
                ) from error
        return self._split(found, names, augment=False)

    def _split(self, found: dict[str, list[str]], names: list[str], augment: Any) -> LazySplit:
        files = [file for name in names for file in found.get(name, ())]
        labels = torch.tensor([label for label, name in enumerate(names) for _ in found.get(name, ())])
        return self._images.split(files, labels, augment, self.workers)


def _find_files_by_class(folder: str) -> dict[str, list[str]]:
    root = Path(folder).expanduser()
    if root.is_file():
        raise KernwerkError(f"{folder} is a file. Give a folder of class folders; unpack an archive first.")
    found: dict[str, list[str]] = {}
    loose = []
    for file in find_images(folder):
        top, *below = Path(file).relative_to(root).parts
        if below:
            found.setdefault(_nfc(top), []).append(file)
        else:
            loose.append(file)
    if not found:
        raise KernwerkError(f"{folder} has no class folders. Put each image at {root / 'CLASS' / 'IMAGE'}.")
    if {name.lower() for name in found} <= _SPLIT_NAMES:
        raise KernwerkError(
            f"{folder} holds the splits {' and '.join(found)}, not classes. Give one of those folders as "
            "data.path, and another as data.test_path."
        )
    if loose:
        warn(f"Left out {len(loose):,} of the images, which lie in no class folder, such as {loose[0]}.")
    return found


def _nfc(name: str) -> str:
    """Compose accents, which macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", name)
