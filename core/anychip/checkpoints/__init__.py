"""Checkpoints on disk. They hold unsharded tensors under their names, so any layout can resume them."""
