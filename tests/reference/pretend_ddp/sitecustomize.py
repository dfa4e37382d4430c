"""Starts the stand-in for CUDA that .ci/run uses, in every process, and lets DDP run on it."""

import os

if os.environ.get("PRETEND_GPUS"):
    import pretend_cuda
    from pytorch_lightning.strategies import DDPStrategy

    pretend_cuda.install(int(os.environ["PRETEND_GPUS"]))
    # With device numbers, DDP would ask the driver for streams.
    DDPStrategy.determine_ddp_device_ids = lambda self: None
    dispatch = pretend_cuda.Ops.__torch_dispatch__

    def with_buckets(self, func, types, args=(), kwargs=None):
        """DDP makes its gradient buckets in C++, where they get no mark, and fills them with this call."""
        if str(func) == "aten.mul.out" and pretend_cuda.where(args[0]) is not None:
            pretend_cuda.mark(kwargs["out"], pretend_cuda.where(args[0]))
        return dispatch(self, func, types, args, kwargs)

    pretend_cuda.Ops.__torch_dispatch__ = with_buckets
