"""Where public data sets are looked for, and how a missing one is fetched."""

import os
import sys
import urllib.request
from http.client import HTTPException
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

import platformdirs

from kernwerk import KernwerkError


def cache_folder() -> Path:
    return platformdirs.user_cache_path("kernwerk")


def data_folders(root: str | None) -> list[Path]:
    """The user's data folder, which may be read-only, and then the cache."""
    root = root or os.environ.get("KERNWERK_DATA")
    if root and not Path(root).expanduser().is_dir():
        raise KernwerkError(f"The data folder {root} does not exist. Correct data.root or KERNWERK_DATA.")
    return [*([Path(root).expanduser()] if root else []), cache_folder()]


def find(root: str | None, name: str) -> Path | None:
    return next((folder / name for folder in data_folders(root) if (folder / name).is_file()), None)


def require(root: str | None, name: str, source: str) -> Path:
    """Find a file that cannot be downloaded, or say where to get it."""
    path = find(root, name)
    if path is None:
        raise KernwerkError(
            f"{name} was not found. Get it from {source}. Put it at DIR/{name}, and add data.root=DIR."
        )
    return path


def download_from_zip(url: str, member: str, name: str) -> Path:
    """Put one member of a zip archive into the cache, as `name`."""
    print(f"Downloading {url}", file=sys.stderr)
    path = cache_folder() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    # In a folder of its own, so that neither a later run nor another rank finds half a file.
    with TemporaryDirectory(dir=path.parent) as folder:
        try:
            # torchvision's function for archives has no timeout, and falls back on plain http.
            with urllib.request.urlopen(url, timeout=30) as reply, ZipFile(BytesIO(reply.read())) as archive:
                return Path(archive.extract(member, folder)).replace(path)
        except (OSError, HTTPException, BadZipFile, KeyError) as error:
            raise KernwerkError(
                f"Could not download {url} ({error}). Fetch it yourself, put its {member} at DIR/{name}, "
                "and add data.root=DIR."
            ) from error
