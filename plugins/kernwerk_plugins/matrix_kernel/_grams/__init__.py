"""The base kernels' Gram matrices on the training rows, whole or sharded among ranks."""
