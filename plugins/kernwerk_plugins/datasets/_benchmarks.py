"""Benchmark data sets: synthetic and bike regression, rotated digits, stocks and leaves."""

import shutil
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional

from kernwerk import Data, Dataset, KernwerkError, Shape, Split, numeric_columns, read_table
from kernwerk.utils import permutation, validate_settings
from kernwerk_plugins.datasets._files import cache_folder, data_folders, download_from_zip, find, require

_NOISES = {
    "gaussian": lambda random, rows: random.normal(size=rows),
    "laplace": lambda random, rows: random.laplace(size=rows),
    "exponential": lambda random, rows: 1 - random.exponential(size=rows),
}

_BIKE_URL = "https://archive.ics.uci.edu/static/public/275/bike+sharing+dataset.zip"
_BIKE_FILE = "bike/hour.csv"
_BIKE_ROWS = 17_379
_BIKE_FEATURES = ("temp", "atemp", "hum", "windspeed")

_MNIST_TRAINING_IMAGES = 60_000
_Degrees = Annotated[float, Field(ge=0, allow_inf_nan=False)]

# The split that Sindhwani et al. use.
_TRAINING_WEEKS = 25
_LEAVES_PER_CLASS = 16


class Synthetic(Dataset):
    """Greenfeld and Shalit's linear task: Gaussian inputs to train on, uniform ones as the shift.

    y = β·x + noise, with β drawn from N(0, 0.1²).

    Args:
        noise: The noise distribution. It has mean 0 and variance 1, or variance 2 for "laplace".
        n: The number of training samples.
        features: The dimension of x.
        test_rows: The number of samples in each of the two test sets.
    """

    @validate_settings
    def __init__(
        self,
        noise: Literal["gaussian", "laplace", "exponential"] = "exponential",
        n: PositiveInt = 1024,
        features: PositiveInt = 100,
        test_rows: PositiveInt = 20_000,
    ) -> None:
        self.noise, self.n, self.features, self.test_rows = noise, n, features, test_rows

    def load(self, seed: int) -> Data:
        random = np.random.default_rng(seed)
        beta = random.normal(scale=0.1, size=self.features)

        def label(inputs: np.ndarray) -> Split:
            targets = inputs @ beta + _NOISES[self.noise](random, len(inputs))
            return Split(torch.from_numpy(inputs), torch.from_numpy(targets[:, None]))

        return Data(
            Shape((self.features,), ("y",), columns=tuple(f"x{i}" for i in range(self.features))),
            train=label(random.normal(size=(self.n, self.features))),
            source=label(random.normal(size=(self.test_rows, self.features))),
            target=label(random.uniform(-1, 1, size=(self.test_rows, self.features))),
        )


class Bike(Dataset):
    """Hourly bike rentals: three seasons of a year to train on, the fourth as the shifted test set.

    The target is the square root of the count, and the inputs are four weather columns. The file is
    downloaded if it is not found.

    Args:
        year: 1 for 2011, or 2 for 2012.
        season: The season that is held out, from 1 to 4.
        holdout: The fraction of the other three seasons that becomes the in-distribution test set.
        root: The folder that holds the data. By default `KERNWERK_DATA`; the cache is searched too.
        grouped: Whether a training row's season is its group, as anchor regression and group DRO need.
    """

    @validate_settings
    def __init__(
        self,
        year: Literal[1, 2] = 2,
        season: Literal[1, 2, 3, 4] = 3,
        holdout: float = 0.0,
        root: str | None = None,
        grouped: bool = False,
    ) -> None:
        self.year, self.season, self.holdout, self.root = year, season, holdout, root
        self.grouped = grouped

    def load(self, seed: int) -> Data:
        path = find(self.root, _BIKE_FILE) or download_from_zip(_BIKE_URL, "hour.csv", _BIKE_FILE)
        frame = read_table(path)
        if len(frame) != _BIKE_ROWS:
            raise KernwerkError(f"{path} has {len(frame)} rows, not {_BIKE_ROWS}. Get it from {_BIKE_URL}.")
        rows = Split(numeric_columns(frame, _BIKE_FEATURES), numeric_columns(frame, ["cnt"]).sqrt())
        year, season = numeric_columns(frame, ["yr", "season"]).T
        in_year, in_season = year == self.year - 1, season == self.season
        known = rows[in_year & ~in_season]
        if self.grouped:
            known = replace(known, groups=season[in_year & ~in_season].unique(return_inverse=True)[1])
        train, source = known.hold_out(self.holdout, seed)
        shape = Shape((len(_BIKE_FEATURES),), ("sqrt(cnt)",), columns=_BIKE_FEATURES)
        note = (
            "Data: Bike Sharing (Fanaee-T and Gama 2013, UCI). "
            f"The shifted test set is season {self.season} of year {self.year}."
        )
        return Data(shape, train, source, rows[in_year & in_season], [note], cv="rows")  # As in the paper.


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


class Stocks(Dataset):
    """Weekly log-returns of nine stocks in 2004, each predicted from the week before.

    The first 25 pairs of weeks are for training, and the last 26 are the shifted test set.

    Args:
        root: The folder that holds stock04/stock04.csv. By default `KERNWERK_DATA`, or the cache.
    """

    def __init__(self, root: str | None = None) -> None:
        self.root = root

    def load(self, seed: int) -> Data:
        source = "the R package MRCE: data(stock04); write.csv(stock04, 'stock04.csv', row.names=FALSE)"
        path = require(self.root, "stock04/stock04.csv", source)
        frame = read_table(path)
        if frame.shape != (52, 9):
            raise KernwerkError(f"{path} must have 52 rows and 9 columns. Get it from {source}.")
        names = tuple(frame.columns)
        returns = numeric_columns(frame, names)
        pairs = Split(returns[:-1], returns[1:])
        note = "Data: Yuan et al. 2007; Rothman et al. 2010. The shifted test set is the second half-year."
        shape = Shape((9,), names, columns=names)
        return Data(shape, pairs[:_TRAINING_WEEKS], target=pairs[_TRAINING_WEEKS:], notes=[note], cv="rows")


class Leaves(Dataset):
    """Leaves of 100 species, 16 of each, described by three views of 64 features.

    Args:
        train_per_class: The training samples of each species, from 1 to 15. The rest are the test set.
        root: The folder that holds leaves100/leaves100.csv. By default `KERNWERK_DATA`, or the cache.
    """

    @validate_settings
    def __init__(
        self, train_per_class: Annotated[int, Field(ge=1, lt=_LEAVES_PER_CLASS)] = 8, root: str | None = None
    ) -> None:
        self.train_per_class, self.root = train_per_class, root

    def load(self, seed: int) -> Data:
        source = (
            "UCI's 'One-hundred plant species leaves', joined into one CSV file with a numeric column "
            "label and the views' columns v0_0 to v2_63"
        )
        frame = read_table(require(self.root, "leaves100/leaves100.csv", source))
        columns = tuple(f"v{view}_{i}" for view in range(3) for i in range(64))
        species, labels = numeric_columns(frame, ["label"])[:, 0].long().unique(return_inverse=True)
        rows = Split(numeric_columns(frame, columns), labels)
        order = permutation(len(rows), seed)
        trains = torch.zeros(len(rows), dtype=torch.bool)
        for label in range(len(species)):
            trains[order[labels[order] == label][: self.train_per_class]] = True
        shape = Shape((len(columns),), tuple(species.tolist()), classification=True, columns=columns)
        note = "Data: Mallah, Cope and Orwell 2013, UCI. The split is Kernwerk's own, drawn from the seed."
        return Data(shape, rows[trains], rows[~trains], notes=[note])


def _with_rotated_target(train: Split, test: Split, max_angle: float, seed: int, credit: str) -> Data:
    degrees = (2 * torch.rand(len(test), generator=torch.Generator().manual_seed(seed)) - 1) * max_angle
    shape = Shape(tuple(train.inputs.shape[1:]), tuple(range(10)), classification=True)
    note = f"Data: {credit}. The shifted test set has the test images, each turned by up to {max_angle:g}°."
    return Data(shape, train, test, Split(_rotate(test.inputs, degrees), test.targets), [note])


def _rotate(images: Tensor, degrees: Tensor) -> Tensor:
    """Turn each (channels, side, side) image anticlockwise by its own angle, interpolating bilinearly."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    rotations = torch.stack([cos, -sin, 0 * cos, sin, cos, 0 * cos], 1).reshape(-1, 2, 3)
    grid = functional.affine_grid(rotations, list(images.shape), align_corners=False)
    return functional.grid_sample(images.to(grid.dtype), grid, align_corners=False)


def _load_mnist(root: str | None) -> list[Split]:
    folders = data_folders(root)
    try:
        from torchvision.datasets import MNIST
    except (ImportError, RuntimeError) as error:
        raise KernwerkError(
            f"torchvision cannot be imported ({error}). Install the version that matches your torch."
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
