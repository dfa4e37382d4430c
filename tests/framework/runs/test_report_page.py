"""The digits, the code spans and the marks of a report's page."""

import copy
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernwerk.report import Note, Rounded, Table, to_html


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (71.84, 35, "72"),
        (0.8, 0.042, "0.80"),
        (1.09712, 0.022, "1.097"),
        (-7.7e-10, 0.0073, "0.000"),
        (34410.2, None, "34410"),
        (0.099996, None, "0.1000"),
        (1.2345e-9, 4e-11, "1.23e-09"),
        (1 / 3, 1e-17, "3.333333e-01"),
        (0, 0, "0"),
        (2.5, math.inf, "2.50"),
        (math.inf, 1, "inf"),
    ],
)
def test_a_number_ends_where_its_error_begins(value, error, text):
    number = Rounded(value, error)
    assert (f"{number}", str(copy.deepcopy(number)), number) == (text, text, value)


@given(st.floats(-1e15, 1e15), st.floats(1e-5, 1e3))
def test_rounding_moves_a_number_by_less_than_its_error(value, share):
    error = share * max(abs(value), 1e-20)
    assert abs(float(str(Rounded(value, error))) - value) <= error / 5


def test_commands_become_code_and_a_users_text_stays_as_it_is():
    notes = [
        Note("Run `kernwerk predict run=<b>`, or set `a.b=1`.", title="<b>"),
        Note("The columns `my column` and '`f(x)`' moved."),
        Note("Row 3 reads `a=1`.", has_rows=True),
    ]
    page = to_html(
        "", [*notes, Table("", ["`a=1`"], [["`a=1`"], ["<b>"]], marked=[1])], ["Call `load(run)`."]
    )
    assert re.findall("<code>(.*?)</code>", page) == ["load(run)", "kernwerk predict run=&lt;b&gt;", "a.b=1"]
    assert page.count("`") == 10
    assert "<b>" not in page
    (marked,) = re.findall('<tr class="marked">.*', page)
    assert "&lt;b&gt;" in marked
