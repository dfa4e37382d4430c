"""A vector field is fitted on a GPU as it is on the CPU."""

import pickle

import numpy as np
import pytest

from kernwerk_plugins.matrix_kernel import VectorFieldRegressor
from reference.devices import DEVICE, assert_near
from reference.fields import eddies, observed, sources


@pytest.mark.parametrize(
    ("rows", "settings", "grouped"),
    [
        pytest.param(40, {"kind": "helmholtz", "bandwidths": 2}, False, id="exact"),
        pytest.param(40, {"kind": "curl_free", "route": "low_rank"}, True, id="folds"),
        pytest.param(5200, {"weights": [1, 1], "bandwidths": 3}, False, id="many rows"),
    ],
)
def test_the_vector_field_regressor(rows, settings, grouped):
    x, y = observed(lambda x: eddies(x) + sources(x), rows)
    arguments = x, y, np.arange(rows) % 3 if grouped else None, np.linspace(0, 1, rows)
    found, expected = (VectorFieldRegressor(device=d, **settings).fit(*arguments) for d in (DEVICE, "cpu"))
    assert_near(found.predict_interval(x[:40]), expected.predict_interval(x[:40]), 1e-3)
    on_cpu = pickle.loads(pickle.dumps(found)).set_params(device="cpu")
    assert_near([on_cpu.predict(x[:40])], [found.predict(x[:40])], 1e-6)
