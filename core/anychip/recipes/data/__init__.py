"""From files and data sets to checked rows, cached as `datasets` tables."""
