import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.filterwarnings("error::kernwerk.KernwerkWarning")
@pytest.mark.parametrize(
    "page", ["README.md", "docs/hsic.md", "docs/matrix-kernels.md", "docs/granger.md", "docs/plugins.md"]
)
def test_python_examples_run_without_a_warning(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
