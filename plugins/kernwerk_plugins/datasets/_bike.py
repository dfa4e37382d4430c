from dataclasses import replace
from typing import Literal

from kernwerk import Data, Dataset, KernwerkError, Shape, Split, numeric_columns, read_table
from kernwerk.utils import validate_settings
from kernwerk_plugins.datasets._files import download_from_zip, find

_BIKE_URL = "https://archive.ics.uci.edu/static/public/275/bike+sharing+dataset.zip"
_BIKE_FILE = "bike/hour.csv"
_BIKE_ROWS = 17_379
_BIKE_FEATURES = ("temp", "atemp", "hum", "windspeed")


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
