"""One optimizer step: micro-batches and their weights, the update, non-finite steps, out of memory, signals."""
