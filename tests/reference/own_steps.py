"""A user's Lightning project, which knows nothing of Kernwerk. It is written for the package `lightning`."""

import os
import pickle
import random
import signal
from functools import partial

import lightning
import numpy as np
import pytorch_lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split


def rows(count=96):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(1))
    return TensorDataset(x, 50 + x[:, :1] - x[:, 1:2])


def signs(above=0):
    x = rows().tensors[0]
    return TensorDataset(x, (x[:, :1] > above).float())


def loader():
    return DataLoader(rows(), 16, shuffle=True, generator=torch.Generator().manual_seed(2))


class Rows(pytorch_lightning.LightningDataModule):
    """Of the other package than the modules. With `seed=None` it draws its split."""

    def __init__(self, seed=3):
        super().__init__()
        self.seed = seed

    def setup(self, stage):
        generator = torch.default_generator if self.seed is None else torch.Generator().manual_seed(self.seed)
        self.parts = random_split(rows(), [64, 16, 16], generator)

    def teardown(self, stage):
        self.parts = None

    def train_dataloader(self):
        return DataLoader(self.parts[0], 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 16)

    def test_dataloader(self):
        return DataLoader(self.parts[2], 16)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.randn(3) / 9 + np.random.rand() / 9, y


class NoisyRows(Rows):
    def __init__(self, workers=0):
        super().__init__()
        self.workers = workers

    def train_dataloader(self):
        return DataLoader(Noisy(*rows().tensors), 16, shuffle=True, num_workers=self.workers)


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield from rows()


def decay(epoch):
    return np.exp(-epoch / 9)  # A NumPy scalar, which then stands in the optimiser's state.


class Steps:
    """Every random stream, the scheduler and the module's own state in the checkpoint affect its weights."""

    def __init__(self, lr=0.05, inputs=3, outputs=1, dropout=0.2):
        super().__init__()
        self.save_hyperparameters()
        layers = nn.Flatten(), nn.Linear(inputs, 16), nn.Dropout(dropout), nn.Tanh(), nn.Linear(16, outputs)
        self.network, self.epochs = nn.Sequential(*layers), 0

    def forward(self, x):
        return self.network(x)

    def error(self, batch):
        x, y = batch
        return (functional.mse_loss if y.is_floating_point() else functional.cross_entropy)(self(x), y)

    def training_step(self, batch):
        loss = self.error(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss * (self.epochs + random.random() + np.random.rand())

    def on_train_epoch_end(self):
        self.epochs += 1
        self.log("epochs", float(self.epochs))

    def validation_step(self, batch):
        self.log("val_loss", self.error(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test_loss", self.error(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, decay)]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs"] = self.epochs

    def on_load_checkpoint(self, checkpoint):
        self.epochs = checkpoint["epochs"]


class Net(Steps, lightning.LightningModule):
    pass


class OtherNet(Steps, pytorch_lightning.LightningModule):
    pass


def net_for(shape):
    return Net(inputs=shape.n_features, outputs=shape.n_outputs)


class Cools(Net):
    def on_train_epoch_start(self):
        self.epochs += random.random()
        self.optimizers().param_groups[0]["eps"] *= 100


class Rescales(Net):
    def error(self, batch):
        return super().error((batch[0] / 2, batch[1]))


class Transforms(lightning.LightningModule):
    """Its step fits `network` to a function of the targets, or a function of `network` to the targets."""

    def __init__(self, how="plain", outputs=1):
        super().__init__()
        self.how, self.network = how, nn.Linear(3, outputs)
        self.automatic_optimization = how != "manual"

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        x, y = (batch["x"], batch["amount"]) if isinstance(batch, dict) else batch
        loss = LOSSES[self.how](self.network, x, y)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        return self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


LOSSES = {
    "plain": lambda f, x, y: (f(x) - y).abs().mean() + f.weight.square().sum(),
    "manual": lambda f, x, y: functional.mse_loss(f(x), y),
    "log": lambda f, x, y: functional.mse_loss(f(x), y.log()),
    "scaled": lambda f, x, y: functional.mse_loss(f(x), y / 1.05),
    "standardised": lambda f, x, y: functional.mse_loss(f(x), (y - y.mean()) / y.std()),
    "numpy": lambda f, x, y: functional.mse_loss(f(x), torch.from_numpy(np.log(y.numpy()))),
    "softplus": lambda f, x, y: functional.mse_loss(functional.softplus(f(x)), y),
    "inputs": lambda f, x, y: functional.mse_loss(f(x / 2), y),
    "no_offset": lambda f, x, y: (f(x) - y).var(),
    "classes": lambda f, x, y: functional.cross_entropy(f(x), y),
    "by_hand": lambda f, x, y: -f(x).log_softmax(1).gather(1, y[:, None]).mean(),
    "class_inputs": lambda f, x, y: functional.cross_entropy(f(x / 2), y),
    "reversed": lambda f, x, y: functional.cross_entropy(f(x), 2 - y),
    "from_one": lambda f, x, y: functional.cross_entropy(f(x), y - 1),
    "labels": lambda f, x, y: functional.binary_cross_entropy_with_logits(f(x), y),
    "flipped": lambda f, x, y: functional.binary_cross_entropy_with_logits(f(x), 1 - y),
}


class Validates(Transforms):
    def validation_step(self, batch):
        self.log("val_loss", functional.mse_loss(self(batch[0]), batch[1]))


class Predicts(Transforms):
    def __init__(self, how, gives, outputs=1):
        super().__init__(how, outputs)
        self.gives, self.factor = gives, 1

    def on_fit_start(self):
        self.factor = 2  # No checkpoint holds it.

    def predict_step(self, batch, batch_idx):
        return PREDICTIONS[self.gives](self, batch)


PREDICTIONS = {
    "forward": lambda net, batch: net(batch[0]),
    "exp": lambda net, batch: net(batch[0]).exp(),
    "exp_of_bare": lambda net, x: net(x).exp().squeeze(1).numpy(),
    "exp_among_others": lambda net, b: {
        "name": b["name"],
        "amount": b["amount"],
        "log": net(b["x"]),
        "p": net(b["x"]).exp(),
    },
    "with_factor": lambda net, batch: net.factor * net(batch[0]).exp(),
    "class": lambda net, batch: net(batch[0]).argmax(1),
    "class_from_one": lambda net, batch: net(batch[0]).argmax(1) + 1,
    "reversed": lambda net, batch: net(batch[0]).softmax(1).flip(1),
    "sure": lambda net, batch: net(batch[0]) > 2,
    "text": lambda net, batch: [f"class {k}" for k in net(batch[0]).argmax(1)],
}


def amounts(named=False):
    x = rows().tensors[0]
    y = (1 + x[:, :1] / 2).exp()
    return (
        [{"x": a, "amount": b, "name": "secret"} for a, b in zip(x, y, strict=True)]
        if named
        else TensorDataset(x, y)
    )


def classes(first=0):
    x = rows().tensors[0]
    return TensorDataset(x, x.argmax(1) + first)


class Tunable(Net):
    batch_size = 32

    def train_dataloader(self):
        return DataLoader(rows(), self.batch_size)

    val_dataloader = test_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class StoresConfig(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["config"] = {}


class Adversaries(lightning.LightningModule):
    """It has two optimisers, its own loader of unlabelled dictionaries, and an object as a setting."""

    def __init__(self, optimizer=partial(torch.optim.Adam, lr=0.01), width=4):  # noqa: B008
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.maker, self.judge = nn.Linear(width, 3), nn.Linear(3, 1)

    def train_dataloader(self):
        return DataLoader([{"real": x, "name": "row"} for x, _ in rows(48)], 16, shuffle=True)

    def training_step(self, batch):
        assert batch["name"] == ["row"] * len(batch["real"])
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            with optimizer.toggle_model():
                fake = self.maker(torch.randn(16, self.hparams.width))
                gap = self.judge(batch["real"]).tanh().mean() - self.judge(fake).tanh().mean()
                optimizer.zero_grad()
                self.manual_backward(sign * gap)
                optimizer.step()
        self.log_dict({"gap": gap, "undefined": float("nan")})

    def configure_optimizers(self):
        return [self.hparams.optimizer(part.parameters()) for part in (self.maker, self.judge)]


class PicklesData(lightning.Callback):
    """As a loader with `collate_fn=self.collate` does for its workers, on macOS and Windows."""

    def on_train_epoch_end(self, trainer, module):
        module.log("copied_parts", float(len(pickle.loads(pickle.dumps(trainer.datamodule)).parts)))


class OutOfTime(lightning.pytorch.callbacks.Timer):
    """Its time is up after so many batches."""

    def __init__(self, batches):
        super().__init__({"days": 1})
        self.batches = batches

    def on_train_batch_end(self, trainer, *rest):
        self._duration *= trainer.fit_loop.total_batch_idx + 1 != self.batches
        super().on_train_batch_end(trainer, *rest)


class Stop(lightning.Callback):
    """Sends its process a signal inside an epoch."""

    def __init__(self, name="SIGTERM", epoch=2):
        self.name, self.epoch = name, epoch

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (trainer.current_epoch, index) == (self.epoch, 1):
            os.kill(os.getpid(), getattr(signal, self.name))
