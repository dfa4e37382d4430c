"""HSIC in a plain LightningModule. Run this file, or copy the module.

HSIC differs from a pointwise loss in three ways. It needs the inputs, which you should standardise. It
ignores a constant error, so the mean residual is added to the predictions. And it can be small for a model
that is far off, so validation measures the prediction error.

The bandwidths are fitted on the first training batch, never in the sanity check, and are stored in the
checkpoint.
"""

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from kernwerk import Ranks
from kernwerk_plugins.hsic import HSICLoss


class Regressor(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1))
        self.loss = HSICLoss()
        self.register_buffer("offset", torch.zeros(1))

    def setup(self, stage):
        if self.trainer.world_size > 1:  # One HSIC over the samples of all ranks.
            self.loss = HSICLoss(ranks=Ranks.current())

    def forward(self, x):
        return self.network(x) + self.offset

    def training_step(self, batch):
        x, y = batch
        prediction = self.network(x)
        residual = self.trainer.strategy.reduce((y - prediction).detach().mean(0))
        self.offset.lerp_(residual, 0.1)  # A running mean, as in batch normalisation.
        return self.loss(prediction, y, x)

    def validation_step(self, batch):
        x, y = batch
        self.log("validation_error", nn.functional.mse_loss(self(x), y), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


if __name__ == "__main__":
    x = torch.randn(1200, 3)
    y = 5 + x[:, :1] - x[:, 1:2].abs() + 0.1 * torch.randn(1200, 1)
    train = DataLoader(TensorDataset(x[:1000], y[:1000]), 64, shuffle=True, drop_last=True)
    validation = DataLoader(TensorDataset(x[1000:], y[1000:]), 200)
    trainer = Trainer(max_epochs=10)
    trainer.fit(Regressor(), train, validation)
    print(f"Validation error: {trainer.callback_metrics['validation_error']:.3f}")
