"""Computes a pass in two ways and compares the results, so that nothing is inferred from a signature."""
