"""Reads files and data sets into checked examples, cached as `datasets` tables."""
