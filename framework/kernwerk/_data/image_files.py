"""Finds image files, and decodes them however they were saved."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kernwerk._errors import KernwerkError
from kernwerk.utils import list_some, warn

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".pbm"),
)
_SYSTEM_NAMES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")


def find_images(path: str | Path) -> list[str]:
    """List the image files in a folder and its subfolders.

    Hidden files and system files such as `Thumbs.db` are skipped. Other files that are not images are counted
    in a warning.

    Args:
        path: A folder, or a single image.

    Returns:
        The sorted paths, each beginning with `path`.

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
        example = f" {others[0]} is no JPEG, PNG or the like; convert or unpack it." if others else ""
        raise KernwerkError(f"{path} holds no image.{example}")
    if others:
        warn(f"Left out {len(others):,} of the files in {path}, which are no images, such as {others[0]}.")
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


def check_images(files: Sequence[str]) -> None:
    """Check the files' headers, so that a broken test image is found before training."""
    from PIL import Image

    broken = []
    for file in files:
        try:
            Image.open(file).close()
        except Exception:  # Each decoder has errors of its own.
            broken.append(file)
    if len(broken) == 1:
        open_image(broken[0])
    if broken:
        listed = list_some(broken, 3)
        raise KernwerkError(
            f"{len(broken):,} files cannot be read as images: {listed}. Replace or remove them."
        )


def open_image(file: str) -> Image:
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
