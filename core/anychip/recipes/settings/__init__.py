"""From config files, earlier runs and flags to the settings of one run. Only `resolving` imports torch."""
