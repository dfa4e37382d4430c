"""The rules of the verdict, on findings that are made up. No table could be made to give exactly these."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from kernwerk_plugins.shift._evaluation import MethodOutcome
from kernwerk_plugins.shift._findings import Finding, recommend
from kernwerk_plugins.shift._plan import Method
from kernwerk_plugins.shift._report import describe_hsic
from kernwerk_plugins.shift._statistics import Interval


@pytest.mark.parametrize(
    ("interval", "by_group", "opening", "choice"),
    [
        ((-0.2, -0.3, -0.1), [-1, -1, 1], "HSIC helped: hsic has 20% less", "hsic"),
        ((-0.2, -0.3, -0.1), [-1, 1, 1], "HSIC may have helped", "hsic"),
        ((-0.2, -0.5, 0.1), [-1, -1, -1], "HSIC may have helped", "hsic"),
        ((-0.002, -0.003, -0.001), [-1, -1, -1], "HSIC did not help: it made no clear", "mse"),
        ((0.2, 0.1, 0.3), [1, 1, 1], "HSIC did not help: it made the model worse", "mse"),
    ],
)
def test_the_verdict(interval, by_group, opening, choice):
    plain = MethodOutcome(Method("mse", "", "", {}, "control"), None, None, [], "")
    groups = pd.DataFrame({"difference": by_group})
    control = Finding(plain, None, None, 1.0, None, Interval(0, 0, 0), 1.0, groups)
    other = replace(plain, method=Method("hsic", "", "", {}, "loss", uses_hsic=True))
    findings = [
        control,
        replace(control, outcome=other, error=1 + interval[0], difference=Interval(*interval)),
    ]
    assert describe_hsic(findings).line.startswith(opening)
    assert recommend(findings).name == choice
    findings[1] = replace(findings[1], outcome=replace(other, fallbacks=1.0))
    assert describe_hsic(findings).line.startswith("HSIC did not help: most of its fits fell back")
    assert recommend(findings).name == "mse"


@pytest.mark.parametrize(
    ("control", "ridge", "stack", "members", "choice"),
    [
        (1, 1.1, 0.999, 2, "stack"),
        (1, 1.1, 1.001, 2, "mse"),
        (1, 0.95, 0.96, 2, "ridge"),
        (2, 1, 0.9, 1, "stack"),
        (2, 1, 0.995, 1, "ridge"),  # It is all that is left of the stack.
        (1, 1.005, 0.999, 1, "mse"),
        (1, [0.8, 1.0, 0.9], [0.9, 0.9, 0.93], 2, "stack"),  # Ridge's lead is within its standard error.
        (1, [0.8, 0.9, 0.9], [0.9, 0.9, 0.95], 2, "ridge"),
        (0.905, [0.8, 1.0, 0.9], [0.9, 0.9, 0.93], 2, "ridge"),  # The stack lost to the control.
    ],
)
def test_the_choice_follows_the_table(control, ridge, stack, members, choice):
    def finding(name, error, members=()):
        method = Method(name, "", "", {}, "baseline", is_centred=True)
        outcome = MethodOutcome(method, None, None, [], "", members=members)
        groups = pd.DataFrame({"error": np.broadcast_to(error, 3)})
        return Finding(outcome, None, None, np.mean(error), None, Interval(0, 0, 0), 0, groups)

    findings = [finding("mse", control), finding("ridge", ridge)]
    findings.append(finding("stack", stack, [(each.outcome, np.ones(1)) for each in findings[-members:]]))
    assert recommend(findings).name == choice
