"""Checkpoints on disk. They hold whole tensors under their names, so any layout can resume them."""
