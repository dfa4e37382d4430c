import torch
from pytorch_lightning.strategies import FSDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel


class OnTheCPU(FSDPStrategy):
    """Lightning refuses its own class without a GPU, but torch's FSDP runs on gloo."""

    def __init__(self):
        super().__init__(auto_wrap_policy={torch.nn.Linear})

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)
