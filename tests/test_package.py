"""The wheel, away from the checkout. scripts/check_install does the same in fresh environments."""

import ast
import os
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROGRAM = """
import sys
root = sys.argv[1]
sources = [f"{root}/{top}" for top in ("framework", "plugins", "conf")]
sys.path[:] = ["site", *(path for path in sys.path if path not in sources)]
import kernwerk, kernwerk_conf, kernwerk_plugins
from kernwerk.__main__ import main
assert all("site" in module.__file__.split("/") for module in (kernwerk, kernwerk_conf, kernwerk_plugins))
table = f"data.path={root}/examples/tables/series.csv"
assert main(["trainer.max_epochs=1", "out=hsic"]) == 0
kernel = "data=table data.target=[river,level] model=matrix_kernel solver=block_descent solver.lam=0.1"
assert main([*kernel.split(), table, "out=kernel"]) == 0
assert main(["granger", table, "lags=1", "out=graph"]) == 0
assert main(["plugins", "new", "kernwerk-mine"]) == 0
"""


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_the_wheel_runs_all_three_jobs():
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={os.getcwd()}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = Path().glob("*.whl")
    zipfile.ZipFile(wheel).extractall("site")
    assert {path.parent.name for path in Path("site").glob("*/py.typed")} == {"kernwerk", "kernwerk_plugins"}
    finished = subprocess.run([sys.executable, "-c", PROGRAM, str(ROOT)], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert sorted(path.parent.name for path in Path().glob("*/report.html")) == ["graph", "hsic", "kernel"]


def test_the_dependencies_are_what_the_product_imports_and_have_lower_bounds():
    imported = set()
    for path in (path for top in ("framework", "plugins") for path in (ROOT / top).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    optional = {"submitit", "triton"}  # Imported only when the user asks for SLURM, or the fused kernel.
    optional |= {"huggingface_hub", "safetensors"}  # The extra `hub`.
    optional |= {"onnxruntime", "onnxscript"}  # The extra `onnx`.
    outside = (
        imported - sys.stdlib_module_names - optional - {"kernwerk", "kernwerk_conf", "kernwerk_plugins"}
    )
    owners = packages_distributions()
    declared = map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    bounded = {canonicalize_name(each.name) for each in declared if ">=" in str(each.specifier)}
    assert {canonicalize_name(owners[name][0]) for name in outside} == bounded
