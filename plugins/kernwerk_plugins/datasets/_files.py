"""Where public data sets are looked for, and how a missing one is fetched."""

import io
import os
import sys
import urllib.request
import zipfile
from http.client import HTTPException
from pathlib import Path

import platformdirs

from kernwerk import KernwerkError

_TIMEOUT_SECONDS = 30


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
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = zipfile.ZipFile(io.BytesIO(response.read())).read(member)
    except (OSError, HTTPException, zipfile.BadZipFile, KeyError) as error:
        raise KernwerkError(
            f"Could not download {url} ({error}). Fetch it yourself, put its {member} at DIR/{name}, "
            "and add data.root=DIR."
        ) from error
    path = cache_folder() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_bytes(content)
    return partial.replace(path)
