"""The example project with a pretrained Hugging Face encoder, fine-tuned from the command line."""

import json
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

# torchmetrics imports transformers wherever it finds it, which would slow every other test.
APART = str(Path(sys.prefix) / "transformers")
START = f"import sys; sys.path.append({APART!r}); from kernwerk.__main__ import main; sys.exit(main())"
TRAIN = "train data._target_=text_encoder.Reviews model._target_=text_encoder.Classifier solver.lr=0.0001"


@pytest.mark.slow
@pytest.mark.skipif(not PathFinder.find_spec("transformers", [*sys.path, APART]), reason="needs transformers")
@pytest.mark.parametrize("loss", ["hsic", "cross_entropy"])
def test_a_pretrained_encoder_learns_opinions_in_words_that_it_never_trained_on(tmp_path, loss):
    words = [*TRAIN.split(), f"loss={loss}", "trainer.max_epochs=1", f"out={tmp_path / 'run'}"]
    examples = Path(__file__).parents[1] / "examples"
    finished = subprocess.run(
        [sys.executable, "-c", START, *words], cwd=examples, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    assert "input_ids (int64), attention_mask (int64)" in finished.stdout + finished.stderr
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert metrics["target/accuracy"] > 0.9
    assert metrics["target/baseline_accuracy"] == 0.5
