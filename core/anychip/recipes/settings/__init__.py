"""Turns config files, earlier runs and flags into the settings of one run. Only `resolving` imports torch."""
