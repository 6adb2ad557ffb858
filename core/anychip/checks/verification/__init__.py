"""Checks a device against the CPU in fp32, on one batch: the loss, the gradients and one optimizer update."""
