"""From data files and a few settings to a finished run."""
