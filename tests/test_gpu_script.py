"""Runs scripts/gpu, and so all of tests/gpu, under Triton's interpreter in a bare environment."""

import os
import re
import subprocess
import sysconfig
import venv
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

SCRIPT = Path(__file__).parents[1] / "scripts" / "gpu"
ALLOWED = [
    "torch",
    "triton",
    "numba",
    "numpy",
    "scipy",
    "pandas",
    "scikit-learn",
    "platformdirs",
    "pluggy",
    "psutil",
    "pydantic",
    "pytest",
]

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


def bare_python(folder, names):
    """A new virtual environment, with links to these packages and to what they require."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    waiting, seen = list(names), set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        package = metadata.distribution(name)
        for top in {re.split("[/,]", line)[0] for line in package.read_text("RECORD").splitlines()}:
            if top != "__pycache__" and not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        needs = map(Requirement, package.requires or [])
        waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return folder / "bin" / "python"


def run(command, python, **variables):
    environment = {**os.environ, "PYTHON": str(python), "PYTHONPATH": "", **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_rehearsal_passes_with_only_the_listed_packages(tmp_path):
    triton, numpy = (Version(metadata.version(name)) for name in ("triton", "numpy"))
    if triton < Version("3.8") and numpy >= Version("2.4"):
        pytest.skip("this Triton's interpreter may need a numpy older than 2.4")
    python = bare_python(tmp_path / "bare", ALLOWED)
    for name in ("kernwerk", "hypothesis", "hydra", "pytorch_lightning", "rich", "matplotlib"):
        assert "ModuleNotFoundError" in run([python, "-c", f"import {name}"], python).stderr
    finished = run([SCRIPT, "--rehearse"], python)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert re.search(r"^\d+ passed", finished.stdout, re.MULTILINE)
    reasons = re.findall(r"^SKIPPED .*: (.*)", finished.stdout, re.MULTILINE)
    lacking = {"needs two GPUs", "needs Lightning", "needs an installed Kernwerk"}
    assert set(reasons) == {"means nothing without a real GPU", *lacking}
    assert "## A rehearsal on the CPU" in finished.stdout
    assert re.search(r"^\| 40 \| 32 \| 1( \| [\d.e+-]+){5} \|$", finished.stdout, re.MULTILINE)


def test_a_missing_package_is_named(tmp_path):
    finished = run([SCRIPT], bare_python(tmp_path / "bare", ["numpy", "pytest"]))
    assert finished.returncode == 1
    missing = "torch, triton, numba, scipy, pandas, sklearn, psutil, pydantic, platformdirs"
    assert f"lacks {missing}." in finished.stderr
