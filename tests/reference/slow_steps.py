"""A callback under which a training passes its time without using the CPU."""

import time

from pytorch_lightning import Callback


class SlowSteps(Callback):
    def on_train_batch_end(self, *_):
        time.sleep(0.1)
