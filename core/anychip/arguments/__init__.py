"""The one place that reads training arguments and the environment. It assumes no field to exist."""
