"""What a user would write in place of each command, as a baseline: python plain_scripts.py FUNCTION [FILE].

Each function imports only what it needs, since its imports are most of its time.
"""

import sys
from typing import Any


def helps() -> None:
    import hydra

    sys.argv[1:] = ["--help"]
    hydra.main(version_base=None)(lambda config: print(config))()


def mlp() -> Any:
    from torch import nn

    return nn.Sequential(nn.Linear(12, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))


def train(network: Any, loss: Any, samples: Any) -> None:
    import torch
    from pytorch_lightning import LightningModule, Trainer
    from torch.utils.data import DataLoader, random_split

    class Module(LightningModule):
        def training_step(self, batch: Any) -> Any:
            return loss(self.network(batch[0]), batch[1])

        def validation_step(self, batch: Any) -> None:
            self.log("validation", self.training_step(batch))

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    module, (training, validation) = Module(), random_split(samples, [0.8, 0.2])
    module.network = network
    Trainer(max_epochs=2).fit(module, DataLoader(training, 32, shuffle=True), DataLoader(validation, 32))


def trains_table() -> None:
    import pandas as pd
    import torch

    values = torch.tensor(pd.read_csv("train.csv").to_numpy()).float()
    train(mlp(), torch.nn.MSELoss(), torch.utils.data.TensorDataset(values[:, :-1], values[:, -1:]))


def trains_images() -> None:
    import torch
    from torchvision import datasets, models, transforms

    images = datasets.ImageFolder("images", transforms.ToTensor())
    train(models.resnet18(num_classes=3), torch.nn.CrossEntropyLoss(), images)


def predicts(path: str) -> None:
    import pandas as pd
    import torch

    frame = pd.read_csv(path)
    with torch.no_grad():
        predicted = torch.cat([*map(mlp(), torch.tensor(frame.to_numpy()).float().split(4096))])
    frame.assign(y=predicted[:, 0].numpy()).to_csv("predictions.csv", index=False)


def finds_graph() -> None:
    import pandas as pd
    from tigramite import plotting
    from tigramite.data_processing import DataFrame
    from tigramite.independence_tests.parcorr import ParCorr
    from tigramite.pcmci import PCMCI

    found = PCMCI(DataFrame(pd.read_csv("series.csv").to_numpy()), ParCorr()).run_pcmci(tau_min=1, tau_max=3)
    plotting.plot_graph(found["graph"], found["val_matrix"], save_name="graph.svg")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
