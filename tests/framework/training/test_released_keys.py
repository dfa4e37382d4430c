"""The `trainer` and `logger` keys that a release has documented, spelt as it spelt them."""

import pytest

TINY = "data=synthetic data.n=64 data.features=3 data.test_rows=16 model=linear loss=mae"


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ("trainer.max_epochs=3 trainer.max_steps=null trainer.accelerator=cpu trainer.devices=1", 6),
        ("trainer.max_epochs=-1 trainer.max_steps=5 trainer.accelerator=auto trainer.num_nodes=1", 5),
        ("trainer.max_epochs=2 trainer.max_steps=-1 trainer.precision=32 +trainer.strategy=auto", 4),
        ("trainer.max_epochs=2 trainer.max_steps=3 trainer.precision=64 +trainer.strategy=ddp", 3),
        ("trainer.max_epochs=1 trainer.precision=bf16-mixed trainer.gradient_clip_val=0.5", 2),
        ("trainer.max_epochs=1 trainer.precision=16-mixed +trainer.max_time=00:00:10:00", 2),
        ("trainer.max_epochs=1 trainer.gradient_clip_val=0.5 +trainer.gradient_clip_algorithm=value", 2),
        ("trainer.max_epochs=3 +trainer.limit_train_batches=1", 3),
        ("trainer.max_epochs=1 +trainer.logger=false +trainer.callbacks=null ~trainer.precision", 2),
        ("trainer.max_epochs=1 +trainer.enable_checkpointing=false +trainer.enable_progress_bar=false", 2),
        ("trainer.max_epochs=1 +trainer.enable_model_summary=false +trainer.accumulate_grad_batches=1", 2),
        ("solver=least_squares loss=mse trainer.gradient_clip_val=1 trainer.precision=bf16-mixed", 1),
    ],
)
def test_the_trainer_keys(keys, steps, kernwerk):
    finished = kernwerk(TINY, keys)
    assert finished.metrics["solver/steps"] == steps
    assert (finished.folder / "model.ckpt").exists()


@pytest.mark.parametrize(
    "keys",
    [
        "logger=none",
        "logger=wandb logger.mode=disabled logger.project=p logger.entity=e logger.tags=[a,b] logger.name=n",
        "logger=wandb logger.mode=disabled logger.group=g +logger.notes=x +logger.job_type=j",
        "logger=wandb logger.mode=disabled logger.checkpoint=true logger.timeout=5",
    ],
)
def test_the_logger_keys(keys, kernwerk):
    assert kernwerk(TINY, "trainer.max_epochs=1", keys).metrics["solver/steps"] == 2
