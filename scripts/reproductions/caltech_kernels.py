"""Caltech101's images as five kernels, one on each stage of a pretrained network."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from kernwerk import KernwerkError
from kernwerk_plugins.kernels import RBF
from reproductions.kept import kept

NETWORK = "timm/resnet18.a1_in1k"
STAGES = ("stem", "stage 1", "stage 2", "stage 3", "stage 4")
_SIDE, _BATCH, _KEPT_TOGETHER = 160, 16, 512
_MEAN, _DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class Kernels:
    """Kernels of shape (stages, rows, training rows), and each row's class."""

    train: np.ndarray
    test: np.ndarray
    train_labels: np.ndarray
    test_labels: np.ndarray


def stage_kernels(
    network: Callable[[], nn.Module], archive: Path, train: list[str], test: list[str], folder: Path
) -> Kernels:
    """A Gaussian kernel on each stage, with the median rule's bandwidth on the training images."""
    names, network = train + test, cache(network)

    def extract(start: int) -> dict[str, Tensor]:
        chosen = names[start : start + _KEPT_TOGETHER]
        return dict(zip(STAGES, _features(network(), archive, chosen), strict=True))

    parts = [kept(folder, f"features-{i}", extract, i) for i in range(0, len(names), _KEPT_TOGETHER)]
    grams = np.empty((len(STAGES), len(names), len(train)))
    for gram, stage in zip(grams, STAGES, strict=True):
        x, kernel = torch.from_numpy(np.concatenate([part[stage] for part in parts])).double(), RBF()
        kernel.fit(x[: len(train)])
        gram[:] = kernel(x, x[: len(train)]).numpy()
    labels = np.unique([PurePosixPath(name).parent.name for name in names], return_inverse=True)[1]
    return Kernels(
        *map(np.ascontiguousarray, np.split(grams, [len(train)], 1)), *np.split(labels, [len(train)])
    )


def pretrained() -> nn.Module:
    """timm's ResNet-18 has torchvision's layers under the same names, so only its weights are needed."""
    from torchvision.models import resnet18

    try:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
    except ImportError as error:
        raise KernwerkError(f'{error.name} is missing. Run pip install -e ".[reproduce]".') from error
    try:
        weights = hf_hub_download(NETWORK, "model.safetensors")
    except OSError as error:
        raise KernwerkError(f"Could not download {NETWORK} from Hugging Face. Check the network.") from error
    network = resnet18()
    network.load_state_dict(load_file(weights))
    return network


def untrained() -> nn.Module:
    """For quick runs, which download nothing."""
    from torchvision.models import resnet18

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return resnet18()


def images_of(archive: Path, part: str) -> list[str]:
    """The archive's members PART/CLASS/*.jpg."""
    try:
        with zipfile.ZipFile(archive) as opened:
            names = sorted(name for name in opened.namelist() if PurePosixPath(name).match(f"{part}/*/*.jpg"))
    except zipfile.BadZipFile:
        names = []
    if not names:
        raise KernwerkError(f"{archive} must be a zip file that holds {part}/CLASS/*.jpg.")
    return names


@torch.no_grad()
def _features(network: nn.Module, archive: Path, names: list[str]) -> list[Tensor]:
    """For each stage, a row for each image: the channels' means over its four quarters."""
    net = network.eval().to(memory_format=torch.channels_last)
    stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
    stages = (stem, net.layer1, net.layer2, net.layer3, net.layer4)
    found: list[list[Tensor]] = [[] for _ in stages]
    with zipfile.ZipFile(archive) as opened:
        for start in range(0, len(names), _BATCH):
            images = [Image.open(opened.open(name)).convert("RGB") for name in names[start : start + _BATCH]]
            pixels = torch.tensor(np.stack([image.resize((_SIDE, _SIDE)) for image in images]))
            x = ((pixels / 255 - _MEAN) / _DEVIATION).permute(0, 3, 1, 2)
            for stage, batches in zip(stages, found, strict=True):
                x = stage(x)
                batches.append(nn.functional.adaptive_avg_pool2d(x, 2).flatten(1))
    return [torch.cat(batches) for batches in found]
