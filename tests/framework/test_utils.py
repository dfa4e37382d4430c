from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import Field, PositiveFloat, PositiveInt

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk.utils import as_list, check_settings, validate_settings, warn


@validate_settings
def fit(
    rank: PositiveInt = 1,
    lam: PositiveFloat | list[PositiveFloat] | Literal["auto"] = "auto",
    p: Annotated[float, Field(ge=1, le=2)] = 1,
    free: int = 0,
    size: tuple[PositiveInt, PositiveInt] = (1, 1),
):
    return rank, lam


@pytest.mark.parametrize(
    "given",
    [
        {"rank": np.int64(3)},
        {"lam": np.logspace(-2, 0, 3)},
        {"lam": (1, np.float32(2))},
        {"free": "x"},
        {"size": (2, 3)},
    ],
)
def test_allowed_settings_arrive_unchanged(given):
    rank, lam = fit(**given)
    assert rank is given.get("rank", rank)
    assert lam is given.get("lam", lam)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rank": True}, "rank is True, but must be a valid integer"),
        ({"rank": "3"}, "rank is '3'"),
        ({"rank": 0}, "greater than 0"),
        ({"lam": "atuo"}, "Did you mean 'auto'"),
        ({"lam": [1, -1]}, "greater than 0"),
        ({"lam": np.nan}, "lam is nan"),
        ({"size": (2, 0)}, "greater than 0"),
        ({"p": 3}, "less than or equal to 2"),
    ],
)
def test_a_setting_outside_its_annotation_is_refused(given, message):
    with pytest.raises(KernwerkError, match=message):
        fit(**given)


def test_positional_arguments_and_dataclass_fields_are_checked_too():
    @dataclass
    class Settings:
        rank: PositiveInt

    with pytest.raises(KernwerkError, match="rank is -1"):
        fit(-1)
    with pytest.raises(KernwerkError, match="rank is -1"):
        check_settings(Settings, vars(Settings(-1)))


def test_a_warning_points_at_the_users_file():
    with pytest.warns(KernwerkWarning) as caught:
        warn("Careful.")
    assert caught[0].filename == __file__


def test_one_value_or_several_become_a_list():
    given = [None, "ab", {"a": 1}, 2, ("a", "b")]
    assert [as_list(each) for each in given] == [[], ["ab"], [{"a": 1}], [2], ["a", "b"]]
