# Lightning's TensorBoardLogger, into tensorboard/ of the run folder. It needs kernwerk[tensorboard].
_name_: tensorboard
