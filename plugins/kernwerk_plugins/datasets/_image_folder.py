"""The user's own images, in a folder for each class, or for each domain and class."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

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
from kernwerk.utils import check_settings, list_some, warn

_SPLIT_NAMES = {"train", "test", "val", "valid", "validation"}


class _Image(NamedTuple):
    file: str
    #: The names of the folders that it lies in, from the top.
    folders: tuple[str, ...]


class ImageFolder(Dataset):
    """Your own images, in a folder for each class. They are read on demand.

    Args:
        path: The folder of the training images, laid out as `layout` says.
        test_path: A second such folder, for the shifted test set. Its classes are matched by name.
            With domains, it may also be one domain's folder, which is then left out of training.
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
        layout: "class" is `path/CLASS/**/IMAGE`. "domain/class" is `path/DOMAIN/CLASS/**/IMAGE`, and makes
            the domains the groups. "auto" is "class", but refuses a folder that looks like "domain/class".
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
        layout: Literal["auto", "class", "domain/class"] = "auto",
    ) -> None:
        check_settings(ImageFolder, {"layout": layout})
        if classes is not None and (classes if isinstance(classes, int) else len(set(classes))) < 2:
            raise KernwerkError(f"classes is {classes}, but must name or count at least 2.")
        self.path, self.test_path, self.classes = path, test_path, classes
        self.holdout, self.workers, self.layout = holdout, workers, layout
        self._images = ImagePreprocessing(size, tuple(mean), tuple(std), transform)
        self._augment = augment and (True if train_transform is None else train_transform)

    @classmethod
    def resumed_settings(cls, stored: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """A run that began with its top folders as classes goes on with them, whatever they look like."""
        stays = stored.get("layout", "class") == "class" and given["layout"] == "auto"
        return given | {"layout": "class"} if stays else given

    def load(self, seed: int) -> Data:
        test_images = [] if self.test_path is None else _list_images(self.test_path)
        images, has_domains = self._training_images(test_images), self.layout == "domain/class"
        found = sorted({image.folders[-1] for image in images})
        names = self._choose_classes(found)
        images = _of_classes(images, names)
        domains = sorted({image.folders[0] for image in images}) if has_domains else []
        train, source = self._split(images, names, domains, self._augment).hold_out(self.holdout, seed)
        note = f"Data: {len(images):,} images of {len(names)} classes in {self.path}."
        if domains:
            note += f" Their domains are {list_some(domains)}."
        if len(names) < len(found):
            note += f" Its other {len(found) - len(names)} classes are left out."
        logging.getLogger("kernwerk").info(note)
        return Data(
            Shape(train.input_shape, tuple(names), classification=True),
            train,
            source,
            self._test_split(test_images, names, domains) if test_images else None,
            [note],
            normalised=True,
            images=self._images,
            group_names=("domain", tuple(domains)) if domains else None,
            continuous_groups=False if domains else None,
            group_labels={"domain": domains} if domains else None,
        )

    def chosen_settings(self) -> dict[str, Any]:
        """With "auto", folders that look like domains are refused."""
        return {"layout": "class"} if self.layout == "auto" else {}

    def _training_images(self, test_images: list[_Image]) -> list[_Image]:
        images = _list_images(self.path)
        if self.layout != "domain/class":
            placed = _in_class_folders(images, self.path, has_domains=False)
            if self.layout == "auto" and (shared := _shared_subfolders(images)):
                raise KernwerkError(
                    f"The folders in {self.path} look like domains, since they share subfolders such as "
                    f"{list_some(shared, 3)}. Add data.layout=domain/class, or data.layout=class if they are "
                    "the classes."
                )
            return placed
        tested = {Path(image.file).resolve() for image in test_images}
        if tested and not (images := [each for each in images if Path(each.file).resolve() not in tested]):
            raise KernwerkError(
                f"All images in {self.path} are test images. Give one domain as data.test_path."
            )
        return _in_class_folders(images, self.path, has_domains=True)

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

    def _test_split(self, images: list[_Image], names: list[str], domains: list[str]) -> LazySplit:
        # It may be a single domain, with the classes at its top.
        placed = [image.folders for image in images if image.folders]
        has_domains = bool(domains) and not any(folders[0] in names for folders in placed)
        has_domains &= any(len(folders) > 1 for folders in placed)
        images = _in_class_folders(images, str(self.test_path), has_domains)
        found = {image.folders[-1] for image in images}
        if self.classes is None or not found & {*names}:
            try:
                for name in sorted(found):
                    check_choice("class", name, names)
            except KernwerkError as error:
                raise KernwerkError(
                    f"{self.test_path} has a class that training lacks. {error} Rename its folder, or list "
                    "the classes to use in data.classes."
                ) from error
        every = (
            [*domains, *sorted({image.folders[0] for image in images} - {*domains})] if has_domains else []
        )
        return self._split(_of_classes(images, names), names, every, augment=False)

    def _split(self, images: list[_Image], names: list[str], domains: list[str], augment: Any) -> LazySplit:
        def indices(level: int, among: list[str]) -> torch.Tensor:
            places = {name: place for place, name in enumerate(among)}
            return torch.tensor([places[image.folders[level]] for image in images])

        files, groups = [image.file for image in images], indices(0, domains) if domains else None
        return self._images.split(files, indices(-1, names), augment, self.workers, groups)


def _list_images(folder: str) -> list[_Image]:
    root = Path(folder).expanduser()
    if root.is_file():
        raise KernwerkError(f"{folder} is a file. Give a folder of class folders; unpack an archive first.")
    depth = len(root.parts)
    return [_Image(file, tuple(map(_nfc, Path(file).parts[depth:-1]))) for file in find_images(folder)]


def _in_class_folders(images: list[_Image], folder: str, has_domains: bool) -> list[_Image]:
    """The images that lie deep enough. Each keeps its class's folder, and before it any domain's."""
    levels = ["DOMAIN", "CLASS"] if has_domains else ["CLASS"]
    depth = len(levels)
    placed = [_Image(file, folders[:depth]) for file, folders in images if len(folders) >= depth]
    if not placed:
        raise KernwerkError(
            f"{folder} has no class folders. Put each image at {Path(folder, *levels, 'IMAGE')}."
        )
    names = dict.fromkeys(image.folders[-1] for image in placed)
    if {name.lower() for name in names} <= _SPLIT_NAMES:
        advice = "Give one of those folders as data.path, and another as data.test_path."
        if has_domains:
            advice = "Put the class folders directly into each domain's folder."
        raise KernwerkError(f"{folder} holds the splits {' and '.join(names)}, not classes. {advice}")
    if loose := [file for file, folders in images if len(folders) < depth]:
        warn(f"Left out {len(loose):,} of the images, which are not in a class folder, such as {loose[0]}.")
    return placed


def _shared_subfolders(images: list[_Image]) -> list[str]:
    """The names that several top folders give their subfolders, if there are two or more such names."""
    nested = {image.folders[:2] for image in images if len(image.folders) > 1}
    owners = Counter(name for _, name in nested if name.lower() not in _SPLIT_NAMES)
    shared = {name for name, count in owners.items() if count > 1}
    return sorted(shared) if len(shared) > 1 else []


def _of_classes(images: list[_Image], names: list[str]) -> list[_Image]:
    wanted = set(names)
    return sorted((image for image in images if image.folders[-1] in wanted), key=lambda image: image.folders)


def _nfc(name: str) -> str:
    """Compose accents, which macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", name)
