"""A user's own data, network and solver, for runs on several ranks."""

from collections import Counter

import torch
from pytorch_lightning import Callback, LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, random_split

from kernwerk_plugins.solvers import Gradient

#: What this process has seen: the items that it has read by their number, and its random numbers.
READS, DRAWN = Counter(), {}


class Noisy:
    def __init__(self, rows):
        self.inputs = torch.randn(rows, 3)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        READS[len(self)] += 1
        return self.inputs[index] + 0.1 * torch.randn(3), self.inputs[index].sum()


class NoisyModule(LightningDataModule):
    def __init__(self, rows):
        super().__init__()
        self.parts = random_split(Noisy(rows), [0.6, 0.2, 0.2])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 15, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 15)

    def test_dataloader(self):
        return DataLoader(self.parts[2], 15)


class Normalised(nn.Sequential):
    """It has batch statistics, and draws a dropout mask that it does not use."""

    def __init__(self):
        super().__init__(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, inputs):
        if self.training:
            DRAWN["mask"] = nn.functional.dropout(torch.ones(64)).tolist()
        return super().forward(inputs)


class DrawAtTheEnd(Callback):
    def on_train_end(self, trainer, module):
        DRAWN["last"] = torch.rand(()).item()


class BriefWarmStart(Gradient):
    """It has a warm start in a short run too, since a ReLU network amplifies rounding in a long one."""

    def optimizer(self, total_steps):
        self.warm_start_epochs = 3
        return super().optimizer(total_steps)
